"""The checked mode's schedule: after a placement's last command, its bytes are overwritten."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from torch_tpu.device_sim.decode import Access, Decoder, Section, Task
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.executable import Executable

POISON = 0xFE  # a huge or tiny number in every format, and a half float's NaN


def with_poison(executable: Executable, decoder: Decoder, sections: Sequence[Section]) -> Iterator[Section]:
    """A placement that a loop shares with the commands before it dies after the loop's last round."""
    dying = collections.defaultdict(list)
    for index, placement in enumerate(executable.placements):
        dying[placement.last].append(index)
    places = np.array([p[1:6] for p in executable.placements], np.int64).reshape(-1, 5)
    ports = zip(executable.graph.outputs, executable.output_addresses, strict=True)
    kept = [(0, executable.constant_bytes), *((address, address + port.tensor.nbytes) for port, address in ports)]

    def fills(indices: Sequence[int], now: int, loop: int | None) -> Iterator[Task]:
        memories, offsets, sizes, firsts, lasts = places.T
        live = (firsts <= now) & (lasts > now) | (False if loop is None else (firsts < loop) & (lasts >= loop))
        for memory, low, nbytes, _, _ in places[indices].tolist() if indices else ():
            others = live & (memories == memory) & (offsets < low + nbytes) & (offsets + sizes > low)
            spared = list(zip(offsets[others].tolist(), (offsets + sizes)[others].tolist(), strict=True))
            for access in _without((memory, low, low + nbytes), spared + kept * (memory == DDR)):
                yield decoder.fill(access, POISON)

    def dying_in(task: Task) -> list[int]:
        return [index for command in range(task.command, task.last_command + 1) for index in dying[command]]

    for section in sections:
        tasks = section.tasks
        loop = tasks[0].command if section.rounds > 1 and tasks else None
        poisoning = [t for task in tasks for t in (task, *fills(dying_in(task), task.last_command, loop))]
        yield replace(section, tasks=poisoning)
        if loop is not None:
            yield Section(1, list(fills([i for task in tasks for i in dying_in(task)], tasks[-1].last_command, None)))


def _without(access: Access, spared: list[tuple[int, int]]) -> Iterator[Access]:
    memory, low, high = access
    for start, stop in [*sorted(spared), (high, high)]:
        if low < min(start, high):
            yield memory, low, min(start, high)
        low = max(low, stop)
