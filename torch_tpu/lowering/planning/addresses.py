"""Gives each buffer an address, and then moves those that loads fill to where the loads can start early."""

import bisect
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.allocation import QUICK_STEPS, Block, Occupancy, allocate, height, peak
from torch_tpu.lowering.planning.bufferise import DDR_ALIGNMENT
from torch_tpu.lowering.planning.emission import Action, Kind, Listing
from torch_tpu.lowering.planning.middle_memory import Middle
from torch_tpu.lowering.planning.regions import Buffer, Room
from torch_tpu.lowering.planning.tasks import Job, stretch_over_loops
from torch_tpu.lowering.planning.timing import Clock

MOST_AHEAD = 128  # moments at which a buffer opens: a load is planned no earlier, which keeps planning time linear

Lives = dict[Buffer, list[int]]


class Addresses(NamedTuple):
    """`overflow` lists the buffers that lie past the end of their space, each with the bytes by which it does."""

    of: dict[Buffer, int]
    lives: Lives
    arena_lower_bound: int
    overflow: list[tuple[Buffer, int]]


def find_lives(job: Job, actions: list[Action]) -> Lives:
    """The first and last action of each buffer. Uploads come at −1, and downloads after the last action."""
    lives, loops = {buffer: [-1, -1] for buffer in job.inputs}, []
    for index, action in enumerate(actions):
        for region in action.regions:
            if life := lives.get(region[0]):
                life[1] = index
            else:
                lives[region[0]] = [index, index]
        if action.kind is Kind.LOOP:
            opened = index
        elif action.kind is Kind.LOOP_END:
            loops.append((opened, index))
    for buffer in job.lasting:
        lives.setdefault(buffer, [-1, -1])[1] = len(actions)
    lives.pop(job.image, None)
    stretch_over_loops(lives, loops)
    return lives


def assign_addresses(job: Job, listing: Listing, given: dict[Buffer, int], target: Target, clock: Clock) -> Addresses:
    room, lives = Room.of(target), find_lives(job, listing.actions)
    for slot, start in listing.slots.items():  # a group's slots are all apart, or its engines could not overlap
        if slot in lives:
            lives[slot][0] = start
    addresses, lower_bound = {job.image: 0, **given}, 0
    overflow: list[tuple[Buffer, int]] = []
    needed_from = _prefetch_starts(listing, clock)
    for memory in range(len(target.memories)):
        buffers = [buffer for buffer in lives if listing.memory(buffer) == memory and buffer not in given]
        alignment = DDR_ALIGNMENT if memory == DDR else room.alignment
        blocks = [Block(*lives[buffer], -(-buffer.nbytes // alignment) * alignment) for buffer in buffers]  # type: ignore[call-arg]
        if memory == DDR:
            lower_bound = peak([block._replace(size=b.nbytes) for block, b in zip(blocks, buffers, strict=True)])
            offsets = [job.image.nbytes + offset for offset in allocate(blocks)]
        else:
            space = room.capacity if memory == room.local else Middle(target).staging_bytes
            fixed = [index for index, buffer in enumerate(buffers) if buffer not in listing.pieces]
            packing = allocate([blocks[index] for index in fixed], 0 if listing.pieces else space, QUICK_STEPS)
            placed = dict(zip(fixed, packing, strict=True))
            if not overflow and height([blocks[index] for index in fixed], packing) <= space:
                wishes = [min(needed_from.get(buffer, lives[buffer][0]), lives[buffer][0]) for buffer in buffers]
                _move_for_prefetch(blocks, placed, wishes, space)
            offsets = [placed.get(index, space) for index in range(len(blocks))]
            ends = (offset + block.size for offset, block in zip(offsets, blocks, strict=True))
            overflow += [(buffer, end - space) for buffer, end in zip(buffers, ends, strict=True) if end > space]
        addresses.update(zip(buffers, offsets, strict=True))
    for memory in range(DDR + 1, room.local):
        _close_holes(addresses, [buffer for buffer in lives if listing.memory(buffer) == memory], room)
    return Addresses(addresses, lives, lower_bound, overflow)


def packed_tightly(addresses: Addresses, listing: Listing, room: Room) -> Addresses:
    """With each inner memory as low as it will go, though loads then have no room to start early."""
    packed = dict(addresses.of)
    for memory in range(DDR + 1, room.local + 1):
        buffers = [buffer for buffer in addresses.lives if listing.memory(buffer) == memory]
        blocks = [Block(*addresses.lives[buffer], room.aligned(buffer.nbytes)) for buffer in buffers]  # type: ignore[call-arg]
        tries = [packed[buffer] for buffer in buffers], allocate(blocks, steps=QUICK_STEPS)
        packed.update(zip(buffers, min(tries, key=lambda offsets: height(blocks, offsets)), strict=True))
    return addresses._replace(of=packed)


def _close_holes(addresses: dict[Buffer, int], buffers: list[Buffer], room: Room) -> None:
    """A middle memory is filled from both ends, above a reserve for tiles. This removes what nothing ever used."""
    top = removed = 0
    for buffer in sorted(buffers, key=addresses.__getitem__):
        removed += max(addresses[buffer] - top, 0)
        top = max(top, addresses[buffer] + room.aligned(buffer.nbytes))
        addresses[buffer] -= removed


def _prefetch_starts(listing: Listing, clock: Clock) -> dict[Buffer, int]:
    """For each buffer that a load fills, the action from which it must be free if compute is never to wait.

    Compute is laid end to end, and each DMA engine's loads are then packed backwards from when they are needed.
    """
    actions = listing.actions
    computes, starts, now = [], [], 0
    for index, action in enumerate(actions):
        if action.kind is Kind.COMPUTE:
            computes.append(index)
            starts.append(now)
            now += clock.cycles(action)
    latest = [now] * clock.engines  # by when each engine must have started what follows
    needed: dict[Buffer, int] = {}
    wishes: dict[Buffer, int] = {}
    for action in reversed(actions):
        if action.kind is Kind.COMPUTE:
            now -= clock.cycles(action)
            for region in action.regions:
                needed[region[0]] = now
        elif action.kind not in (Kind.LOOP, Kind.LOOP_END):
            engine, target = clock.engine(action), action.regions[-1][0]
            deadline = needed.get(target, now) if action.kind is Kind.LOAD else latest[engine]
            needed[action.regions[0][0]] = latest[engine] = min(latest[engine], deadline) - clock.cycles(action)
            if action.kind is Kind.LOAD and computes:
                wishes[target] = computes[max(bisect.bisect_right(starts, latest[engine]) - 1, 0)]
    return wishes


def _move_for_prefetch(blocks: list[Block], offsets: dict[int, int], wishes: list[int], space: int) -> None:
    """In order of use, moves each block to the lowest address that is free from its wish, or from soonest after.

    A block that has no offset yet gets one if there is room.
    """
    times = sorted({*wishes, *(block.first for block in blocks)})
    spans = [(bisect.bisect_left(times, first), bisect.bisect_right(times, last) - 1) for first, last, _ in blocks]
    taken = Occupancy(len(times))
    for index, offset in offsets.items():
        taken.add(*spans[index], offset, blocks[index].size)
    for index, ((first, last), block) in enumerate(zip(spans, blocks, strict=True)):
        early = max(bisect.bisect_left(times, wishes[index]), first - MOST_AHEAD)
        if index in offsets:
            taken.remove(first, last, offsets[index], block.size)
        elif (free := taken.lowest(first, last, block.size, space)) is not None:
            offsets[index] = free
        else:
            return
        trial = early
        while early < first:  # the earliest start that has room, by bisection
            free = taken.lowest(trial, last, block.size, space)
            if free is None:
                early = trial + 1
            else:
                first, offsets[index] = trial, free
            trial = (early + first) // 2
        taken.add(first, last, offsets[index], block.size)
