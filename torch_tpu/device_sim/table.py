"""The launch table: tasks cut into phases, as the words that the command loop reads."""

import itertools
from collections.abc import Sequence

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD
from torch_tpu.device_sim.decode import Section, Task, overlap
from torch_tpu.device_sim.kernels.launch import HOST, address_of
from torch_tpu.device_sim.kernels.loop import (
    CLAIMS,
    ENTRY_BYTES,
    LINE,
    PHASE_BYTES,
    STRETCH_BYTES,
    Entry,
    Phase,
    Stretch,
)

_CYCLES_WORTH_A_PART = 2000
_CYCLES_WORTH_WAKING_A_THREAD = 200_000
_MOST_TASKS_IN_A_PHASE = 32  # bounds the search for conflicts


class Table:
    def __init__(self, sections: Sequence[Section]) -> None:
        cuts = [(section, _phases(section.tasks)) for section in sections]
        phases = [phase for _, each in cuts for phase in each]
        self.tasks = [task for phase in phases for task in phase]
        self.stretches_end = STRETCH_BYTES * len(cuts)
        self.entries = self.stretches_end + PHASE_BYTES * len(phases)
        self._records = np.fromiter(itertools.chain.from_iterable(t.launch.record for t in self.tasks), np.int64)
        words: list[int] = []
        position = self.stretches_end
        for section, each in cuts:
            count = section.count or ()
            words += Stretch(position, position := position + PHASE_BYTES * len(each), section.rounds, *count)
        for phase in phases:
            work = sum(task.launch.work for task in phase)
            words += Phase(position, position := position + ENTRY_BYTES * len(phase), max(map(_parts, phase)), work)
        record = address_of(self._records)
        for task in self.tasks:
            words += Entry(task.launch.kernel, task.region, record if task.region == HOST else 0, _parts(task))
            record += WORD * len(task.launch.record)
        self._words = np.array(words, np.int64)
        self.address = address_of(self._words)
        self.scratch_bytes = -(-max((task.launch.scratch for task in self.tasks), default=0) // 64) * 64
        shared = sum(each.rounds * task.launch.work for each in sections for task in each.tasks if _parts(task) > 1)
        self.most_threads = min(1 + shared // _CYCLES_WORTH_WAKING_A_THREAD, max(map(_parts, self.tasks), default=1))

    def state_words(self, threads: int) -> int:
        return CLAIMS + threads * LINE + self.stretches_end // STRETCH_BYTES


def _parts(task: Task) -> int:
    return max(task.launch.work // _CYCLES_WORTH_A_PART, 1)


def _phases(tasks: Sequence[Task]) -> list[list[Task]]:
    """Tasks of one part all fall to the same thread, in order, so those may conflict with each other."""
    phases: list[list[Task]] = []
    for task in tasks:
        current, alone = phases[-1] if phases else [], _parts(task) == 1
        rivals = (other for other in current if not (alone and _parts(other) == 1))
        if 0 < len(current) < _MOST_TASKS_IN_A_PHASE and not any(_conflict(task, other) for other in rivals):
            current.append(task)
        else:
            phases.append([task])
    return phases


def _conflict(a: Task, b: Task) -> bool:
    return overlap(a.writes, b.reads) or overlap(a.reads, b.writes) or overlap(a.writes, b.writes)
