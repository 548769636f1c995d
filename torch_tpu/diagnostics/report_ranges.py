"""The report's histograms: the values that calibration saw, and over them those of the compared input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.diagnostics.range_use import Spread
from torch_tpu.quant.calibration.table import CalibrationTable

BARS = 48


class Bins(NamedTuple):
    edges: np.ndarray
    counts: np.ndarray

    def below(self, values: Any) -> np.ndarray:
        """The share of the counts that lies below each value."""
        total = np.append(0, np.cumsum(self.counts, dtype=np.float64))
        return np.interp(values, self.edges, total / max(total[-1], 1))

    def outside(self, low: float, high: float) -> float:
        """The share in bins that lie wholly outside."""
        beyond = (self.edges[1:] <= low) | (self.edges[:-1] > high)
        return float(self.counts[beyond].sum() / max(self.counts.sum(), 1))


def histograms(table: CalibrationTable | None, comparison: Comparison | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each tensor's key in the table, with what the page draws of it."""
    calibrated = {key: (Bins(edges, counts), clip) for key, edges, counts, clip in _distributions(table)}
    spreads = (comparison and comparison.spreads) or {}
    layers = {layer.key: layer for layer in comparison.layers} if comparison else {}
    for key in calibrated | dict(spreads):
        seen, clip = calibrated.get(key, (None, None))
        yield key, _histogram(seen, clip, spreads.get(key), layers.get(key))


def extremes(table: CalibrationTable | None) -> dict[str, tuple[float, float]]:
    return {key: (min(edges[0], 0), max(edges[-1], 0)) for key, edges, _, _ in _distributions(table)}


def _distributions(table: CalibrationTable | None) -> Any:
    return () if table is None else table._distributions()


def _histogram(
    seen: Bins | None, clip: tuple[float, float] | None, spread: Spread | None, layer: Layer | None
) -> dict[str, Any]:
    """The limits of the tensor's type, where a comparison gives them, win over the range in the table."""
    here = spread and Bins(np.linspace(spread.low, spread.high, len(spread.counts) + 1), np.array(spread.counts))
    clip = spread.limits if spread else clip
    ends = [float(end) for bins in (seen, here) if bins for end in bins.edges[[0, -1]]] + list(clip or ())
    edges = np.linspace(min(ends), max(ends), BARS + 1)
    shares = [bins and [float(f"{share:.2g}") for share in np.diff(bins.below(edges))] for bins in (seen, here)]
    return {
        "range": [min(ends), max(ends)],
        "clip": clip and [*map(float, clip)],
        "seen": shares[0],
        "here": shares[1],
        "clippedSeen": seen and clip and seen.outside(*clip),
        "clippedHere": layer and spread and layer.clipped,
    }
