"""Reads at positions that a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index.to(x.device))


@decomposes(aten.index.Tensor)
def _index(t: Recorder, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if t.is_constant(x, indices) or not x.numel():
        return NotImplemented
    if not t.is_constant(indices) or used != list(range(used[0], used[-1] + 1)):
        return NotImplemented
    first, given = used[0], [index for index in indices if index is not None]
    end = first + sum(index.ndim if index.dtype in (torch.bool, torch.uint8) else 1 for index in given)
    flat = torch.arange(math.prod(x.shape[first:end]), device=x.device).view(x.shape[first:end])[tuple(given)]
    return take(x.flatten(first, end - 1), first, flat.flatten()).reshape(*x.shape[:first], *flat.shape, *x.shape[end:])


@decomposes(aten.gather.default)
def _gather(t: Recorder, x: Tensor, dim: int, index: Tensor, _: bool) -> Any:
    if t.is_constant(x) or not t.is_constant(index):
        return NotImplemented
    flat = torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index)
    return take(x.flatten(), 0, flat.flatten()).view(index.shape)


@decomposes(aten.take.default)
def _take(t: Recorder, x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index]


@decomposes(aten.one_hot.default)
def _one_hot(t: Recorder, x: Tensor, classes: int) -> Any:
    """With `num_classes`. A class outside them is an error."""
    if t.is_constant(x) or classes < 0:
        return NotImplemented
    every = torch.arange(classes, device=x.device)
    return (functional.embedding(x, every[:, None]) == every).long()
