"""Reads at positions that a tensor gives."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import BOOL, DType
from torch_tpu.lowering import integers
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value, integer_type, natural
from torch_tpu.lowering.rules.movement import cat, expand, resample
from torch_tpu.lowering.rules.registry import rule

Tensor = Value | Known
_LONGEST_ROW = 8192  # a row must fit local memory, so the best of a longer one are found among the best of its parts


@rule(aten.embedding)
def embedding(b: Builder, weight: Operand, *, indices: Operand, **_for_gradients: object) -> Value:
    """Constant or computed indices. One outside its axis is an error."""
    table, rows = b.value(weight, natural(2), borrowed=True), integers.as_index(b, indices)
    if isinstance(weight, Known) and weight.steps is not None:
        b.notes.weight_steps[table.tensor] = np.unique(weight.steps)
    shape = (*rows.tensor.shape, table.shape[1])
    gathered = b.add(ops.Gather(), [table.tensor, rows.tensor], shape, table.tensor.type)
    found = Value(gathered, (*rows.order, rows.rank), (*(rows.shape or (1,)), table.shape[1]))
    return b.reshape(found, (*rows.shape, table.shape[1]))


@rule(aten.index_select)
def index_select(b: Builder, x: Tensor, *, dim: int, index: Tensor) -> Value:
    """Constant or computed indices. One outside its axis is an error."""
    if not x.shape:
        raise Unsupported("of a scalar is not supported")
    axis = dim % len(x.shape)
    if isinstance(index, Known):
        return resample(b, b.value(x), axis, index.data.reshape(-1, 1))
    return _moved(b, _take(b, x, {axis: b.reshape(index, (index.tensor.size,))}), 1, axis)


@rule(aten.index)
def index(b: Builder, x: Tensor, *, indices: Sequence[Tensor | None]) -> Value:
    """Constant or computed indices. One outside its axis is an error."""
    given = {axis: from_the_start(b, each, x.shape[axis]) for axis, each in enumerate(indices) if each is not None}
    y, axes = _take(b, x, given), list(given)
    together = axes == list(range(axes[0], axes[-1] + 1))
    return _moved(b, y, len(y.shape) - len(x.shape) + len(axes), axes[0]) if together else y


@rule(aten.gather)
def gather(b: Builder, x: Tensor, *, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    """Constant or computed indices. One outside its axis is an error."""
    if not x.shape or len(index.shape) != len(x.shape):
        raise Unsupported("of a scalar, or by one, is not supported")
    at, axis = b.value(index), dim % len(x.shape)
    # Along an axis on which the index only repeats, whole rows are read.
    rows = [i for i in b.repeated_axes(at) if i != axis and at.shape[i] == x.shape[i]]
    others = [i for i in range(at.rank) if i not in rows]
    for row in rows:
        at = b.strided(at, row, 0, 1, 1)
    sizes = [at.shape[i] for i in others]
    given: dict[int, Tensor] = dict(zip(others, map(Known, np.indices(sizes, sparse=True)), strict=True))
    y = _take(b, x, {**given, axis: b.reshape(at, sizes)})
    return b.permute(y, np.argsort([*others, *rows]).tolist())


@rule(composites.ranking)
def ranking(b: Builder, x: Value, *, dim: int, count: int, descending: bool) -> Value:
    """The positions of `sort` and `topk`. An integer program compares floats at 16 bits."""
    if x.tensor.dtype is DType.I64:
        raise Unsupported("of integers that may pass 32 bits is not supported. Clamp them first")
    x, length = b.last(x, dim), x.shape[dim]
    if length <= _LONGEST_ROW or 4 * count > _LONGEST_ROW:
        shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
        return b.emit(ops.Sort(descending=descending), x, shape=shape, kind=integer_type(0, length - 1))
    leaders = []
    for start in range(0, length, _LONGEST_ROW):
        part = b.strided(x, dim, start, 1, min(_LONGEST_ROW, length - start))
        best = ranking(b, part, dim=dim, count=min(count, part.shape[dim]), descending=descending)
        leaders.append(integers.weighted(b, (best, 1), offset=start))
    positions = cat(b, leaders, dim=dim)
    values = gather(b, x, dim=dim, index=positions)
    return gather(b, positions, dim=dim, index=ranking(b, values, dim=dim, count=count, descending=descending))


def from_the_start(b: Builder, index: Tensor, size: int) -> Tensor:
    """A negative position counts from the end."""
    if index.data.dtype.itemsize == 1 if isinstance(index, Known) else index.tensor.dtype in (BOOL.dtype, DType.U8):
        raise Unsupported("with a mask in place of integer indices is not supported")
    if isinstance(index, Known):
        return Known(index.data + size * (index.data < 0))
    if integers.interval(index)[0] >= 0:
        return index
    return integers.weighted(b, (index, 1), (integers.compare(b, "lt", index, 0), size))


def _moved(b: Builder, x: Value, count: int, place: int) -> Value:
    """With its first `count` axes moved to `place`."""
    return b.permute(x, (*range(count, count + place), *range(count), *range(count + place, len(x.shape))))


def _take(b: Builder, x: Tensor, indices: Mapping[int, Tensor]) -> Value:
    """Indexes several axes at once. The indices' broadcast shape leads the result, and the other axes follow.

    An index that may leave its axis goes outermost, where it would leave the table too.
    """
    held = x.order if isinstance(x, Value) else range(len(x.shape))
    axes = sorted((axis for axis in held if axis in indices), key=lambda axis: _stays(indices[axis], x.shape[axis]))
    rest = [axis for axis in range(len(x.shape)) if axis not in indices]
    sizes, row = [x.shape[axis] for axis in axes], [x.shape[axis] for axis in rest]
    flat = flattened(b, [indices[axis] for axis in axes], sizes)
    table_shape = (math.prod(sizes), math.prod(row))
    if isinstance(x, Known):
        table: Tensor = Known(
            x.data.transpose(*axes, *rest).reshape(table_shape), x.steps
        )  # only its set of steps counts
    else:
        table = b.reshape(b.permute(x, (*axes, *rest)), table_shape)
    return b.reshape(embedding(b, table, indices=flat), (*flat.shape, *row))


def _stays(index: Tensor, size: int) -> bool:
    low, high = integers.interval(index)
    return low >= 0 and high < size


def flattened(b: Builder, indices: Sequence[Tensor], sizes: Sequence[int]) -> Value:
    """One position in axes of these sizes. If any index is outside its axis, so is the position outside them all."""
    strides = [math.prod(sizes[number + 1 :]) for number in range(len(sizes))]
    terms = list(zip(indices, strides, strict=True))
    fixed = np.asarray(sum(each.data * stride for each, stride in terms if isinstance(each, Known)))
    terms = [term for term in terms if isinstance(term[0], Value)]
    if fixed.any() or not terms:
        terms.append((Known(fixed), 1))
    flat, factor = terms[0]
    for term in terms[1:]:
        flat, factor = integers.weighted(b, (flat, factor), term), 1
    flat = b.value(flat) if factor == 1 else integers.weighted(b, (flat, factor))
    for each, size in zip(indices[1:], sizes[1:], strict=True):
        if not _stays(each, size):
            inside = integers.compare(b, "eq", each, integers.weighted(b, (each, 1), within=(0, size - 1)))
            flat = integers.choose(b, inside, flat, -1)
    return expand(b, flat, size=np.broadcast_shapes(*(each.shape for each in indices)))
