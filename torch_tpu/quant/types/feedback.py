"""How a program's states feed back into themselves."""

from collections import defaultdict
from typing import NamedTuple

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import FloatGraph, computed_reals
from torch_tpu.ir.tensors import Tensor


class Feedback(NamedTuple):
    """`pairs` are the old and the new value of each state, and of each argument that serves as a cache.

    A `looping` tensor lies on a way from a state back to it on which something is computed, so its error returns at
    every step. It is `growing` if that way only adds and scales, since then no calibration bounds it.
    """

    pairs: list[tuple[Tensor, Tensor]]
    looping: set[Tensor]
    growing: set[Tensor]


def feedback_of(source: FloatGraph) -> Feedback:
    graph = source.graph
    written = zip(graph.writes, graph.returned[len(graph.results) :], strict=True)
    caches = [(graph.inputs[index].tensor, port.tensor) for index, port in written]
    pairs = [(old, new) for old, new in caches if _is_cache(source, old, new)]
    pairs += [(old.tensor, new.tensor) for _, old, new in graph.state_ports if old.is_float]
    # For each tensor, a bit for each pair that it comes from, and for each that it leads to.
    after, before = defaultdict[Tensor, int](int), defaultdict[Tensor, int](int)
    for number, (old, new) in enumerate(pairs):
        after[old] |= 1 << number
        before[new] |= 1 << number
    steps = [(op, x, y) for op in graph.ops for x in computed_reals(op) for y in op.outputs] if pairs else []
    for _, x, y in steps:
        after[y] |= after[x]
    for _, x, y in reversed(steps):
        before[x] |= before[y]
    computed = curved = 0
    for op, x, y in steps:
        computed |= after[x] & before[y] * (not op.copies)
        curved |= after[x] & before[y] * (not _is_linear(op))
    loops = {x: after[x] & before[x] & computed for x in after}
    return Feedback(pairs, {x for x in loops if loops[x]}, {x for x in loops if loops[x] & ~curved})


def _is_cache(source: FloatGraph, old: Tensor, new: Tensor) -> bool:
    """Whether an argument is updated in place and then read, so that it is best held as its readers want it."""
    x, updated = new, False
    while (op := source.producer.get(x)) and op.copies and (op.in_place or len(op.inputs) == 1):
        x, updated = op.inputs[0], updated or (op.in_place and len(source.readers[op.output]) > (op.output is not new))
    return x is old and updated and old.dtype.is_float


def _is_linear(op: ops.Op) -> bool:
    scales = op.reads is ops.Reads.CURVES and len(computed_reals(op)) < len(op.inputs)
    return op.copies or op.reads is ops.Reads.SUMS or scales
