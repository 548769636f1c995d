"""Planning from top to bottom: homes, groups, the middle memory, actions, addresses, commands."""

from operator import attrgetter

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.executable import OBJECTIVES, Executable
from torch_tpu.ir.garbage import uncollected
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.addresses import assign_addresses, packed_tightly
from torch_tpu.lowering.planning.assembly import Draft, Fit, assemble
from torch_tpu.lowering.planning.bufferise import build_job
from torch_tpu.lowering.planning.emission import emit
from torch_tpu.lowering.planning.grouping import Search
from torch_tpu.lowering.planning.in_place import budget
from torch_tpu.lowering.planning.middle_memory import Middle
from torch_tpu.lowering.planning.regions import Room
from torch_tpu.lowering.planning.rewrites.splitting import TooSmall, fit_ops, layer
from torch_tpu.lowering.planning.schedule import Schedule
from torch_tpu.lowering.planning.streaming import with_streamed_weights
from torch_tpu.lowering.planning.tasks import Job
from torch_tpu.lowering.planning.timing import Clock

ATTEMPTS = 5  # at packing local memory, before no tensor stays there between groups
MOST_GROWTH = 8  # in commands, which take flash and time, for the sake of RAM
LEAST_GAIN = 0.05  # of the RAM, for which half the local memory is worth its cycles
STALLING = 1.12  # times the busiest engine's cycles: below this, streaming is not worth planning twice for
LEAST_SPEEDUP = 0.01  # for which streaming is worth its commands
_MEASURES = {"cycles": attrgetter("cycles"), "traffic": attrgetter("ddr_bytes"), "memory": attrgetter("arena_bytes")}


@uncollected()
def plan(graph: Graph, target: Target, *, objective: str = "cycles", keep_all: bool = False) -> Executable:
    """The commands and memory plan for a verified graph. The same arguments always give the same plan."""
    if objective not in OBJECTIVES:
        raise TpuError(f"{objective!r:.40} is no objective. {suggestion(objective, OBJECTIVES)}")
    if target.in_place:
        job = build_job(graph, budget.ROOM, keep_all)
        draft = Draft.of(job, budget.fit_in_place(job, target, objective), target)
        return assemble(graph, job, draft, target, objective, keep_all)
    job, ddr = _job(graph, target, keep_all), target.memories[DDR].size

    def searched(aim: str) -> Executable:
        draft = Draft.of(job, _fit(job, Search(job, target, aim), target), target)
        return assemble(graph, job, _with_fewer_stalls(job, draft, target), target, objective, keep_all)

    aims = dict.fromkeys([objective, "cycles"])  # the search is not exhaustive, so the default's plan may be the best
    plans = list(map(searched, aims))
    if "memory" not in aims and all(each.memory_bytes[DDR] > ddr for each in plans):
        plans.append(searched("memory"))
    best = min(plans, key=lambda e: (max(e.memory_bytes[DDR], ddr), _MEASURES[objective](e.stats), e.stats.cycles))
    if best.memory_bytes[DDR] > ddr:
        raise _ddr_error(best)
    return _in_least_ram(best) if objective == "memory" and len(target.memories) > 2 else best


