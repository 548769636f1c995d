"""Sorting: the device finds the positions, and the values are then read at them."""

from typing import Any

from torch import Tensor

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten


@decomposes(aten.topk.default)
def _topk(t: Recorder, x: Tensor, count: int, dim: int, largest: bool, *_: Any) -> Any:
    """Along any axis; also `argsort`. Of equal values the earlier comes first."""
    if t.is_constant(x) or not x.ndim or not x.numel() or not 0 < count <= x.shape[dim]:
        return NotImplemented
    positions = t.record(composites.ranking, x=x, dim=dim % x.ndim, count=count, descending=largest)
    return x.gather(dim, positions), positions


@decomposes(aten.sort.default)
def _sort(t: Recorder, x: Tensor, dim: int, descending: bool) -> Any:
    """Along any axis; also `argsort`. Of equal values the earlier comes first."""
    return _topk(t, x, x.shape[dim] if x.ndim else 1, dim, descending)


@decomposes(aten.sort.stable)
def _stable_sort(t: Recorder, x: Tensor, _: bool, dim: int, descending: bool) -> Any:
    """Along any axis; also `argsort`. Of equal values the earlier comes first."""
    return _sort(t, x, dim, descending)


@decomposes(aten.kthvalue.default)
def _kth_value(t: Recorder, x: Tensor, count: int, dim: int, keepdim: bool) -> Any:
    """Along any axis; also `argsort`. Of equal values the earlier comes first."""
    if (least := _topk(t, x, count, dim, False)) is NotImplemented:
        return least
    return tuple(each.narrow(dim, -1, 1) if keepdim else each.select(dim, -1) for each in least)
