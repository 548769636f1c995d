"""Gives every tensor a home, and flattens the graph into tasks. A movement op becomes an alias wherever strides allow.

A backward pass places tensors inside what they will become: a concat's parts in the concat, a permutation's input in
its output. A computed tensor that is only reshaped may have its channels unfolded into several axes there. A forward
pass then views the rest, and copies only where two homes disagree.

A state has one home in DDR for good. A scatter writes there in place; any other new value is copied there once the old
one has been read.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch_tpu.ir import ops
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.executable import Constant
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.overwriting import carried_in_place, scatters_in_place, with_updates
from torch_tpu.lowering.planning.regions import ANYWHERE, Buffer, Region, Room, dense, own_buffer
from torch_tpu.lowering.planning.rewrites.attention import cut_to_filled
from torch_tpu.lowering.planning.rewrites.ordering import chain_order
from torch_tpu.lowering.planning.rewrites.sinking import PINNED_SHARE, sink_into_scans
from torch_tpu.lowering.planning.rewrites.splitting import fit_ops
from torch_tpu.lowering.planning.tasks import (
    UNTILED,
    Choice,
    Copy,
    Job,
    Loop,
    LoopEnd,
    Pick,
    Put,
    Task,
    Work,
)

DDR_ALIGNMENT = 64


def build_job(graph: Graph, room: Room, keep_all: bool) -> Job:
    return _Builder(graph, room, keep_all).build()


class _Builder:
    def __init__(self, graph: Graph, room: Room, keep_all: bool) -> None:
        self.graph, self.room, self.keep_all = graph, room, keep_all
        results = [port.tensor for port in graph.outputs]
        self.outer = fit_ops(graph.ops if keep_all else cut_to_filled(sink_into_scans(graph, room), results), room)
        self.bodies = {op: fit_ops(op.body.ops, room) for op in self.outer if isinstance(op, Scan)}
        self.cases = {op: [fit_ops(case, room) for case in op.cases] for op in self.outer if isinstance(op, Choice)}
        self.updates = [_update(new) for _, _, new in graph.state_ports]
        self.ops = (*(part for op in self.outer for part in self._parts_of(op)), *self.updates)
        self.index = {op: index for index, op in enumerate(self.ops)}
        self.works = {op: Work.of(op, i) for op, i in self.index.items() if not isinstance(op, UNTILED)}
        self.image = Buffer("constants", 0, DDR)
        self.homes: dict[Tensor, Region] = {}
        self.constants: list[Constant] = []
        self.tasks: list[Task] = []
        self.pinned: list[Buffer] = []

    def build(self) -> Job:
        self._lay_out_constants()
        graph = self.graph
        given, returned = ([port.tensor for port in ports] for ports in (graph.arguments, graph.returned))
        lasting = returned + (given + [y for op in graph.ops for y in op.outputs] if self.keep_all else [])
        for tensor in given + lasting:
            if tensor not in self.homes:
                self.homes[tensor] = own_buffer(tensor, DDR)
        states = [own_buffer(old.tensor, DDR) for _, old, _ in graph.state_ports]
        for update, old, state in zip(self.updates, graph.inputs[len(given) :], states, strict=True):
            self._arrive(update, old.tensor, state)  # an old value that is also returned has a home already
        self._flatten(self.outer, graph.inputs, graph.outputs)
        self._update_states(states)
        inputs, kept = ([*map(self.homes.__getitem__, tensors), *states] for tensors in (given, lasting))
        return Job(
            ops=self.ops,
            tasks=tuple(self.tasks),
            homes=self.homes,
            constants=tuple(self.constants),
            image=self.image,
            inputs=tuple(home.buffer for home in inputs),
            lasting=tuple(home.buffer for home in kept),
            pinned=tuple(self.pinned),
            states=tuple(states),
        )

    def _parts_of(self, op: ops.Op) -> list[ops.Op]:
        if isinstance(op, Choice):
            return [part for case in self.cases[op] for part in case]
        return [*self.bodies[op], op] if isinstance(op, Scan) else [op]

    def _update_states(self, states: list[Region]) -> None:
        news = self._apart_from(states, self.updates, [update.inputs[0] for update in self.updates])
        copies = map(Copy, map(self.index.__getitem__, self.updates), news, states)
        self.tasks = with_updates(self.tasks, self.homes, [c for c in copies if not c.source.is_same(c.target)])

    def _apart_from(self, states: list[Region], movers: Sequence[ops.Op], news: list[Tensor]) -> list[Region]:
        """Where the states' new values are. One that is a view of an old value is saved first."""
        buffers, homes = {state.buffer for state in states}, [self.homes[new] for new in news]
        return [
            self._dense_copy(op, new, ANYWHERE) if home.buffer in buffers and not home.is_same(state) else home
            for op, new, home, state in zip(movers, news, homes, states, strict=True)
        ]

    def _lay_out_constants(self) -> None:
        """In the graph's order, with what may depend on the input's shape after what cannot."""
        packed = [work for work in self.works.values() if work.parameters]
        ports = [port for graph in (self.graph, *(scan.body for scan in self.bodies)) for port in graph.outputs]
        read = [x for op in self.ops for x in op.inputs] + [port.tensor for port in ports]
        entries: list[tuple[ops.Op | Tensor, Tensor | None]] = [
            *((work.op, work.parameters) for work in packed if not isinstance(work.op, ops.Resample)),
            *((x, x) for x in dict.fromkeys(read) if x.data is not None),
            *((work.op, work.parameters) for work in packed if isinstance(work.op, ops.Resample)),
        ]
        for content, tensor in entries:
            assert tensor is not None
            self.constants.append(Constant(self.image.nbytes, tensor.nbytes, content))
            self.homes[tensor] = dense(self.image, tensor.shape, tensor.dtype.itemsize, self.image.nbytes)
            self.image.nbytes += -(-tensor.nbytes // DDR_ALIGNMENT) * DDR_ALIGNMENT

    def _flatten(self, graph_ops: Sequence[ops.Op], private: Sequence[Port], outputs: Sequence[Port]) -> None:
        """`private` are the inputs whose bytes may be overwritten."""
        ordered = chain_order(graph_ops)
        self._place_backwards(ordered, outputs)
        in_place = scatters_in_place(ordered, private, outputs)
        for op in ordered:
            if isinstance(op, Scan):
                self._scan(op)
            elif isinstance(op, Choice):
                self._choose(op)
            elif isinstance(op, ops.Concat):
                for x, part in zip(op.inputs, _parts(op, self.homes[op.output]), strict=True):
                    self._copy(op, self.homes[x], part)
            elif isinstance(op, ops.Strided):
                self._arrive(op, op.output, self.homes[op.inputs[0]].strided(op))
            elif isinstance(op, ops.Reshape):
                self._reshape(op)
            elif isinstance(op, ops.Gather):
                self._gather(op)
            elif isinstance(op, ops.Scatter):
                self._scatter(op, op in in_place)
            else:
                for (operand, _), x in zip(self.works[op].operands, op.inputs, strict=False):
                    self.homes[operand] = self.homes[x]
                self._home(op.output)
                self.tasks.append(self.works[op])

    def _place_backwards(self, ordered: list[ops.Op], outputs: Sequence[Port]) -> None:
        readers, awkward = Counter(x for op in ordered for x in op.inputs), _awkward_reshapes(ordered)
        only_stored = {op.output for op in ordered if op in self.works} - {port.tensor for port in outputs}

        def place(x: Tensor, region: Region | None) -> None:
            if region and x not in self.homes and (region.suits_compute(x) or readers[x] == 1):
                self.homes[x] = region

        for op in reversed(ordered):
            if isinstance(op, ops.Concat):
                if op.output not in self.homes:
                    self.homes[op.output] = self._already_joined(op) or own_buffer(op.output)
                for x, part in zip(op.inputs, _parts(op, self.homes[op.output]), strict=True):
                    place(x, part)
            elif isinstance(op, ops.Reshape) and (op in awkward or op.output in self.homes):
                x, home = op.inputs[0], self._home(op.output)
                place(x, home.reshaped(x.shape) or (home.unfolded(x.shape) if x in only_stored else None))
            elif isinstance(op, ops.Strided) and op.output in self.homes and _permutes(op):
                place(op.inputs[0], self.homes[op.output].unpermuted(op.order))

    def _already_joined(self, op: ops.Concat) -> Region | None:
        """Where the parts lie side by side already, as they do in a later, wider concat."""
        first = self.homes.get(op.inputs[0])
        joined = first and first._replace(shape=op.output.shape)
        return joined if joined and [self.homes.get(x) for x in op.inputs] == _parts(op, joined) else None

    def _reshape(self, op: ops.Reshape) -> None:
        source = self.homes[op.inputs[0]]
        if viewed := source.reshaped(op.output.shape):
            self._arrive(op, op.output, viewed)
        elif target := self._home(op.output).reshaped(source.shape):
            self._copy(op, source, target)
        else:
            between = self._dense_copy(op, op.inputs[0], ANYWHERE).buffer
            self._arrive(op, op.output, dense(between, op.output.shape, source.itemsize))

    def _gather(self, op: ops.Gather) -> None:
        """The engine of DDR does it, so it reads there, and writes no further in than the next memory."""
        table, indices = (self.homes[x] if _plain(self.homes[x]) else self._dense_copy(op, x, DDR) for x in op.inputs)
        table.buffer.deepest = indices.buffer.deepest = DDR
        home = self._home(op.output)
        target = home if home.suits_compute(op.output) else own_buffer(op.output)
        target.buffer.deepest = min(target.buffer.deepest, DDR + 1)
        self.tasks.append(Pick(self.index[op], table, indices, target))
        self._copy(op, target, home)

    def _scatter(self, op: ops.Scatter, in_place: bool) -> None:
        """As with a gather, the engine of DDR does it."""
        base, positions, update = (self.homes[x] for x in op.inputs)
        target = self.homes.setdefault(op.output, base if in_place else own_buffer(op.output))
        self._copy(op, base, target)
        target.buffer.deepest = positions.buffer.deepest = DDR
        update.buffer.deepest = min(update.buffer.deepest, DDR + 1)
        self.tasks.append(Put(self.index[op], update.led_by(op.axis), positions, target.led_by(op.axis)))

    def _scan(self, op: Scan) -> None:
        count, body = op.carries, op.body
        for port, x in zip(body.inputs[:count], op.inputs, strict=False):
            self._copy(op, self.homes[x], self._home(port.tensor))
        for port, x in zip(body.inputs[count:], op.inputs[count:], strict=True):
            self.homes[port.tensor] = _stepping(self.homes[x], op.reverse)
        if self.room.local != DDR:
            self._pin_weights(op)
            for old, new in carried_in_place(chain_order(self.bodies[op]), op):
                self.homes.setdefault(new, self.homes[old])
        self.tasks.append(Loop(self.index[op], op.steps))
        self._flatten(self.bodies[op], body.inputs[:count], body.outputs)
        for port, y in zip(body.outputs[count:], op.outputs[count:], strict=True):
            self._copy(op, self.homes[port.tensor], _stepping(self._home(y), op.reverse))
        states = [self.homes[port.tensor] for port in body.inputs[:count]]
        results = self._apart_from(states, [op] * count, [port.tensor for port in body.outputs[:count]])
        for result, state in zip(results, states, strict=True):
            self._copy(op, result, state)
        self.tasks.append(LoopEnd(self.index[op]))
        for state, y in zip(states, op.outputs, strict=False):
            self._arrive(op, y, state)

    def _choose(self, op: Choice) -> None:
        """Each case is a loop of one round or none."""
        counts, served = self.homes[op.inputs[0]], self.index[self.cases[op][-1][-1]]
        counts.buffer.deepest = DDR
        self._home(op.output)
        for number, case in enumerate(self.cases[op]):
            self.tasks.append(Loop(served, 1, dense(counts.buffer, (1,), counts.itemsize, number * counts.itemsize)))
            self._flatten(case, (), ())
            self.tasks.append(LoopEnd(served))

    def _pin_weights(self, scan: Scan) -> None:
        """Loads parameters before the loop, smallest first, while every op of the body still has room to stream."""
        works, room = [self.works[op] for op in self.bodies[scan] if op in self.works], self.room
        needs = max((work.need(room) for work in works), default=0)
        left = min(int(room.capacity * PINNED_SHARE), room.capacity - needs)
        for work in sorted(works, key=lambda work: work.layout.nbytes):
            if work.parameters and room.aligned(work.layout.nbytes) <= left:
                left -= room.aligned(work.layout.nbytes)
                self.homes[work.parameters] = self._dense_copy(work.op, work.parameters, ANYWHERE)
                self.pinned.append(self.homes[work.parameters].buffer)

    def _home(self, tensor: Tensor) -> Region:
        return self.homes.get(tensor) or self.homes.setdefault(tensor, own_buffer(tensor))

    def _arrive(self, op: ops.Op, y: Tensor, values: Region) -> None:
        self._copy(op, values, self.homes.setdefault(y, values))

    def _dense_copy(self, op: ops.Op, x: Tensor, deepest: int) -> Region:
        target = own_buffer(x, deepest)
        self._copy(op, self.homes[x], target)
        return target

    def _copy(self, op: ops.Op, source: Region, target: Region) -> None:
        if not source.is_same(target):
            self.tasks.append(Copy(self.index[op], source, target))


def _update(new: Port) -> ops.Op:
    """The op that the commands serve which store a state."""
    return ops.Reshape(name=new.name, inputs=(new.tensor,), outputs=(replace(new.tensor, name=new.name, data=None),))


def _parts(op: ops.Concat, joined: Region) -> list[Region]:
    before, after = (0,) * op.axis, (0,) * (len(joined.shape) - op.axis - 1)
    return [joined.part((*before, start, *after), x.shape) for x, start in zip(op.inputs, op.offsets, strict=False)]


def _permutes(op: ops.Strided) -> bool:
    axes = zip(op.order, op.steps, op.output.shape, strict=True)
    return all(size == op.inputs[0].shape[axis] and (step == 1 or size == 1) for axis, step, size in axes)


def _plain(region: Region) -> bool:
    return region.is_dense and not region.step


def _stepping(sequence: Region, reverse: bool) -> Region:
    steps, stride = sequence.shape[0], sequence.strides[0]
    offset, step = (sequence.offset + stride * (steps - 1), -stride) if reverse else (sequence.offset, stride)
    return Region(sequence.buffer, offset, sequence.shape[1:], sequence.strides[1:], sequence.itemsize, step)


def _awkward_reshapes(ordered: list[ops.Op]) -> set[ops.Op]:
    """The reshapes that could not be views, were every computed tensor dense."""
    views: dict[Tensor, Region] = {}
    awkward: set[ops.Op] = set()
    for op in ordered:
        if isinstance(op, ops.Strided):
            views[op.output] = (views.get(op.inputs[0]) or own_buffer(op.inputs[0])).strided(op)
        elif isinstance(op, ops.Reshape) and op.inputs[0] in views:
            if viewed := views[op.inputs[0]].reshaped(op.output.shape):
                views[op.output] = viewed
            else:
                awkward.add(op)
    return awkward
