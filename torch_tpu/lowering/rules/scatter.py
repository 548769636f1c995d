"""Writes at computed positions, as into a key-value cache."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir.ops.scatter import Scatter
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value, natural
from torch_tpu.lowering.integers import alike, as_index
from torch_tpu.lowering.rules.indexing import flattened, from_the_start
from torch_tpu.lowering.rules.movement import expand
from torch_tpu.lowering.rules.registry import rule


@rule(aten.index_copy)
def index_copy(b: Builder, x: Operand, *, dim: int, index: Operand, source: Operand) -> Value:
    """Computed positions on any axis. A position outside the axis is an error."""
    base = b.value(x)
    return _scatter(b, base, dim % base.rank, _positions(b, index), b.value(source))


@rule(aten.index_put)
def index_put(b: Builder, x: Operand, *, indices: Sequence[Value | Known | None], values: Operand) -> Value:
    """Integer indices, as in `x[:, i] = y` or `x[i, j] = y`. A position outside its axis is an error."""
    base = b.value(x)
    given = {axis: from_the_start(b, each, base.shape[axis]) for axis, each in enumerate(indices) if each is not None}
    axes, shape = list(given), np.broadcast_shapes(*(each.shape for each in given.values()))
    rest = [size for axis, size in enumerate(base.shape) if axis not in given]
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # as in NumPy, indices that lie apart lead
    return _put(b, base, given, place, expand(b, b.value(values), size=(*rest[:place], *shape, *rest[place:])))


@rule(aten.scatter.src)
def scatter(b: Builder, x: Operand, *, dim: int, index: Value | Known, src: Operand) -> Value:
    """Computed positions. One outside its axis is an error."""
    base, update = b.value(x), b.value(src)
    if not base.shape or len(index.shape) != base.rank:
        raise Unsupported("of a scalar, or by one, is not supported")
    for axis, size in enumerate(index.shape):
        update = b.strided(update, axis, 0, 1, size)
    given: dict[int, Value | Known] = dict(enumerate(map(Known, np.indices(index.shape, sparse=True))))
    return _put(b, base, {**given, dim % base.rank: index}, 0, update)


def _put(b: Builder, base: Value, indices: Mapping[int, Value | Known], place: int, update: Value) -> Value:
    """Joins the indexed axes into one, at `place` among the others. That is where `update` has the indices' shape."""
    if len(indices) == 1:
        return _scatter(b, base, place, _positions(b, indices[place]), update)
    rest, sizes = [axis for axis in range(base.rank) if axis not in indices], [base.shape[axis] for axis in indices]
    order, count = (*rest[:place], *indices, *rest[place:]), math.prod(sizes)
    flat = flattened(b, [*indices.values()], sizes)
    moved = b.permute(base, order)
    joined = b.reshape(moved, (*moved.shape[:place], count, *moved.shape[place + len(sizes) :]))
    written = b.reshape(_scatter(b, joined, place, _positions(b, flat), update), moved.shape)
    return b.permute(written, np.argsort(order).tolist())


def _scatter(b: Builder, base: Value, axis: int, positions: Value, update: Value) -> Value:
    if not base.shape:
        raise Unsupported("into a scalar is not supported")
    update = b.reshape(update, (*base.shape[:axis], *positions.shape, *base.shape[axis + 1 :]))
    (base, update), kind = alike(b, [base, b.arrange(update, base.order)])
    return b.emit(Scatter(axis=base.order.index(axis)), base, positions, update, shape=base.shape, kind=kind)


def _positions(b: Builder, index: Operand) -> Value:
    positions = as_index(b, index)
    return b.reshape(b.arrange(positions, natural(positions.rank)), (math.prod(positions.shape),))
