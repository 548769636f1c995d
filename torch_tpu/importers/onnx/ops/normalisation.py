"""Normalisations and softmax."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.ops.movement import expand
from torch_tpu.importers.onnx.registry import only, op


@op("BatchNormalization", limit=only(training_mode=(0,)))
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if x.dim() == 1:
        return batch_norm(x.unsqueeze(1), weight, bias, mean, variance, epsilon=epsilon).squeeze(1)
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, epsilon)


@op("InstanceNormalization")
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], weight, bias, epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if weight.numel() != x.shape[1]:  # before opset 21 there is one weight a group
        weight, bias = (values.repeat_interleave(x.shape[1] // num_groups) for values in (weight, bias))
    return F.group_norm(x, num_groups, weight, bias, epsilon)


def _over_axes(values: Tensor | None, x: Tensor, axes: list[int]) -> Tensor | None:
    """`values` in the shape of x's `axes`, if it varies over just those."""
    if values is None or values.dim() > x.dim() or values.dtype != x.dtype:
        return None
    shape = [1] * (x.dim() - values.dim()) + list(values.shape)
    if any(count != (x.shape[axis] if axis in axes else 1) for axis, count in enumerate(shape)):
        return None
    return values.reshape([x.shape[axis] for axis in axes])


@op(":Normalise")
def normalise(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
    axes: list[int] | None = None,
    centre: bool = True,
    groups: int = 0,
) -> Tensor:
    """LayerNorm or RMSNorm over any axes, or GroupNorm; then a weight and bias that broadcast in any way."""
    axes = sorted([axis % x.dim() for axis in axes or [1]])
    own_weight = _over_axes(weight, x, axes)
    own_bias = _over_axes(bias, x, axes) if centre and own_weight is not None else None
    if groups:
        result = F.group_norm(x, groups, own_weight, own_bias, epsilon)
    else:
        last, shape = list(range(x.dim() - len(axes), x.dim())), [x.shape[axis] for axis in axes]
        x = x if axes == last else x.movedim(axes, last)
        result = (
            F.layer_norm(x, shape, own_weight, own_bias, epsilon)
            if centre
            else F.rms_norm(x, shape, own_weight, epsilon)
        )
        result = result if axes == last else result.movedim(last, axes)
    if weight is not None and own_weight is None:
        result = result * weight
    return result + bias if bias is not None and own_bias is None else result


@op("LayerNormalization", max_outputs=3)
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: int,
) -> Any:
    axes = list(range(axis % x.dim(), x.dim()))
    result = normalise(x, weight, bias, axes=axes, epsilon=epsilon)
    if wanted == 1:
        return (result,)
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return result, mean, torch.rsqrt(variance + epsilon)


@op("RMSNormalization")
def rms_norm(x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    axes = list(range(axis % x.dim(), x.dim()))
    return normalise(x, weight, axes=axes, epsilon=epsilon, centre=False).to(weight.dtype)


@op(":UnitLength", lists=("shape",))
def unit_length(x: Tensor, shape: list[int] | None = None, *, axis: int, epsilon: float) -> Tensor:
    result = F.normalize(x, 2.0, axis, epsilon)
    return result if shape is None else expand(result, shape)


@op("LpNormalization", limit=only(p=(1, 2)))
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, float(p), axis, torch.finfo(x.dtype).tiny)


@op("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    axes = [0, 2, 3] if axes is None else axes or list(range(x.dim()))
    wide = x.float() if x.dtype.itemsize < 4 else x
    centred = wide - wide.mean(axes, keepdim=True)
    return (centred / ((centred * centred).mean(axes, keepdim=True).sqrt() + epsilon)).to(x.dtype)


@op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    wide = x.float() if x.dtype.itemsize < 4 else x
    squares = F.pad((wide * wide).flatten(2).unsqueeze(1), (0, 0, (size - 1) // 2, size // 2))
    return (wide * (F.avg_pool2d(squares, (size, 1), 1).view(x.shape) * alpha + bias).pow(-beta)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The standard keeps a log-probability that is just below zero, which torch's op rounds to zero.

    A compiler gets the whole op all the same: it cannot lower the pieces accurately.
    """
    if torch.compiler.is_compiling() or x.numel() == 0:
        return F.log_softmax(x, axis)
    largest, place = x.max(axis, keepdim=True)
    shifted = x.double() - largest
    return (shifted - shifted.exp().scatter(axis, place, 0.0).sum(axis, keepdim=True).log1p()).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1.0)


@op("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Tensor, *, axis: int | None = None, op: str, opset: int) -> Tensor:
    function: Any = {"Softmax": F.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}[op]
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    axis = 1 if axis is None else axis  # older opsets normalise over every axis from this one on
    if axis in (-1, x.dim() - 1):
        return function(x, -1)
    return function(x.reshape(-1, math.prod(x.shape[axis:])), -1).reshape(x.shape)
