"""Views, copies, padding and shuffles."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.indexing import take
from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten


@decomposes(aten._assert_tensor_metadata)
def _static_check(t: Recorder, *_: Any) -> None:
    return None


@decomposes(aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_, aten.alpha_dropout)
def _dropout(t: Recorder, x: Tensor, p: float, train: bool) -> Tensor:
    """In eval mode."""
    if train and p > 0:
        t.refuse_training()
    return x


@decomposes(aten.transpose.int, aten.t.default)
def _transpose(t: Recorder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@decomposes(aten.permute.default)
def _permute(t: Recorder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return t.record(aten.permute.default, self=x, dims=[dim % x.ndim for dim in dims])


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(t: Recorder, x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(t: Recorder, x: Tensor, size: int, dim: int) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@decomposes(aten.unbind.int)
def _unbind(t: Recorder, x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposes(aten.stack.default)
def _stack(t: Recorder, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@decomposes(aten.repeat.default)
def _repeat(t: Recorder, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    for dim, count in enumerate(repeats):
        x = x if count == 1 else take(x, dim, torch.arange(x.shape[dim] * count) % max(x.shape[dim], 1))
    return x.clone()


@decomposes(aten.flip.default)
def _flip(t: Recorder, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = take(x, dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x.clone()


@decomposes(aten.rot90.default)
def _rot90(t: Recorder, x: Tensor, turns: int, dims: Sequence[int]) -> Tensor:
    first, second = dims
    x = x.flip([[], [second], [first, second], [first]][turns % 4])
    return x.transpose(first, second) if turns % 2 else x


@decomposes(aten.roll.default)
def _roll(t: Recorder, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return _roll(t, x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = take(x, dim, (torch.arange(x.shape[dim]) - shift) % max(x.shape[dim], 1))
    return x


@decomposes(aten.pad.default)
def _pad(t: Recorder, x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    """Constant, reflect, replicate and circular."""
    if mode == "constant":
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        size = x.shape[-1 - axis]
        if mode == "circular" and min(before, after) < 0:
            return NotImplemented
        at = torch.arange(-before, size + after)
        reflected = size - 1 - (size - 1 - at.abs()).abs()
        x = take(x, -1 - axis, {"circular": at % size, "replicate": at.clamp(0, size - 1), "reflect": reflected}[mode])
    return x


for _mode, _stem in (("reflect", "reflection"), ("replicate", "replication")):
    for _spatial in (1, 2, 3):
        decomposes(getattr(aten, f"{_stem}_pad{_spatial}d").default)(functools.partial(_pad, mode=_mode, value=None))


@decomposes(aten.im2col.default)
def _im2col(
    t: Recorder,
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """`nn.Unfold`."""
    x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis, size, gap, step in zip((x.ndim - 2, x.ndim - 1), kernel, dilation, stride, strict=True):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.flatten(-2).flatten(-3, -2).mT.flatten(-3, -2).clone(memory_format=torch.contiguous_format)


@decomposes(aten.channel_shuffle.default)
def _channel_shuffle(t: Recorder, x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


@decomposes(aten.pixel_shuffle.default)
def _pixel_shuffle(t: Recorder, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    x = x.reshape(math.prod(batch), channels // factor**2, factor, factor, height, width).permute(0, 4, 2, 5, 3, 1)
    return x.reshape(*batch, height * factor, width * factor, channels // factor**2).movedim(-1, -3).contiguous()


@decomposes(aten.pixel_unshuffle.default)
def _pixel_unshuffle(t: Recorder, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    x = x.reshape(math.prod(batch), channels, height, factor, width, factor).permute(0, 2, 4, 1, 3, 5)
    return x.reshape(*batch, height, width, channels * factor**2).movedim(-1, -3).contiguous()
