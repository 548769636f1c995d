"""From a tensor's histogram, the noise that a type would add to it."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.ir.formula import evaluate
from torch_tpu.ir.ops import Step
from torch_tpu.ir.tensors import TensorType
from torch_tpu.quant.calibration.histogram import HALF, Histogram
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import errors
from torch_tpu.quant.scales import FINE_TABLE_BITS, HEADROOM, real_range

LEAST_SNR = 20.0  # dB; under precision="auto", a tensor that 8 bits would leave below this takes 16
LEAST_TABLE_SNR = 34.0  # the same after a table, whose input costs little to widen
_LEAST_STEEP_SNR = 45.0  # dB; if the entries of a 16-bit table around zero alone leave less, its input takes 32 bits
_ENTRIES_NEAR_ZERO = 8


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


def is_steep(seen: Observation, steps: Sequence[Step], magnitude: float) -> bool:
    """Whether a formula bends too sharply near zero, as a logarithm does, for a 16-bit table over ±`magnitude`."""
    histogram, gap = seen.histogram, 2 * HEADROOM * magnitude / 2**FINE_TABLE_BITS
    if histogram is None or not 0 < histogram.width < gap:
        return False
    x, counts = np.append(histogram.centres, 0.0), np.append(histogram.counts, histogram.zeros)
    if 0 < seen.minimum < histogram.width:  # the first bin may span many octaves
        x[HALF] = math.sqrt(seen.minimum * histogram.width)
    x, counts = x[counts > 0], counts[counts > 0]
    entries, exact = np.arange(-_ENTRIES_NEAR_ZERO, _ENTRIES_NEAR_ZERO + 1) * gap, evaluate(steps, x)
    if not np.isfinite(exact).all() or not (near := np.abs(x) < entries[-1]).any():
        return False
    table = np.nan_to_num(evaluate(steps, entries), nan=exact.min()).clip(
        *(HEADROOM * np.abs(exact).max() * np.array([-1, 1]))
    )
    noise = (counts * (np.interp(x, entries, table) - exact) ** 2)[near].sum()
    signal = (counts * (exact - np.average(exact, weights=counts)) ** 2).sum()
    return bool(noise * 10 ** (_LEAST_STEEP_SNR / 10) > signal > 0)


def share_below(seen: Observation, fraction: float) -> float:
    """The share of the values, zeros aside, that are within about this fraction of the largest."""
    if seen.histogram is None or not (total := seen.histogram.counts.sum()):
        return 0.0
    bins = max(round(fraction * max(-seen.minimum, seen.maximum) / seen.histogram.width), 1)
    return float(seen.histogram.counts[HALF - bins : HALF + bins].sum() / total)
