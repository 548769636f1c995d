"""What each layer of one call costs, in the error of the model's output and in cycles."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from torch_tpu.backend.session import Call
from torch_tpu.diagnostics.blame import error_power
from torch_tpu.ir import ops
from torch_tpu.tools.comparison import comparison_of
from torch_tpu.tools.fidelity.cycles import layer_cycles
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
        for name, count in layer_cycles(stage.graph, stage.settings.policy.target):
            cycles[name] += count
    return {
        y.name: Measured(
            errors[y.name], None if y.kind == "input" else cycles[y.name], y.neighbours, y.name in weighted
        )
        for y in layers
    }
