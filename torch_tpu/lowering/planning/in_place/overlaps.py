"""Packs buffers in one memory. Where room is short, one may grow into the part of another that is no longer needed."""

from collections.abc import Iterator

import numpy as np

from torch_tpu.lowering.planning.addresses import Lives
from torch_tpu.lowering.planning.allocation import QUICK_STEPS, Block, allocate, height
from torch_tpu.lowering.planning.emission import Action
from torch_tpu.lowering.planning.regions import Buffer, Room

MOST_TRIES = 20_000  # placements, for each height
STRETCHES = (1, 1.01, 1.03, 1.06, 1.12, 1.25)  # of the goal


class _Outline:
    """A buffer's bytes from `low` to `high` are those that matter, at each moment of its life."""

    def __init__(self, block: Block) -> None:
        self.first, self.last, self.size = block
        self.low, self.high = np.full(block.last + 1 - block.first, block.size), np.zeros(block.last + 1 - block.first)

    def touch(self, time: int, low: int, high: int) -> None:
        at = time - self.first
        self.low[at], self.high[at] = min(self.low[at], low), max(self.high[at], high)

    def close(self) -> None:
        """A byte matters from its first touch to its last. A life that outlasts its touches holds every byte."""
        for time in (self.first, self.last):
            if not self.high[time - self.first]:
                self.touch(time, 0, self.size)
        self.low, self.high = np.minimum.accumulate(self.low[::-1])[::-1], np.maximum.accumulate(self.high)

    def lead(self, upper: "_Outline") -> int:
        """How far below `upper` this buffer must start."""
        first, end = max(self.first, upper.first), min(self.last, upper.last) + 1
        own, other = (
            self.high[first - self.first : end - self.first],
            upper.low[first - upper.first : end - upper.first],
        )
        return int((own - other).max())


def pack(actions: list[Action], lives: Lives, goal: int, room: Room) -> dict[Buffer, int]:
    """An offset for each buffer, with all below `goal` if possible. Those that last a whole run come first."""
    offsets, floor = {}, 0
    for buffer, life in lives.items():
        if life == [-1, len(actions)]:
            offsets[buffer], floor = floor, floor + room.aligned(buffer.nbytes)
    buffers = sorted((buffer for buffer in lives if buffer not in offsets), key=lambda buffer: lives[buffer][0])
    blocks = [Block(lives[buffer][0], lives[buffer][1], room.aligned(buffer.nbytes)) for buffer in buffers]
    packing = allocate(blocks, steps=QUICK_STEPS)
    ceilings = [int((goal - floor) * stretch) // room.alignment * room.alignment for stretch in STRETCHES]
    if ceilings := [ceiling for ceiling in ceilings if 0 < ceiling < height(blocks, packing)]:
        bans = _bans(_outlines(actions, dict(zip(buffers, blocks, strict=True))), room)
        packing = next(filter(None, (_search(blocks, bans, ceiling) for ceiling in ceilings)), packing)
    return offsets | {buffer: floor + offset for buffer, offset in zip(buffers, packing, strict=True)}


def _outlines(actions: list[Action], blocks: dict[Buffer, Block]) -> list[_Outline]:
    outlines = {buffer: _Outline(block) for buffer, block in blocks.items()}
    for time, action in enumerate(actions):
        for region in action.regions:
            if outline := outlines.get(region.buffer):
                outline.touch(
                    time, *((0, outline.size) if region.step else (region.offset, region.offset + region.extent))
                )
    for outline in outlines.values():
        outline.close()
    return list(outlines.values())


Bans = list[list[tuple[int, int, int]]]


def _bans(outlines: list[_Outline], room: Room) -> Bans:
    """For each buffer, each earlier one that it meets, and how far below or above that one's start it must begin."""
    bans: Bans = []
    alive: list[int] = []
    for index, new in enumerate(outlines):
        alive = [other for other in alive if outlines[other].last >= new.first]
        bans.append([(i, room.aligned(new.lead(outlines[i])), room.aligned(outlines[i].lead(new))) for i in alive])
        alive.append(index)
    return bans


def _search(blocks: list[Block], bans: Bans, ceiling: int) -> list[int] | None:
    """Places the buffers as they are born, and backs up when one has no place."""
    offsets: list[int] = []
    choices: list[Iterator[int]] = []
    visited: set[tuple[int, ...]] = set()
    for _ in range(MOST_TRIES + len(blocks)):
        index = len(offsets)
        if index == len(blocks):
            return offsets
        if len(choices) == index:
            situation = index, *(offsets[other] for other, _, _ in bans[index])
            banned = [(offsets[other] - below, offsets[other] + above) for other, below, above in bans[index]]
            choices.append(iter([] if situation in visited else _places(banned, ceiling - blocks[index].size)))
            visited.add(situation)
        if (offset := next(choices[-1], None)) is not None:
            offsets.append(offset)
        elif offsets:
            del offsets[-1], choices[-1]
        else:
            break
    return None


def _places(banned: list[tuple[int, int]], top: int) -> list[int]:
    """The ends of the free ranges. High ones come first, since the next buffer may need to start just below."""
    ends = [top, 0, *sorted((end for span in banned for end in span), reverse=True)]
    return [at for at in dict.fromkeys(ends) if 0 <= at <= top and not any(low < at < high for low, high in banned)]
