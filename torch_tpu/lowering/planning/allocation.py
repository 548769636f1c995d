"""Packs blocks with known lifetimes into one memory. The search takes a fixed count of steps, so plans repeat."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """`size` bytes that are alive from time `first` to time `last`, both included."""

    first: int
    last: int
    size: int


class Occupancy:
    """The ranges that are taken at each of `times` moments."""

    def __init__(self, times: int) -> None:
        self._alive: list[list[tuple[int, int]]] = [[] for _ in range(times)]
        self._starting: list[list[tuple[int, int]]] = [[] for _ in range(times)]

    def add(self, first: int, last: int, offset: int, size: int) -> None:
        span = offset, offset + size
        self._starting[first].append(span)
        for spans in self._alive[first : last + 1]:
            spans.append(span)

    def remove(self, first: int, last: int, offset: int, size: int) -> None:
        span = offset, offset + size
        self._starting[first].remove(span)
        for spans in self._alive[first : last + 1]:
            spans.remove(span)

    def gaps(self, first: int, last: int, end: float) -> Iterator[tuple[int, int]]:
        """The ranges below `end` that are free for all that time, lowest first."""
        spans = self._alive[first] + [span for spans in self._starting[first + 1 : last + 1] for span in spans]
        spans.sort()
        top = 0
        for low, high in spans:
            if low > top:
                yield top, low
            top = max(top, high)
        if end > top:
            yield top, end  # type: ignore[misc]

    def lowest(self, first: int, last: int, size: int, end: float = math.inf) -> int | None:
        return next((low for low, high in self.gaps(first, last, end) if min(high, end) - low >= size), None)


def peak(blocks: Sequence[Block]) -> int:
    """The most bytes alive at once, which no packing can beat."""
    changes = sorted([(block.first, block.size) for block in blocks] + [(b.last + 0.5, -b.size) for b in blocks])
    alive = most = 0
    for _, change in changes:
        alive += change
        most = max(most, alive)
    return most


def height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.size for block, offset in zip(blocks, offsets, strict=True)), default=0)


def allocate(blocks: Sequence[Block], goal: int = 0) -> list[int]:
    """An offset for each block. It stops searching once the blocks lie below `goal`, or as low as they can."""
    goal = max(goal, peak(blocks))
    blocks = _renumbered(blocks)
    best: list[int] = []
    for key in (lambda b: (-b.size, b.first), lambda b: (b.first - b.last, -b.size)):
        offsets = _first_fit(blocks, sorted(range(len(blocks)), key=lambda i: key(blocks[i])))
        if not best or height(blocks, offsets) < height(blocks, best):
            best = offsets
        if height(blocks, best) <= goal:
            break
    return best


def _renumbered(blocks: Sequence[Block]) -> list[Block]:
    import bisect

    starts = sorted({block.first for block in blocks})
    return [Block(bisect.bisect_left(starts, a), bisect.bisect_right(starts, b) - 1, size) for a, b, size in blocks]


def _first_fit(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    taken, offsets = Occupancy(max((block.last for block in blocks), default=0) + 1), [0] * len(blocks)
    for index in order:
        first, last, size = blocks[index]
        offsets[index] = taken.lowest(first, last, size) or 0
        taken.add(first, last, offsets[index], size)
    return offsets
