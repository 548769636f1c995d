"""How alike two tensors are."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Similarity:
    """`euclidean` is 1 − ‖x − y‖ / ‖(x + y) / 2‖, and no less than −1. Equal tensors give 1, 1 and infinity."""

    name: str
    cosine: float
    euclidean: float
    sqnr_db: float


def similarity(name: str, expected: np.ndarray, actual: np.ndarray) -> Similarity:
    """Never NaN. Shapes must agree, and NaNs and infinities must be in the same places, where they are then left out.

    Zeros against anything else have a cosine of 0. Integers and booleans score the share of them that are equal.
    """
    unlike = Similarity(name, 0.0, -1.0, -math.inf)
    if expected.shape != actual.shape:
        return unlike
    if expected.dtype.kind in "biu":
        share = float(np.mean(expected == actual)) if expected.size else 1.0
        return Similarity(name, share, share, _decibels(share, 1 - share))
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
    return Similarity(name, max(min(cosine, 1.0), -1.0), euclidean, _decibels(signal, noise))


def _decibels(signal: float, noise: float) -> float:
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf
