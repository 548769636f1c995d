"""Charges every cycle of a run to one command: its compute, or the time for which it kept compute waiting."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from torch_tpu.device_sim.timeline import Timeline
from torch_tpu.diagnostics.memory_use import weight_readers
from torch_tpu.ir.commands import Command, Compute, Dma, Repeat, ScatterRows
from torch_tpu.ir.executable import Executable

Label = TypeVar("Label", bound=Hashable)
WORK = COMPUTE, WEIGHTS, LOAD, STORE = "compute", "weights", "load", "store"


@dataclass
class Spent:
    """Cycles. `dma` is each engine's busy time, which overlaps the rest, and `stalls` go by the work awaited."""

    compute: int = 0
    stalls: Counter[str] = field(default_factory=Counter)
    dma: Counter[str] = field(default_factory=Counter)

    @property
    def cycles(self) -> int:
        return self.compute + self.stalls.total()

    @property
    def bound(self) -> str:
        """The busiest engine. Copies that never keep compute waiting bound nothing."""
        engine, busy = max(self.dma.items(), key=lambda pair: pair[1], default=("", 0))
        if busy > self.compute and self.stalls.total():
            return engine
        return COMPUTE if self.compute else ""

    @property
    def waits_for(self) -> str:
        return max(+self.stalls, key=self.stalls.__getitem__, default="")


def spent_by(executable: Executable, times: Timeline, labels: Sequence[Label]) -> dict[Label, Spent]:
    """Sums over the ops that share a label. `labels` has one for each of `executable.ops`; the cycles add up."""
    commands, work, found = executable.commands, work_of(executable), defaultdict[Label, Spent](Spent)
    for command, engine, busy in zip(commands, times.engine.tolist(), times.busy.tolist(), strict=True):
        if isinstance(command, Compute | Repeat):
            found[labels[command.op]].compute += busy
        else:
            found[labels[command.op]].dma[times.engine_names[engine]] += busy
    for index, cycles in _stalls(commands, times):
        found[labels[commands[index].op]].stalls[work[index]] += cycles
    return found


def work_of(executable: Executable) -> list[str]:
    """What each command does, as one of WORK. A load brings activations inwards."""
    work, targets = [], []
    for command in executable.commands:
        if isinstance(command, Compute | Repeat):
            work.append(COMPUTE)
            targets.append((-1, 0))
        else:
            outwards = isinstance(command, Dma | ScatterRows) and command.target.memory <= command.source.memory
            work.append(STORE if outwards else LOAD)
            targets.append((command.target.memory, command.target.offset))
    weights, places = weight_readers(executable), np.array(targets, np.int64).reshape(-1, 2)
    for p in executable.placements:
        if p.name in weights:
            memory, offset = places[p.first : p.last + 1].T
            for index in np.flatnonzero((memory == p.memory) & (offset >= p.offset) & (offset < p.offset + p.nbytes)):
                work[p.first + index] = WEIGHTS
    return work


def _stalls(commands: Sequence[Command], times: Timeline) -> Iterator[tuple[int, int]]:
    """Shares out each stretch in which compute is idle along the chain of copies that ends it."""
    starts, ends = times.start.tolist(), times.end.tolist()
    holders, previous = [], dict[int, int]()  # what each command had to wait for, and each engine's last command
    for index, (command, engine) in enumerate(zip(commands, times.engine.tolist(), strict=True)):
        before = (*(() if isinstance(command, Repeat) else command.waits), previous.get(engine))
        holders.append(next((i for i in before if i is not None and ends[i] == starts[index]), None))
        previous[engine] = index
    for index, since, rounds in _idle_stretches(commands, times):
        until = ends[index]
        while until > since:
            holder = holders[index]
            begin = since if holder is None else max(starts[index], since)
            yield index, (until - begin) * rounds
            index, until = holder or 0, begin


def _idle_stretches(commands: Sequence[Command], times: Timeline) -> Iterator[tuple[int, int, int]]:
    """The command whose end compute waits for, the cycle from which it waits, and in how many rounds."""
    ends, rounds = times.end.tolist(), times.rounds.tolist()
    free, latest, loop_last = 0, 0, -1
    for index, command in enumerate(commands):
        if isinstance(command, Compute | Repeat):
            if waits := command.waits if isinstance(command, Compute) else (latest,):
                yield max(waits, key=ends.__getitem__), free, rounds[index]
            free = ends[index]
        loop_last = index + command.length if isinstance(command, Repeat) else loop_last
        latest = index if ends[index] >= ends[latest] else latest
        if index == loop_last:
            yield latest, free, rounds[index]
            free = ends[latest] + (rounds[index] - 1) * int(times.period[index])
    if commands:
        yield latest, free, 1
