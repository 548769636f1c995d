"""From real ranges to tensor types. Every scale is finite and positive."""

import math

import numpy as np

from torch_tpu.ir.ops import TURN
from torch_tpu.ir.tensors import DType, TensorType

SCHEMES = ("asymmetric", "symmetric", "power_of_two")
HEADROOM = 2.0  # 16 bits cover this many times what calibration saw
FINE_TABLE_BITS = 11  # of a 16-bit input that index its table
WIDE_STEPS = 2**29  # on each side of zero in 32 bits, so that 16-bit halves can hold them and sums have room
_CARRIED_STEPS = 2**24  # as fine as f32
_LEAST_RANGE = 1e-30


def power_of_two(scale: np.ndarray) -> np.ndarray:
    """The least power of two that is no smaller."""
    fraction, exponent = np.frexp(scale)
    return np.ldexp(1.0, exponent - (fraction == 0.5))


def step_for(span: float, steps: int, dyadic: bool) -> float:
    scale = (span if span > _LEAST_RANGE else 1.0) / steps
    return float(np.float32(power_of_two(np.array(scale)) if dyadic else scale))


def narrow_type(low: float, high: float, scheme: str) -> TensorType:
    """Eight bits over [low, high], which holds zero. In symmetric schemes a range from zero up is unsigned."""
    if scheme == "asymmetric":
        scale = step_for(high - low, 255, False)
        return TensorType(DType.U8, scale, min(round(-low / scale), 255), 0, 255)
    scale = step_for(max(-low, high), 127 if low < 0 else 255, scheme == "power_of_two")
    return TensorType(DType.U8, scale, 128 if low < 0 else 0, 0, 255)


def fine_type(magnitude: float, dyadic: bool, qmax: int = 32767) -> TensorType:
    """Sixteen bits, symmetric."""
    return TensorType(DType.I16, step_for(magnitude, qmax, dyadic), 0, -qmax, qmax)


def wide_type(magnitude: float, steps: int = WIDE_STEPS) -> TensorType:
    """Thirty-two bits. The scale is a power of two, so integers and such grids pass through it exactly."""
    return TensorType(DType.I32, step_for(magnitude, steps, True), 0, -steps, steps)


def carried_type(magnitude: float) -> TensorType:
    """For a value between trained quantisers, or inside one layer."""
    return wide_type(magnitude, _CARRIED_STEPS)


def turn_type(period: float) -> TensorType:
    """A phase: whole turns in the high 16 bits, and a fraction of one in the low."""
    return TensorType(DType.I32, period / TURN, 0, *DType.I32.limits)


def real_range(kind: TensorType) -> tuple[float, float]:
    scale = float(np.max(kind.scale))
    return (kind.qmin - kind.zero_point) * scale, (kind.qmax - kind.zero_point) * scale


def stored(real: np.ndarray, kind: TensorType) -> np.ndarray:
    """Real values in a type, saturating, as a new array."""
    with np.errstate(all="ignore"):
        if kind.dtype.is_float:
            return real.astype(kind.dtype.numpy)
        steps = np.asarray(real / np.asarray(kind.scale, np.result_type(real, np.float32, kind.dtype.numpy)))
        steps[np.isnan(np.rint(steps, out=steps))] = 0
        steps += kind.zero_point
        return steps.clip(kind.qmin, kind.qmax, out=steps).astype(kind.dtype.numpy)


def magnitude_of(low: float, high: float) -> float:
    return max(abs(low), abs(high)) if not math.isnan(low + high) else math.inf
