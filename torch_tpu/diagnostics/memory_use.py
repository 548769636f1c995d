"""What each byte of a memory holds over a run, and when the most is in use."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.timeline import Timeline
from torch_tpu.ir.commands import DDR, Compute
from torch_tpu.ir.executable import Executable, Placement


class Tenancy(NamedTuple):
    """A tensor, or a tile of it, holds these bytes from cycle `start` up to `end`. `views` are its parts and shapes."""

    name: str
    offset: int
    nbytes: int
    start: int
    end: int
    views: tuple[str, ...]


class MemoryUse(NamedTuple):
    """No two `tenancies` share a byte and a cycle. `highest` counts from `base`, which in DDR is past the constants."""

    base: int
    highest: int
    tenancies: list[Tenancy]
    peak_cycle: int

    @property
    def at_peak(self) -> list[Tenancy]:
        live = (each for each in self.tenancies if each.start <= self.peak_cycle < each.end)
        return sorted(live, key=lambda each: -each.nbytes)

    @property
    def peak_bytes(self) -> int:
        return sum(each.nbytes for each in self.at_peak)


def memory_use(executable: Executable, times: Timeline, memory: int) -> MemoryUse:
    """What is made and used up within a loop's round is given for the first round only."""
    base = executable.constant_bytes if memory == DDR else 0
    buffers = list(_buffers([p for p in executable.placements if p.memory == memory and p.offset >= base]))
    writes = defaultdict(list)
    for index, command in enumerate(executable.commands):
        if isinstance(command, Compute) and command.output.memory == memory:
            writes[executable.ops[command.op].output.name].append((index, command.output.offset))
    tensors = (*(port.tensor for port in executable.graph.inputs), *(y for op in executable.ops for y in op.outputs))
    order = {x.name: number for number, x in enumerate(tensors)}
    tenancies: list[Tenancy] = []
    for places, life in zip(buffers, _lives([places[0] for places in buffers], times), strict=True):
        places.sort(key=lambda place: (-place.nbytes, order.get(place.name, -1)))
        tenancies += _tenancies(places, *life, writes, times)
    return MemoryUse(base, executable.memory_bytes[memory] - base, tenancies, _peak_cycle(tenancies))


def weight_readers(executable: Executable) -> dict[str, str]:
    """By the name that placements give to each constant and each op's parameters, the name of an op that reads it."""
    constants = {x.name: op.name for op in executable.ops for x in op.inputs if x.data is not None}
    return constants | {f"{op.name}.parameters": op.name for op in executable.ops}


def _buffers(placements: Sequence[Placement]) -> Iterator[list[Placement]]:
    """The placements that lie in each buffer, the whole first. Buffers come in order of their first command."""
    ordered = sorted(placements, key=lambda place: (place.first, place.last, place.offset, -place.nbytes))
    for _, alike in groupby(ordered, key=lambda place: (place.first, place.last)):
        shared: list[Placement] = []
        for place in alike:
            if shared and place.offset >= shared[0].offset + shared[0].nbytes:
                yield shared
                shared = []
            shared.append(place)
        yield shared


def _lives(buffers: Sequence[Placement], times: Timeline) -> Iterator[tuple[int, int]]:
    """A load may start on one end of a buffer while its other end is still another's. It counts once all is free."""
    edges = np.unique([edge for place in buffers for edge in (place.offset, place.offset + place.nbytes)])
    free_from, finish, count = np.zeros(len(edges), np.int64), times.finish, len(times.start)
    for place in buffers:
        start, end = 0, times.cycles
        if 0 < place.first < count:
            start = int(times.start[place.first])
        if 0 <= place.first <= place.last < count - 1:
            end = int((times.end if times.rounds[place.first] > 1 else finish)[place.last])
        own = free_from[slice(*np.searchsorted(edges, [place.offset, place.offset + place.nbytes]))]
        start = int(own.max(initial=start))
        own[:] = end = max(end, start + 1)
        yield start, end


def _tenancies(
    places: Sequence[Placement], start: int, end: int, writes: dict[str, list[tuple[int, int]]], times: Timeline
) -> Iterator[Tenancy]:
    """An op may write its result over its input, so tensors take turns in a buffer, each from when it is computed."""
    whole = places[0]
    written = sorted(
        (int(times.start[index]), place.name)
        for place in places
        for index, offset in writes.get(place.name, ())
        if place.nbytes == whole.nbytes and whole.first <= index <= whole.last
        if whole.offset <= offset < whole.offset + whole.nbytes
    )
    turns = [next(run) for _, run in groupby(written, key=lambda write: write[1])] or [(start, whole.name)]
    holders = {name for _, name in turns}
    views = tuple(place.name for place in places if place.name not in holders)
    cycles = [start, *(min(max(cycle, start), end) for cycle, _ in turns[1:]), end]
    for (_, name), (since, until) in zip(turns, pairwise(cycles), strict=True):
        if since < until:
            yield Tenancy(name, whole.offset, whole.nbytes, since, until, views)


def _peak_cycle(tenancies: Sequence[Tenancy]) -> int:
    changes = sorted(change for each in tenancies for change in ((each.start, each.nbytes), (each.end, -each.nbytes)))
    return changes[int(np.argmax(np.cumsum([nbytes for _, nbytes in changes])))][0] if changes else 0
