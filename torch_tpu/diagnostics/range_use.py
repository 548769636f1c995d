"""How well an integer type fits the values that a tensor should hold."""

import math
from typing import NamedTuple

import numpy as np

from torch_tpu.diagnostics.similarity import decibels
from torch_tpu.ir.tensors import TensorType
from torch_tpu.quant.scales import real_range

_LEAST_VALUES = 8  # in a channel, before it can be said not to vary
_BINS = 128


class RangeUse(NamedTuple):
    """Fractions of the values, of the integer range and of the channels; and the SQNR of clipping or rounding alone."""

    clipped: float = 0.0
    unused: float = 0.0
    dead: float = 0.0
    clipping_db: float = math.inf
    rounding_db: float = math.inf


class Spread(NamedTuple):
    """A tensor's finite values other than zero, in equal bins from `low` to `high`. An integer type has `limits`."""

    low: float
    high: float
    counts: tuple[int, ...]
    limits: tuple[float, float] | None


def range_use(exact: np.ndarray, stored: np.ndarray, kind: TensorType) -> RangeUse:
    """Both arrays have their channels last. A dead channel varies in `exact`, and holds one integer in `stored`."""
    if kind.dtype.is_float or exact.dtype.kind != "f":
        return RangeUse()
    exact, stored = exact.reshape(-1, exact.shape[-1]), stored.reshape(-1, stored.shape[-1])
    with np.errstate(all="ignore"):
        scale = np.asarray(kind.scale, np.float32)
        steps = exact / scale + kind.zero_point
        clipped = np.count_nonzero((steps < kind.qmin - 0.5) | (steps > kind.qmax + 0.5)) / steps.size
        inside = steps.clip(kind.qmin, kind.qmax)
        signal, clipping, rounding = map(_power, (exact, (steps - inside) * scale, (np.rint(inside) - inside) * scale))
        least, most = stored.min(0), stored.max(0)
        varies = exact.max(0) > exact.min(0)
    span = max(int(most.max()), kind.zero_point) - min(int(least.min()), kind.zero_point)
    dead = float(np.mean(varies & (least == most))) if len(stored) >= _LEAST_VALUES else 0.0
    unused = 1 - span / max(kind.qmax - kind.qmin, 1)
    return RangeUse(clipped, unused, dead, decibels(signal, clipping), decibels(signal, rounding))


def spread_of(exact: np.ndarray, kind: TensorType) -> Spread | None:
    values = exact[np.isfinite(exact) & (exact != 0)].astype(np.float64)
    if exact.dtype.kind != "f" or not values.size:
        return None
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    counts = tuple(np.histogram(values, _BINS, (low, high))[0].tolist())
    return Spread(low, high, counts, None if kind.dtype.is_float else real_range(kind))


def _power(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum(where=np.isfinite(values)))
