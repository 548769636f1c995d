"""Finds the rounds of a loop: stretches of ops that repeat, with the same constants, from the same lines."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import Notes
from torch_tpu.ir.tensors import Tensor

LEAST_ROUNDS = 8  # a shorter loop stays unrolled, where each round has ranges of its own
_MOST_REPEATS = 16  # of one statement within a round

Rounds = list[Sequence[ops.Op]]
Taps = dict[Tensor, ops.Strided]


def taps_of(graph_ops: Sequence[ops.Op]) -> Taps:
    """For each slice of a tensor that is sliced many times, and each reshape of one, the op that slices."""
    counts = Counter(op.inputs[0] for op in graph_ops if isinstance(op, ops.Strided))
    taps: Taps = {}
    for op in graph_ops:
        if isinstance(op, ops.Strided) and counts[op.inputs[0]] >= LEAST_ROUNDS:
            taps[op.output] = op
        elif isinstance(op, ops.Reshape) and op.inputs[0] in taps:
            taps[op.output] = taps[op.inputs[0]]
    return taps


def find_rounds(graph_ops: Sequence[ops.Op], notes: Notes) -> Iterator[Rounds]:
    """The loops in these ops, which do not overlap. How the rounds are wired is not yet checked."""
    marks = [_statement(op, notes) for op in graph_ops]
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, mark in enumerate(marks):
        places[mark].append(place)
    repeats = {
        place: found[n + 1 :][:_MOST_REPEATS]
        for found in places.values()
        if len(found) >= LEAST_ROUNDS
        for n, place in enumerate(found)
    }
    start = 0
    while start < len(graph_ops):
        runs = ((_run_end(graph_ops, marks, start, at - start), at - start) for at in repeats.get(start, ()))
        long = [(end, period) for end, period in runs if end - start >= LEAST_ROUNDS * period]
        if long:
            end, period = max(long, key=lambda run: run[0])
            yield _cut(graph_ops[start:end], period)
        start = end if long else start + 1


def same_values(a: Any, b: Any) -> bool:
    """Whether two values of an op's field, or two constants, are equal but for their names."""
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if type(a) is not type(b) or not dataclasses.is_dataclass(a):
        return bool(a == b)
    names = {field.name for field in dataclasses.fields(a)} - {"name", "inputs", "outputs"}
    return all(same_values(getattr(a, name), getattr(b, name)) for name in names)


def _statement(op: ops.Op, notes: Notes) -> Hashable:
    layer, shapes = notes.layers[op.output], tuple((x.shape, x.type) for x in (*op.inputs, *op.outputs))
    return op.kind, re.sub(r"#\d+", "", layer.key), layer.site, shapes, op.output in notes.exact


def _run_end(graph_ops: Sequence[ops.Op], marks: Sequence[Hashable], start: int, period: int) -> int:
    """Where the ops from `start` stop repeating."""
    end = start + period
    while (
        end < len(marks) and marks[end] == marks[end - period] and same_values(graph_ops[end], graph_ops[end - period])
    ):
        end += 1
    return end


def _cut(run: Sequence[ops.Op], period: int) -> Rounds:
    """A run may start in the middle of a round. This cuts it where the least is carried over."""
    last_reads = {x: place for place, op in enumerate(run[: 3 * period]) for x in op.inputs}

    def carried(cut: int) -> tuple[int, int]:
        before = (y for op in run[: cut + period] for y in op.outputs)
        return sum(y.size for y in before if last_reads.get(y, 0) >= cut + period), (len(run) - cut) % period

    firsts = range(min(range(period), key=carried), len(run) - period + 1, period)
    return [run[first : first + period] for first in firsts]
