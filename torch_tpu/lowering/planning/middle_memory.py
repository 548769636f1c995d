"""Uses the memory next to local memory, where a target has one, for tensors and for weights that are read again.

Its low end is left for the tiles on their way to and from DDR.
"""

from collections import defaultdict
from dataclasses import replace

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.allocation import Occupancy
from torch_tpu.lowering.planning.regions import Buffer, Room, own_buffer
from torch_tpu.lowering.planning.schedule import Group, Schedule, Stage
from torch_tpu.lowering.planning.tasks import Copy, Job, Loop, LoopEnd, Transfer, stretch_over_loops

LARGEST_SHARE = 0.7  # of the space, above which the search does not count on a buffer finding room

_Preloads = dict[int, list[tuple[Tensor, Copy]]]


class Middle:
    def __init__(self, target: Target) -> None:
        self._room = Room.of(target)
        self.memory = self._room.local - 1
        smallest = min((memory.size for memory in target.memories[1:-1]), default=0)
        self.doubles_stages = smallest >= 4 * self._room.capacity
        self.staging_bytes = self._room.capacity * (1 + self.doubles_stages)
        self._space = target.memories[self.memory].size - self.staging_bytes if self.memory > DDR else 0

    def suits(self, nbytes: int) -> bool:
        return nbytes <= self._space * LARGEST_SHARE

    def likely_memory(self, buffer: Buffer) -> int:
        return self.memory if buffer.deepest >= self.memory and self.suits(buffer.nbytes) else DDR

    def fill(self, job: Job, schedule: Schedule) -> Schedule:
        """Takes buffers in order of the traffic that each saves, for its size and its time."""
        if self._space <= 0:
            return schedule
        lives, sweeps, preloads = _uses(job, schedule)
        wishes = [b for b in lives if b not in schedule.memories and b.deepest >= self.memory]
        wishes.sort(key=lambda buffer: -sweeps[buffer] / (lives[buffer][1] - lives[buffer][0] + 1))
        taken, addresses = Occupancy(len(schedule.stages)), {}
        for buffer in wishes:
            size, (first, last) = self._room.aligned(buffer.nbytes), lives[buffer]
            gaps = [gap for gap in taken.gaps(first, last, self._space) if gap[1] - gap[0] >= size]
            if gaps:  # against the nearer end of the memory, which leaves the rest in one piece
                top = (gaps[-1][1] - size) // self._room.alignment * self._room.alignment
                offset = gaps[0][0] if gaps[0][0] <= self._space - gaps[-1][1] else top
                taken.add(first, last, offset, size)
                addresses[buffer] = self.staging_bytes + offset
        homes, lasts = dict(schedule.homes), []
        stages: list[Stage] = []
        for index, (stage, last) in enumerate(zip(schedule.stages, schedule.lasts, strict=True)):
            for tensor, copy in preloads.get(index, ()):
                if copy.target.buffer in addresses:
                    homes[tensor] = copy.target
                    stages.append(copy)
                    lasts.append(last)
            stages.append(stage)
            lasts.append(last)
        memories = schedule.memories | dict.fromkeys(addresses, self.memory)
        return replace(
            schedule, stages=tuple(stages), lasts=tuple(lasts), homes=homes, memories=memories, addresses=addresses
        )


def _uses(job: Job, schedule: Schedule) -> tuple[dict[Buffer, list[int]], dict[Buffer, float], _Preloads]:
    """Each buffer's first and last stage, how often it is swept, and the weights to copy in before some stages."""
    lives: dict[Buffer, list[int]] = {}
    sweeps: dict[Buffer, float] = defaultdict(float)
    preloads: _Preloads = {}
    loops, opened, rounds = [], None, 1
    stage: Stage
    for index, stage in enumerate(schedule.stages):
        touched = [(region.buffer, 1.0) for region in stage[1:]] if isinstance(stage, Transfer) else []
        if isinstance(stage, Loop):
            opened, rounds = index, stage.rounds
        elif isinstance(stage, LoopEnd) and opened is not None:
            loops.append((opened, index))
            opened, rounds = None, 1
        elif isinstance(stage, Group):
            grid, footprint = stage.geometry(schedule.grids)
            owners = {work.parameters: work.index for work in stage.works}
            for x in stage.edges():
                home, count = schedule.homes[x], grid.visits(footprint.wanted.get(x) or footprint.made[x])[1][0]
                if x in owners and home.buffer is job.image and count * rounds > 1:
                    copy, before = Copy(owners[x], home, own_buffer(x)), index if opened is None else opened
                    preloads.setdefault(before, []).append((x, copy))
                    home = copy.target
                    lives[home.buffer] = [max(before - 1, 0), index]  # from a stage early, to prefetch
                touched.append((home.buffer, count))
        for buffer, count in touched:
            lives.setdefault(buffer, [index, index])[1] = index
            sweeps[buffer] += count * rounds
    stretch_over_loops(lives, loops)
    return lives, sweeps, preloads
