"""Resize: `F.interpolate` wherever it means the same, and otherwise one axis at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_tpu.importers.onnx.registry import only, op
from torch_tpu.importers.onnx.sizes import single

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_VARIANTS = only(
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=(*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn"),
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)


@op("Resize", lists=("roi", "scales", "sizes"), limit=_VARIANTS)
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """`roi` and `extrapolation_value` concern only tf_crop_and_resize, which is refused."""
    mapping = coordinate_transformation_mode
    target, factors = _target(x, axes or list(range(x.dim())), scales, sizes, keep_aspect_ratio_policy)
    real = x if x.is_floating_point() or mode == "nearest" else x.float()
    if x.is_floating_point() and not antialias and 3 <= x.dim() <= 5 and target[:2] == list(x.shape[:2]):
        is_plain = all(factor is None for factor in factors) and (
            mapping != "pytorch_half_pixel" or 1 not in target[2:]
        )
        if is_plain and mode == "nearest" and (name := _torch_nearest(x, target, mapping, nearest_mode)):
            return F.interpolate(x, target[2:], mode=name)
        if is_plain and mode == "linear" and mapping in (*_CENTRED, "align_corners"):
            name = ("linear", "bilinear", "trilinear")[x.dim() - 3]
            return F.interpolate(x, target[2:], mode=name, align_corners=mapping == "align_corners")
    for axis in range(x.dim()):
        if factors[axis] is None and target[axis] == x.shape[axis] and mapping != "tf_half_pixel_for_nn":
            continue
        old, new = int(guard_scalar(x.shape[axis])), int(guard_scalar(target[axis]))
        factor = factors[axis] or new / old
        positions = _source_positions(old, new, factor, mapping)
        if mode == "nearest":
            real = real.index_select(axis, _nearest(positions, nearest_mode).clamp(0, old - 1).long())
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            weights = _weights(positions, old, min(factor, 1.0) if antialias else 1.0, cubic, exclude_outside)
            real = F.linear(real.movedim(axis, -1), weights.to(real.dtype)).movedim(-1, axis)
    if real.dtype == x.dtype:
        return real
    return real.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


def _target(x: Tensor, axes: list[int], scales: Any, sizes: Any, policy: str) -> tuple[list[int], list[float | None]]:
    """The output's shape, and each axis's factor where that is not simply the ratio of its sizes."""
    target = list(x.shape)
    factors: list[float | None] = [None] * x.dim()
    if sizes and policy != "stretch":
        ratios = [guard_scalar(sizes[index]) / guard_scalar(x.shape[axis]) for index, axis in enumerate(axes)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
    for index, axis in enumerate(axes):
        if sizes and policy == "stretch":
            target[axis] = sizes[index]
        elif (scale := guard_scalar(scales[index])) == int(scale):
            target[axis] = x.shape[axis] * int(scale)
        else:
            exact = single(guard_scalar(x.shape[axis]) * scale)
            target[axis] = math.floor(exact + 0.5 if sizes else exact)
            factors[axis] = None if target[axis] == exact else scale
    return target, factors


def _torch_nearest(x: Tensor, target: list[int], mapping: str, rounding: str) -> str | None:
    if mapping == "asymmetric" and rounding == "floor":
        return "nearest"
    repeats_pixels = all(target[axis] % x.shape[axis] == 0 for axis in range(2, x.dim()))
    if repeats_pixels and mapping in _CENTRED and rounding in ("round_prefer_floor", "round_prefer_ceil"):
        return "nearest"
    return "nearest" if repeats_pixels and (mapping, rounding) == ("tf_half_pixel_for_nn", "floor") else None


def _source_positions(old: int, new: int, factor: float, mapping: str) -> Tensor:
    index = torch.arange(new, dtype=torch.float64)
    if new == 1 and mapping in ("align_corners", "pytorch_half_pixel"):
        return index
    if mapping == "align_corners":
        return index * (old - 1) / (new - 1)
    if mapping == "asymmetric":
        return index / factor
    if mapping == "tf_half_pixel_for_nn":
        return (index + 0.5) / factor
    shift = (old - new / factor) / 2 if mapping == "half_pixel_symmetric" else 0.0
    return (index + 0.5) / factor - 0.5 + shift


def _nearest(positions: Tensor, rounding: str) -> Tensor:
    slack = 1e-9  # a position that is exactly on a border must not be moved over it by float error
    if rounding in ("floor", "round_prefer_ceil"):
        return torch.floor(positions + (slack if rounding == "floor" else 0.5 + slack))
    return torch.ceil(positions - (slack if rounding == "ceil" else 0.5 + slack))


def _weights(positions: Tensor, old: int, squeeze: float, cubic: float | None, exclude_outside: int) -> Tensor:
    """The matrix that takes one axis from `old` samples to those at `positions`."""
    margin = math.ceil(2 / squeeze) + 1
    taps = torch.arange(-margin, old + margin)
    distance = (taps - positions.unsqueeze(1)).abs() * squeeze
    if cubic is None:
        weights = (1 - distance).clamp(min=0)
    else:
        near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
        far = cubic * (((distance - 5) * distance + 8) * distance - 4)
        weights = torch.where(distance <= 1, near, torch.where(distance < 2, far, 0.0))
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < old))
    weights = weights / weights.sum(1, keepdim=True)
    return weights.new_zeros(len(positions), old).index_add(1, taps.clamp(0, old - 1), weights)
