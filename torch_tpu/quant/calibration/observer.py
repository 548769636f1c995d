"""Streaming statistics of one tensor. Their size is fixed, and the order of the batches does not matter."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from torch_tpu.ir.layer import Layer
from torch_tpu.quant.calibration.histogram import HALF, Histogram

_CHUNK = 2**16  # values counted at once, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Channels:
    """For each channel over `count` values: the least, the greatest, the sum and the sum of squares."""

    count: int
    minimum: np.ndarray
    maximum: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """Rounded to f32, which hides the order in which the sums were taken."""
        return (self.total / self.count).astype(np.float32).astype(np.float64)

    @property
    def mean_square(self) -> np.ndarray:
        return np.minimum(self.squares / self.count, 1e38).astype(np.float32).astype(np.float64)

    def merged(self, other: "Channels") -> "Channels | None":
        if len(self.total) != len(other.total):
            return None
        extremes = np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        return Channels(self.count + other.count, *extremes, self.total + other.total, self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class Observation:
    """`minimum` and `maximum` are over the finite values.

    `sites` are the source lines that computed the tensor, `readers` the operands that read it, and `layer` its name.
    """

    minimum: float
    maximum: float
    histogram: Histogram | None = None
    channels: Channels | None = None
    infinite: bool = False
    sites: frozenset[str] = frozenset()
    readers: frozenset[str] = frozenset()
    layer: str = ""

    def merged(self, other: "Observation") -> "Observation":
        return Observation(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.histogram and other.histogram and self.histogram.merged(other.histogram),
            self.channels and other.channels and self.channels.merged(other.channels),
            self.infinite or other.infinite,
            self.sites | other.sites,
            self.readers | other.readers,
            max(self.layer, other.layer),
        )


def observe(x: torch.Tensor, axis: int | None, layer: Layer) -> Observation:
    """The statistics of one batch, with channels along `axis`. Raises FloatingPointError if it holds NaN."""
    channels = None if axis is None else _channels(x, axis)
    low, high = (channels.minimum.min(), channels.maximum.max()) if channels else x.aminmax()
    low, high = float(low), float(high)
    if math.isnan(low) or math.isnan(high):
        raise FloatingPointError
    infinite = math.isinf(low) or math.isinf(high)
    if infinite:
        x, channels = x[x.isfinite()], None
        low, high = map(float, x.aminmax()) if x.numel() else (0.0, 0.0)
    histogram, sites = _histogram(x, max(-low, high)), frozenset(filter(None, [layer.site]))
    return Observation(low, high, histogram, channels, infinite, sites, frozenset(layer.readers), layer.name)


def _histogram(x: torch.Tensor, magnitude: float) -> Histogram:
    exponent = Histogram.exponent_for(magnitude)
    values = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous().view(-1).numpy()
    counts, zeros = np.zeros(2 * HALF, np.int64), 0
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        zeros += int(np.count_nonzero(chunk == 0))
        bins = chunk * np.float32(math.ldexp(1, -exponent))
        bins = np.floor(bins, out=bins).astype(np.int16)
        bins += HALF
        counts += torch.bincount(torch.from_numpy(bins), minlength=2 * HALF).numpy()
    counts[HALF] -= zeros
    return Histogram(exponent, counts, zeros)


def _channels(x: torch.Tensor, axis: int) -> Channels:
    """Sums within a sample are f32 and sums across samples f64, so that the batch size changes nothing."""
    rows = x.reshape(-1, x.shape[-1], 1) if axis == x.ndim - 1 else x.flatten(2)
    totals, squares = (
        (rows[..., 0], rows[..., 0].square()) if rows.shape[2] == 1 else (rows.sum(2), torch.linalg.vecdot(rows, rows))
    )
    sums = (part.sum(0, dtype=torch.float64).numpy() for part in (totals, squares))
    lows, highs = (rows[..., 0],) * 2 if rows.shape[2] == 1 else (rows.amin(2), rows.amax(2))
    return Channels(rows.shape[0] * rows.shape[2], lows.amin(0).numpy(), highs.amax(0).numpy(), *sums)
