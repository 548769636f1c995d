"""Turns a schedule into a list of actions: the commands to be, on buffers that have no addresses yet."""

import enum
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.tensors import Shape, Tensor
from torch_tpu.lowering.planning.estimate import Doubling
from torch_tpu.lowering.planning.regions import Buffer, Region, Room, dense, dense_strides
from torch_tpu.lowering.planning.schedule import Group, Schedule
from torch_tpu.lowering.planning.tasks import Copy, Loop, LoopEnd, Pick, Put, Work, regions_of
from torch_tpu.lowering.planning.tiles import Grid, Tracks


class Kind(enum.Enum):
    LOAD = enum.auto()
    STORE = enum.auto()
    COPY = enum.auto()
    PICK = enum.auto()
    PUT = enum.auto()
    COMPUTE = enum.auto()
    LOOP = enum.auto()
    LOOP_END = enum.auto()


class Action(NamedTuple):
    """It writes the last of `regions`, and reads the others, though a loop only reads its count.

    `detail` is a tile's origin, or a loop's rounds.
    """

    kind: Kind
    op: int
    stage: int
    regions: tuple[Region, ...] = ()
    detail: Shape = ()


@dataclass(eq=False)
class Listing:
    """`slots` are the buffers for tiles, each with its stage's first action. `guests` name tensors that borrow one.

    `pieces` each hold one tile of weights, and are alive only from its load to its last use.
    """

    memories: dict[Buffer, int]
    actions: list[Action] = field(default_factory=list)
    slots: dict[Buffer, int] = field(default_factory=dict)
    guests: list[tuple[str, Buffer]] = field(default_factory=list)
    pieces: set[Buffer] = field(default_factory=set)

    def memory(self, buffer: Buffer) -> int:
        return self.memories.get(buffer, DDR)

    def new_slot(self, name: str, nbytes: int, memory: int) -> Buffer:
        slot = Buffer(name, nbytes)
        self.memories[slot], self.slots[slot] = memory, len(self.actions)
        return slot

    def relay(self, kind: Kind, op: int, stage: int, source: Region, stops: list[Buffer], target: Region) -> None:
        """Copies by way of a buffer in each memory between the two ends."""
        for stop in stops:
            staged = dense(stop, source.shape, source.itemsize)
            self.actions.append(Action(kind, op, stage, (source, staged)))
            source = staged
        self.actions.append(Action(kind, op, stage, (source, target)))


def emit(schedule: Schedule, room: Room, doubles_stages: bool) -> Listing:
    listing = Listing(dict(schedule.memories))
    for index, stage in enumerate(schedule.stages):
        if isinstance(stage, Group):
            _GroupWriter(listing, schedule, room, doubles_stages, index).write(stage)
        elif isinstance(stage, Copy):
            _copy(listing, stage, index, room)
        elif isinstance(stage, Pick | Put):
            listing.actions.append(
                Action(Kind.PICK if isinstance(stage, Pick) else Kind.PUT, stage.op, index, stage[1:])
            )
        elif isinstance(stage, Loop):
            listing.actions.append(Action(Kind.LOOP, stage.op, index, tuple(regions_of(stage, {})), (stage.rounds,)))
        elif isinstance(stage, LoopEnd):
            listing.actions.append(Action(Kind.LOOP_END, stage.op, index))
    return listing


