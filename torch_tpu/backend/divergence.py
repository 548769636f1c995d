"""Holds each stage of the road to the stage before it, so that a wrong number has one owner."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch_tpu.backend.comparison import StageRun, parity_floors
from torch_tpu.backend.stages import Stages, Values, reference_values
from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.dumps import Tensors, difference
from torch_tpu.diagnostics.similarity import Similarity, similarity
from torch_tpu.ir import ops

Floors = tuple[float, float]  # the least cosine and euclidean similarity
_FLOAT_FLOORS = (0.9999, 0.999)
_ROUNDED_FLOORS = (0.9, 0.5)  # where a stage rounds, one flipped tie spreads through all later layers


class Step(NamedTuple):
    """How like the stage `against` a stage is. If it `diverges`, `culprit` is the first layer that does."""

    stage: str
    against: str
    layers: list[Similarity]
    outputs: list[Similarity]
    floors: Floors | None
    diverges: bool
    culprit: str | None


def steps(stages: Stages, with_onnx: bool, min_cosine: float | None, min_euclidean: float | None) -> Iterator[Step]:
    """The floors given are for quantisation, the one step that is meant to change numbers."""
    halves = any(x.dtype.is_floating_point and x.element_size() == 2 for x in stages.session.root.state_dict().values())  # type: ignore[union-attr]
    floors = _ROUNDED_FLOORS if stages.is_trained or halves else _FLOAT_FLOORS
    if with_onnx:
        yield _float_step("eager", "onnx", stages.eager, stages.onnx, floors)
    yield _float_step("traced", "eager", stages.traced._replace(tensors={}), stages.eager, floors)
    yield _float_step("folded", "traced", stages.folded, stages.traced, floors)
    call, outputs = stages.call
    cosine, euclidean = parity_floors(stages.session, call)
    floors = cosine if min_cosine is None else min_cosine, euclidean if min_euclidean is None else min_euclidean
    quantised: list[Similarity] = []
    on_device: list[Similarity] = []
    wrong: list[str] = []
    for program in stages.programs:
        faults = [*program.mismatches, *_float_faults(program)]
        is_same = not faults and not any(map(_is_float, program.stage.graph.walk()))
        expected = program.stored if is_same else reference_values(program)
        for op in program.stage.graph.ops:
            y = op.outputs[-1]
            want, got = (reference.dequantise(side[y.name], y.type) for side in (expected, program.stored))
            on_device.append(similarity(op.name, want, got))
            if (truth := program.truth.get(y.name)) is not None and not isinstance(op, ops.Reshape | ops.Strided):
                quantised.append(similarity(op.name, truth, want if truth.dtype.kind == "f" else expected[y.name]))
        order = {op.name: index for index, op in enumerate(program.stage.graph.ops)}
        wrong += sorted(faults, key=lambda name: order.get(name, len(order)))
    # The model's outputs come from the device, so they speak for the reference only if the two agree.
    results = quantised[-1:] if wrong else _alike(stages.eager.outputs, outputs, {})
    diverges = any(_is_below(y, floors) for y in results)
    culprit = _first_below([*quantised, *results], floors) if diverges else None
    yield Step("reference", "folded", quantised, [] if wrong else results, floors, diverges, culprit)
    yield Step("device", "reference", on_device, [], None, bool(wrong), wrong[0] if wrong else None)


def _float_step(stage: str, against: str, own: Values, before: Values, floors: Floors) -> Step:
    layers, outputs = _alike(before.tensors, own.tensors, own.layers), _alike(before.outputs, own.outputs, {})
    culprit = _first_below([*layers, *outputs], floors)
    return Step(stage, against, layers, outputs, floors, culprit is not None, culprit)


def _alike(expected: Tensors, got: Tensors, layers: Mapping[str, str]) -> list[Similarity]:
    return [similarity(layers.get(name, name), expected[name], y) for name, y in got.items() if name in expected]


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
