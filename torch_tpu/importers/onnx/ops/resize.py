"""Resize: `F.interpolate` wherever it means the same, and otherwise one axis at a time."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_tpu.importers.onnx.registry import only, op
from torch_tpu.importers.onnx.sizes import single

OLD_ROUNDING = "down, or up if shrinking"  # before opset 11
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_REPEATING = (  # at a whole factor, these repeat each pixel
    *(("asymmetric", "floor"), ("asymmetric", OLD_ROUNDING), ("tf_half_pixel_for_nn", "floor")),
    *((mapping, f"round_prefer_{side}") for mapping in _CENTRED for side in ("floor", "ceil")),
)
_MAX_EXACT_FACTOR = 40  # at 41, torch's float32 reciprocal first picks a wrong pixel
_VARIANTS = only(
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=(*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn"),
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", OLD_ROUNDING),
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
    if mode == "nearest":
        given = dict(
            zip([axis % x.dim() for axis in axes or range(x.dim())], [] if sizes else scales or [], strict=False)
        )
        return _nearest(x, target, [factors[axis] or given.get(axis) for axis in range(x.dim())], mapping, nearest_mode)
    real = x if x.is_floating_point() else x.float()
    if x.is_floating_point() and not antialias and 3 <= x.dim() <= 5 and target[:2] == list(x.shape[:2]):
        is_plain = all(factor is None for factor in factors) and (
            mapping != "pytorch_half_pixel" or 1 not in target[2:]
        )
        if is_plain and mode == "linear" and mapping in (*_CENTRED, "align_corners"):
            name = ("linear", "bilinear", "trilinear")[x.dim() - 3]
            return F.interpolate(x, target[2:], mode=name, align_corners=mapping == "align_corners")
    for axis in range(x.dim()):
        if factors[axis] is None and target[axis] == x.shape[axis] and mapping != "tf_half_pixel_for_nn":
            continue
        old, new = int(guard_scalar(x.shape[axis])), int(guard_scalar(target[axis]))
        factor = factors[axis] or new / old
        positions = torch.tensor(_source_positions(old, new, factor, mapping), dtype=torch.float64)
        cubic = cubic_coeff_a if mode == "cubic" else None
        weights = _weights(positions, old, min(factor, 1.0) if antialias else 1.0, cubic, exclude_outside)
        real = F.linear(real.movedim(axis, -1), weights.to(real)).movedim(-1, axis)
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


def _nearest(x: Tensor, target: list[int], factors: list[float | None], mapping: str, rounding: str) -> Tensor:
    suits_torch = x.is_floating_point() and 3 <= x.dim() <= 5 and target[:2] == list(x.shape[:2])
    repeats = all(_is_repeated(x.shape[axis], target[axis], factors[axis]) for axis in range(2, x.dim()))
    if suits_torch and repeats and (mapping, rounding) in _REPEATING:
        return F.interpolate(x, target[2:], mode="nearest")  # whatever the sizes, which may stay symbolic
    sizes = {
        axis: (int(guard_scalar(x.shape[axis])), int(guard_scalar(target[axis])))
        for axis in range(x.dim())
        if target[axis] != x.shape[axis] or factors[axis] not in (None, 1) or mapping == "tf_half_pixel_for_nn"
    }
    picks = {
        axis: _picks(old, new, factors[axis] or new / old, mapping, rounding) for axis, (old, new) in sizes.items()
    }
    if suits_torch and all(picks[axis] == _torch_picks(old, new) for axis, (old, new) in sizes.items()):
        return F.interpolate(x, target[2:], mode="nearest")
    for axis, places in picks.items():
        x = x.index_select(axis, torch.tensor(places).to(x.device))
    return x


def _is_repeated(old: int, new: int, factor: float | None) -> bool:
    return (factor is None or factor == int(factor)) and new % old == 0 and new <= old * _MAX_EXACT_FACTOR


@torch.compiler.assume_constant_result
def _picks(old: int, new: int, factor: float, mapping: str, rounding: str) -> tuple[int, ...]:
    """In float32 as in ONNX Runtime, whose rounding decides a position that lies on a border."""
    positions = np.array(_source_positions(old, new, factor, mapping, np.float32))
    if rounding == OLD_ROUNDING:
        rounding = "ceil" if factor < 1 else "floor"
    half = 0.5 if rounding.startswith("round") else 0.0
    whole = np.floor(positions + half) if rounding in ("floor", "round_prefer_ceil") else np.ceil(positions - half)
    return tuple(whole.clip(0, old - 1).astype(int).tolist())


@torch.compiler.assume_constant_result
def _torch_picks(old: int, new: int) -> tuple[int, ...]:
    positions = np.arange(new, dtype=np.float32) * np.float32(old / new)
    return tuple(positions.clip(0, old - 1).astype(int).tolist())


@torch.compiler.assume_constant_result
def _source_positions(old: int, new: int, factor: float, mapping: str, kind: Any = np.float64) -> tuple[float, ...]:
    index, scale = np.arange(new, dtype=kind), kind(factor)
    if new == 1 and mapping in ("align_corners", "pytorch_half_pixel"):
        positions = index
    elif mapping == "align_corners":
        positions = index * (old - 1) / (new - 1)
    elif mapping in ("asymmetric", "tf_half_pixel_for_nn"):
        positions = (index if mapping == "asymmetric" else index + 0.5) / scale
    else:
        shift = (old - new / scale) / 2 if mapping == "half_pixel_symmetric" else 0.0
        positions = (index + 0.5) / scale - 0.5 + shift
    return tuple(positions.tolist())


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
