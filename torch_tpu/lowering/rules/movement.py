"""Views, selections, joins and padding."""

from collections.abc import Sequence

import numpy as np

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.tensors import BOOL
from torch_tpu.lowering.builder import Builder, Known, Unsupported, Value
from torch_tpu.lowering.integers import alike
from torch_tpu.lowering.rules.registry import rule


def resample(b: Builder, x: Value, axis: int, indices: np.ndarray, weights: np.ndarray | None = None) -> Value:
    """Along one axis: the weighted sum of each row of `indices`, or with no weights its max."""
    if indices.shape[1] == 1 and (weights is None or (weights == 1).all()):
        weights, steps = None, set(np.diff(indices[:, 0]).tolist()) or {1}
        if len(steps) == 1 and min(steps) >= 0:
            return b.strided(x, axis, int(indices[0, 0]), steps.pop(), len(indices))
    op = ops.Resample(
        axis=x.order.index(axis),
        indices=np.ascontiguousarray(indices, np.int32),
        weights=None if weights is None else np.ascontiguousarray(weights, np.float32),
        epilogue=None if weights is None else affine(1.0),
    )
    return b.emit(op, x, shape=(*x.shape[:axis], len(indices), *x.shape[axis + 1 :]), kind=x.tensor.type)


@rule(aten.alias)
def alias(b: Builder, x: Value) -> Value:
    """Also clone, contiguous, detach and dropout in eval mode."""
    return x


@rule(aten.reshape)
def reshape(b: Builder, x: Value, *, shape: Sequence[int]) -> Value:
    """Also view, flatten, squeeze and unsqueeze."""
    return b.reshape(x, shape)


@rule(aten.permute)
def permute(b: Builder, x: Value, *, dims: Sequence[int]) -> Value:
    """Data moves only when a later op needs it to."""
    return b.permute(x, dims)


@rule(aten.slice)
def slice_(b: Builder, x: Value, *, dim: int, start: int | None, end: int | None, step: int) -> Value:
    """Any step; also narrow, split and chunk."""
    taken = range(x.shape[dim])[start:end:step]
    return b.strided(x, dim % x.rank, taken.start, step, len(taken))


@rule(aten.select)
def select(b: Builder, x: Value, *, dim: int, index: int) -> Value:
    """Also unbind."""
    return b.reshape(b.strided(x, dim % x.rank, index % x.shape[dim], 1, 1), b.shape)


@rule(aten.expand)
def expand(b: Builder, x: Value, *, size: Sequence[int]) -> Value:
    """Also broadcast_to."""
    x = b.reshape(x, ((1,) * len(size) + x.shape)[len(x.shape) :])
    for axis, count in enumerate(size):
        x = x if count in (-1, x.shape[axis]) else b.strided(x, axis, 0, 0, count)
    return x


@rule(aten.unfold)
def unfold(b: Builder, x: Value, *, dimension: int, size: int, step: int) -> Value:
    """Windows along one axis, which may overlap."""
    if not x.shape:
        raise Unsupported("of a scalar is not supported")
    axis = dimension % x.rank
    windows = np.arange(b.shape[axis])[:, None] * step + np.arange(size)
    y = b.reshape(resample(b, x, axis, windows.reshape(-1, 1)), (*x.shape[:axis], *windows.shape, *x.shape[axis + 1 :]))
    return b.permute(y, (*range(axis + 1), *range(axis + 2, y.rank), axis + 1))


@rule(aten.cat)
def cat(b: Builder, tensors: Sequence[Value | Known], *, dim: int) -> Value:
    """Also stack."""
    parts = [b.floating(x) if b.is_float else x for x in tensors if 0 not in x.shape]
    lead = max((x for x in parts if isinstance(x, Value)), key=lambda x: x.tensor.size)
    values, kind = alike(b, [b.value(x, lead.order) for x in parts])
    axis = dim % lead.rank
    shape = (*lead.shape[:axis], sum(x.shape[axis] for x in values), *lead.shape[axis + 1 :])
    return b.emit(ops.Concat(axis=lead.order.index(axis)), *values, shape=shape, kind=kind)


@rule(aten.constant_pad_nd)
def pad(b: Builder, x: Value, *, pad: Sequence[int], value: float) -> Value:
    """Any value; negative padding crops."""
    dtype = np.float32 if x.is_float else bool if x.tensor.type == BOOL else np.int64
    for axis, before, after in zip(range(x.rank - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        count = x.shape[axis] + min(before, 0) + min(after, 0)
        if count < 1:
            raise Unsupported("crops the whole input away")
        x = b.strided(x, axis, max(-before, 0), 1, count)
        if max(before, after) > 0:
            shapes = [(*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after)]
            first, second = (Known(np.full(shape, value, dtype)) for shape in shapes)
            x = cat(b, [first, x, second], dim=axis)
    return x
