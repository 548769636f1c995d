"""Streaming statistics of one tensor. Their size is fixed, and the order of the batches does not matter."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from torch_tpu.quant.calibration.histogram import HALF, Histogram

_LANES = 4  # separate counters, so that a run of equal values does not wait on one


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
    """`minimum` and `maximum` are over the finite values. `sites` are the source lines that computed the tensor."""

    minimum: float
    maximum: float
    histogram: Histogram | None = None
    channels: Channels | None = None
    infinite: bool = False
    sites: frozenset[str] = frozenset()

    def merged(self, other: "Observation") -> "Observation":
        return Observation(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.histogram and other.histogram and self.histogram.merged(other.histogram),
            self.channels and other.channels and self.channels.merged(other.channels),
            self.infinite or other.infinite,
            self.sites | other.sites,
        )


def observe(x: torch.Tensor, axis: int | None, site: str) -> Observation:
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
    exponent = Histogram.exponent_for(max(-low, high))
    in_memory_order = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous().view(-1).numpy()
    counts = np.zeros((_LANES, 2 * HALF + 1), np.int64)
    zeros = _counter()(in_memory_order, np.float32(math.ldexp(1, -exponent)), counts)
    bins = counts.sum(0)[:-1]
    bins[HALF] -= zeros
    return Observation(
        low, high, Histogram(exponent, bins, zeros), channels, infinite, frozenset([site] if site else ())
    )


def _channels(x: torch.Tensor, axis: int) -> Channels:
    """Sums within a sample are f32 and sums across samples f64, so that the batch size changes nothing."""
    rows = x.reshape(-1, x.shape[-1], 1) if axis == x.ndim - 1 else x.flatten(2)
    totals, squares = (
        (rows[..., 0], rows[..., 0].square()) if rows.shape[2] == 1 else (rows.sum(2), torch.linalg.vecdot(rows, rows))
    )
    sums = (part.sum(0, dtype=torch.float64).numpy() for part in (totals, squares))
    return Channels(rows.shape[0] * rows.shape[2], rows.amin((0, 2)).numpy(), rows.amax((0, 2)).numpy(), *sums)


def _count(values: np.ndarray, bins_per_unit: np.float32, counts: np.ndarray) -> int:
    zeros = 0
    bins = np.empty(1024, np.uint16)
    for start in range(0, len(values), 1024):
        chunk = values[start : start + 1024]
        for i in range(len(chunk)):  # this loop vectorises, and the next cannot
            bins[i] = np.int32(np.floor(chunk[i] * bins_per_unit)) + HALF
            zeros += chunk[i] == 0
        for i in range(len(chunk)):
            counts[i & (_LANES - 1), bins[i]] += 1
    return zeros


@cache
def _counter() -> Callable[..., int]:
    import numba  # slow to import, and only calibration needs it

    try:
        return numba.njit(nogil=True, cache=True)(_count)
    except RuntimeError:  # no folder is writable, so it is compiled again in each process
        return numba.njit(nogil=True)(_count)
