"""The device's instruction set.

There is one compute engine, and one DMA engine for each memory. Each engine runs its own commands in list order. A
command starts once the commands in its `waits`, which are earlier indices in the list, have finished. Running the list
from top to bottom is always one valid order. On a target with one memory, the compute engine makes the copies too.
"""

from typing import NamedTuple

from torch_tpu.ir import ops
from torch_tpu.ir.ops.tflite import Logistic, StagedSum
from torch_tpu.ir.tensors import Shape

DDR = 0  # the index in `Target.memories`; local memory is the last
ELEMENTWISE = (
    *(ops.WeightedSum, StagedSum, ops.Mul, ops.Div, ops.Pairwise, ops.Select),
    *(ops.Formula, ops.Lookup, Logistic, ops.Convert),
)


class View(NamedTuple):
    """Element i is at byte offset + Σ i × strides, plus `step` for each finished round of the enclosing `Repeat`.

    Strides are in bytes and not negative. Offsets, strides and steps are multiples of `itemsize`. Only DMA views step.
    """

    memory: int
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int
    step: int = 0


class Dma(NamedTuple):
    """Copies between views of one shape that do not overlap, in one memory or in neighbouring ones."""

    source: View
    target: View
    op: int  # the op that it serves, for profiles
    waits: tuple[int, ...] = ()


class GatherRows(NamedTuple):
    """target[..., :] = table[indices[...], :], on the DMA engine of the table's memory."""

    table: View
    indices: View
    target: View
    op: int
    waits: tuple[int, ...] = ()


class ScatterRows(NamedTuple):
    """target[positions[j], ...] = source[j, ...] for each j in order, on the DMA engine of the target's memory.

    If any position is outside the target's first axis, it writes nothing and the run stops.
    """

    source: View
    positions: View
    target: View
    op: int
    waits: tuple[int, ...] = ()


class Compute(NamedTuple):
    """Computes the tile of `Executable.ops[op]` that starts at `origin` and has the shape of `output`.

    Input i holds exactly `op.window(i, tile)`. Views are local, and their last axis is contiguous; nothing outside them
    is touched. The output overlaps no input, except that an op in ELEMENTWISE may write over one with the very same
    view. `parameters` is the local address, 16-byte aligned, of the tile's blocks in `packing.ParameterLayout.span`.
    """

    op: int
    origin: tuple[int, ...]
    inputs: tuple[View, ...]
    output: View
    parameters: int = 0
    waits: tuple[int, ...] = ()


class Repeat(NamedTuple):
    """Runs the next `length` commands `rounds` times. It does not nest.

    Every engine drains before the first round and after each, so no wait needs to cross into or out of the loop.
    `count_at` views one I32. If given, its value at the start, cut to [0, rounds], is the number of rounds.
    Such loops that serve one op are alternatives, of which figures count the last.
    """

    rounds: int
    length: int
    op: int
    count_at: View | None = None


Transfer = Dma | GatherRows | ScatterRows
Command = Transfer | Compute | Repeat
