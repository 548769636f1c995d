"""The ways to run each task, with the RAM that each needs, and the cheapest sequence of them within a budget.

A band is some rows of a tensor's outermost axis. Ops that run band by band pass each other only a few rows, and the
last can write over the rows that the first has finished with.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch_tpu.ir.cost import compute_rate
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Shape, Tensor
from torch_tpu.lowering.planning.estimate import Doubling
from torch_tpu.lowering.planning.regions import Buffer, Room
from torch_tpu.lowering.planning.schedule import Estimate, Group, Schedule, Stage
from torch_tpu.lowering.planning.tasks import Job, Work, task_lives
from torch_tpu.lowering.planning.tiles import Footprint, Grid, Tiling, Tracks

MAX_GROUP = 6  # ops
BAND_COUNTS = (3, 8, 24, 64)
COMMAND_WORK = 2000  # products that one more command is worth, in time and in code


class Option(NamedTuple):
    """Runs tasks `first` to `last` in `need` bytes. `heir` is a dying buffer, and the new one that takes its place."""

    first: int
    last: int
    stage: Stage
    need: int
    cost: float
    heir: tuple[Buffer, Buffer] | None = None


class Bands:
    def __init__(self, job: Job, target: Target, room: Room) -> None:
        self._job, self._target, self._room = job, target, room
        self._lives = task_lives(job)
        self._grids: dict[tuple[Shape, Tiling], Grid] = {}
        self._born, dying = [0] * (len(job.tasks) + 2), [0] * (len(job.tasks) + 2)
        for buffer, (first, last) in self._lives.items():
            if buffer is not job.image and last >= 0:
                self._born[max(first, 0)] += room.aligned(buffer.nbytes)
                dying[last + 1] += room.aligned(buffer.nbytes)
        self._alive = list(itertools.accumulate(map(int.__sub__, self._born, dying)))
        self._whole = [self._at_once(index) for index in range(len(job.tasks))]
        self._banded = functools.cache(lambda last, count: list(self._in_bands(last, count)))

    def cheapest(self, budget: int, fewest: int = 0) -> list[Option] | None:
        """An option for each task, or None if one cannot run in `budget` bytes. Any bands number at least `fewest`."""
        best: dict[int, tuple[float, Option | None]] = {-1: (0.0, None)}
        for last, whole in enumerate(self._whole):
            recent = range(max(last + 1 - MAX_GROUP, 0), last + 1)
            if not any(first - 1 in best for first in recent):
                return None
            tight = any(self._whole[index].need > budget for index in recent)
            counts = [count for count in BAND_COUNTS if tight and count >= fewest]
            for option in itertools.chain([whole], *(self._banded(last, count) for count in counts)):
                if option.need <= budget and option.first - 1 in best:
                    cost = best[option.first - 1][0] + option.cost
                    if last not in best or cost < best[last][0]:
                        best[last] = cost, option
        chosen, last = [], len(self._whole) - 1
        if last not in best:
            return None
        while step := best[last][1]:
            chosen.append(step)
            last = step.first - 1
        return chosen[::-1]

    def _at_once(self, index: int) -> Option:
        task, homes, need = self._job.tasks[index], self._job.homes, self._alive[index]
        if not isinstance(task, Work):
            return Option(index, index, task, need, COMMAND_WORK)
        shape, tensors = task.output.shape, {*(x for x, _ in task.operands), task.output}
        group = Group((task,), (True,), Tiling(shape, tuple(range(len(shape)))), Doubling.NONE, False)
        need += sum(self._room.aligned(x.nbytes) for x in tensors if not homes[x].suits_compute(x))
        cost = COMMAND_WORK + task.output.size * compute_rate(task.op, self._target).work
        for x in () if homes[task.output].buffer in self._job.lasting else task.op.inputs:  # a port keeps its buffer
            if task.may_overwrite(x) and self._may_overlap(x, task.output, list(tensors), index, index):
                heir = homes[x].buffer, homes[task.output].buffer
                return Option(index, index, group, need - self._room.aligned(x.nbytes), cost, heir)
        return Option(index, index, group, need, cost)

    def _in_bands(self, last: int, count: int) -> Iterator[Option]:
        works = self._chain(last)
        shape = works[-1].output.shape if works else ()
        axis = _outermost(shape)
        if axis >= len(shape) - 1 or axis in works[-1].op.whole_axes:
            return
        order = (*range(axis), *range(axis + 1, len(shape)), axis)
        tiling = Tiling((*shape[:axis], -(-shape[axis] // count), *shape[axis + 1 :]), order, keep=True)
        for length in range(1, len(works) + 1):
            group = Group(tuple(works[-length:]), (*[False] * (length - 1), True), tiling, Doubling.NONE, False)
            yield self._option(group, last)

    def _option(self, group: Group, last: int) -> Option:
        grid, footprint = group.geometry(self._grids)
        first, homes, aligned = last + 1 - len(group.works), self._job.homes, self._room.aligned
        y, inputs = group.works[-1].output, footprint.inputs()
        inner = {x: tracks for x, tracks in footprint.made.items() if x is not y}
        need = self._alive[first] + sum(self._born[first + 1 : last + 1]) - sum(aligned(x.nbytes) for x in inner)
        edges = inputs | {y: footprint.made[y]}
        slots = [(x, tracks) for x, tracks in edges.items() if not homes[x].suits_compute(x)]
        slots += [(x, tracks) for x, tracks in inner.items() if x not in footprint.hosts]
        need += sum(aligned(_held_bytes(x, tracks)) for x, tracks in slots)
        sharing = [x for x in inputs if self._may_overlap(x, y, list(edges), first, last)]
        need -= max((self._overlap(x, y, footprint) for x in sharing), default=0)
        cost = float(grid.steps[0]) * len(group.works) * COMMAND_WORK
        for work in group.works:
            sizes = zip(work.output.shape, footprint.made[work.output], strict=True)
            elements = math.prod(float(track.made[0]) if track else size for size, track in sizes)
            cost += elements * compute_rate(work.op, self._target).work
        return Option(first, last, group, need, cost)

    def _chain(self, last: int) -> list[Work]:
        """The ops that could run in bands with the one at `last`: nothing outside reads the others' outputs."""
        homes = self._job.homes
        works: list[Work] = []
        for index in range(last, max(last - MAX_GROUP, -1), -1):
            task = self._job.tasks[index]
            if not isinstance(task, Work):
                break
            home = homes[task.output]
            read = {x for work in works for x, _ in work.operands if homes[x].buffer is home.buffer}
            born, dies = self._lives[home.buffer]
            if works and not (read == {task.output} and home.fills_buffer and born == index and dies <= last):
                break
            works.insert(0, task)
        return works

    def _may_overlap(self, x: Tensor, y: Tensor, edges: list[Tensor], first: int, last: int) -> bool:
        """Whether x dies, and y is born, in these tasks, which touch neither buffer under another name."""
        homes = self._job.homes
        old, new = homes[x], homes[y]
        return (
            old.buffer is not self._job.image
            and all(home.fills_buffer and home.shape == tensor.shape for home, tensor in ((old, x), (new, y)))
            and self._lives[old.buffer][1] <= last
            and self._lives[new.buffer][0] >= first
            and sum(homes[other].buffer in (old.buffer, new.buffer) for other in edges) == 2
        )

    def _overlap(self, x: Tensor, y: Tensor, footprint: Footprint) -> int:
        """The bytes that y can share with x, if it starts just far enough below never to catch up with the reading."""
        read, written = footprint.wanted[x][_outermost(x.shape)], footprint.made[y][_outermost(y.shape)]
        if not read or not written or read.cuts is not written.cuts:
            return 0
        old_row, new_row = (tensor.nbytes // tensor.shape[_outermost(tensor.shape)] for tensor in (x, y))
        lead = self._room.aligned(int((written.high * new_row - read.low * old_row).max()))
        return max(min(y.nbytes - lead, x.nbytes), 0)


def schedule_of(job: Job, options: list[Option]) -> Schedule:
    stages, lasts = tuple(option.stage for option in options), tuple(option.last for option in options)
    whole = Schedule(stages, lasts, job.homes, {}, Estimate(0.0, 0.0))
    return whole.merged([option.heir for option in options if option.heir])


def _outermost(shape: Shape) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1), max(len(shape) - 1, 0))


def _held_bytes(x: Tensor, tracks: Tracks) -> int:
    widest = (int(track.widest[0]) if track else size for track, size in zip(tracks, x.shape, strict=True))
    return math.prod(widest) * x.dtype.itemsize
