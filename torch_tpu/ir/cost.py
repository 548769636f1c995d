"""The cost model: what one command takes, and the least that a graph can take. Pure functions of the target."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_tpu.ir.commands import DDR, Command, Compute, Dma, GatherRows, ScatterRows, Transfer, View
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.ops import Conv, Gather, MatMul, Norm, Op, Scatter, Softmax, Strided
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Shape, Tensor

VECTOR_SHARE = 8  # the vector unit has one eighth of the matrix unit's rate
ROW_PASSES = {Softmax: 8, Norm: 4}


class Rate(NamedTuple):
    """Each output element takes `work` units, of which the chip does `per_cycle`. Channels round up to `block`."""

    work: int
    per_cycle: int
    block: int


def compute_rate(op: Op, target: Target) -> Rate:
    """A product costs its factors' widths in bytes, multiplied; any other step costs its widest operand's."""
    if isinstance(op, MatMul) or (isinstance(op, Conv) and not op.depthwise):
        return Rate(op.depth * _product_width(op), target.macs_per_cycle, target.lanes)
    width = max(x.dtype.itemsize for x in (*op.inputs, op.output))
    steps = ROW_PASSES.get(type(op), max(op.depth, len(op.inputs)))
    return Rate(steps * width, max(target.macs_per_cycle // VECTOR_SHARE, 1), 1)


def tile_cycles(rate: Rate, shape: Shape, target: Target) -> int:
    """The cycles of one `Compute` whose output has `shape`."""
    elements = math.prod(shape[:-1]) * -(-shape[-1] // rate.block) * rate.block
    return target.command_cycles + -(-elements * rate.work // rate.per_cycle)


def engine_count(target: Target) -> int:
    return len(target.memories) + 1


def engine(command: Command, target: Target) -> int:
    """A memory's index for its DMA engine, or `len(target.memories)` for compute, which also takes `Repeat`."""
    return _paced_by(command) if isinstance(command, Transfer) and not target.in_place else len(target.memories)


def command_cycles(command: Command, ops: Sequence[Op], target: Target) -> int:
    """How long one run of the command holds its engine. `Repeat` itself is free."""
    if isinstance(command, Compute):
        return tile_cycles(compute_rate(ops[command.op], target), command.output.shape, target)
    if isinstance(command, Transfer):
        memory = _paced_by(command)
        return target.command_cycles + math.ceil(
            _bytes_through(command, memory) / target.memories[memory].bytes_per_cycle
        )
    return 0


def ddr_bytes(command: Command) -> int:
    """The bytes that one run of the command reads from DDR, and writes to it."""
    return _bytes_through(command, DDR) if isinstance(command, Transfer) else 0


def graph_macs(graph: Graph) -> int:
    return sum(op.macs for op in graph.ops)


def roofline_cycles(graph: Graph, target: Target) -> int:
    """The larger of the graph's products at the peak rate of their precision, and `compulsory_bytes` at DDR's rate."""
    moving = math.ceil(compulsory_bytes(graph) / target.memories[DDR].bytes_per_cycle)
    return max(-(-_product_work(graph) // target.macs_per_cycle), moving)


def compulsory_bytes(graph: Graph) -> int:
    """What must cross DDR's edge once: parameters, the inputs and constants that are read, and computed outputs.

    Of a scatter's result only the update need be written.
    """
    given = {port.tensor for port in graph.inputs}
    read: dict[Tensor, int] = {}
    total = 0
    for op in graph.walk():
        total += 0 if isinstance(op, Scan) else parameter_layout(op).nbytes
        for x in op.inputs:
            if x in given or x.data is not None:
                picks = isinstance(op, Gather | Strided) and x is op.inputs[0]
                read[x] = max(read.get(x, 0), min(x.nbytes, op.output.nbytes) if picks else x.nbytes)
    written = {port.tensor for port in graph.outputs if port.tensor.data is None} - given
    updates = {op.output: op.inputs[2] for op in graph.ops if isinstance(op, Scatter)}
    return total + sum(read.values()) + sum(updates.get(y, y).nbytes for y in written)


def _product_width(op: Conv | MatMul) -> int:
    other = op.weight if isinstance(op, Conv) else op.inputs[1]
    return op.inputs[0].dtype.itemsize * other.dtype.itemsize


def _product_work(graph: Graph) -> int:
    work = sum(op.macs * _product_width(op) for op in graph.ops if isinstance(op, Conv | MatMul))
    return work + sum(op.steps * _product_work(op.body) for op in graph.ops if isinstance(op, Scan))


def _paced_by(command: Transfer) -> int:
    """The memory whose DMA engine makes the transfer."""
    if isinstance(command, Dma):
        return min(command.source.memory, command.target.memory)
    return command.table.memory if isinstance(command, GatherRows) else command.target.memory


def _bytes_through(command: Transfer, memory: int) -> int:
    """A copy inside one memory passes its port twice."""
    source, *lists, target = views_of(command)
    moved = _nbytes(source if isinstance(command, ScatterRows) else target)
    indices = sum(_nbytes(view) for view in lists if view.memory == memory)
    return moved * ((source.memory == memory) + (target.memory == memory)) + indices


def _nbytes(view: View) -> int:
    return math.prod(view.shape) * view.itemsize