def _in_least_ram(start: Executable) -> Executable:
    """Where a middle memory takes the activations, the arena says little. This lowers the sum of all the memories."""
    graph, best, smaller = start.graph, start, start.target
    while True:
        room = Room.of(smaller)
        try:
            job = build_job(graph, room, start.keep_all)
            search = Search(job, smaller, "memory", arena_depth=room.local - 1)
            schedule, listing, addresses = _fit(job, search, smaller)
        except (TooSmall, TpuError):
            return best
        fit = schedule, listing, packed_tightly(addresses, listing, room)
        tried = assemble(graph, job, Draft.of(job, fit, smaller), start.target, "memory", start.keep_all)
        spills = tried.memory_bytes[DDR] > start.memory_bytes[DDR]
        if spills or tried.stats.commands > MOST_GROWTH * start.stats.commands:
            return best
        if _all_ram(tried) <= (1 - LEAST_GAIN) * _all_ram(best):
            best = tried
        elif smaller is not start.target:
            return best
        smaller = smaller.with_local_memory(max(min(tried.memory_bytes[-1], room.capacity) // 2, 1))


def _all_ram(executable: Executable) -> int:
    return sum(executable.memory_bytes) - executable.constant_bytes


def plan_by_layer(graph: Graph, target: Target) -> Executable:
    """The baseline for benchmarks: each op is tiled alone, and every tensor goes out to memory."""
    job = _job(graph, target, False)
    search = Search(job, target, "cycles", longest=1)
    search.withheld = [target.local.size] * len(job.tasks)
    return assemble(graph, job, Draft.of(job, _fit(job, search, target), target), target, "cycles", False)


def _job(graph: Graph, target: Target, keep_all: bool) -> Job:
    room = Room.of(target)
    try:
        return build_job(graph, room, keep_all)
    except TooSmall as failure:
        worst = failure
    while True:  # on to the hungriest layer, so that the size in the message is enough for them all
        try:
            fit_ops(list(graph.walk()), Room.sized(room.local, worst.need))
            break
        except TooSmall as failure:
            worst = failure
    memory = min(target.memories[:DDR:-1], key=lambda memory: memory.size)
    raise TpuError(
        f"{layer(worst.op)} needs {worst.need:,} bytes of {memory.name} memory for its smallest tile, and target "
        f"{target.name!r} has {memory.size:,}. Choose a target with at least that much, or a narrower precision."
    )


def _fit(job: Job, search: Search, target: Target) -> Fit:
    """The search counts bytes, not gaps. Where they do not pack, it runs again with less memory at those tasks."""
    room, middle = Room.of(target), Middle(target)
    for attempt in range(ATTEMPTS + 1):
        if attempt == ATTEMPTS:
            search.withheld = [room.capacity] * len(job.tasks)
        schedule, listing, addresses = _addressed(job, middle.fill(job, search.run()), target)
        if not addresses.overflow:
            return schedule, listing, addresses
        more: dict[int, int] = {}
        for buffer, excess in addresses.overflow:
            first, last = (listing.actions[index].stage for index in addresses.lives[buffer])
            for task in range(schedule.lasts[first - 1] + 1 if first else 0, schedule.lasts[last] + 1):
                more[task] = max(more.get(task, 0), excess, room.capacity // 32 << attempt)
        for task, nbytes in more.items():
            search.withheld[task] += nbytes
    raise AssertionError("the slots of one group at a time always pack")


def _addressed(job: Job, schedule: Schedule, target: Target) -> Fit:
    listing = emit(schedule, Room.of(target), Middle(target).doubles_stages)
    return (
        schedule,
        listing,
        assign_addresses(job, listing, schedule.addresses, target, Clock(listing, job.ops, target)),
    )


def _with_fewer_stalls(job: Job, plain: Draft, target: Target) -> Draft:
    """The same groups with their weights streamed, if engines wait for each other and that helps."""
    before = plain.encoded
    if before.cycles <= STALLING * before.busiest:
        return plain
    schedule, listing, addresses = _addressed(job, with_streamed_weights(plain.schedule, target), target)
    if addresses.overflow:
        return plain
    streamed = Draft.of(job, (schedule, listing, addresses), target)
    quicker = streamed.encoded.cycles <= (1 - LEAST_SPEEDUP) * before.cycles
    no_larger = streamed.encoded.ddr_bytes <= before.ddr_bytes and streamed.top(DDR) <= plain.top(DDR)
    return streamed if quicker and no_larger else plain


def _ddr_error(executable: Executable) -> TpuError:
    memory, stats = executable.target.memories[DDR], executable.stats
    sizes = {content: nbytes for _, nbytes, content in executable.constants}
    largest = max(executable.ops, key=lambda op: sizes.get(op, 0) + op.output.nbytes, default=None)
    culprit = f" The largest layer is {layer(largest)}." if largest else ""
    return TpuError(
        f"The program needs {executable.memory_bytes[DDR]:,} bytes of {memory.name} memory, {stats.arena_bytes:,} of "
        f"them for activations, and target {executable.target.name!r} has {memory.size:,}.{culprit} "
        "Choose a target with at least that much, a narrower precision, or a smaller input."
    )
