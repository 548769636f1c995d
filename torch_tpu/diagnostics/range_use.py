"""How well an integer type fits the values that a tensor should hold."""

from typing import NamedTuple

import numpy as np

from torch_tpu.ir.tensors import TensorType

_LEAST_VALUES = 8  # in a channel, before it can be said not to vary


class RangeUse(NamedTuple):
    """Fractions of the values, of the integer range, and of the channels."""

    clipped: float = 0.0
    unused: float = 0.0
    dead: float = 0.0


def range_use(exact: np.ndarray, stored: np.ndarray, kind: TensorType) -> RangeUse:
    """Both arrays have their channels last. A dead channel varies in `exact`, and holds one integer in `stored`."""
    if kind.dtype.is_float or exact.dtype.kind != "f":
        return RangeUse()
    exact, stored = exact.reshape(-1, exact.shape[-1]), stored.reshape(-1, stored.shape[-1])
    with np.errstate(all="ignore"):
        steps = exact / np.asarray(kind.scale, np.float32) + kind.zero_point
        clipped = np.count_nonzero((steps < kind.qmin - 0.5) | (steps > kind.qmax + 0.5)) / steps.size
        least, most = stored.min(0), stored.max(0)
        varies = exact.max(0) > exact.min(0)
    span = max(int(most.max()), kind.zero_point) - min(int(least.min()), kind.zero_point)
    dead = float(np.mean(varies & (least == most))) if len(stored) >= _LEAST_VALUES else 0.0
    return RangeUse(clipped, 1 - span / max(kind.qmax - kind.qmin, 1), dead)
