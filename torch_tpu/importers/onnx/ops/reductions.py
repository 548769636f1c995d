"""Ops that reduce or accumulate along axes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tpu.importers.onnx.ops.movement import as_list, as_scalar
from torch_tpu.importers.onnx.registry import op


def _extreme(x: Tensor, axes: list[int], keep: bool, largest: bool) -> Tensor:
    if x.numel() > 0:
        return x.amax(axes, keep) if largest else x.amin(axes, keep)
    if x.dtype == torch.bool:
        return x.any(axes, keep) if largest else x.all(axes, keep)
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return torch.full_like(x.sum(axes, keep), low if largest else high, dtype=x.dtype)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


def _real(x: Tensor) -> Tensor:
    return x.double() if not x.is_floating_point() else x.float() if x.dtype.itemsize < 4 else x


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceSum": lambda x, axes, keep: x.sum(axes, keep),
    "ReduceMean": lambda x, axes, keep: _real(x).mean(axes, keep),
    "ReduceMax": lambda x, axes, keep: _extreme(x, axes, keep, largest=True),
    "ReduceMin": lambda x, axes, keep: _extreme(x, axes, keep, largest=False),
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(_real(x), 2, axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
    "ReduceLogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "ReduceLogSumExp": lambda x, axes, keep: _real(x).logsumexp(axes, keep),
}


@op(*_REDUCTIONS, lists=("axes",))
def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, op: str) -> Tensor:
    axes = [] if axes is None else as_list(axes)
    if not axes and (noop_with_empty_axes or x.dim() == 0):  # the steps around the reduction still apply
        return _REDUCTIONS[op](x.unsqueeze(0), [0], False).to(x.dtype)
    return _REDUCTIONS[op](x, axes or list(range(x.dim())), bool(keepdims)).to(x.dtype)


@op("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, op: str) -> Tensor:
    find = torch.argmax if op == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@op("CumSum", "CumProd", lists=("axis",))
def cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0, op: str = "CumSum") -> Tensor:
    axis, (accumulate, start) = as_scalar(axis), (torch.cumsum, 0) if op == "CumSum" else (torch.cumprod, 1)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis] > 0:
        x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), start), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    total = accumulate(x, axis, dtype=x.dtype)
    return total.flip(axis) if reverse else total


@op("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return _real(x).logcumsumexp(axis).to(x.dtype)
