"""Chooses layer groups, their tilings, and the tensors that stay local between them, by dynamic programming.

A state is a cut in the task list together with the buffers that are local across it. Each cut keeps its few best states,
and always the one with nothing local, from which any op that fits at all can go on.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.cost import compute_rate
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.candidates import Family
from torch_tpu.lowering.planning.estimate import Choice, Estimator, Prices, Term
from torch_tpu.lowering.planning.middle import Middle
from torch_tpu.lowering.planning.regions import Buffer
from torch_tpu.lowering.planning.schedule import Group, Schedule
from torch_tpu.lowering.planning.splitting import layer
from torch_tpu.lowering.planning.tasks import Copy, Job, Loop, LoopEnd, Pick, Work, stretch_over_loops
from torch_tpu.lowering.planning.tiles import Footprint, Grid, Tracks

MAX_COMMANDS = 1_000_000
MAX_GROUP = 12  # ops
BEAM = 4
SMALL = 8  # a tensor below this fraction of local memory can stay there whole, so no group needs to grow past it

Local = frozenset[Buffer]
_NOTHING: Local = frozenset()


class _Price(NamedTuple):
    score: float
    commands: float
    group: Group | None = None


class _Move(NamedTuple):
    """The tasks from `first` to the cut in hand as one stage, which is the first to write the buffers in `born`.

    `heir` is a pair of buffers, old and new, that may be one. `price` takes what is local, the bytes left, and whether
    the pair is one.
    """

    first: int
    born: tuple[Buffer, ...]
    price: Callable[[Local, int, bool], _Price | None]
    heir: tuple[Buffer, Buffer] | None = None


class _Path(NamedTuple):
    rank: tuple[int, float]
    peak: int  # of the arena
    score: float
    commands: float
    before: "_Path | None" = None
    last: int = -1
    group: Group | None = None
    kept: tuple[Buffer, ...] = ()
    heir: tuple[Buffer, Buffer] | None = None


class Search:
    """`withheld[i]` bytes of local memory are not used at task i while tensors stay local, as slack for the allocator."""

    def __init__(self, job: Job, target: Target, objective: str, longest: int = MAX_GROUP) -> None:
        self._job, self._target, self._objective, self._longest = job, target, objective, longest
        self._prices, self._middle = Prices(target, objective), Middle(target)
        self._room = self._prices.room
        self._pinned = frozenset(job.pinned)
        self._estimator = lru_cache(32)(self._new_estimator)
        self.withheld = [0] * len(job.tasks)
        self._rounds = [1] * len(job.tasks)
        self._lives = self._find_lives()
        self._born: list[list[Buffer]] = [[] for _ in job.tasks]
        for buffer, (first, _) in self._lives.items():
            if 0 <= first < len(job.tasks):
                self._born[first].append(buffer)
        self._pinned_bytes = self._live_bytes(lambda b: self._room.aligned(b.nbytes) * (b in self._pinned))
        self._arena_bytes = self._live_bytes(self._in_arena)
        crowd = max(self._live_bytes(lambda buffer: buffer.nbytes * (buffer.deepest >= self._room.local)))
        needs = (task.need(self._room) for task in job.tasks if isinstance(task, Work))
        self._roomy = crowd <= self._room.capacity // 2 and 4 * max(needs, default=0) <= self._room.capacity

    def run(self) -> Schedule:
        path = self._search(0)
        if self._objective == "memory":  # among the plans of least peak, the quickest
            path = min(self._search(path.peak), path, key=lambda path: path.peak)
        paths = []
        while path.before:
            paths.append(path)
            path = path.before
        paths.reverse()
        return Schedule(
            stages=tuple(path.group or self._job.tasks[path.last] for path in paths),  # type: ignore[misc]
            lasts=tuple(path.last for path in paths),
            homes=self._job.homes,
            memories={buffer: self._room.local for path in paths for buffer in path.kept}
            | dict.fromkeys(self._job.pinned, self._room.local),
        ).merged([path.heir for path in paths if path.heir])

    def _search(self, least_peak: int) -> _Path:
        beams: list[dict[Local, _Path]] = [{_NOTHING: _Path((0, 0), least_peak, 0, 0)}]
        for last in range(len(self._job.tasks)):
            reached: dict[Local, _Path] = {}
            for move in self._moves(last):
                self._advance(beams[move.first], move, last, reached)
            if _NOTHING not in reached or min(path.commands for path in reached.values()) > MAX_COMMANDS:
                for move in self._moves(last, finest=True):
                    self._advance(beams[move.first], move, last, reached)
            best = sorted(reached, key=lambda state: reached[state].rank)[: 1 if self._roomy else BEAM]
            beams.append({state: reached[state] for state in (*best, _NOTHING) if state in reached})
            if _NOTHING not in reached or reached[best[0]].commands > MAX_COMMANDS:
                raise self._too_many_commands(last)
        return beams[-1][_NOTHING]

    def _advance(self, beam: dict[Local, _Path], move: _Move, last: int, reached: dict[Local, _Path]) -> None:
        room, lives, rounds = self._room, self._lives, self._rounds[last]
        capacity = room.capacity - self._pinned_bytes[last]
        withheld = max(self.withheld[move.first : last + 1])
        entering = self._arena_bytes[move.first] - sum(map(self._in_arena, self._born[move.first]))
        crowd = entering + sum(map(self._in_arena, move.born))
        for state, path in beam.items():
            for kept in self._keepings(move.born, bool(state)):
                local = state.union(kept)
                heir = move.heir if move.heir and self._inherits(*move.heir, local) else None
                held = [buffer for buffer in local if not heir or buffer is not heir[1]]
                budget = capacity - sum(room.aligned(buffer.nbytes) for buffer in held) - (withheld if held else 0)
                price = move.price(local, budget, bool(heir)) if budget >= 0 else None
                if price is None:
                    continue
                arena = crowd - sum(map(self._in_arena, held))
                peak = max(path.peak, arena - (self._in_arena(heir[1]) if heir else 0))
                score = path.score + price.score * rounds + (peak - path.peak) * self._prices.arena
                rank = (peak if self._objective == "memory" else 0, score)
                after = frozenset(buffer for buffer in local if lives[buffer][1] > last)
                if after not in reached or rank < reached[after].rank:
                    commands = path.commands + price.commands
                    reached[after] = _Path(rank, peak, score, commands, path, last, price.group, kept, heir)

    def _keepings(self, born: tuple[Buffer, ...], any_local: bool) -> list[tuple[Buffer, ...]]:
        """The sets of new buffers that may stay local."""
        room = self._room
        able = tuple(b for b in born if b.deepest >= room.local and b.nbytes <= room.capacity and b not in self._pinned)
        if not able or (self._roomy and any_local and not any(self.withheld)):
            return [able]
        return [able, ()] if len(able) == 1 else [able, able[:1], able[1:], ()]

    def _inherits(self, old: Buffer, new: Buffer, local: Local) -> bool:
        if old in local or new in local:
            return old in local and new in local
        return self._objective == "memory"

    def _moves(self, last: int, finest: bool = False) -> Iterator[_Move]:
        """With `finest`, the op alone, under tilings down to the smallest tile."""
        task, homes = self._job.tasks[last], self._job.homes
        if not isinstance(task, Work):
            yield _Move(last, tuple(self._born[last]), partial(self._price_transfer, task))
            return
        works = [task] if finest else self._longest_group(last)
        family = Family.of(works[::-1], self._target.lanes, self._room.capacity, MAX_COMMANDS * finest)
        estimator = self._estimator(family)
        footprint, inner = Footprint(estimator.grid, task), []
        edges: dict[Tensor, Tracks] = {}
        born: tuple[Buffer, ...] = ()
        for count, work in enumerate(works):
            y, buffer = work.output, homes[work.output].buffer
            escapes = not count or self._lives[buffer][1] > last
            footprint.add(work, escapes)
            inner.append(estimator.compute(y.shape, footprint.made[y], compute_rate(work.op, self._target)))
            if escapes:
                edges[y] = footprint.made[y]
                born += tuple(self._born[last - count])
            elif y not in footprint.hosts:
                inner.append(estimator.scratch(y.shape, footprint.made[y], y.dtype.itemsize))
            if count and estimator.least_bytes(inner) > self._room.capacity:
                return
            guest = next((x for x, host in footprint.hosts.items() if host is task.output), None)
            evicted = guest and estimator.scratch(guest.shape, footprint.made[guest], guest.dtype.itemsize)
            members = tuple(works[count::-1])
            price = partial(self._price_group, estimator, members, (*inner,), edges | footprint.inputs(), evicted, last)
            yield _Move(last - count, born, price, self._heir(last, footprint))

    def _longest_group(self, last: int) -> list[Work]:
        """The ops that could join the one at `last`, latest first. Each feeds a later one directly, and by no alias."""
        homes, works = self._job.homes, []
        wanted: dict[Tensor, None] = {}
        for task in self._job.tasks[max(last + 1 - self._longest, 0) : last + 1][::-1]:
            if not isinstance(task, Work):
                break
            if works:
                y = task.output
                aliased = any(x is not y and homes[x].buffer is homes[y].buffer for x in wanted)
                if y not in wanted or aliased or y.nbytes * SMALL <= self._room.capacity:
                    break
                del wanted[y]
            works.append(task)
            wanted.update(dict.fromkeys(x for x, _ in task.operands))
        return works

    def _heir(self, last: int, footprint: Footprint) -> tuple[Buffer, Buffer] | None:
        """An input that dies in the group's last op, which may then write its output over it."""
        work, homes = self._job.tasks[last], self._job.homes
        assert isinstance(work, Work)
        new = homes[work.output]
        for x in work.op.inputs:
            old = homes[x]
            if (
                work.may_overwrite(x)
                and self._lives[old.buffer][1] == self._lives[new.buffer][0] == last
                and min(old.buffer.deepest, new.buffer.deepest) >= self._room.local
                and old.fills_buffer
                and new.fills_buffer
                and [other for other in footprint.wanted if homes[other].buffer is old.buffer] == [x]
                and footprint.readers[x] == [work]
            ):
                return old.buffer, new.buffer
        return None

    def _price_group(
        self,
        estimator: Estimator,
        works: tuple[Work, ...],
        terms: tuple[Term, ...],
        edges: dict[Tensor, Tracks],
        evicted: Term | None,
        last: int,
        local: Local,
        budget: int,
        in_place: bool,
    ) -> _Price | None:
        for x, tracks in edges.items():
            home = self._job.homes[x]
            memory, constant = self._memory(home.buffer, local), home.buffer is self._job.image
            if memory != self._room.local or not home.suits_compute:
                cached = constant and self._middle.suits(x.nbytes)
                terms += (estimator.transfer(x.shape, tracks, home.itemsize, memory, constant, cached),)
        choice: Choice | None = estimator.best((*terms, evicted) if in_place and evicted else terms, budget)
        if choice is None:
            return None
        escaping = tuple(work.output in edges for work in works)
        return _Price(choice.score, choice.commands, Group(works, escaping, choice.tiling, choice.doubling, in_place))

    def _price_transfer(
        self, task: Copy | Pick | Loop | LoopEnd, local: Local, budget: int, in_place: bool
    ) -> _Price | None:
        if isinstance(task, Loop | LoopEnd):
            return _Price(0, 1)
        source, target = self._memory(task[1].buffer, local), self._memory(task.target.buffer, local)
        staged = self._room.local > DDR + 1 and self._room.local in (source, target) and source != target
        if staged and task.target.nbytes > self._room.capacity:
            return None
        return _Price(self._prices.copy(task.target.nbytes, source, target), max(abs(source - target), 1))

    def _memory(self, buffer: Buffer, local: Local) -> int:
        return self._room.local if buffer in local or buffer in self._pinned else self._middle.likely_memory(buffer)

    def _in_arena(self, buffer: Buffer) -> int:
        return buffer.nbytes if self._memory(buffer, _NOTHING) == DDR else 0

    def _new_estimator(self, family: Family) -> Estimator:
        return Estimator(Grid(family.shape, family.tilings()), self._prices)

    def _find_lives(self) -> dict[Buffer, list[int]]:
        """The first and last task of each buffer."""
        job, loops = self._job, []
        lives = {buffer: [-1, -1] for buffer in job.inputs}
        for index, task in enumerate(job.tasks):
            for region in job.regions(task):
                lives.setdefault(region.buffer, [index, index])[1] = index
            if isinstance(task, Loop):
                opened, rounds = index, task.rounds
            elif isinstance(task, LoopEnd):
                loops.append((opened, index))
                self._rounds[opened:index] = [rounds] * (index - opened)
        for buffer in job.lasting:
            lives.setdefault(buffer, [-1, -1])[1] = len(job.tasks)
        lives[job.image] = [len(job.tasks) + 1] * 2  # outside the arena, and never dead
        stretch_over_loops(lives, loops)
        return lives

    def _live_bytes(self, size: Callable[[Buffer], int]) -> list[int]:
        changes = [0] * (len(self._job.tasks) + 3)
        for buffer, (first, last) in self._lives.items():
            if buffer is not self._job.image and last >= 0:
                changes[max(first, 0)] += size(buffer)
                changes[last + 1] -= size(buffer)
        return list(itertools.accumulate(changes))

    def _too_many_commands(self, last: int) -> TpuError:
        task = self._job.tasks[last]
        op = task.op if isinstance(task, Work) else self._job.ops[task.op]
        return TpuError(
            f"{layer(op)}: the plan passes the limit of {MAX_COMMANDS:,} commands here, on an output of "
            f"{math.prod(op.output.shape):,} elements. Use a smaller input, or a target with more local memory."
        )
