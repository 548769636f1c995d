"""Convolutions whose kernel or bias is an activation, as in trackers, and an op that is a convolution in disguise."""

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


@decomposes(aten.convolution.default)
def _convolution(t: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """With a computed kernel, it is a product of two activations: the kernel and the input's windows."""
    if t.is_constant(weight, bias) or not x.is_floating_point() or not x.numel():
        return NotImplemented
    transposed, extra, groups = geometry[3:]
    spatial = weight.ndim - 2
    with t.scope("convolution"):
        if t.is_constant(weight):
            y = aten.convolution(x, weight, None, *geometry)
        else:
            steps, pads, gaps, extras = (list(each) * (spatial // len(each)) for each in (*geometry[:3], extra or [0]))
            if transposed:
                x, weight = _spread(x, weight, steps, pads, gaps, extras), _turned(weight, groups)
                steps, pads = [1] * spatial, [0] * spatial
            y = _correlated(x, weight, steps, pads, gaps, groups)
        return y if bias is None else y + bias.view(-1, *[1] * spatial)


def _correlated(
    x: Tensor, weight: Tensor, steps: Sequence[int], pads: Sequence[int], gaps: Sequence[int], groups: int
) -> Tensor:
    x = functional.pad(x, [side for pad in reversed(pads) for side in (pad, pad)])
    sizes = []
    for axis, (taps, step, gap) in enumerate(zip(weight.shape[2:], steps, gaps, strict=True), 2):
        starts = torch.arange(0, x.shape[axis] - (taps - 1) * gap, step)
        x = take(x, axis, (starts[:, None] + torch.arange(taps) * gap).flatten())
        sizes += [len(starts), taps]
    x = x.reshape(len(x) * groups, -1, *sizes)
    windows = x.permute(0, *range(2, x.ndim, 2), 1, *range(3, x.ndim, 2))
    windows = windows.reshape(-1, groups, math.prod(sizes[::2]), weight[0].numel())
    y = windows @ weight.reshape(groups, -1, weight[0].numel()).mT
    return y.mT.reshape(len(y), len(weight), *sizes[::2])


def _spread(x: Tensor, weight: Tensor, *geometry: Sequence[int]) -> Tensor:
    """With zeros between and around its elements, so that a plain convolution gives the transposed one."""
    for axis, (taps, step, pad, gap, extra) in enumerate(zip(weight.shape[2:], *geometry, strict=True), 2):
        size, margin = x.shape[axis], (taps - 1) * gap - pad
        at = torch.arange(-margin, (size - 1) * step + 1 + margin + extra)
        hits = (at % step == 0) & (at >= 0) & (at < size * step)
        x = take(functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, 1)), axis, torch.where(hits, at // step, size))
    return x


def _turned(weight: Tensor, groups: int) -> Tensor:
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))


@decomposes(aten.col2im.default)
def _col2im(t: Recorder, x: Tensor, size: Sequence[int], kernel: Sequence[int], *geometry: Sequence[int]) -> Any:
    """`nn.Fold`."""
    if t.is_constant(x) or not x.is_floating_point() or not x.numel():
        return NotImplemented
    dilation, padding, stride = geometry
    spans = (n + 2 * pad - (k - 1) * gap - 1 for n, k, gap, pad in zip(size, kernel, dilation, padding, strict=True))
    steps, extra = zip(*map(divmod, spans, stride), strict=True)
    taps, blocks = math.prod(kernel), x.unflatten(-1, [count + 1 for count in steps])
    channels = x.shape[-2] // taps
    places = torch.eye(taps).to(x).view(taps, 1, *kernel).repeat(channels, 1, 1, 1)
    return functional.conv_transpose2d(blocks, places, None, stride, padding, extra, channels, dilation)
