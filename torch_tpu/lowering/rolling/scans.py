"""Replaces the rounds of a loop with a scan, and what later ops read of them with views of its results."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import Notes, Origin, Pin
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import F32, MAX_RANK, Shape, Tensor
from torch_tpu.lowering.builder import Builder, Value, natural
from torch_tpu.lowering.rolling.rounds import LEAST_ROUNDS, Rounds, Taps, find_rounds, same_values, taps_of

LEAST_BARE_ROUNDS = 32  # of a loop that walks no sequence: a shorter one is a stack of layers that share weights

Column = tuple[Tensor, ...]  # what stands in one place of the body, in each round


class _Irregular(Exception):
    """The rounds are not wired as a scan's are."""


class _Sliced(NamedTuple):
    """Each round reads the next slice on `axis`, `pace` positions on. `first` takes the lowest."""

    first: ops.Strided
    axis: int
    pace: int


def roll_loops(graph_ops: Sequence[ops.Op], outputs: Sequence[Port], notes: Notes) -> Sequence[ops.Op]:
    """The ops, with scans for loops. Some that it gives may be dead."""
    if notes.weight_steps or any(isinstance(op, Pin) for op in graph_ops):
        return graph_ops
    while loop := _first_loop(graph_ops, outputs, notes):
        graph_ops = loop.rolled()
    return graph_ops


def _first_loop(graph_ops: Sequence[ops.Op], outputs: Sequence[Port], notes: Notes) -> "_Loop | None":
    taps = taps_of(graph_ops)
    for rounds in find_rounds([op for op in graph_ops if op.output not in taps], notes):
        with suppress(_Irregular):
            return _Loop(rounds, graph_ops, outputs, taps, notes)
    return None


