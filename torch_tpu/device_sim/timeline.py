"""When each command runs, by the cost model."""

from dataclasses import dataclass

import numpy as np

from torch_tpu.ir import cost
from torch_tpu.ir.commands import Repeat
from torch_tpu.ir.executable import Executable


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each array has one entry a command. Times are in cycles.

    A command in a `Repeat` has the times and bytes of its first round; it runs `rounds` times, `period` apart. The
    `Repeat` itself takes no time. Of alternative loops, all but the last have no rounds. `stall` is how long the
    command's engine stood idle just before it.
    """

    engine_names: tuple[str, ...]
    engine: np.ndarray
    start: np.ndarray
    end: np.ndarray
    stall: np.ndarray
    traffic: np.ndarray  # to and from DDR
    rounds: np.ndarray
    period: np.ndarray
    cycles: int

    @property
    def ddr_bytes(self) -> int:
        return int((self.traffic * self.rounds).sum())

    @property
    def busy(self) -> np.ndarray:
        """How long each command holds its engine, over all its rounds."""
        return (self.end - self.start) * self.rounds

    @property
    def finish(self) -> np.ndarray:
        """When each command's last round ends."""
        return self.end + (self.rounds - 1) * self.period


def timeline(executable: Executable) -> Timeline:
    """A command starts once its engine is free and its waits have finished."""
    commands, target = executable.commands, executable.target
    free = [0] * cost.engine_count(target)
    rows: list[tuple[int, int, int, int, int]] = []
    rounds, period = np.ones(len(commands), np.int64), np.zeros(len(commands), np.int64)
    loop_first = loop_last = -1
    dearest = {command.op: index for index, command in enumerate(commands) if isinstance(command, Repeat)}
    for index, command in enumerate(commands):
        engine = cost.engine(command, target)
        if isinstance(command, Repeat):
            rows.append((engine, max(free), max(free), max(free) - free[engine], 0))
            free = [max(free)] * len(free)
            loop_first, loop_last = index + 1, index + command.length
            rounds[loop_first : loop_last + 1] = (
                0 if command.count_at and index < dearest[command.op] else command.rounds
            )
            continue
        start = max([free[engine], *(rows[wait][2] for wait in command.waits)])
        end = start + cost.command_cycles(command, executable.ops, target)
        rows.append((engine, start, end, start - free[engine], cost.ddr_bytes(command)))
        free[engine] = end
        if index == loop_last:
            entered = rows[loop_first - 1][1]
            period[loop_first : index + 1] = one_round = max(free) - entered
            free = [entered + one_round * int(rounds[index])] * len(free)
    engines, starts, ends, stalls, traffic = np.array(rows, np.int64).reshape(-1, 5).T
    names = (*(f"{memory.name} DMA" for memory in target.memories), "compute")
    return Timeline(names, engines, starts, ends, stalls, traffic, rounds, period, max(free))
