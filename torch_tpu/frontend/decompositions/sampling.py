"""`grid_sample`: each output reads its neighbours at integer positions, and weighs them in one small product."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir.graph import aten

_MODES = ("linear", "nearest", "cubic")  # as ATen numbers them
_PADDINGS = ("zeros", "border", "reflection")
_TAPS = {"linear": (0, 1), "nearest": (0,), "cubic": (-1, 0, 1, 2)}
_MARGIN = 2  # pixels outside the image past which no tap reaches it
_SHARPNESS = -0.75  # of ATen's cubic


@decomposes(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(t: Recorder, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    """2-D and 3-D; every mode and padding; `align_corners` both ways."""
    if t.is_constant(x, grid) or not x.numel() or not grid.numel() or grid.shape[-1] != x.ndim - 2:
        return NotImplemented
    (batch, channels, *sizes), kind, outside = x.shape, _MODES[mode], _PADDINGS[padding]
    with t.scope("grid_sample"):
        image = x.movedim(1, -1)
        if outside == "zeros":
            image = functional.pad(image, (0, 0) + (1, 1) * len(sizes))
        rows, weights = torch.arange(batch, device=x.device).view(batch, 1, 1), None
        for axis, size in enumerate(sizes):
            at = _in_pixels(grid.flatten(1, -2)[..., -1 - axis, None], size, outside, corners)
            below = at.round() if kind == "nearest" else at.floor()
            taps = _inside(below.long() + torch.tensor(_TAPS[kind], device=x.device), size, outside, corners)
            rows = ((rows * image.shape[1 + axis])[..., None] + taps[..., None, :]).flatten(-2)
            if kind != "nearest":
                own = _weights(at - below, kind)
                weights = own if weights is None else (weights[..., None] * own[..., None, :]).flatten(-2)
        near = functional.embedding(rows, image.reshape(math.prod(image.shape[:-1]), channels))
        y = near if weights is None else weights[..., None, :].to(near.dtype) @ near
        return y.reshape(*grid.shape[:-1], channels).movedim(-1, 1).contiguous()


@decomposes(aten.affine_grid_generator.default)
def _affine_grid(t: Recorder, theta: Tensor, size: Sequence[int], corners: bool) -> Any:
    """`affine_grid`."""
    if t.is_constant(theta):
        return NotImplemented
    identity = torch.eye(*theta.shape[1:]).to(theta)[None]
    points = functional.pad(aten.affine_grid_generator(identity, [1, *size[1:]], corners), (0, 1), value=1.0)
    return functional.linear(theta, points.flatten(0, -2)).mT.reshape(len(theta), *points.shape[1:-1], -1).contiguous()


def _in_pixels(grid: Tensor, size: int, outside: str, corners: bool) -> Tensor:
    at = grid.float() * ((size - corners) / 2) + (size - 1) / 2
    return at if outside == "reflection" else at.clamp(-_MARGIN, size - 1 + _MARGIN)


def _inside(taps: Tensor, size: int, outside: str, corners: bool) -> Tensor:
    """Positions in the image, which for "zeros" has a border of them."""
    if outside == "zeros":
        return taps.clamp(-1, size) + 1
    if outside == "border" or size == 1:
        return taps.clamp(0, size - 1)
    period = 2 * (size - corners)
    taps = taps % period
    return torch.minimum(taps, period - (not corners) - taps)


def _weights(fraction: Tensor, kind: str) -> Tensor:
    if kind == "linear":
        return torch.cat([1 - fraction, fraction], -1)
    far = (((each - 2) * each + 1) * each * _SHARPNESS for each in (fraction, 1 - fraction))
    near = (((_SHARPNESS + 2) * each - _SHARPNESS - 3) * each * each + 1 for each in (fraction, 1 - fraction))
    return torch.cat([next(far), *near, next(far)], -1)
