"""Extremes, moments and vector norms."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten


def _ordered(x: Tensor) -> Tensor:
    """ATen's argmax takes no booleans, though its max does."""
    return x.int() if x.dtype == torch.bool else x


@decomposes(aten.max.default, aten.max.dim)
def _max(t: Recorder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if dim is None else (x.amax(dim, keepdim), _ordered(x).argmax(dim, keepdim))


@decomposes(aten.min.default, aten.min.dim)
def _min(t: Recorder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if dim is None else (x.amin(dim, keepdim), _ordered(x).argmin(dim, keepdim))


@decomposes(aten.var.correction)
def _var(t: Recorder, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    total = (x - x.mean(dim, keepdim=True)).pow(2).mean(dim, keepdim=keepdim)
    count = x.numel() // max(total.numel(), 1)
    freedom = count - (1 if correction is None else correction)
    return NotImplemented if freedom <= 0 else total if freedom == count else total * (count / freedom)


@decomposes(aten.std.correction)
def _std(t: Recorder, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Tensor:
    return torch.var(x, dim, correction=correction, keepdim=keepdim).sqrt()


@decomposes(aten.var_mean.correction)
def _var_mean(t: Recorder, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@decomposes(aten.std_mean.correction)
def _std_mean(t: Recorder, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    return _std(t, x, dim, correction, keepdim), x.mean(dim, keepdim)


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(t: Recorder, x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """Orders 1, 2 and infinity."""
    if dtype not in (None, x.dtype) or order not in (1, 2, math.inf) or not x.is_floating_point():
        return NotImplemented
    if order == math.inf:
        return x.abs().amax(() if dim is None else dim, keepdim)
    return x.abs().sum(dim, keepdim) if order == 1 else x.pow(2).sum(dim, keepdim).sqrt()


@decomposes(aten.aminmax.default)
def _aminmax(t: Recorder, x: Tensor, dim: int | None, keepdim: bool) -> Any:
    return x.amin(() if dim is None else dim, keepdim), x.amax(() if dim is None else dim, keepdim)


@decomposes(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def _count_nonzero(t: Recorder, x: Tensor, dim: Any) -> Tensor:
    return (x != 0).sum(dim)


@decomposes(aten.logsumexp.default)
def _logsumexp(t: Recorder, x: Tensor, dim: list[int], keepdim: bool) -> Any:
    if t.is_constant(x) or not x.is_floating_point() or not x.numel():
        return NotImplemented
    with t.scope("logsumexp"):
        limits = torch.finfo(x.dtype)
        most = x.amax(dim, keepdim=True).clamp(limits.min, limits.max)  # so that a row of −inf gives no NaN
        total = (x - most).exp().sum(dim, keepdim).log()
        return total + most.view(total.shape)
