"""Writes at computed positions, as into a key-value cache."""

import math
from collections.abc import Sequence

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir.ops.scatter import Scatter
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value, natural
from torch_tpu.lowering.integers import alike, as_index
from torch_tpu.lowering.rules.indexing import from_the_start
from torch_tpu.lowering.rules.movement import expand
from torch_tpu.lowering.rules.registry import rule


@rule(aten.index_copy)
def index_copy(b: Builder, x: Operand, *, dim: int, index: Operand, source: Operand) -> Value:
    """Computed positions on any axis. A position outside the axis is an error."""
    base = b.value(x)
    return _scatter(b, base, dim % base.rank, _positions(b, index), b.value(source))


@rule(aten.index_put)
def index_put(b: Builder, x: Operand, *, indices: Sequence[Value | Known | None], values: Operand) -> Value:
    """One tensor of integer indices, as in `x[:, i] = y`. A position outside the axis is an error."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise Unsupported(f"with {len(given)} index tensors is not supported, only with one")
    (axis, index), base = given[0], b.value(x)
    positions = _positions(b, from_the_start(b, index, base.shape[axis]))
    update = expand(b, b.value(values), size=(*base.shape[:axis], *index.shape, *base.shape[axis + 1 :]))
    return _scatter(b, base, axis, positions, update)


def _scatter(b: Builder, base: Value, axis: int, positions: Value, update: Value) -> Value:
    if not base.shape:
        raise Unsupported("into a scalar is not supported")
    update = b.reshape(update, (*base.shape[:axis], *positions.shape, *base.shape[axis + 1 :]))
    (base, update), kind = alike(b, [base, b.arrange(update, base.order)])
    return b.emit(Scatter(axis=base.order.index(axis)), base, positions, update, shape=base.shape, kind=kind)


def _positions(b: Builder, index: Operand) -> Value:
    positions = as_index(b, index)
    return b.reshape(b.arrange(positions, natural(positions.rank)), (math.prod(positions.shape),))
