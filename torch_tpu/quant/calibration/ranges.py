"""Calibration methods: from a histogram to the range that 8 bits should cover."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.formula import evaluate
from torch_tpu.ir.ops import Step
from torch_tpu.ir.tensors import TensorType
from torch_tpu.quant.calibration.histogram import HALF, Histogram
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.scales import real_range

PERCENTILE = 99.99
LEAST_SNR = 20.0  # dB; under precision="auto", a tensor that 8 bits would leave below this takes 16
LEAST_TABLE_SNR = 34.0  # the same after a table, whose input costs little to widen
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


def signal_to_noise(histogram: Histogram, low: float, high: float) -> float:
    """In dB, for 8 bits over [low, high]. The largest thousandth of the values does not count as signal."""
    order = np.argsort(np.abs(histogram.centres))
    counts, squares = histogram.counts[order], histogram.centres[order] ** 2
    typical = squares[min(np.searchsorted(np.cumsum(counts), 0.999 * counts.sum()), len(squares) - 1)]
    signal, noise = (
        (counts * np.minimum(squares, typical)).sum(),
        errors(histogram, np.array(low), np.array(high)).squared,
    )
    return float(10 * np.log10(signal / noise)) if signal > 0 and noise > 0 else np.inf


def table_signal_to_noise(histogram: Histogram, steps: Sequence[Step], kind: TensorType) -> float:
    """In dB, at the output of a formula whose input is rounded to `kind`."""
    used = histogram.counts > 0
    x, counts = histogram.centres[used], histogram.counts[used]
    half_step = np.asarray(kind.scale) / 2
    exact, *ends = (
        evaluate(steps, at) for at in (x, *(np.clip(x, *real_range(kind)) + d for d in (-half_step, half_step)))
    )
    with np.errstate(all="ignore"):
        noise = (counts * (((ends[0] + ends[1]) / 2 - exact) ** 2 + (ends[1] - ends[0]) ** 2 / 12)).sum()
        ratio = (counts * (exact - (counts * exact).sum() / counts.sum()) ** 2).sum() / noise
        return float(np.nan_to_num(10 * np.log10(ratio), nan=-np.inf))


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
