"""From a schedule with addresses to an executable: its commands, its map of memory and its figures."""

import bisect
from typing import NamedTuple

from torch_tpu.ir import cost
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.executable import Executable, LayerGroup, Placement, Stats
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.addresses import Addresses, find_lives
from torch_tpu.lowering.planning.emission import Action, Kind, Listing
from torch_tpu.lowering.planning.schedule import Group, Schedule
from torch_tpu.lowering.planning.tasks import Job
from torch_tpu.lowering.planning.waits import Encoded, encode, sink_stores

Fit = tuple[Schedule, Listing, Addresses]


class Draft(NamedTuple):
    """A fit, with its actions in their final order, and as commands."""

    schedule: Schedule
    listing: Listing
    addresses: Addresses
    actions: list[Action]
    encoded: Encoded

    @staticmethod
    def of(job: Job, fit: Fit, target: Target) -> "Draft":
        _, listing, addresses = fit
        actions = sink_stores(listing, addresses.of)
        return Draft(*fit, actions, encode(actions, listing, addresses.of, job.ops, target))

    def top(self, memory: int) -> int:
        buffers = (buffer for buffer in self.addresses.lives if self.listing.memory(buffer) == memory)
        return max((self.addresses.of[buffer] + buffer.nbytes for buffer in buffers), default=0)


def assemble(graph: Graph, job: Job, draft: Draft, target: Target, objective: str, keep_all: bool) -> Executable:
    schedule, listing, addresses, actions, encoded = draft
    sizes = [max(draft.top(DDR), job.image.nbytes), *map(draft.top, range(DDR + 1, len(target.memories)))]
    groups = _layer_groups(schedule, actions)
    stats = Stats(
        macs=cost.graph_macs(graph),
        cycles=encoded.cycles,
        roofline_cycles=cost.roofline_cycles(graph, target),
        ddr_bytes=encoded.ddr_bytes,
        weight_bytes=sum(constant.nbytes for constant in job.constants),
        arena_bytes=sizes[DDR] - job.image.nbytes,
        arena_lower_bound=addresses.arena_lower_bound,
        local_peak_bytes=sizes[-1] - job.image.nbytes * target.in_place,
        groups=len(groups),
        commands=len(encoded.commands),
    )
    inputs, outputs = (
        [*(schedule.homes[port.tensor] for port in ports), *job.states] for ports in (graph.arguments, graph.returned)
    )
    return Executable(
        graph=graph,
        target=target,
        ops=job.ops,
        commands=encoded.commands,
        constants=job.constants,
        constant_bytes=job.image.nbytes,
        memory_bytes=tuple(sizes),
        input_addresses=tuple(addresses.of[home.buffer] + home.offset for home in inputs),
        output_addresses=tuple(addresses.of[home.buffer] + home.offset for home in outputs),
        placements=_placements(job, schedule, listing, addresses, actions),
        groups=groups,
        stats=stats,
        objective=objective,
        keep_all=keep_all,
    )


def _loop_ends(actions: list[Action]) -> list[int]:
    """The actions that are no commands, so that an action's command is its index less those up to it."""
    return [index for index, action in enumerate(actions) if action.kind is Kind.LOOP_END]


def _layer_groups(schedule: Schedule, actions: list[Action]) -> tuple[LayerGroup, ...]:
    spans: dict[int, list[int]] = {}
    for index, action in enumerate(action for action in actions if action.kind is not Kind.LOOP_END):
        spans.setdefault(action.stage, [index, index])[1] = index
    groups = []
    for index, stage in enumerate(schedule.stages):
        if isinstance(stage, Group):
            axes = zip(stage.works[-1].output.shape, stage.tiling.tile, strict=True)
            slices = tuple(-(-size // tile) for size, tile in axes)
            groups.append(LayerGroup(tuple(work.index for work in stage.works), slices, *spans[index]))  # type: ignore[call-arg]
    return tuple(groups)


def _placements(
    job: Job, schedule: Schedule, listing: Listing, addresses: Addresses, actions: list[Action]
) -> tuple[Placement, ...]:
    skipped = _loop_ends(actions)
    end = max(len(actions) - len(skipped) - 1, 0)
    lives = {
        buffer: [min(max(time - bisect.bisect_right(skipped, time), 0), end) for time in life]
        for buffer, life in find_lives(job, actions).items()
    }
    groups = [stage for stage in schedule.stages if isinstance(stage, Group)]
    inner = {
        w.output for group in groups for w, escapes in zip(group.works, group.escaping, strict=True) if not escapes
    }
    found, filled = [], set()
    for tensor, home in schedule.homes.items():
        if home.buffer in lives and tensor not in inner and not home.step and home.shape == tensor.shape:
            place = listing.memory(home.buffer), addresses.of[home.buffer] + home.offset, home.extent
            found.append(Placement(tensor.name, *place, *lives[home.buffer], home.strides))  # type: ignore[call-arg,arg-type]
            if home.fills_buffer:
                filled.add(home.buffer)
    others = [(buffer.name, buffer) for buffer in lives if buffer not in filled]
    for name, buffer in others + listing.guests:
        found.append(Placement(name, listing.memory(buffer), addresses.of[buffer], buffer.nbytes, *lives[buffer]))  # type: ignore[arg-type]
    return tuple(sorted(dict.fromkeys(found), key=lambda place: (place.memory, place.first, place.offset)))
