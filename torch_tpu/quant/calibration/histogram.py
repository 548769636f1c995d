"""Histograms that merge exactly: bins are a power of two wide and anchored at zero, and counts are integers."""

import math
from dataclasses import dataclass

import numpy as np

HALF = 2048  # bins on each side of zero
_LEAST_EXPONENT = -120


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bin i counts values in [i − HALF, i + 1 − HALF) × 2^exponent. Exact zeros, which any grid holds, count apart."""

    exponent: int
    counts: np.ndarray
    zeros: int

    @staticmethod
    def exponent_for(magnitude: float) -> int:
        """The finest bins that hold values up to `magnitude`."""
        return max(math.frexp(magnitude)[1] - 11, _LEAST_EXPONENT) if magnitude else _LEAST_EXPONENT

    @property
    def width(self) -> float:
        return math.ldexp(1, self.exponent)

    @property
    def centres(self) -> np.ndarray:
        return (np.arange(-HALF, HALF) + 0.5) * self.width

    @property
    def total(self) -> int:
        return int(self.counts.sum()) + self.zeros

    def merged(self, other: "Histogram") -> "Histogram":
        exponent = max(self.exponent, other.exponent)
        return Histogram(exponent, self._coarser(exponent) + other._coarser(exponent), self.zeros + other.zeros)

    def _coarser(self, exponent: int) -> np.ndarray:
        if exponent == self.exponent:
            return self.counts
        counts = np.zeros_like(self.counts)
        np.add.at(counts, (np.arange(-HALF, HALF) >> min(exponent - self.exponent, 32)) + HALF, self.counts)
        return counts
