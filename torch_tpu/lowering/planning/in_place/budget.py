"""Finds the quickest arrangement that fits the RAM, or the smallest of all."""

import bisect
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import MAX_MEMORY_BYTES, STACK_BYTES, Target
from torch_tpu.lowering.planning.addresses import Addresses, find_lives
from torch_tpu.lowering.planning.emission import Listing, emit
from torch_tpu.lowering.planning.in_place.bands import BAND_COUNTS, Bands, Option, schedule_of
from torch_tpu.lowering.planning.in_place.overlaps import pack
from torch_tpu.lowering.planning.regions import Room
from torch_tpu.lowering.planning.rewrites.splitting import layer
from torch_tpu.lowering.planning.schedule import Group, Schedule
from torch_tpu.lowering.planning.tasks import Job

ROOM = Room(DDR, MAX_MEMORY_BYTES, 8)  # no op is split, since its weights never enter RAM
_GAPS = (0, 0.02, 0.05, 0.1, 0.2)  # shares of the arena to allow for gaps, until the buffers pack

# Each layer that writes over its input starts a band lower, so where buffers do not pack, thinner bands help.
_ATTEMPTS = [*((0, count) for count in BAND_COUNTS), *((gaps, BAND_COUNTS[-1]) for gaps in _GAPS[1:])]


class Fit(NamedTuple):
    schedule: Schedule
    listing: Listing
    addresses: Addresses


def fit_in_place(job: Job, target: Target, objective: str) -> Fit:
    bands, budget = Bands(job, target, ROOM), target.local.size - STACK_BYTES
    if objective != "memory":
        for gaps, fewest in _ATTEMPTS:
            if options := bands.cheapest(int(budget * (1 - gaps)), fewest):
                fit, arena = _packed(job, options, budget)
                if arena <= budget:
                    return fit
    options, fit, arena = _smallest(job, bands)
    if arena > budget:
        raise _too_small(job, target, options, arena)
    return fit


def _smallest(job: Job, bands: Bands) -> tuple[list[Option], Fit, int]:
    """It does not depend on the budget, so the size that a refusal names is enough."""
    plain = bands.cheapest(MAX_MEMORY_BYTES) or []
    most = max((option.need for option in plain), default=0)
    thinnest = BAND_COUNTS[-1]
    least = bisect.bisect_left(range(most), True, key=lambda budget: bands.cheapest(budget, thinnest) is not None)
    best = plain, *_packed(job, plain, 0)
    for gaps in _GAPS:
        if (goal := int(least * (1 + gaps))) >= best[2]:
            break
        options = bands.cheapest(goal, thinnest) or []
        best = min(best, (options, *_packed(job, options, goal)), key=lambda tried: tried[2])
    return best


def _packed(job: Job, options: list[Option], goal: int) -> tuple[Fit, int]:
    """The options with addresses, below `goal` if they can be, and the size of their arena."""
    schedule = schedule_of(job, options)
    listing = emit(schedule, ROOM, False)
    lives = find_lives(job, listing.actions)
    offsets = pack(listing.actions, lives, goal, ROOM)
    arena = max((offset + ROOM.aligned(buffer.nbytes) for buffer, offset in offsets.items()), default=0)
    addresses = {job.image: 0} | {buffer: job.image.nbytes + offset for buffer, offset in offsets.items()}
    need = max((option.need for option in options), default=arena)
    return Fit(schedule, listing, Addresses(addresses, lives, min(need, arena), [])), arena


def _too_small(job: Job, target: Target, options: list[Option], arena: int) -> TpuError:
    culprit = ""
    if options:
        stage = max(options, key=lambda option: option.need).stage
        culprit = (
            f" The most is needed at {layer(stage.works[-1].op if isinstance(stage, Group) else job.ops[stage.op])}."
        )
    return TpuError(
        f"The program needs {arena + STACK_BYTES:,} bytes of {target.local.name} memory, {STACK_BYTES:,} of them for "
        f"the stack, and target {target.name!r} has {target.local.size:,}.{culprit} "
        "Choose a target with at least that much, a narrower precision, or a smaller input."
    )