class _Loop:
    """Each of the body's inputs is a constant, an earlier result, a carry or a step of a sequence."""

    def __init__(
        self, rounds: Rounds, graph_ops: Sequence[ops.Op], outputs: Sequence[Port], taps: Taps, notes: Notes
    ) -> None:
        self.rounds, self.ops, self.notes, self.taps = rounds, graph_ops, notes, taps
        self.producers = {y: op for op in graph_ops for y in op.outputs}
        self.made: list[Column] = [tuple(op.output for op in same) for same in zip(*rounds, strict=True)]
        self.inside = {y for column in self.made for y in column}
        if (
            len(rounds) < LEAST_ROUNDS
            or all(op.copies for op in rounds[0])
            or any(isinstance(op, Scan) for op in rounds[0])
        ):
            raise _Irregular
        self.carries: dict[Column, Column] = {}  # from the values going in to those coming out
        self.sequences: dict[Column, _Sliced | None] = {}  # None for constants
        self.reads = [list(zip(*(op.inputs for op in same), strict=True)) for same in zip(*rounds, strict=True)]
        self._feeding = {column[:-1]: column for column in self.made}
        for column in dict.fromkeys(itertools.chain(*self.reads)):
            self._sort(column)
        later = {x for op in graph_ops if op.output not in self.inside for x in op.inputs}
        later.update(port.tensor for port in outputs)
        self.finals = {new[-1]: number for number, new in enumerate(self.carries.values()) if new[-1] in self.inside}
        self.stacked = [column for column in self.made if later.intersection(column) - self.finals.keys()]
        paces = {sliced.pace > 0 for sliced in self.sequences.values() if sliced}
        self.reverse = paces == {False}
        ports = [*self.carries, *self.carries.values(), *self.sequences, *self.stacked]
        if len(paces) > 1 or len(self.carries) + len(self.sequences) >= Scan.arity[1]:
            raise _Irregular
        if not (self.sequences or self.stacked) and len(rounds) < LEAST_BARE_ROUNDS:
            raise _Irregular
        if not all(
            x.type == F32 and len(x.shape) < MAX_RANK - 1 and self._named(x) for column in ports for x in column
        ):
            raise _Irregular
        self.b = Builder(notes, Counter(x.name for x in notes.layers))

    def _sort(self, column: Column) -> None:
        first, constant = column[0], all(x.data is not None for x in column)
        if column in self.made or (constant and all(same_values(first, x) for x in column)):
            return
        if constant:
            self.sequences[column] = None
        elif self._is_earlier(first) and (column[1:] in self._feeding or set(column) == {first}):
            self.carries[column] = self._feeding.get(column[1:], column)
        elif self.taps.keys() >= set(column) and self._is_earlier(first):
            self.sequences[column] = _sliced([self.taps[x] for x in column])
        else:
            raise _Irregular

    def _is_earlier(self, x: Tensor) -> bool:
        return (self.taps[x].inputs[0] if x in self.taps else x) not in self.inside

    def _named(self, x: Tensor) -> Tensor | None:
        """The constant, or the tensor with a calibration entry, that has x's values."""
        while x.data is None and not (x in self.notes.origins and self.notes.origins[x].required):
            if not isinstance(op := self.producers.get(x), ops.Reshape | ops.Strided):
                return x if x in self.notes.origins or x in self.notes.rounds else None
            x = op.inputs[0]
        return x

    def rolled(self) -> list[ops.Op]:
        b, members = self.b, {op for each in self.rounds for op in each}
        end = self.ops.index(self.rounds[-1][-1])
        before, after, late = list[ops.Op](), list[ops.Op](), set(self.inside)
        for place, op in enumerate(self.ops):
            if op not in members:
                is_late = place > end or not late.isdisjoint(op.inputs)
                (after if is_late else before).append(op)
                late.update(op.outputs if is_late else ())
        b.start(self.notes.layers[self.made[-1][0]], (), True)
        scan = self._scan()
        results = dict(zip(self.stacked, scan.outputs[scan.carries :], strict=True))
        rows = {y: (whole, row) for column, whole in results.items() for row, y in enumerate(self._in_order(column))}
        for y, (whole, row) in rows.items():
            if y not in self.finals:
                self._define(y, b.strided(_value(whole), 0, row, 1, 1).tensor)
        for y, number in self.finals.items():
            self._define(y, scan.outputs[number])
        after = [self._joined(op, rows) if isinstance(op, ops.Concat) else op for op in after]
        return [*before, *b.emitted, *after]

    def _scan(self) -> Scan:
        b, steps = self.b, len(self.rounds)
        operands = [old[0] for old in self.carries]
        operands += [self._sequence(column, sliced) for column, sliced in self.sequences.items()]
        given = [*self.carries, *self.sequences]
        inner = {column: self._standing_for(column, column[0].shape, "step") for column in given}
        inputs = list(inner.values())
        if not self.sequences:  # a scan counts its steps by a sequence
            operands.append(b.tensor((steps, 1), F32, np.zeros((steps, 1), np.float32), "steps"))
            inputs.append(self._standing_for((operands[-1],), (1,), "step"))
        body = []
        for op, reads, column in zip(self.rounds[0], self.reads, self.made, strict=True):
            inner[column] = self._inner_result(column)
            body.append(replace(op, inputs=tuple(inner.get(read, read[0]) for read in reads), outputs=(inner[column],)))
        returned = [inner[column] for column in (*self.carries.values(), *self.stacked)]
        outputs = [self._standing_for(new, new[0].shape, "last") for new in self.carries.values()]
        outputs += [self._standing_for(column, (steps, *column[0].shape), "steps") for column in self.stacked]
        scan = Scan(
            name=outputs[0].name,
            source=b.layer.source,
            inputs=tuple(operands),
            outputs=tuple(outputs),
            body=Graph(_ports(inputs), tuple(body), _ports(returned)),
            carries=len(self.carries),
            reverse=self.reverse,
        )
        b.emitted.append(scan)
        return scan

    def _sequence(self, column: Column, sliced: _Sliced | None) -> Tensor:
        b, shape = self.b, (len(column), *column[0].shape)
        if sliced is None:
            return b.tensor(shape, F32, np.array([x.data for x in self._in_order(column)]), "constant")
        first, axis, width = sliced.first, sliced.axis, sliced.first.output.shape[sliced.axis]
        step = abs(sliced.pace) if width == 1 else first.steps[axis]
        every = replace(first, steps=_with(first.steps, axis, step))
        whole = b.add(every, first.inputs, _with(first.output.shape, axis, len(column) * width), F32, "steps")
        split = _value(b.add(ops.Reshape(), [whole], _with(whole.shape, axis, len(column), width), F32, "steps"))
        led = b.permute(split, (axis, *(other for other in range(split.rank) if other != axis)))
        return b.add(ops.Reshape(), [b.arrange(led, natural(led.rank)).tensor], shape, F32, "steps")

    def _standing_for(self, column: Column, shape: Shape, role: str) -> Tensor:
        """A tensor that crosses the loop's edge, and has the range of all of the column."""
        named = [x for x in dict.fromkeys(map(self._named, column)) if x]
        self.b.start(self.notes.layers[named[-1]], shape, True)
        tensor = self.b.tensor(shape, F32, role=role)
        origin = self.notes.origins.get(named[-1])
        self.notes.origins[tensor] = Origin(origin.layer if origin else self.b.layer, None, False)
        self.notes.rounds[tensor] = tuple(named)
        return tensor

    def _inner_result(self, column: Column) -> Tensor:
        notes, first = self.notes, column[0]
        self.b.start(notes.layers[first], first.shape, True)
        tensor = self.b.tensor(first.shape, first.type, role="step")
        notes.rounds[tensor] = column
        if origin := notes.origins.get(first):
            notes.origins[tensor] = origin
            if notes.channel_keys.get(first) == origin.layer.key:
                notes.channel_keys[tensor] = origin.layer.key
        for marked in (notes.exact, notes.from_ids):
            marked.update([tensor] if first in marked else [])
        return tensor

    def _define(self, y: Tensor, values: Tensor) -> None:
        self.b.emitted.append(ops.Reshape(name=y.name, source=self.producers[y].source, inputs=(values,), outputs=(y,)))

    def _joined(self, op: ops.Concat, rows: dict[Tensor, tuple[Tensor, int]]) -> ops.Concat:
        """The concat, with one part in place of each run of parts that are consecutive results of the scan."""

        def row_of(x: Tensor) -> tuple[Tensor, int] | None:
            while x not in rows and isinstance(view := self.producers.get(x), ops.Reshape):
                x = view.inputs[0]
            return rows.get(x)

        def run_of(numbered: tuple[int, Tensor]) -> object:
            place, x = numbered
            return (row[0], row[1] - place, x.shape) if (row := row_of(x)) else place

        b, parts = self.b, []
        b.start(self.notes.layers[op.output], op.output.shape, True)
        for _, numbered in itertools.groupby(enumerate(op.inputs), run_of):
            x, *others = (part for _, part in numbered)
            if others and (row := row_of(x)):
                count = 1 + len(others)
                led = b.reshape(b.strided(_value(row[0]), 0, row[1], 1, count), (count, *x.shape))
                moved = b.permute(led, (*range(1, op.axis + 1), 0, *range(op.axis + 1, led.rank)))
                whole = b.arrange(moved, natural(led.rank)).tensor
                x = b.add(ops.Reshape(), [whole], _with(x.shape, op.axis, count * x.shape[op.axis]), F32, "steps")
            parts.append(x)
        return replace(op, inputs=tuple(parts))

    def _in_order(self, column: Column) -> Column:
        return column[::-1] if self.reverse else column


def _sliced(slices: list[ops.Strided]) -> _Sliced:
    """Slices of one position may be any distance apart. Wider ones must follow each other closely."""
    first = min(slices[0], slices[-1], key=lambda op: op.starts)
    if any(
        (op.inputs, op.order, op.steps, op.output.shape) != (first.inputs, first.order, first.steps, first.output.shape)
        for op in slices
    ):
        raise _Irregular
    moves = np.diff([op.starts for op in slices], axis=0)
    if np.count_nonzero(moves[0]) != 1 or (moves != moves[0]).any():
        raise _Irregular
    axis = int(np.flatnonzero(moves[0])[0])
    pace, width = int(moves[0, axis]), first.output.shape[axis]
    if width > 1 and abs(pace) != width * first.steps[axis]:
        raise _Irregular
    return _Sliced(first, axis, pace)


def _value(tensor: Tensor) -> Value:
    return Value(tensor, natural(len(tensor.shape)), tensor.shape)


def _ports(tensors: Iterable[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(x.name, x, x.shape, natural(len(x.shape))) for x in tensors)


def _with(values: Shape, axis: int, *new: int) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])
