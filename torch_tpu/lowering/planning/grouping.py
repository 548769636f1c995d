"""Chooses layer groups, their tilings, and the tensors that stay local between them, by dynamic programming.

A state is a cut in the task list together with the buffers that are local across it. Each cut keeps its few best
states, and always the one with nothing local, from which any op that fits at all can go on.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.estimate import Price, Prices
from torch_tpu.lowering.planning.moves import MAX_GROUP, GroupMove, Heir, Local, Moves, TransferMove
from torch_tpu.lowering.planning.regions import Buffer
from torch_tpu.lowering.planning.rewrites.splitting import layer
from torch_tpu.lowering.planning.schedule import Estimate, Schedule, Stage
from torch_tpu.lowering.planning.tasks import Job, Work, loops_of, task_lives

MAX_COMMANDS = 1_000_000
BEAM = 4
MOST_LOCAL = 48  # buffers in one state, which bounds the work at each cut

_NOTHING: Local = frozenset()


class _Path(NamedTuple):
    """The best way found to a state. Its last stage ends at task `last`, and keeps the buffers in `kept` local."""

    rank: tuple[int, float]
    peak: int  # of the arena
    commands: float = 0
    before: "_Path | None" = None
    last: int = -1
    stage: Stage | None = None
    kept: tuple[Buffer, ...] = ()
    heir: Heir | None = None
    price: Price | None = None


class Search:
    """`withheld[i]` bytes of local memory are slack for the allocator at task i, while tensors stay local.

    The arena is all that lies in the memories up to `arena_depth`.
    """

    def __init__(
        self, job: Job, target: Target, objective: str, longest: int = MAX_GROUP, arena_depth: int = DDR
    ) -> None:
        self._job, self._least_memory, self._prices = job, objective == "memory", Prices(target, objective)
        self._room = room = self._prices.room
        self.withheld = [0] * len(job.tasks)
        self._rounds = [1] * len(job.tasks)
        for start, end in loops_of(job.tasks):
            self._rounds[start:end] = [job.tasks[start].rounds] * (end - start)  # type: ignore[union-attr]
        self._lives = task_lives(job)
        self._moves = moves = Moves(job, self._prices, self._lives, longest)
        self._size = {buffer: room.aligned(buffer.nbytes) for buffer in self._lives}
        self._in_arena = {buffer: buffer.nbytes * (moves.memory(buffer) <= arena_depth) for buffer in self._lives}
        self._movable = {
            buffer
            for buffer, size in self._size.items()
            if buffer.deepest >= room.local and size <= room.capacity and moves.memory(buffer) != room.local
        }
        self._pinned_bytes = self._live_bytes(lambda buffer: self._size[buffer] * (moves.memory(buffer) == room.local))
        self._arena_bytes = self._live_bytes(self._in_arena.__getitem__)
        crowd = max(self._live_bytes(lambda buffer: self._size[buffer] * (buffer.deepest >= room.local)))
        needs = (task.need(room) for task in job.tasks if isinstance(task, Work))
        self._roomy = 2 * crowd <= room.capacity and 4 * max(needs, default=0) <= room.capacity

    def run(self) -> Schedule:
        path = self._search(0)
        if self._least_memory:  # among the plans of least peak, the quickest
            path = min(self._search(path.peak), path, key=lambda path: path.peak)
        paths = []
        while path.before:
            paths.append(path)
            path = path.before
        paths.reverse()
        local = [*self._job.pinned, *(buffer for path in paths for buffer in path.kept)]
        stages, lasts = tuple(path.stage for path in paths if path.stage), tuple(path.last for path in paths)
        prices = [(self._rounds[path.last], path.price) for path in paths if path.price]
        estimate = Estimate(sum(n * each.cycles for n, each in prices), sum(n * each.ddr_bytes for n, each in prices))
        schedule = Schedule(stages, lasts, self._job.homes, dict.fromkeys(local, self._room.local), estimate)
        return schedule.merged([path.heir for path in paths if path.heir])

    def _search(self, least_peak: int) -> _Path:
        beams: list[dict[Local, _Path]] = [{_NOTHING: _Path((0, 0), least_peak)}]
        width = 1 if self._roomy and not any(self.withheld) else BEAM
        for last in range(len(self._job.tasks)):
            reached: dict[Local, _Path] = {}
            for most_slices in (0, MAX_COMMANDS):
                for move in self._moves.ending_at(last, most_slices):
                    self._advance(beams[move.first], move, last, reached, width > 1)
                if _NOTHING in reached:
                    break
            best = sorted(reached, key=lambda state: reached[state].rank)[:width]
            if _NOTHING not in reached or reached[best[0]].commands > MAX_COMMANDS:
                raise self._too_many_commands(last)
            beams.append({state: reached[state] for state in (*best, _NOTHING)})
            if last >= MAX_GROUP:
                beams[last - MAX_GROUP].clear()
        return beams[-1][_NOTHING]

    def _advance(
        self,
        beam: dict[Local, _Path],
        move: GroupMove | TransferMove,
        last: int,
        reached: dict[Local, _Path],
        wide: bool,
    ) -> None:
        """Extends each path of `beam` by the move. Unless `wide`, a path with something local keeps all that it can."""
        size, in_arena, lives = self._size.__getitem__, self._in_arena.__getitem__, self._lives
        capacity, withheld = self._room.capacity - self._pinned_bytes[last], max(self.withheld[move.first : last + 1])
        entering = self._arena_bytes[move.first] - sum(map(in_arena, self._moves.born[move.first]))
        crowd = entering + sum(map(in_arena, move.born))
        able = tuple(buffer for buffer in move.born if buffer in self._movable)
        keepings = list(dict.fromkeys([able, able[:1], able[1:], ()]))
        for state, path in beam.items():
            for kept in [()] if len(state) >= MOST_LOCAL else keepings if wide or not state else [able]:
                local = state.union(kept)
                held, arena = sum(map(size, local)), crowd - sum(map(in_arena, local))
                heir = move.heir if move.heir and (move.heir[0] in local) == (move.heir[1] in local) else None
                in_place = heir is not None and heir[1] in local
                if heir and in_place:
                    held -= size(heir[1])
                elif heir:
                    arena -= in_arena(heir[1])
                budget = capacity - held - (withheld if local else 0)
                offer = move.offer(local, budget, in_place) if budget >= 0 else None
                if offer is None:
                    continue
                (price, stage), peak = offer, max(path.peak, arena)
                score = path.rank[1] + price.score * self._rounds[last] + (peak - path.peak) * self._prices.arena
                rank = peak * self._least_memory, score
                after = local.difference([buffer for buffer in local if lives[buffer][1] <= last])
                if after not in reached or rank < reached[after].rank:
                    commands = path.commands + price.commands
                    reached[after] = _Path(rank, peak, commands, path, last, stage, kept, heir, price)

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
            f"{op.output.size:,} elements. Use a smaller input, or a target with more local memory."
        )
