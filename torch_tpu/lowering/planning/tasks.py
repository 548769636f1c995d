"""What the planner schedules: tiled arithmetic, copies, gathers, scatters, and the two ends of a loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.commands import ELEMENTWISE
from torch_tpu.ir.executable import Constant
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.packing import ParameterLayout, parameter_layout
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.lowering.planning.regions import Buffer, Region, Room

_BYTES = TensorType.plain(DType.U8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice(ops.Op):
    """Lists of ops that each make its output. The first input has an I32 for each: 1 for the one to run, else 0.

    It exists only while planning, and the dearest case is the last.
    """

    cases: tuple[tuple[ops.Op, ...], ...]


UNTILED = ops.Movement | Scan | Choice  # ops that are no work for the compute engine


class Operand(NamedTuple):
    tensor: Tensor
    reach: tuple[Reach, ...]


@dataclass(frozen=True, eq=False)
class Work:
    """An op for the compute engine. Its `parameters`, a tensor of [blocks, bytes], are tiled as its last operand."""

    index: int
    op: ops.Op
    operands: tuple[Operand, ...]
    layout: ParameterLayout
    parameters: Tensor | None

    @staticmethod
    def of(op: ops.Op, index: int = 0) -> "Work":
        operands = [Operand(x, op.reach(i)) for i, x in enumerate(op.inputs)]
        if isinstance(op, ops.MatMul) and op.inputs[0] is op.inputs[1]:  # the two sides need tiles of their own
            x = op.inputs[0]
            operands[1] = Operand(Tensor(x.name, x.shape, x.type), operands[1].reach)
        layout, parameters = parameter_layout(op), None
        if layout.nbytes:
            parameters = Tensor(f"{op.name}.parameters", (layout.blocks, layout.block_bytes), _BYTES)
            operands.append(Operand(parameters, (Reach(layout.axis, group=layout.block), WHOLE)))
        return Work(index, op, tuple(operands), layout, parameters)

    @property
    def output(self) -> Tensor:
        return self.op.outputs[0]

    @cached_property
    def nbytes(self) -> int:
        return self.output.nbytes + sum(x.nbytes for x, _ in self.operands)

    def may_overwrite(self, x: Tensor) -> bool:
        y = self.output
        fits = x.shape == y.shape and x.dtype.itemsize == y.dtype.itemsize
        return isinstance(self.op, ELEMENTWISE) and fits and x is not self.parameters

    @cached_property
    def crops(self) -> bool:
        """Whether the whole output leaves an end of some input unread."""
        return any(self.op.window(index, self.output.box) != x.box for index, x in enumerate(self.op.inputs))

    def smallest_tile(self) -> list[int]:
        shape = self.output.shape
        tile = [1] * len(shape)
        if self.layout.axis is not None:
            tile[self.layout.axis] = min(self.layout.block, shape[self.layout.axis])
        for axis in self.op.whole_axes:
            tile[axis] = shape[axis]
        return tile

    def need(self, room: Room, channels: int = 1) -> int:
        """The local bytes that are enough for the smallest tile, or for one of at least `channels`."""
        tile = self.smallest_tile()
        tile[-1] = max(tile[-1], min(channels, self.output.shape[-1]))
        total = room.aligned(math.prod(tile) * self.output.dtype.itemsize)
        for x, reaches in dict(self.operands).items():
            extents = (_widest(reach, tile, size) for reach, size in zip(reaches, x.shape, strict=True))
            total += room.aligned(math.prod(extents) * x.dtype.itemsize)
        return total


def _widest(reach: Reach, tile: list[int], size: int) -> int:
    if reach.axis is None:
        return size
    count = tile[reach.axis]
    if reach.table is not None:
        return int(np.ptp(reach.table, axis=1).max()) + 1 if count == 1 else size
    straddles = bool(count % reach.group and reach.group % count)
    return min(size, ((count - 1) // reach.group + straddles) * reach.stride + reach.extent)


class Copy(NamedTuple):
    op: int
    source: Region
    target: Region


class Pick(NamedTuple):
    op: int
    table: Region
    indices: Region
    target: Region


class Put(NamedTuple):
    """The scattered axis is the first of `source` and of `target`."""

    op: int
    source: Region
    positions: Region
    target: Region


class Loop(NamedTuple):
    op: int
    rounds: int
    count_at: Region | None = None


class LoopEnd(NamedTuple):
    op: int


Transfer = Copy | Pick | Put
Task = Work | Transfer | Loop | LoopEnd


@dataclass(frozen=True, eq=False)
class Job:
    """A graph as a flat list of tasks. Every tensor has a home, though one that never leaves its group does not use it.

    `image` is the buffer of all constants. `pinned` buffers are always local, and `lasting` ones outlive the run.
    `states` has the place of each state.
    """

    ops: tuple[ops.Op, ...]
    tasks: tuple[Task, ...]
    homes: dict[Tensor, Region]
    constants: tuple[Constant, ...]
    image: Buffer
    inputs: tuple[Buffer, ...]
    lasting: tuple[Buffer, ...]
    pinned: tuple[Buffer, ...]
    states: tuple[Region, ...]


def regions_of(task: Task, homes: dict[Tensor, Region]) -> list[Region]:
    """What the task reads, and last what it writes."""
    if isinstance(task, Work):
        return [*(homes[x] for x, _ in task.operands), homes[task.output]]
    if isinstance(task, Loop) and task.count_at:
        return [task.count_at]
    return list(task[1:]) if isinstance(task, Transfer) else []


def loops_of(tasks: Sequence[Task]) -> list[tuple[int, int]]:
    """The first and last task of each loop."""
    edges = [index for index, task in enumerate(tasks) if isinstance(task, Loop | LoopEnd)]
    return list(zip(edges[::2], edges[1::2], strict=True))


def task_lives(job: Job) -> dict[Buffer, list[int]]:
    """The first and last task of each buffer."""
    lives = {buffer: [-1, -1] for buffer in job.inputs}
    for index, task in enumerate(job.tasks):
        for region in regions_of(task, job.homes):
            lives.setdefault(region.buffer, [index, index])[1] = index
    for buffer in job.lasting:
        lives.setdefault(buffer, [-1, -1])[1] = len(job.tasks)
    lives[job.image] = [len(job.tasks) + 1] * 2  # outside the arena, and never dead
    stretch_over_loops(lives, loops_of(job.tasks))
    return lives


def stretch_over_loops(lives: dict[Buffer, list[int]], loops: list[tuple[int, int]]) -> None:
    """A buffer that is alive on both sides of a loop's edge is alive in every round."""
    if not loops:
        return
    inside = {time: loop for loop in loops for time in range(loop[0], loop[1] + 1)}
    for life in lives.values():
        first, last = inside.get(life[0]), inside.get(life[1])
        if first != last:
            life[:] = first[0] if first else life[0], last[1] if last else life[1]
