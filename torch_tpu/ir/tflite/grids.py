"""Tensor types as a TFLite file has them: int8 or int16, with one float32 scale."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.ir.tflite.fixed_point import round_away

Clamp = tuple[int, int]  # in stored units
ACTIVATIONS = {"NONE": (-math.inf, math.inf), "RELU": (0, math.inf), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6)}


def grid(dtype: DType, scale: float | tuple[float, ...], zero_point: int = 0) -> TensorType:
    """A type with float32 scales that uses its whole storage."""
    rounded = np.asarray(scale, np.float32).tolist()
    return TensorType(dtype, tuple(rounded) if isinstance(scale, tuple) else rounded, zero_point, *dtype.limits)


def origin(kind: TensorType) -> int:
    """The stored value that a file holds as 0. Its int8 is our U8 less 128."""
    return 128 if kind.dtype is DType.U8 else 0


def nominal_scale(kind: TensorType) -> np.float32:
    """The file's one scale. Scales for each channel are said by the weights on both sides of the tensor."""
    return np.float32(np.max(kind.scale))


def ratio(kind: TensorType, other: TensorType) -> float:
    """Of the two scales, in double precision."""
    return float(nominal_scale(kind)) / float(nominal_scale(other))


def fixed_output(function: str, dtype: DType) -> TensorType:
    """The type that TFLite demands of the output of "sigmoid", "tanh" or "softmax"."""
    if dtype is DType.I16:
        return grid(dtype, 2.0**-15)
    return grid(dtype, 2.0**-7, 128) if function == "tanh" else grid(dtype, 2.0**-8)


def scaled(kind: TensorType, factor: float) -> TensorType:
    scale = np.multiply(kind.scale, factor).tolist()
    return replace(kind, scale=grid(kind.dtype, tuple(scale) if kind.per_channel else scale).scale)


def clamp_of(bounds: tuple[float, float], kind: TensorType) -> Clamp:
    """Real bounds in stored units, rounded as TFLite rounds those of a fused activation."""
    with np.errstate(over="ignore"):
        steps = round_away(np.array(bounds, np.float32) / nominal_scale(kind))
    low, high = np.clip(steps + kind.zero_point, kind.qmin, kind.qmax)
    return int(low), int(high)


def file_values(stored: ArrayLike, kind: TensorType) -> np.ndarray:
    """Stored values as a file holds them."""
    return (np.asarray(stored, np.int32) - origin(kind)).astype(np.int8 if kind.dtype is DType.U8 else kind.dtype.numpy)
