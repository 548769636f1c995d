"""Softmax and attention."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tpu.frontend.decompositions.indexing import take
from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten


@decomposes(aten.softmax.int, aten._softmax.default)
def _softmax(t: Recorder, x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x.to(dtype) if isinstance(dtype, torch.dtype) else x
    return t.record(composites.softmax, x=x, dim=dim % max(x.ndim, 1), keep=None)


@decomposes(aten._log_softmax.default)
def _log_softmax(t: Recorder, x: Tensor, dim: int, _: bool) -> Tensor:
    if not x.numel():
        return x.clone()
    with t.scope("log_softmax"):
        shifted = x - x.amax(dim, keepdim=True)
        if not x.ndim or x.shape[dim] == 1:  # exactly zero, which a table would miss
            return shifted
        return shifted - shifted.exp().sum(dim, keepdim=True).log()


@decomposes(aten.scaled_dot_product_attention.default)
def _attention(
    t: Recorder, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    """Boolean and added masks, `is_causal`, `scale` and `enable_gqa`."""
    if dropout > 0:
        t.refuse_training()
    with t.scope("attention"):
        if grouped:
            k, v = (take(x, -3, torch.arange(q.shape[-3]) // (q.shape[-3] // x.shape[-3])) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        keep, additive = mask, mask is not None and mask.dtype != torch.bool
        if additive:
            scores, keep = scores + mask, mask != -math.inf
        if causal:
            past = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
            keep = past if keep is None else keep & past
        weights = t.record(composites.softmax, x=scores, dim=scores.ndim - 1, keep=keep)
        return weights.to(v.dtype) @ v