def _copy(listing: Listing, copy: Copy, stage: int, room: Room) -> None:
    start, end = listing.memory(copy.source.buffer), listing.memory(copy.target.buffer)
    between = range(start + 1, end) if start < end else range(start - 1, end, -1)
    shape = copy.source.shape
    tile = list(shape)
    for axis in range(len(shape) if between else 0):  # what is staged must fit the space for it
        tile[axis] = min(max(room.capacity // (math.prod(shape[axis + 1 :]) * copy.source.itemsize), 1), shape[axis])
    stops = [listing.new_slot(copy.target.buffer.name, math.prod(tile) * copy.source.itemsize, m) for m in between]
    for origin in itertools.product(*map(range, itertools.repeat(0), shape, tile)):
        part = tuple(min(size, whole - low) for size, whole, low in zip(tile, shape, origin, strict=True))
        source, target = copy.source.part(origin, part), copy.target.part(origin, part)
        listing.relay(Kind.LOAD if start < end else Kind.COPY, copy.op, stage, source, stops, target)


class _Stream:
    """One tensor of a group. `held` is the box that is local now, from `origin`; `fresh` is the part of it to fill."""

    def __init__(self, tensor: Tensor, tracks: Tracks, op: int) -> None:
        self.tensor, self.op, self.itemsize = tensor, op, tensor.dtype.itemsize
        self.spans = [
            (axis, track.cuts.axis, track.low.tolist(), track.fresh.tolist(), track.high.tolist())
            for axis, track in enumerate(tracks)
            if track
        ]
        self.axes = sum(1 << track.cuts.axis for track in tracks if track)
        self.halo_axis = next((axis for axis, track in enumerate(tracks) if track and track.has_halo), None)
        widest = (int(track.widest[0]) if track else size for track, size in zip(tracks, tensor.shape, strict=True))
        self.nbytes = math.prod(widest) * self.itemsize
        self.home: Region | None = None  # what it is loaded from, or stored to
        self.whole: Region | None = None  # its home, if compute works there directly
        self.slots: list[Buffer] = []
        self.stops: list[list[Buffer]] = [[]]
        self.turn = -1
        self.origin = self.fresh_origin = self.fresh_shape = (0,) * len(tensor.shape)
        self.held: Region
        self.fresh: Region
        self._strides: dict[Shape, tuple[int, ...]] = {}

    def advance(self, index: list[int]) -> list[tuple[Region, Region]]:
        """Moves to the box for this step. Returns the copies that carry its kept rows over."""
        low, shape = [0] * len(self.origin), list(self.tensor.shape)
        kept = 0
        for axis, grid_axis, lows, freshes, highs in self.spans:
            at = index[grid_axis]
            low[axis], shape[axis] = lows[at], highs[at] - lows[at]
            kept += freshes[at] - lows[at]
        before, self.origin = self.origin, tuple(low)
        self.turn += 1
        self.fresh_origin, self.fresh_shape = self.origin, tuple(shape)
        held_shape, sliding = self.fresh_shape, self.halo_axis or 0
        if kept:
            low[sliding] += kept
            shape[sliding] -= kept
            self.fresh_origin, self.fresh_shape = tuple(low), tuple(shape)
        if self.whole:
            self.fresh = self.whole.part(self.fresh_origin, self.fresh_shape)
        if not self.slots:
            return []
        slot, strides = self.slots[self.turn % len(self.slots)], self._layout(held_shape)
        row, old = strides[sliding], self.slots[(self.turn - 1) % len(self.slots)]
        self.held = Region(slot, 0, held_shape, strides, self.itemsize)
        self.fresh = Region(slot, kept * row, self.fresh_shape, strides, self.itemsize) if kept else self.held
        shift, nbytes = (self.origin[sliding] - before[sliding]) * row, kept * row
        if not kept or (old is slot and not shift):
            return []
        piece = shift if old is slot else nbytes  # a copy must not overlap itself
        sizes = [(at, (min(piece, nbytes - at),)) for at in range(0, nbytes, piece)]
        return [(Region(old, at + shift, size, (1,), 1), Region(slot, at, size, (1,), 1)) for at, size in sizes]

    def window(self, origin: Shape, shape: Shape) -> Region:
        if self.whole:
            return self.whole.part(origin, shape)
        if shape == self.held.shape:
            return self.held
        return self.held.part(tuple(map(int.__sub__, origin, self.origin)), shape)

    def _layout(self, shape: Shape) -> tuple[int, ...]:
        """Dense, with the axis that it slides along outermost, so that kept rows are one run of bytes."""
        if shape not in self._strides:
            axis = self.halo_axis or 0
            row, *others = dense_strides((shape[axis], *shape[:axis], *shape[axis + 1 :]), self.itemsize)
            self._strides[shape] = (*others[:axis], row, *others[axis:])
        return self._strides[shape]


class _GroupWriter:
    def __init__(self, listing: Listing, schedule: Schedule, room: Room, doubles_stages: bool, stage: int) -> None:
        self._listing, self._homes, self._local = listing, schedule.homes, room.local
        self._doubles_stages, self._stage, self._grids = doubles_stages, stage, schedule.grids
        self._streams_weights, self._room = schedule.streams_weights, room
        self._streams: dict[Tensor, _Stream] = {}

    def write(self, group: Group) -> None:
        grid, footprint = group.geometry(self._grids)
        inputs, streams, gathered = footprint.inputs(), self._streams, None
        for work, escapes in zip(group.works, group.escaping, strict=True):
            for x, _ in reversed(work.operands):  # parameters first: they wait for nothing
                if x not in streams:
                    streams[x] = _Stream(x, inputs[x], work.index)
                    self._connect(streams[x], _copies(grid, inputs[x], group.doubling))
                    visits, sweeps = (int(each[0]) for each in grid.visits(inputs[x]))
                    if self._streams_weights and x is work.parameters and streams[x].home and sweeps == 1:
                        streams[x].slots = [self._piece(streams[x]) for _ in range(visits)]
            y = work.output
            streams[y] = _Stream(y, footprint.made[y], work.index)
            if group.stores_once and self._listing.memory(self._homes[y].buffer) < self._local:
                slot = self._listing.new_slot(y.name, y.nbytes, self._local)
                streams[y].whole = gathered = dense(slot, y.shape, y.dtype.itemsize)
            elif escapes:
                self._connect(streams[y], _copies(grid, footprint.made[y], group.doubling))
            elif y not in footprint.hosts:
                streams[y].slots = [self._listing.new_slot(y.name, streams[y].nbytes, self._local)]
        guests = [(streams[guest], streams[host]) for guest, host in footprint.hosts.items()]
        for guest, host in guests:
            self._listing.guests += [(guest.tensor.name, slot) for slot in host.slots]
        order, counts = group.tiling.order, grid.counts[:, 0].astype(int).tolist()
        index = [-1] * len(counts)
        for step in itertools.product(*(range(counts[axis]) for axis in order)):
            first, changed = index[0] < 0, 0
            for axis, at in zip(order, step, strict=True):
                changed |= (index[axis] != at) << axis
                index[axis] = at
            for x, stream in streams.items():
                if first or stream.axes & changed:
                    self._advance(stream, index, x in inputs)
            for guest, host in guests:
                guest.held = guest.fresh = host.fresh
            for work in group.works:
                if first or streams[work.output].axes & changed:
                    self._compute(work)
        for source, target in self._homes[y].stores(gathered, (0,) * len(y.shape)) if gathered else ():
            _copy(self._listing, Copy(work.index, source, target), self._stage, self._room)

    def _connect(self, stream: _Stream, copies: int) -> None:
        listing, home, name = self._listing, self._homes[stream.tensor], stream.tensor.name
        memory = listing.memory(home.buffer)
        if memory == self._local and home.suits_compute(stream.tensor):
            stream.whole = home
            return
        stream.home = home
        stream.slots = [listing.new_slot(name, stream.nbytes, self._local) for _ in range(copies)]
        stream.stops = [
            [listing.new_slot(name, stream.nbytes, between) for between in range(memory + 1, self._local)]
            for _ in range(2 if self._doubles_stages else copies)
        ]

    def _piece(self, stream: _Stream) -> Buffer:
        piece = Buffer(stream.tensor.name, stream.nbytes)
        self._listing.memories[piece] = self._local
        self._listing.pieces.add(piece)
        return piece

    def _advance(self, stream: _Stream, index: list[int], is_input: bool) -> None:
        for regions in stream.advance(index):
            self._listing.actions.append(Action(Kind.LOAD, stream.op, self._stage, regions))
        if is_input and stream.home:
            source = stream.home.part(stream.fresh_origin, stream.fresh_shape)
            stops = stream.stops[stream.turn % len(stream.stops)]
            self._listing.relay(Kind.LOAD, stream.op, self._stage, source, stops, stream.fresh)

    def _compute(self, work: Work) -> None:
        output = self._streams[work.output]
        origin, shape = output.fresh_origin, output.fresh_shape
        tile = [(low, low + size) for low, size in zip(origin, shape, strict=True)]
        regions = []
        for x, reaches in work.operands:
            spans = [reach.span(tile[reach.axis or 0], size) for reach, size in zip(reaches, x.shape, strict=True)]
            lows, sizes = tuple([low for low, _ in spans]), tuple([high - low for low, high in spans])
            regions.append(self._streams[x].window(lows, sizes))
        self._listing.actions.append(Action(Kind.COMPUTE, work.index, self._stage, (*regions, output.fresh), origin))
        if output.home:
            stops = output.stops[output.turn % len(output.stops)][::-1]
            for source, target in output.home.stores(output.fresh, origin):
                self._listing.relay(Kind.STORE, work.index, self._stage, source, stops, target)


def _copies(grid: Grid, tracks: Tracks, doubling: Doubling) -> int:
    visits = grid.visits(tracks)[0][0]
    doubled = doubling is Doubling.ALL or (doubling is Doubling.INNER and visits == grid.steps[0])
    return 2 if doubled and visits > 1 else 1
