"""The stages that could end at a task, each able to price itself for any choice of local buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.cost import compute_rate
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.candidates import Family
from torch_tpu.lowering.planning.estimate import Estimator, Price, Prices, Term
from torch_tpu.lowering.planning.middle_memory import Middle
from torch_tpu.lowering.planning.regions import Buffer
from torch_tpu.lowering.planning.schedule import Group, Stage
from torch_tpu.lowering.planning.tasks import Job, Loop, LoopEnd, Put, Transfer, Work
from torch_tpu.lowering.planning.tiles import Footprint, Grid, Tracks

MAX_GROUP = 12  # ops
SMALL = 8  # a tensor below this fraction of local memory can stay there whole, so no group needs to grow past it

Local = frozenset[Buffer]
Heir = tuple[Buffer, Buffer]  # a dying buffer, and a new one that may take its place


class Edge(NamedTuple):
    """What a tensor that enters or leaves a group adds, if its buffer is local and if it is not."""

    buffer: Buffer
    near: Term | None
    far: Term | None


@dataclass(eq=False)
class GroupMove:
    """It is the first to write the buffers in `born`. `evicted` is the slot that a guest needs if `heir` is local."""

    first: int
    born: tuple[Buffer, ...]
    heir: Heir | None
    works: tuple[Work, ...]
    escaping: tuple[bool, ...]
    estimator: Estimator
    terms: tuple[Term, ...]
    edges: list[Edge]
    evicted: Term | None

    def offer(self, local: Local, budget: int, in_place: bool) -> tuple[Price, Stage] | None:
        extra = [near if buffer in local else far for buffer, near, far in self.edges]
        choice = self.estimator.best((*self.terms, *filter(None, [*extra, self.evicted if in_place else None])), budget)
        return choice and (choice.price, Group(self.works, self.escaping, choice.tiling, choice.doubling, in_place))


@dataclass(eq=False)
class TransferMove:
    first: int
    born: tuple[Buffer, ...]
    task: Transfer | Loop | LoopEnd
    moves: "Moves"
    heir: None = field(default=None, init=False)

    def offer(self, local: Local, budget: int, in_place: bool) -> tuple[Price, Stage] | None:
        task, prices = self.task, self.moves.prices
        if isinstance(task, Loop | LoopEnd):
            return Price(commands=1), task
        ends = (task[1].buffer, task.target.buffer)
        source, target = (prices.room.local if end in local else self.moves.memory(end) for end in ends)
        return prices.copy((task.source if isinstance(task, Put) else task.target).nbytes, source, target), task


class Moves:
    """`lives` holds each buffer's first and last task."""

    def __init__(self, job: Job, prices: Prices, lives: dict[Buffer, list[int]], longest: int) -> None:
        self._job, self.prices, self._lives, self._longest = job, prices, lives, longest
        self._room, self._middle, self._pinned = prices.room, Middle(prices.target), frozenset(job.pinned)
        self._estimator = lru_cache(32)(lambda family: Estimator(Grid(family.shape, family.tilings()), prices))
        self.born: list[tuple[Buffer, ...]] = [() for _ in job.tasks]
        for buffer, (first, _) in lives.items():
            if 0 <= first < len(job.tasks):
                self.born[first] += (buffer,)

    def memory(self, buffer: Buffer) -> int:
        """Where a buffer is taken to lie, unless the search keeps it local."""
        return self._room.local if buffer in self._pinned else self._middle.likely_memory(buffer)

    def ending_at(self, last: int, most_slices: int = 0) -> Iterator[GroupMove | TransferMove]:
        """With `most_slices`, the op alone, cut that finely if need be."""
        task, homes, target = self._job.tasks[last], self._job.homes, self.prices.target
        if not isinstance(task, Work):
            yield TransferMove(last, self.born[last], task, self)
            return
        works = [task] if most_slices else self._longest_group(last)
        estimator = self._estimator(Family.of(works[::-1], target.lanes, self._room.capacity, most_slices))
        footprint = Footprint(estimator.grid, works[::-1])
        computes: list[Term] = []
        scratches: list[Term] = []
        outputs: dict[Tensor, Tracks] = {}
        users: dict[Tensor, list[int]] = {}  # the latest and the earliest op, counted back, to use a tensor's slot
        born: tuple[Buffer, ...] = ()
        escaping: tuple[bool, ...] = ()
        evicted, least = None, 0.0
        for count, work in enumerate(works):
            y = work.output
            escaping = (not count or self._lives[homes[y].buffer][1] > last, *escaping)
            footprint.add(work, escaping[0])
            tracks = footprint.made[y]
            computes.append(estimator.compute(y.shape, tracks, compute_rate(work.op, target)))
            for x in (footprint.hosts.get(y, y), *(x for x, _ in work.operands)):
                users.setdefault(x, [count, count])[1] = count
            if escaping[0]:
                outputs[y] = tracks
                born += self.born[last - count]
            elif y not in footprint.hosts:
                scratches.append(estimator.scratch(y.shape, tracks, y.dtype.itemsize))
                least += scratches[-1].least_bytes
            elif footprint.hosts[y] is task.output:
                evicted = estimator.scratch(y.shape, tracks, y.dtype.itemsize)
            if least > self._room.capacity:
                return
            edges = [
                self._edge(estimator, x, tracks, (*computes[: users[x][0]], *computes[users[x][1] + 1 :]))
                for x, tracks in (outputs | footprint.inputs()).items()
            ]
            heir, members, terms = self._heir(last, task, footprint), tuple(works[count::-1]), (*computes, *scratches)
            yield GroupMove(last - count, born, heir, members, escaping, estimator, terms, edges, evicted)
            if work.parameters and (far := edges[-1].far):
                least += far.least_bytes

    def _edge(self, estimator: Estimator, x: Tensor, tracks: Tracks, bystanders: tuple[Term, ...]) -> Edge:
        home, local = self._job.homes[x], self._room.local
        memory, constant = self.memory(home.buffer), home.buffer is self._job.image
        direct = home.suits_compute(x)
        near = None if direct else estimator.transfer(x.shape, tracks, home.itemsize, local, False, False)
        if memory == local:
            return Edge(home.buffer, near, near)
        cached = constant and local > DDR + 1 and self._middle.suits(home.nbytes)
        far = estimator.transfer(x.shape, tracks, home.itemsize, memory, constant, cached)
        return Edge(home.buffer, near, estimator.sheltered(far, tracks, bystanders))

    def _longest_group(self, last: int) -> list[Work]:
        """The ops that could join the one at `last`, latest first. Each feeds a later one directly, and by no alias."""
        homes = self._job.homes
        works: list[Work] = []
        wanted: dict[Tensor, None] = {}
        for task in self._job.tasks[max(last + 1 - self._longest, 0) : last + 1][::-1]:
            if not isinstance(task, Work):
                break
            if works:
                y = task.output
                aliased = any(x is not y and homes[x].buffer is homes[y].buffer for x in wanted)
                overwritten = any(homes[x] is homes[later.output] for x in task.op.inputs for later in works)
                if y not in wanted or aliased or overwritten or y.nbytes * SMALL <= self._room.capacity:
                    break
                del wanted[y]
            works.append(task)
            wanted.update(dict.fromkeys(x for x, _ in task.operands))
        return works

    def _heir(self, last: int, work: Work, footprint: Footprint) -> Heir | None:
        """An input that dies in the group's last op, which may then write its output over it."""
        homes = self._job.homes
        new = homes[work.output]
        for x in work.op.inputs:
            old = homes[x]
            if (
                self._lives[old.buffer][1] == self._lives[new.buffer][0] == last
                and work.may_overwrite(x)
                and min(old.buffer.deepest, new.buffer.deepest) >= self._room.local
                and old.fills_buffer
                and new.fills_buffer
                and [other for other in footprint.wanted if homes[other].buffer is old.buffer] == [x]
                and footprint.readers[x] == [work]
            ):
                return old.buffer, new.buffer
        return None
