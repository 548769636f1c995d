"""What each layer of one call costs, in the error of the model's output and in cycles."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch_tpu.backend.session import Call
from torch_tpu.diagnostics.blame import error_power
from torch_tpu.ir import cost, ops
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Target
from torch_tpu.tools.comparison import comparison_of
from torch_tpu.tools.inspection import device_stages


class Measured(NamedTuple):
    """`error` is a power, relative to the output's. An input of the model has no `cycles`."""

    error: float
    cycles: float | None
    readers: tuple[str, ...]
    has_weights: bool


def measure_layers(call: Call) -> dict[str, Measured]:
    """By name. A layer whose error was not followed to the outputs is taken to pass it on as the median layer does."""
    layers = comparison_of(call, [], checked=False).layers
    followed = (y for y in layers if y.effect_db is not None and error_power(y.added_db))
    gain = statistics.median([error_power(y.effect_db) / error_power(y.added_db) for y in followed] or [1.0])
    errors, cycles, weighted = defaultdict[str, float](float), defaultdict[str, float](float), set()
    for y in layers:
        errors[y.name] += gain * error_power(y.added_db) if y.effect_db is None else error_power(y.effect_db)
    for stage in device_stages(call):
        weighted |= {op.name for op in stage.graph.walk() if isinstance(op, ops.Conv)}
        for name, count in _cycles(stage.graph, stage.settings.policy.target):
            cycles[name] += count
    return {
        y.name: Measured(
            errors[y.name], None if y.kind == "input" else cycles[y.name], y.neighbours, y.name in weighted
        )
        for y in layers
    }


def _cycles(graph: Graph, target: Target) -> Iterator[tuple[str, float]]:
    """An estimate that needs no plan: the longer of each layer's compute and the DMA of its parameters."""
    for op in graph.ops:
        if isinstance(op, Scan):
            yield op.name, op.steps * sum(count for _, count in _cycles(op.body, target))
        elif not isinstance(op, ops.Movement):
            computing = cost.tile_cycles(cost.compute_rate(op, target), op.output.shape, target)
            yield op.name, max(computing, parameter_layout(op).nbytes / target.memories[DDR].bytes_per_cycle)
