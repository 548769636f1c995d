"""BatchNorm, LayerNorm and their like."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten


def weighted(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


@decomposes(aten.batch_norm.default)
def _batch_norm(
    t: Recorder, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float, *__: Any
) -> Any:
    """In eval mode. It folds into the layer before it where nothing else reads that, and stands alone otherwise."""
    if training and mean is not None:
        t.refuse_training()
    if training:
        rows = x.transpose(0, 1)
        normal = t.record(composites.normalise, x=rows.flatten(1), dim=1, centre=True, eps=eps)
        return weighted(normal.view(rows.shape).transpose(0, 1), weight, bias, x.ndim - 2)
    if t.is_constant(weight, bias, mean, var):
        return NotImplemented
    return weighted(
        weighted(weighted(x, None, -mean, x.ndim - 2), (var + eps).rsqrt(), None, x.ndim - 2),
        weight,
        bias,
        x.ndim - 2,
    )


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _exported_batch_norm(
    t: Recorder, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, _: float, eps: float
) -> Any:
    return functional.batch_norm(x, mean, var, weight, bias, eps=eps), x.new_zeros(0), x.new_zeros(0)


@decomposes(aten.layer_norm.default)
def _layer_norm(
    t: Recorder, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, _: Any = None, centre: bool = True
) -> Tensor:
    rows = x if len(shape) == 1 else x.flatten(-len(shape))
    normal = t.record(composites.normalise, x=rows, dim=rows.ndim - 1, centre=centre, eps=eps)
    return weighted(normal if len(shape) == 1 else normal.reshape(x.shape), weight, bias).to(x.dtype)


@decomposes(aten.native_layer_norm.default)
def _exported_layer_norm(t: Recorder, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    spread = (x.var(axes, correction=0, keepdim=True) + eps).rsqrt()
    return _layer_norm(t, x, shape, weight, bias, eps), x.mean(axes, keepdim=True), spread


@decomposes(aten.rms_norm.default)
def _rms_norm(t: Recorder, x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Tensor:
    return _layer_norm(t, x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centre=False)


@decomposes(aten.group_norm.default)
def _group_norm(t: Recorder, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: Any = None) -> Tensor:
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    normal = t.record(composites.normalise, x=rows, dim=2, centre=True, eps=eps)
    return weighted(normal.view(x.shape), weight, bias, x.ndim - 2)


@decomposes(aten.native_group_norm.default)
def _exported_group_norm(t: Recorder, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return _group_norm(t, x, groups, weight, bias, eps), rows.mean(2), (rows.var(2, correction=0) + eps).rsqrt()


@decomposes(aten.instance_norm.default)
def _instance_norm(
    t: Recorder, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own: bool, _: float, eps: float, *__: Any
) -> Tensor:
    if own and mean is not None:
        t.refuse_training()
    return (
        _group_norm(t, x, x.shape[1], weight, bias, eps)
        if own
        else functional.batch_norm(x, mean, var, weight, bias, eps=eps)
    )
