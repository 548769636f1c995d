"""Calibration methods: from a histogram to the range that 8 bits should cover."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torch_tpu.quant.calibration.histogram import HALF, Histogram
from torch_tpu.quant.calibration.observer import Observation

PERCENTILE = 99.99
# Rounding errors cancel in a sum, and clipping errors, all of one sign and on the values that matter most, add up.
_CLIPPING_WEIGHT = 4.0
_CANDIDATES = np.geomspace(1, 1 / 64, 97)  # fractions of the observed extremes, widest first


class Range(NamedTuple):
    """[low, high] is for the asymmetric scheme; `threshold` is the greatest magnitude for the other two."""

    low: float
    high: float
    threshold: float


class Errors(NamedTuple):
    """Sums over all values x and their quantised forms q."""

    squared: np.ndarray  # of (x − q)²
    rounding: np.ndarray  # the part of that from values inside the range
    product: np.ndarray  # of x q
    energy: np.ndarray  # of q²


def errors(histogram: Histogram, low: np.ndarray, high: np.ndarray) -> Errors:
    """The errors of 8 bits over [low, high]: clipping outside it, and uniform rounding noise inside."""
    centres = histogram.centres
    count, first, second = (np.concatenate(([0], np.cumsum(histogram.counts * centres**power))) for power in range(3))
    start, end = np.searchsorted(centres, low), np.searchsorted(centres, high)
    noise = (count[end] - count[start]) * ((high - low) / 255) ** 2 / 12
    inside = second[end] - second[start]
    product = inside + low * first[start] + high * (first[-1] - first[end])
    energy = inside + low**2 * count[start] + high**2 * (count[-1] - count[end]) + noise
    return Errors(second[-1] - 2 * product + energy, noise, product, energy)


def _minmax(histogram: Histogram, low: float, high: float) -> Range:
    return Range(low, high, max(-low, high))


def _clipped(threshold: float, low: float, high: float) -> Range:
    return Range(max(low, -threshold), min(high, threshold), min(threshold, max(-low, high)))


def _magnitudes(histogram: Histogram) -> np.ndarray:
    return histogram.counts[HALF:] + histogram.counts[HALF - 1 :: -1]


def _percentile(histogram: Histogram, low: float, high: float) -> Range:
    def reach(counts: np.ndarray) -> float:
        """The edge beyond which no more than the allowed share of all values lies."""
        allowed = histogram.total * (1 - PERCENTILE / 100)
        return int((np.cumsum(counts[::-1]) > allowed).sum()) * histogram.width

    found = Range(
        -reach(histogram.counts[HALF - 1 :: -1]), reach(histogram.counts[HALF:]), reach(_magnitudes(histogram))
    )
    if found.low == found.high:  # almost all zeros, so the rest is the signal
        return _minmax(histogram, low, high)
    return Range(max(low, found.low), min(high, found.high), min(found.threshold, max(-low, high)))


def _kl(histogram: Histogram, low: float, high: float) -> Range:
    """The threshold at which the clipped distribution and its quantised form diverge least."""
    counts = np.trim_zeros(_magnitudes(histogram), "b").astype(np.float64)
    levels = 128 if low < 0 < high else 256
    best, least = len(counts), np.inf
    for end in range(len(counts), levels - 1, -16):
        kept = counts[:end].copy()
        kept[-1] += counts[end:].sum()
        level, used = np.arange(end) * levels // end, kept > 0
        spread = (np.bincount(level, counts[:end]) / np.maximum(np.bincount(level, used), 1))[level][used]
        p, q = kept[used] / kept.sum(), np.maximum(spread / max(spread.sum(), 1), 1e-12)
        if used.sum() > levels / 2 and (divergence := (p * np.log(p / q)).sum()) < least:
            best, least = end, divergence
    return _clipped(best * histogram.width, low, high)


def _searching(loss: Callable[[Errors], np.ndarray]) -> Callable[[Histogram, float, float], Range]:
    def search(histogram: Histogram, low: float, high: float) -> Range:
        lows, highs = np.meshgrid(np.unique(low * _CANDIDATES), np.unique(high * _CANDIDATES)[::-1])
        best = np.argmin(loss(errors(histogram, lows, highs)))
        thresholds = max(-low, high) * _CANDIDATES
        symmetric = np.argmin(loss(errors(histogram, -thresholds * (low < 0), thresholds)))
        return Range(float(lows.flat[best]), float(highs.flat[best]), float(thresholds[symmetric]))

    return search


METHODS: dict[str, Callable[[Histogram, float, float], Range]] = {
    "auto": _searching(lambda found: found.rounding + _CLIPPING_WEIGHT * (found.squared - found.rounding)),
    "minmax": _minmax,
    "percentile": _percentile,
    "kl": _kl,
    "mse": _searching(lambda found: found.squared),
    "cosine": _searching(lambda found: -found.product / np.sqrt(np.maximum(found.energy, 1e-300))),
}


def choose_range(seen: Observation, method: str) -> Range:
    """The range always holds zero, so that padding and ReLU are exact."""
    low, high = min(seen.minimum, 0.0), max(seen.maximum, 0.0)
    if seen.histogram is None or low == high:
        return Range(low, high, max(-low, high))
    return METHODS[method](seen.histogram, low, high)
