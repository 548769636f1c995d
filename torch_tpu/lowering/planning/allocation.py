"""Packs blocks with known lifetimes into one memory. The search takes a fixed count of steps, so plans repeat."""

import bisect
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

STEPS = 1_200_000  # placements that a search may try
QUICK_STEPS = 20_000  # the same, once the packing is within `CLOSE` of the bound
CLOSE = 1.04
EPOCH = 300  # passes with one tactic
TACTICS = ((1.0, False), (0.3, True), (1.0, True), (0.3, False))  # how far to promote; whether exact fits go first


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
            bisect.insort(spans, span)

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
            if high > top:
                top = high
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


def allocate(blocks: Sequence[Block], goal: int = 0, steps: int = STEPS) -> list[int]:
    """An offset for each block. It stops searching once the blocks lie below `goal`, or as low as they can."""
    goal, offsets = max(goal, peak(blocks)), largest_first(blocks)
    if height(blocks, offsets) <= goal:
        return offsets
    parts = sorted(_independent_parts(blocks, offsets), key=lambda part: -len(part[1]))
    total = sum(len(members) for _, members in parts)
    for floor, members in parts:
        part = _renumbered([blocks[index] for index in members])
        packing = _search(part, goal - floor, steps * len(part) // total)
        goal = max(goal, floor + height(part, packing))
        for index, offset in zip(members, packing, strict=True):
            offsets[index] = floor + offset
    return offsets


def largest_first(blocks: Sequence[Block]) -> list[int]:
    return _first_fit(_renumbered(blocks), sorted(range(len(blocks)), key=lambda i: (-blocks[i].size, blocks[i].first)))


def _independent_parts(blocks: Sequence[Block], offsets: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Sets of blocks that share no moment, each with its floor. A block that outlasts its set goes in that floor."""
    blocks = _renumbered(blocks)
    pending = [(0, sorted(range(len(blocks)), key=lambda index: blocks[index].first))]
    while pending:
        floor, members = pending.pop()
        runs: list[list[int]] = []
        end = -1
        for index in members:
            if blocks[index].first > end:
                runs.append([])
            runs[-1].append(index)
            end = max(end, blocks[index].last)
        if len(runs) != 1:
            pending += [(floor, run) for run in runs]
            continue
        span = blocks[members[0]].first, end
        rest = [index for index in members if blocks[index][:2] != span]
        for index in members:
            if blocks[index][:2] == span:
                offsets[index], floor = floor, floor + blocks[index].size
        if len(rest) == len(members):
            yield floor, members
        else:
            pending.append((floor, rest))


def _search(blocks: list[Block], goal: int, steps: int) -> list[int]:
    """Packs again and again, each time promoting the blocks that stuck out furthest.

    Promotion can go round in circles, so it starts from a fresh order when no tactic has helped.
    """
    best = largest_first(blocks)
    if height(blocks, best) <= goal:
        return best
    order = sorted(range(len(blocks)), key=lambda i: (blocks[i].first - blocks[i].last, -blocks[i].size))
    best = min(best, _first_fit(blocks, order), key=lambda offsets: height(blocks, offsets))
    chance, lowest, hopeful = random.Random(0), height(blocks, best), 0
    rank = {index: place / len(order) for place, index in enumerate(order)}
    for attempt in range(steps // len(blocks)):
        if lowest <= goal or (lowest <= goal * CLOSE and attempt * len(blocks) > QUICK_STEPS):
            break
        promotion, exact_first = TACTICS[attempt // EPOCH % len(TACTICS)]
        if attempt - hopeful > 2 * EPOCH * len(TACTICS):
            rank, hopeful = _fresh_ranks(blocks, chance.randrange(1, 5)), attempt
        order.sort(key=rank.__getitem__)
        offsets = _skyline(blocks, order, exact_first)
        tops = [offset + block.size for offset, block in zip(offsets, blocks, strict=True)]
        if max(tops) < lowest:
            best, lowest, hopeful = offsets, max(tops), attempt
        for index, top in enumerate(tops):
            if 2 * top > goal + lowest:
                rank[index] -= chance.random() * promotion
    return best


def _fresh_ranks(blocks: list[Block], power: int) -> dict[int, float]:
    """Long lives first, and the more so the greater `power`. Integer keys give every host the same order."""
    weights = [(last - first + 1) ** (2 * power) * size for first, last, size in blocks]
    order = sorted(range(len(blocks)), key=lambda index: -weights[index])
    return {index: place / len(order) for place, index in enumerate(order)}


def _skyline(blocks: list[Block], order: list[int], exact_first: bool) -> list[int]:
    """Fills the lowest flat stretch of the outline with the first block that fits it, or levels it if none does.

    Sets of blocks are integers, with a bit for each place in `order`.
    """
    times = max(block.last for block in blocks) + 1
    start_from, end_by = [0] * (times + 1), [0] * (times + 1)
    for place, index in enumerate(order):
        start_from[blocks[index].first] |= 1 << place
        end_by[blocks[index].last + 1] |= 1 << place
    for time in range(times):
        start_from[times - 1 - time] |= start_from[times - time]
        end_by[time + 1] |= end_by[time]
    waiting, offsets = start_from[0], [0] * len(blocks)
    wall = sum(block.size for block in blocks) + 1
    levels, edges = [wall, 0, wall], [-1, 0, times]
    while waiting:
        level = min(levels)
        at = levels.index(level)
        left, right = edges[at], edges[at + 1]
        if fitting := waiting & start_from[left] & end_by[right]:
            if exact_first:
                fitting = fitting & ~(start_from[left + 1] | end_by[right - 1]) or fitting
            fitting &= -fitting
            waiting ^= fitting
            index = order[fitting.bit_length() - 1]
            first, last, size = blocks[index]
            offsets[index] = level
            if last + 1 < right:
                levels.insert(at + 1, level)
                edges.insert(at + 1, last + 1)
            if first > left:
                at += 1
                levels.insert(at, level)
                edges.insert(at, first)
            levels[at] += size
        else:
            levels[at] = min(levels[at - 1], levels[at + 1])
        for stretch in (at + 1, at):
            if levels[stretch] == levels[stretch - 1]:
                del levels[stretch], edges[stretch]
    return offsets


def _renumbered(blocks: Sequence[Block]) -> list[Block]:
    """The same overlaps, with time counted in the moments at which some block starts."""
    starts = sorted({block.first for block in blocks})
    return [Block(bisect.bisect_left(starts, a), bisect.bisect_right(starts, b) - 1, size) for a, b, size in blocks]


def _first_fit(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    taken, offsets = Occupancy(max((block.last for block in blocks), default=0) + 1), [0] * len(blocks)
    for index in order:
        first, last, size = blocks[index]
        offsets[index] = taken.lowest(first, last, size) or 0
        taken.add(first, last, offsets[index], size)
    return offsets
