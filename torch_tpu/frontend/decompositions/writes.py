"""Writes to all or part of a tensor."""

from typing import Any

import torch
from torch import Tensor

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
