"""Ops that read or write a tensor at positions given by another."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.ops.movement import as_scalar
from torch_tpu.importers.onnx.registry import only, op

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, count: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + count, indices)


@op("Gather", scalars=("indices",))
def gather(table: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return table.select(axis, indices)
    axis = axis + table.dim() if axis < 0 else axis
    indices = _from_start(indices, table.shape[axis])
    if axis == 0 and table.dim() == 2 and table.is_floating_point():
        return F.embedding(indices, table)
    picked = table.index_select(axis, indices.reshape(-1))
    return picked.reshape([*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]])


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis], device=x.device).view([-1] + [1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.unbind(-1))]


def _numbered(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.arange(math.prod(shape), device=like.device).reshape(shape)


def _overwritten(old: Tensor, new: Tensor, sources: Tensor) -> Tensor:
    """Exporters write an assignment to a slice as a scatter to constant places. As a gather, the device can run it."""
    return torch.cat([old, new]).index_select(0, sources.reshape(-1))


@op("ScatterElements", limit=only(reduction=("none", *_REDUCTIONS)))
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        sources = _numbered(x.shape, x).scatter(axis, indices, _numbered(updates.shape, x) + x.numel())
        return _overwritten(x.reshape(-1), updates.reshape(-1), sources).reshape(x.shape)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND", limit=only(reduction=("none", *_REDUCTIONS)))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, coordinates = indices.shape[-1], indices.unbind(-1)
    places, width = _numbered(x.shape[:depth], x), math.prod(x.shape[depth:])
    rows, new = x.reshape(places.numel(), width), updates.reshape(math.prod(indices.shape[:-1]), width)
    if reduction == "none":
        sources = places.index_put(coordinates, _numbered(indices.shape[:-1], x) + places.numel())
        return _overwritten(rows, new, sources).reshape(x.shape)
    targets = places[coordinates].reshape(-1, 1).expand(new.shape)
    return rows.scatter_reduce(0, targets, new, _REDUCTIONS[reduction]).reshape(x.shape)


@op("Trilu", lists=("diagonal",))
def trilu(x: Tensor, diagonal: Any = None, *, upper: int = 1) -> Tensor:
    offset = 0 if diagonal is None else as_scalar(diagonal)
    return x.triu(offset) if upper else x.tril(offset)


@op("OneHot", lists=("depth",))
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(as_scalar(depth))
    hits = _from_start(indices, count).unsqueeze(-1) == torch.arange(count, device=indices.device)
    return torch.where(hits.movedim(-1, axis), values[1], values[0])


@op("TopK", lists=("k",), max_outputs=2)
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """The standard gives ties to the lower index, which `torch.topk` does not promise."""
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, as_scalar(k)), indices.narrow(axis, 0, as_scalar(k))


@op("TensorScatter", limit=only(mode=("linear", "circular")))
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    """Each row of the batch has a start of its own."""
    axis, steps = axis % cache.dim(), torch.arange(update.shape[axis], device=cache.device)
    rows = []
    for row in range(cache.shape[0]):
        places = steps if starts is None else steps + starts[row]
        places = places % cache.shape[axis] if mode == "circular" else places
        rows.append(cache[row : row + 1].index_copy(axis, places, update[row : row + 1]))
    return torch.cat(rows)


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps = torch.arange(x.shape[time_axis], device=x.device)[:, None]
    places = torch.where(steps < lengths, lengths - 1 - steps, steps).movedim(0, time_axis)
    return x.gather(time_axis, places.reshape(*places.shape, *[1] * (x.dim() - 2)).expand(x.shape))


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    places = condition.nonzero()[:, 0]
    return (x.flatten() if axis is None else x).index_select(axis or 0, places)


@op("Unique", max_outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    """Gives the values, where each first stands, which of them each element is, and their counts."""
    values, inverse, counts = torch.unique(x.flatten() if axis is None else x, True, True, True, axis)
    firsts = torch.zeros_like(counts).scatter_reduce(
        0, inverse, _numbered(inverse.shape, x), "amin", include_self=False
    )
    order = _numbered(counts.shape, x) if sorted else firsts.argsort()
    return values.index_select(axis or 0, order), firsts[order], order.argsort()[inverse], counts[order]
