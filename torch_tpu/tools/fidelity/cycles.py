"""Estimates of cycles that need no plan, for choosing among precisions."""

from collections.abc import Iterator

from torch_tpu.ir import cost, ops
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Target


def op_cycles(op: ops.Op, target: Target, width: int = 1) -> float:
    """The longer of the compute, on inputs `width` times as wide, and of the DMA of the parameters."""
    if isinstance(op, ops.Movement):
        return 0.0
    computing = cost.tile_cycles(cost.compute_rate(op, target), op.output.shape, target) * width
    return max(computing, parameter_layout(op).nbytes / target.memories[DDR].bytes_per_cycle)


def layer_cycles(graph: Graph, target: Target) -> Iterator[tuple[str, float]]:
    for op in graph.ops:
        if isinstance(op, Scan):
            yield op.name, op.steps * sum(count for _, count in layer_cycles(op.body, target))
        else:
            yield op.name, op_cycles(op, target)
