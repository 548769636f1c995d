"""Resizing, one axis at a time. The taps are measured by running the ATen op on probes, so they are eager's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_tpu.fx_ir.graph import aten
from torch_tpu.lowering.builder import Builder, Unsupported, Value
from torch_tpu.lowering.rules.movement import resample
from torch_tpu.lowering.rules.registry import rule

Probe = Callable[[torch.Tensor], np.ndarray]


def _nearest_taps(probe: Probe, size: int, _: int) -> tuple[np.ndarray, None]:
    at = torch.arange(size)
    high, low = probe(torch.stack([at >> 12, at & 4095]).float()).astype(np.int64)
    return (high << 12 | low)[:, None], None


def _weighted_taps(probe: Probe, size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each comb marks every n-th input. No window is wider than n, so an output sees at most one tooth of each."""
    period = min(size, 4 * -(-size // count) + 4)
    at = torch.arange(size)
    combs = (at % period == torch.arange(period)[:, None]).double()
    weights, moments = probe(combs).T, probe(combs * at).T
    used = np.abs(weights) > 1e-9
    indices = np.rint(moments / np.where(used, weights, 1)).astype(np.int64)
    best = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(1).max()]
    used, indices = np.take_along_axis(used, best, 1), np.take_along_axis(indices, best, 1)
    weights = np.take_along_axis(weights, best, 1)
    return np.where(used, indices, indices[:, :1]), np.where(used, weights, 0)


def _probe(op: Any, options: dict[str, Any], sizes: Sequence[int], index: int, needs_change: bool) -> Probe:
    """Resizes rows as `op` does its spatial axis `index`.

    The rows lie along the last axis, since ATen's antialiasing is wrong for an image that is one pixel wide. The other
    axes have a size of 1, and go to 2 if `needs_change`, because ATen skips a resize that changes no size.
    """
    scales = [key for key in options if key.startswith("scales")]
    own = {**options, **dict.fromkeys(scales), scales[-1]: options[scales[index]]}
    others = len(sizes) - 1

    def probe(rows: torch.Tensor) -> np.ndarray:
        resized = op(rows.view(len(rows), 1, *[1] * others, -1), [*[1 + needs_change] * others, sizes[index]], **own)
        return resized.reshape(len(rows), -1, sizes[index])[:, 0].numpy()

    return probe


def _register(name: str, taps: Callable[[Probe, int, int], Any]) -> None:
    op = getattr(aten, name).default

    @rule(op)
    def resize(b: Builder, x: Value, *, output_size: Sequence[int], **options: Any) -> Value:
        """Any size or scale factor; align_corners both ways."""
        if not x.is_float and taps is not _nearest_taps:
            raise Unsupported("on integers is not supported")
        changes = tuple(output_size) != x.shape[2:]
        for axis, count in enumerate(output_size, 2):
            probe = _probe(op, options, output_size, axis - 2, changes and count == x.shape[axis])
            x = resample(b, x, axis, *taps(probe, x.shape[axis], count))
        return x


for _spatial in (1, 2, 3):
    _register(f"upsample_nearest{_spatial}d", _nearest_taps)
    _register(f"_upsample_nearest_exact{_spatial}d", _nearest_taps)
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _register(f"upsample_{_name}", _weighted_taps)
for _name in ("bilinear2d", "bicubic2d"):
    _register(f"_upsample_{_name}_aa", _weighted_taps)
