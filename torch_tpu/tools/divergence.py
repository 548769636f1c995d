"""Holds each stage of the road to the stage before it, so that a wrong number has one owner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.dumps import Tensors, difference, graph_tensors
from torch_tpu.diagnostics.similarity import Similarity, output_similarity, similarity
from torch_tpu.fx_ir.graph import layer_of
from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph
from torch_tpu.tools.comparison import output_floors
from torch_tpu.tools.program_runs import StageRun
from torch_tpu.tools.stages import Stages, Values, reference_values
from torch_tpu.tools.tflite_micro import micro_layers

Floors = tuple[float, float]  # the least cosine and euclidean similarity
_FLOAT_FLOORS = (0.9999, 0.999)
_ROUNDED_FLOORS = (0.9, 0.5)  # where a stage rounds, one flipped tie spreads through all later layers


class Step(NamedTuple):
    """How like the stage `against` a stage is. The two figures are the worst of the values that it is judged by.

    If it `diverges`, `culprit` is the first layer that does. The quantised stage also has the `centred_cosine` of the
    worst `part` of an output, and its floor.
    """

    stage: str
    against: str
    layers: list[Similarity]
    cosine: float
    euclidean: float
    floors: Floors | None
    diverges: bool
    culprit: str | None
    centred_cosine: float | None = None
    part: str = ""
    centred_floor: float | None = None


def steps(stages: Stages, with_onnx: bool, least: tuple[float | None, float | None, float | None]) -> Iterator[Step]:
    """`least` has the floors of `output_floors`, for quantisation: the one step that is meant to change numbers."""
    floors = _ROUNDED_FLOORS if stages.is_trained or stages.has_half_floats else _FLOAT_FLOORS
    if with_onnx:
        yield _float_step("eager", "onnx", stages.eager, stages.onnx, floors, by_outputs=False)
    yield _float_step("traced", "eager", stages.traced_modules, stages.eager, floors)
    yield _float_step("folded", "traced", stages.folded, stages.traced, floors)
    call, outputs = stages.call
    wanted = output_floors(stages.session, call, *least)
    floors = wanted.cosine, wanted.euclidean
    quantised, on_device, wrong = list[Similarity](), list[Similarity](), list[str]()
    for program in stages.programs:
        order = {op.name: index for index, op in enumerate(program.stage.graph.ops)}
        faults = sorted([*program.mismatches, *_float_faults(program)], key=lambda name: order.get(name, len(order)))
        is_same = not faults and not any(map(_is_float, program.stage.graph.walk()))
        expected = program.stored if is_same else reference_values(program)
        quantised += _quantised_layers(program, expected)
        on_device += _device_layers(program, expected, faults)
        wrong += faults
    # The model's outputs come from the device, so they speak for the reference only if the two agree.
    expected = stages.eager.outputs
    judged = (output_similarity(name, expected[name], y) for name, y in outputs.items() if name in expected)
    results = quantised[-1:] if wrong else list(judged)
    failed = next((y.name for y in results if not wanted.passed_by(y)), None)
    culprit = None if failed is None else _first_below(quantised, floors) or failed
    step = Step("reference", "folded", quantised, *_worst(results), floors, failed is not None, culprit)
    centred = [(y.centred_cosine, f"{y.name}{y.part}") for y in results if y.centred_cosine is not None]
    cosine, part = min(centred, default=(None, ""))
    yield step._replace(centred_cosine=cosine, part=part, centred_floor=wanted.centred_cosine)
    yield Step("device", "reference", on_device, *_worst(on_device), None, bool(wrong), wrong[0] if wrong else None)


def micro_step(content: bytes, name: str, graph: Graph, arrays: Sequence[np.ndarray]) -> Step:
    """TFLite-Micro's run of a file against the program's integers."""
    layers = list(micro_layers(content, name, graph, arrays))
    culprit = next((layer.name for layer in layers if layer.sqnr_db < math.inf), None)
    return Step("tflite-micro", "reference", layers, *_worst(layers), None, culprit is not None, culprit)


def _quantised_layers(program: StageRun, stored: Tensors) -> Iterator[Similarity]:
    for name, x in graph_tensors(program.stage.graph).items():
        if (truth := program.truth.get(name)) is not None:
            values = reference.dequantise(stored[name], x.type) if truth.dtype.kind == "f" else stored[name]
            yield similarity(layer_of(program.nodes[name]).name, truth, values)


def _device_layers(program: StageRun, expected: Tensors, faults: list[str]) -> Iterator[Similarity]:
    """Copies that lowering added are left out, unless they are at fault."""
    for op in program.stage.graph.ops:
        y = op.outputs[-1]
        name = layer_of(program.nodes[y.name]).name if y.name in program.nodes and op.name not in faults else op.name
        if op.name in faults or y.name in program.nodes or not isinstance(op, ops.Movement):
            yield similarity(name, *(reference.dequantise(side[y.name], y.type) for side in (expected, program.stored)))


def _float_step(stage: str, against: str, own: Values, before: Values, floors: Floors, by_outputs: bool = True) -> Step:
    """A pass may change values that cannot reach an output, such as masked ones. An importer may change none."""
    layers, outputs = _alike(before.tensors, own.tensors, own.layers), _alike(before.outputs, own.outputs, {})
    judged = outputs if by_outputs else [*layers, *outputs]
    culprit = _first_below([*layers, *outputs], floors) if _first_below(judged, floors) is not None else None
    return Step(stage, against, layers, *_worst(judged), floors, culprit is not None, culprit)


def _alike(expected: Tensors, got: Tensors, layers: Mapping[str, str]) -> list[Similarity]:
    return [similarity(layers.get(name, name), expected[name], y) for name, y in got.items() if name in expected]


def _worst(found: list[Similarity]) -> Floors:
    return min((x.cosine for x in found), default=1.0), min((x.euclidean for x in found), default=1.0)


def _is_below(found: Similarity, floors: Floors) -> bool:
    return found.cosine < floors[0] or found.euclidean < floors[1]


def _first_below(found: list[Similarity], floors: Floors) -> str | None:
    return next((each.name for each in found if _is_below(each, floors)), None)


def _is_float(op: ops.Op) -> bool:
    return any(x.dtype.is_float for x in op.inputs)


def _float_faults(program: StageRun) -> Iterator[str]:
    """Float ops that differ from the reference, on the device's own inputs, by more than the order of sums explains."""
    for op in filter(_is_float, program.stage.graph.ops):
        expected = reference.run_op(op, [program.stored[x.name] if x.data is None else x.data for x in op.inputs])
        for y, want in zip(op.outputs, expected, strict=True):
            found = difference(y.name, want, program.stored[y.name])
            if found.wrong if y.dtype.is_float else found.max_error > 1:
                yield op.name
