"""Convolutions whose weights were trained as integers."""

from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine, affine
from torch_tpu.ir.tensors import F32, DType, Shape, Tensor
from torch_tpu.lowering.builder import Builder, Unsupported, Value
from torch_tpu.lowering.rules.movement import resample

_LEAST_GROUP = 4  # with fewer outputs in a group, the row that sums its inputs takes what packing saves


def trained_conv(b: Builder, op: ops.Conv, x: Value, shape: Shape, steps: np.ndarray) -> Value:
    """`steps` holds the step of each element of the weight.

    The device's weights have no zero point. Where subtracting it would push a channel out of 4 or 16 bits, the channel
    is moved back by a whole number of steps, and that many times the sum of its inputs is added to the result.
    """
    assert op.weight.data is not None and isinstance(op.epilogue, Affine)
    outputs, weight = op.weight.shape[0], op.weight.data
    rows = steps.reshape(outputs, -1).max(1).astype(np.float64)
    rows[rows == 0] = 1
    exact = weight.reshape(outputs, -1) / rows[:, None]
    integers = np.rint(exact)
    offsets = _offsets(integers, DType.I4) if outputs >= _LEAST_GROUP * op.groups else None
    offsets = _offsets(integers, DType.I16) if offsets is None else offsets
    if offsets is None or np.abs(exact - integers).max() > 0.02:
        raise Unsupported("has trained weights that are not 16-bit integers with one scale for each output channel")
    if not offsets.any():
        b.notes.weight_steps[op.weight] = rows
        return b.emit(op, x, shape=shape)

    channel, plain = x.order[-1], replace(op, epilogue=affine(1.0))
    moved = _weight(b, (integers - offsets[:, None]).reshape(weight.shape), rows, "moved_weight")
    ones = _weight(b, np.ones((op.groups, *weight.shape[1:])), np.ones(op.groups), "ones")
    products = b.emit(replace(plain, weight=moved), x, shape=shape)
    sums = b.emit(replace(plain, weight=ones), x, shape=(*shape[:channel], op.groups, *shape[channel + 1 :]))
    if op.groups > 1:
        sums = resample(b, sums, channel, np.arange(outputs)[:, None] // (outputs // op.groups))
    return b.emit(ops.WeightedSum(epilogue=affine(1.0, offsets * rows, shift=op.epilogue.shift)), products, sums)


def _offsets(integers: np.ndarray, dtype: DType) -> np.ndarray | None:
    """The least to take off each row for it to fit `dtype`, if every row can."""
    low, high = dtype.limits
    least, most = integers.max(1) - high, integers.min(1) - low
    return np.clip(0, least, most) if (least <= most).all() else None


def _weight(b: Builder, integers: np.ndarray, steps: np.ndarray, role: str) -> Tensor:
    real = integers * steps.reshape(-1, *[1] * (integers.ndim - 1))
    weight = b.tensor(real.shape, F32, real.astype(np.float32), role)
    b.notes.weight_steps[weight] = steps
    return weight
