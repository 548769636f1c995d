"""Writes at computed positions, as into a key-value cache."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.ops.scatter import Scatter
from torch_tpu.ir.tensors import BOOL, DType
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value, exact_sum, integer_type, natural
from torch_tpu.lowering.rules.elementwise import alike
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
    positions = _from_the_start(b, _positions(b, index), base.shape[axis])
    update = _expanded(b, b.value(values), (*base.shape[:axis], *index.shape, *base.shape[axis + 1 :]))
    return _scatter(b, base, axis, positions, update)


def _scatter(b: Builder, base: Value, axis: int, positions: Value, update: Value) -> Value:
    if not base.shape:
        raise Unsupported("into a scalar is not supported")
    update = b.reshape(update, (*base.shape[:axis], *positions.shape, *base.shape[axis + 1 :]))
    (base, update), kind = alike(b, [base, b.arrange(update, base.order)])
    return b.emit(Scatter(axis=base.order.index(axis)), base, positions, update, shape=base.shape, kind=kind)


def _positions(b: Builder, index: Operand) -> Value:
    positions = b.value(index)
    if positions.tensor.dtype is not DType.I32:
        raise Unsupported("with a mask in place of integer indices is not supported")
    return b.reshape(b.arrange(positions, natural(positions.rank)), (math.prod(positions.shape),))


def _from_the_start(b: Builder, positions: Value, size: int) -> Value:
    """A negative position counts from the end."""
    kind = positions.tensor.type
    if kind.qmin >= 0:
        return positions
    if positions.tensor.data is not None:
        return b.value(Known(positions.tensor.data % size))
    negative = b.emit(ops.Pairwise(function="lt"), positions, b.value(Known(np.zeros(1, np.int64))), kind=BOOL)
    wider = integer_type(kind.qmin, kind.qmax + size)
    return b.emit(ops.WeightedSum(epilogue=exact_sum([1, size], 0, wider)), positions, negative, kind=wider)


def _expanded(b: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    """Leading axes of size 1 may be spare or missing."""
    x = b.reshape(x, ((1,) * len(shape) + x.shape)[len(x.shape) :])
    for axis, count in enumerate(shape):
        x = x if x.shape[axis] == count else b.strided(x, axis, 0, 0, count)
    return x
