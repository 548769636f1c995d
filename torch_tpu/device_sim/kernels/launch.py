"""What the command loop runs: a kernel and its record.

A launched kernel takes (record, bases, scratch, part, parts, round). It does share `part` of `parts` of the work, and
may use `scratch` as it likes. An address in a record is a region and an offset; `bases` holds where each region starts.
Kernels may read up to SLACK bytes past a view of the device's memories, and ignore what they find there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.values import Value
from torch_tpu.ir.commands import Compute, View

HOST, LOCAL = 0, 1  # regions; the host's starts at address 0
SLACK, CACHE_LINE = 256, 64


class Launch(NamedTuple):
    kernel: int
    record: Sequence[int]
    work: int  # about how many CPU cycles it takes
    scratch: int = 0  # bytes
    keep: object = None  # owns the host memory that the record points to
    streams: tuple[int, int] | None = None  # the address and size of a run of constants that it copies
    steps: int = 0  # if not 0, the record starts with a `Lookahead`, and the inner loop has about this many steps
    leads: int = 0  # if not 0, the place in the record of a `Follower`


class Lookahead(NamedTuple):
    """Constants that a later launch will copy. Prefetching `pace` bytes in each step hides the wait for them."""

    address: Word = 0
    nbytes: Word = 0
    pace: Word = 0


class Follower(NamedTuple):
    """A kernel to call on each finished block of results, unless 0, and the bytes from this record to its own.

    It takes (record, bases, first row, last row, first column, last column).
    """

    kernel: Word = 0
    offset: Word = 0


def followed(leader: Launch, follower: Launch) -> Launch:
    record = [*leader.record, *follower.record]
    record[leader.leads : leader.leads + len(Follower())] = follower.kernel, WORD * (len(leader.record) - leader.leads)
    return leader._replace(record=record, work=leader.work + follower.work, keep=(leader.keep, follower.keep))


def with_lookahead(launches: Sequence[Launch]) -> list[Launch]:
    """Points each launch that can look ahead at the longest stream between it and the next such launch."""
    result, stream = [], (0, 0)
    for launch in reversed(launches):
        if launch.steps and stream[1]:
            ahead = Lookahead(*stream, min(-(-stream[1] // launch.steps), CACHE_LINE))
            launch, stream = launch._replace(record=[*ahead, *launch.record[len(ahead) :]]), (0, 0)
        elif launch.streams and launch.streams[1] > stream[1]:
            stream = launch.streams
        result.append(launch)
    return result[::-1]


Launcher = Callable[[Compute], Launch]


class Strided(NamedTuple):
    """An operand: element i is at the region's base + offset + Σ i × strides."""

    region: int
    offset: int
    strides: tuple[int, ...]


def local(view: View) -> Strided:
    """A view of local memory, which repeats along its axes of size 1."""
    return Strided(LOCAL, view.offset, tuple(s * (n > 1) for n, s in zip(view.shape, view.strides, strict=True)))


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def with_slack(array: np.ndarray) -> np.ndarray:
    """A copy of the array's bytes that a kernel may read past."""
    return np.concatenate([array.reshape(-1).view(np.uint8), np.zeros(SLACK, np.uint8)])


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[list[int]]:
    """[size, each operand's stride] for the fewest axes that walk the same elements in the same order."""
    axes: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append([size, *steps])
    return axes


def axes_record(axes: Sequence[Sequence[int]]) -> list[int]:
    """What `Call.offsets` reads. Its length varies, so it ends a record."""
    return [len(axes), *(word for axis in reversed(axes) for word in axis)]


class Call(Reader):
    """A launched kernel's view of its arguments."""

    def __init__(self, k: Builder) -> None:
        record, self.bases, self.scratch, self._part, self.parts, self.round = k.arguments[:6]
        super().__init__(k, record)

    def resolve(self, region: Value | int, offset: Value) -> Value:
        return self._k.load(self.bases + region * WORD) + offset

    def share(self, jobs: Value) -> tuple[Value, Value]:
        """This part's range of jobs."""
        return jobs * self._part // self.parts, jobs * (self._part + 1) // self.parts

    def offsets(self, index: Value, starts: Sequence[Value]) -> list[Value]:
        """Each operand's address at a flat `index` into the axes that end the record."""
        return unravel(self._k, self.address, index, starts)


class Prefetcher:
    """Reads a record's `Lookahead`, and prefetches this part's share of it."""

    def __init__(self, k: Builder, call: Call) -> None:
        self._k, self._ahead = k, call.take(Lookahead)
        first, last = call.share(self._ahead.nbytes)
        self._address, self._end = k.variable(self._ahead.address + first), self._ahead.address + last

    def pace(self, steps: int) -> Value:
        """How far to `advance` in each round of a loop that takes so many steps a round."""
        return (self._address < self._end).select((self._ahead.pace * steps).min(CACHE_LINE), 0)

    def advance(self, pace: Value) -> None:
        self._k.prefetch(self._address.get())
        self._address.set(self._address + pace)


def even_step(left: Value, most: Value | int) -> Value:
    """The first of the fewest and most equal steps, of at most `most`, that cover what is `left`."""
    steps = (left + most - 1) // most
    return (left + steps - 1) // steps


def unravel(k: Builder, axes: Value, index: Value, starts: Sequence[Value]) -> list[Value]:
    """Adds to each of `starts` its offset at a flat `index` into the `axes_record` at the address `axes`."""
    rest, totals = k.variable(index), [k.variable(start) for start in starts]
    for axis in k.range(k.load(axes)):
        size, *strides = Reader(k, axes + WORD + axis * (WORD * (1 + len(starts)))).words(1 + len(starts))
        position = rest % size
        rest.set(rest // size)
        for total, stride in zip(totals, strides, strict=True):
            total.set(total + position * stride)
    return [total.get() for total in totals]
