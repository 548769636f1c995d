"""From the float op graph to one in its final precisions, in five passes."""

from dataclasses import replace
from typing import NamedTuple

from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.formats.text import graph_text, name_text, type_text
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.precisions import PRECISIONS, storages
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType
from torch_tpu.quant.materialise import Materialiser
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.tflite.legalise import legalise
from torch_tpu.quant.types.constraints import Constraints
from torch_tpu.quant.types.convert import convert
from torch_tpu.quant.types.ranges import Ranges
from torch_tpu.quant.types.solve import solve
from torch_tpu.quant.weights.cache import WeightCache

_ON_EVERY_TARGET = {DType.U8, DType.I8, DType.F32}  # pixels and masks, the least weights, and what ports pass


class Quantised(NamedTuple):
    """The tensors of `graph` keep the float graph's names. `gaps` are the ops that need calibration."""

    graph: Graph
    gaps: tuple[ops.Op, ...]
    trained: bool


def quantise(
    source: FloatGraph,
    policy: Policy,
    cache: WeightCache | None = None,
    integer_outputs: bool = False,
    integer_inputs: bool = False,
) -> Quantised:
    cache = cache or WeightCache()
    ranges = Ranges(source, policy)
    constraints = Constraints(ranges, integer_outputs, integer_inputs)
    solution = solve(constraints, cache)
    typed = convert(source, solution, cache)
    materialiser = Materialiser(typed, policy, cache)
    if policy.target.arithmetic == "tflite":
        graph = legalise(typed.graph, policy.target, materialiser.weight, typed.nudges)
    else:
        graph = materialiser.graph(typed.graph)
    _check_against(graph, policy.target)
    inputs = _as_integers(graph.inputs, graph.arguments * integer_inputs)
    outputs = _as_integers(graph.outputs, graph.results * integer_outputs)
    return Quantised(replace(graph, inputs=inputs, outputs=outputs), constraints.gaps(), source.trained)


def pass_texts(source: FloatGraph, policy: Policy) -> dict[str, str]:
    """What each of the first four passes gives, a line for each tensor. The fifth gives the op graph."""
    constraints = Constraints(ranges := Ranges(source, policy))
    solution = solve(constraints)
    lines = {
        "ranges": {x: ranges.describe(x) for x in solution.written if x.dtype.is_float},
        "constraints": {op.output: constraints.describe(op) for op in source.ops},
        "solution": {x: type_text(replace(x, type=grid.type)) for x, grid in solution.written.items()},
    }
    texts = {
        name: "".join(f"{name_text(x.name)}: {text}\n" for x, text in found.items()) for name, found in lines.items()
    }
    return {**texts, "converted": graph_text(convert(source, solution, WeightCache()).graph)}


def _check_against(graph: Graph, target: Target) -> None:
    """What the passes chose obeys the target, but a trained quantiser may ask for more than it has."""
    lacking = storages(PRECISIONS) - storages(target.precisions) - _ON_EVERY_TARGET
    for op in graph.walk():
        if held := lacking.intersection(x.dtype for x in (*op.inputs, *op.outputs, op.matrix or op.output)):
            needed = next(name for name in PRECISIONS if held & storages([name]))
            raise TpuError(
                f"{op.place} needs {needed}, and the target {target.name!r} has only {', '.join(target.precisions)}. "
                f"Train its quantisers with fewer bits, or add {needed} to the target's precisions."
            )


def _as_integers(ports: tuple[Port, ...], chosen: tuple[Port, ...]) -> tuple[Port, ...]:
    """The ports, of which the `chosen` floats now pass their stored integers."""
    for port in chosen:
        if port.tensor.dtype.is_float:
            raise TpuError(
                f"{port.name} is held in float, so it has no integers. "
                "Calibrate the model, and use an integer precision."
            )
    return tuple(replace(p, dtype=p.tensor.dtype.numpy.name) if p.is_float and p in chosen else p for p in ports)
