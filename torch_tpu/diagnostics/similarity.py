"""How alike two tensors are."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from torch_tpu.diagnostics.parts import LEAST_VALUES, part_name, parts_of

_FLAT = 2.0**-13  # values that vary by less than this share of their size are a constant, with float's noise on it
_SENTINEL = 100.0  # how many times larger than all other values a mask's fill is
_FILL_SPREAD = 2e-3  # of a fill that was added to values, as -10,000 is


@dataclass(frozen=True)
class Similarity:
    """`euclidean` is 1 − ‖x − y‖ / ‖(x + y) / 2‖, and no less than −1. Equal tensors give 1, 1 and infinity.

    A model's output also has the `centred_cosine` of its worst `part`.
    """

    name: str
    cosine: float
    euclidean: float
    sqnr_db: float
    centred_cosine: float | None = field(default=None, kw_only=True)
    part: str = field(default="", kw_only=True)


class Floors(NamedTuple):
    """The least of each figure that an output may have."""

    cosine: float
    euclidean: float
    centred_cosine: float

    def passed_by(self, y: Similarity) -> bool:
        centred = y.centred_cosine is None or y.centred_cosine >= self.centred_cosine
        return centred and y.cosine >= self.cosine and y.euclidean >= self.euclidean


def similarity(name: str, expected: np.ndarray, actual: np.ndarray) -> Similarity:
    """Never NaN. Shapes must agree, and NaNs and infinities must be in the same places, where they are then left out.

    Zeros against anything else have a cosine of 0. Integers and booleans score the share of them that are equal.
    """
    unlike = Similarity(name, 0.0, -1.0, -math.inf)
    if expected.shape != actual.shape:
        return unlike
    if expected.dtype.kind in "biu":
        share = float(np.mean(expected == actual)) if expected.size else 1.0
        return Similarity(name, share, share, decibels(share, 1 - share))
    x, y = (np.asarray(values, np.float64).ravel() for values in (expected, actual))
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return unlike
        x, y = x[finite], y[finite]
    signal, other, product, noise = float(x @ x), float(y @ y), float(x @ y), float((x - y) @ (x - y))
    if noise == 0:
        return Similarity(name, 1.0, 1.0, math.inf)
    cosine = product / math.sqrt(signal) / math.sqrt(other) if signal and other else 0.0
    middle = math.sqrt(max(signal + other + 2 * product, 0)) / 2
    euclidean = max(1 - math.sqrt(noise) / middle, -1.0) if middle else -1.0
    return Similarity(name, max(min(cosine, 1.0), -1.0), euclidean, decibels(signal, noise))


class Centred(NamedTuple):
    """The centred cosine of an output's worst part. `part` is its index, such as `[:, 4:84]`, or "" for the whole."""

    cosine: float
    part: str = ""


def centred_cosine(expected: np.ndarray, actual: np.ndarray) -> Centred:
    """The cosine about the mean, of the whole or of its worst part, so that no offset or loud part hides an error.

    The mean is each sample's, or in a sequence each step's. An error in it counts against the size of the values, as
    any error in a constant does. Too few values to have a mean get their plain cosine. Shapes, integers and values that
    are not finite are treated as in `similarity`.
    """
    if expected.shape != actual.shape or expected.dtype.kind in "biu" or expected.size < LEAST_VALUES:
        return Centred(similarity("", expected, actual).cosine)
    x, y = np.array(expected, np.float64), np.array(actual, np.float64)
    kept = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~kept], y[~kept], equal_nan=True):
        return Centred(0.0)
    x[~kept] = y[~kept] = 0
    found = []
    if (fills := _sentinels(x)) is not None:
        found.append(Centred(similarity("", x[fills], y[fills]).cosine))
        x[fills] = y[fills] = kept[fills] = 0
    size = _rms(x)
    for part in parts_of(x):
        index = np.ix_(*part)
        found.append(Centred(_about_mean(x[index], y[index], kept[index], size), part_name(part, x.shape)))
    return min([Centred(_about_mean(x, y, kept, size)), *found], key=lambda each: each.cosine)


def output_similarity(name: str, expected: np.ndarray, actual: np.ndarray) -> Similarity:
    cosine, part = centred_cosine(expected, actual)
    return replace(similarity(name, expected, actual), centred_cosine=cosine, part=part)


def _sentinels(x: np.ndarray) -> np.ndarray | None:
    """Where a mask has put one huge value among the real ones, if it has."""
    sizes = np.abs(x)
    peak = sizes.max()
    fills = sizes >= peak * (1 - _FILL_SPREAD)
    return fills if peak > _SENTINEL and 0 < sizes.max(where=~fills, initial=0) < peak / _SENTINEL else None


def _about_mean(x: np.ndarray, y: np.ndarray, kept: np.ndarray, whole_size: float) -> float:
    """Both arrays are zero where not `kept`, and are overwritten. `whole_size` is that of the output they are from."""
    size, error = _rms(x), _rms(x - y)
    if not error:
        return 1.0
    by_step = x.ndim <= 3 and x.shape[-1] >= LEAST_VALUES
    by_sample = x.size // len(x) >= LEAST_VALUES
    axes = (x.ndim - 1,) if by_step else tuple(range(by_sample, x.ndim))
    counts = np.maximum(kept.sum(axes, keepdims=True), 1)
    means = [values.sum(axes, keepdims=True) / counts for values in (x, y)]
    for values, mean in zip((x, y), means, strict=True):
        np.subtract(values, mean, out=values, where=kept)
    spread, other = _rms(x), _rms(y)
    if spread <= _FLAT * size:
        return whole_size / math.hypot(whole_size, error)
    cosine = float(np.vdot(x, y)) / x.size / spread / other if other else 0.0
    return max(min(cosine, 1.0), -1.0) * size / math.hypot(size, _rms(means[0] - means[1]))


def _rms(values: np.ndarray) -> float:
    return float(np.linalg.norm(values)) / math.sqrt(values.size)


def decibels(signal: float, noise: float) -> float:
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf
