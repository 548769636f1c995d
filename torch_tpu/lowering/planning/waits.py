"""Orders the actions for the engines, and makes them commands with the fewest waits that keep them safe."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from torch_tpu.ir import cost
from torch_tpu.ir.commands import DDR, Command, Compute, Dma, GatherRows, Repeat, ScatterRows, View
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.emission import Action, Kind, Listing
from torch_tpu.lowering.planning.regions import Buffer, Region

MOST_SINKING = 16  # stores that are held back at once
_TRANSFERS: dict[Kind, Callable[..., Command]] = {
    **dict.fromkeys((Kind.LOAD, Kind.STORE, Kind.COPY), Dma),
    Kind.PICK: GatherRows,
    Kind.PUT: ScatterRows,
}


class Encoded(NamedTuple):
    commands: tuple[Command, ...]
    cycles: int
    ddr_bytes: int
    busiest: int  # the cycles of the engine with the most work


def sink_stores(listing: Listing, addresses: dict[Buffer, int]) -> list[Action]:
    """Lets the next step's loads overtake stores. A store waits for compute, and would hold up the loads behind it."""

    def overlap(first: Region, second: Region) -> bool:
        a, b = first.buffer, second.buffer
        if a is b:
            return first.may_overlap(second)
        apart = addresses[a] + a.nbytes <= addresses[b] or addresses[b] + b.nbytes <= addresses[a]
        return not apart and listing.memory(a) == listing.memory(b)

    def conflict(action: Action, store: Action) -> bool:
        source, target = store.regions
        return overlap(action.regions[-1], source) or any(overlap(region, target) for region in action.regions)

    ordered: list[Action] = []
    pending: list[Action] = []
    overtaken = False
    for action in listing.actions:
        if action.kind is Kind.STORE and len(pending) < MOST_SINKING:
            pending.append(action)
            continue
        passes = action.kind is Kind.LOAD or (action.kind is Kind.COMPUTE and not overtaken)
        if pending and (not passes or any(conflict(action, store) for store in pending)):
            ordered += pending
            pending = []
        overtaken = bool(pending) and (overtaken or action.kind is Kind.LOAD)
        ordered.append(action)
    return ordered + pending


class _History:
    """For each buffer, the last command of each engine that wrote it, and the last that touched it at all.

    A new buffer takes over the history of those that lay at its addresses before.
    """

    def __init__(self, listing: Listing, addresses: dict[Buffer, int], engines: int) -> None:
        self._listing, self._addresses, self._engines = listing, addresses, engines
        self.of: dict[Buffer, tuple[list[int], list[int]]] = {}
        self._edges: list[list[int]] = [[0] for _ in range(engines)]
        self._touched: list[list[list[int]]] = [[[-1] * engines] for _ in range(engines)]

    def open(self, buffer: Buffer) -> tuple[list[int], list[int]]:
        memory, low = self._listing.memory(buffer), self._addresses[buffer]
        edges, owners, high = self._edges[memory], self._touched[memory], low + buffer.nbytes
        first, end = bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)
        touched = [max(column) for column in zip([-1] * self._engines, *owners[first:end], strict=True)]
        if end == len(edges) or edges[end] > high:
            edges.insert(end, high)
            owners.insert(end, owners[end - 1])
        first += edges[first] < low
        edges[first:end], owners[first:end] = [low], [touched]
        self.of[buffer] = list(touched), touched
        return self.of[buffer]


def encode(
    actions: list[Action], listing: Listing, addresses: dict[Buffer, int], ops: tuple[Op, ...], target: Target
) -> Encoded:
    engines = cost.engine_count(target)
    history, memories = _History(listing, addresses, engines), listing.memories
    commands: list[Command] = []
    finish: list[int] = []
    known: list[list[int]] = []  # for each command, the last of each engine that has surely finished when it has
    seen = [[-1] * engines for _ in range(engines)]  # the same for each engine's latest command
    free, traffic, rounds, opened = [0] * engines, 0, 1, 0
    busy = [0] * engines
    dearest = {action.op: action.stage for action in actions if action.kind is Kind.LOOP}
    for kind, op, stage, regions, detail in actions:
        index = len(commands)
        views = [View(memories.get(r[0], DDR), addresses[r[0]] + r[1], *r[2:]) for r in regions]
        if kind is Kind.LOOP or kind is Kind.LOOP_END:
            if kind is Kind.LOOP:
                rounds, opened = detail[0] * (stage == dearest[op]), index
                commands.append(loop := Repeat(detail[0], 0, op, *views))
                finish.append(max(free))
                known.append([index] * engines)
            else:
                commands[opened] = loop._replace(length=index - opened - 1)
            free = [finish[opened] + (max(free) - finish[opened]) * rounds] * engines
            seen = [[index - 1] * engines for _ in range(engines)]
            rounds = rounds if kind is Kind.LOOP else 1
            continue
        engine = engines - 1 if kind is Kind.COMPUTE or target.in_place else min(views[0].memory, views[-1].memory)
        records = [history.of.get(region[0]) or history.open(region[0]) for region in regions]
        needs = list(map(max, *(record[0] for record in records[:-1]), records[-1][1]))
        clock = seen[engine]
        clock[engine] = index
        waits: tuple[int, ...] = ()
        for need, other in sorted(zip(needs, range(engines), strict=True), reverse=True):
            if need > clock[other]:
                waits = (need, *waits)
                clock = seen[engine] = list(map(max, clock, known[need]))
        known.append(clock.copy())
        for record in records:
            record[1][engine] = index
        records[-1][0][engine] = index
        command: Command
        if kind is Kind.COMPUTE:
            count = len(ops[op].inputs)
            parameters = views[count].offset if len(views) > count + 1 else 0
            command = Compute(op, detail, tuple(views[:count]), views[-1], parameters, waits)
        else:
            command = _TRANSFERS[kind](*views, op, waits)
            traffic += cost.ddr_bytes(command) * rounds
        commands.append(command)
        start = max([free[engine], *(finish[wait] for wait in waits)])
        free[engine] = start + cost.command_cycles(command, ops, target)
        finish.append(free[engine])
        busy[engine] += (free[engine] - start) * rounds
    return Encoded(tuple(commands), max(free), traffic, max(busy))
