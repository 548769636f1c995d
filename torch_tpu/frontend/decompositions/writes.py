"""Writes to all or part of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu.frontend.decompositions.indexing import take
from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten


@decomposes(aten.copy_.default)
def _copy(t: Recorder, x: Tensor, source: Tensor, _: bool) -> Tensor:
    source = source.to(x.dtype) if isinstance(source, Tensor) else torch.tensor(source, dtype=x.dtype)
    return t.write(x, source.expand(x.shape))


@decomposes(aten.fill_, aten.zero_)
def _fill(t: Recorder, x: Tensor, value: Any = 0) -> Tensor:
    return _copy(t, x, value, False)


@decomposes(aten.copy.default)
def _functional_copy(t: Recorder, x: Tensor, source: Tensor, _: bool) -> Tensor:
    return x.clone().copy_(source)


@decomposes(aten.slice_scatter.default)
def _slice_scatter(t: Recorder, x: Tensor, source: Tensor, *where: Any) -> Tensor:
    aten.slice(x := x.clone(), *where).copy_(source)
    return x


@decomposes(aten.select_scatter.default)
def _select_scatter(t: Recorder, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    (x := x.clone()).select(dim, index).copy_(source)
    return x


def _overwritten(t: Recorder, x: Tensor, values: Any, where: Any, write: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """A write at constant places, as a shuffle of the old and the new. `write` finds it by moving their numbers."""
    values = values if isinstance(values, Tensor) else torch.tensor(values, dtype=x.dtype, device=x.device)
    if t.is_constant(x, values) or not t.is_constant(where) or not x.numel():
        return NotImplemented
    old, new = torch.arange(x.numel() + values.numel(), device=x.device).split([x.numel(), values.numel()])
    sources = write(old.view(x.shape), new.view(values.shape))
    return take(torch.cat([x.flatten(), values.to(x).flatten()]), 0, sources.flatten()).view(x.shape)


@decomposes(aten.index_put.default)
def _index_put(t: Recorder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """Assignment through constant indices or masks, and of one value through a computed mask."""
    if accumulate:
        return NotImplemented
    *skipped, mask = indices
    by_mask = mask is not None and mask.dtype == torch.bool and all(index is None for index in skipped)
    if mask is not None and by_mask and values.numel() == 1 and not t.is_constant(mask):
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
        return torch.where(mask, values.to(x).view(()), x)
    return _overwritten(t, x, values, indices, lambda old, new: aten.index_put(old, indices, new))


@decomposes(aten.index_copy.default)
def _index_copy(t: Recorder, x: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    """At constant places."""
    return _overwritten(t, x, values, index, lambda old, new: old.index_copy(dim, index, new))


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(t: Recorder, x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """At constant places."""
    return _overwritten(t, x, value, index, lambda old, new: old.index_fill(dim, index, new))


@decomposes(aten.scatter.src, aten.scatter.value)
def _scatter(t: Recorder, x: Tensor, dim: int, index: Tensor, values: Any) -> Any:
    """At constant places."""
    if not isinstance(values, Tensor) and not t.is_constant(index):
        return x.scatter(dim, index, x.new_full(index.shape, values))

    def write(old: Tensor, new: Tensor) -> Tensor:
        return old.scatter(dim, index, new if new.ndim else new.expand(index.shape))

    return _overwritten(t, x, values, index, write)


@decomposes(aten.masked_scatter.default)
def _masked_scatter(t: Recorder, x: Tensor, mask: Tensor, values: Tensor) -> Any:
    """At constant places."""
    if torch.broadcast_shapes(x.shape, mask.shape) != x.shape:
        return NotImplemented
    return _overwritten(t, x, values, mask, lambda old, new: old.masked_scatter(mask, new))
