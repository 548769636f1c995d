"""Convolutions, linear layers and pools as ONNX nodes between their QDQ pairs."""

import math
from typing import Any

import numpy as np

from torch_tpu.exporters.onnx.builder import Builder, Order, Value, factors, is_wide, natural, precision, step
from torch_tpu.ir import ops

MOST_BIAS_ERROR = 1 / 64  # of an output step; a bias that int32 would hold worse than this is added as a float


def conv(b: Builder, op: ops.Conv) -> None:
    assert op.weight.data is not None
    x, linear = op.inputs[0], not op.kernel and op.groups == 1
    frame = _Frame(op, 0 if linear else max(len(op.kernel), 1))
    real = b.dequantise(x, frame.enter(b))
    weight = np.moveaxis(op.weight.data, -1, 1).reshape(op.output.shape[-1], -1, *frame.kernel)
    (gain,), shift = (np.broadcast_to(v, (*v.shape[:-1], len(weight))) for v in factors(op, [step(x)]))
    along = (-1, *[1] * (weight.ndim - 1))
    if x.dtype.is_float:
        operands = [b.constant((weight.astype(np.float64) * gain.reshape(along)).astype(np.float32))]
        operands.append(b.constant(shift.astype(np.float32)))
        shift = np.zeros(1)
    else:
        operands, shift = _quantised_operands(
            b, op, weight.astype(np.int32) * np.sign(gain).astype(np.int32).reshape(along), gain, shift
        )
    if linear:
        y = b.node("Gemm", real, *operands, transB=1)
    else:
        y = frame.crop(b, b.node("Conv", real, *operands, group=op.groups, **frame.attributes()))
    frame.leave(b, b.store(op, b.affine([y], np.ones((1, 1)), shift, frame.order, np.float32)))


def _quantised_operands(
    b: Builder, op: ops.Conv, weight: np.ndarray, gain: np.ndarray, shift: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The weight and bias, and the shift that remains. Their scales come from the device's multipliers.

    Eight-bit weights are unsigned about 128, since ONNX Runtime's signed kernel saturates on processors without VNNI.
    """
    unit = step(op.inputs[0])
    scales = np.where(gain == 0, step(op.output) / unit / 2**12, np.abs(gain)).astype(np.float32)
    kinds = ((np.uint8, 128), (np.int16, 0), (np.int32, 0))
    dtype, zero = next(
        (t, z) for t, z in kinds if np.iinfo(t).min <= weight.min() + z <= weight.max() + z <= np.iinfo(t).max
    )
    operands = [
        b.node("DequantizeLinear", (weight + zero).astype(dtype), scales, np.full(len(scales), zero, dtype), axis=0)
    ]
    bias_scales = scales * np.float32(unit)
    with np.errstate(all="ignore"):
        bias = np.rint(shift / bias_scales)
        tolerance = 0.0 if op.output.dtype.is_float else MOST_BIAS_ERROR * step(op.output)
        if not (np.abs(bias).max() < 2**30 and np.abs(bias * bias_scales - shift).max() <= tolerance):
            return operands, shift
    zeros = np.zeros(len(bias), np.int32)
    return [*operands, b.node("DequantizeLinear", bias.astype(np.int32), bias_scales, zeros, axis=0)], np.zeros(1)


def pool(b: Builder, op: ops.Pool) -> None:
    if is_wide(op.inputs[0]):
        return _wide_pool(b, op)
    x, frame = op.inputs[0], _Frame(op, max(len(op.kernel), 1))
    real, attributes = b.dequantise(x, frame.enter(b)), frame.attributes()
    dilated = max(attributes["dilations"]) > 1
    if dilated or any(pad >= size for pad, size in zip(frame.pads, frame.kernel * 2, strict=True)):
        least = -math.inf if x.dtype.is_float else (x.type.qmin - x.type.zero_point) * step(x)
        pads = np.array([0, 0, *frame.pads[: frame.rank], 0, 0, *frame.pads[frame.rank :]], np.int64)
        real = b.node("Pad", real, pads, np.float32(0 if op.mode == "sum" else least))
        attributes["pads"] = [0] * len(frame.pads)
    if not dilated:
        del attributes["dilations"]
    if op.mode == "max":
        y = frame.crop(b, b.node("MaxPool", real, **attributes))
        return frame.leave(b, y if x.dtype.is_float else b.quantise(x, y))
    if dilated:  # ONNX Runtime's quantised average pool takes no dilation
        ones = np.full((x.shape[-1], 1, *frame.kernel), 1 / op.depth, np.float32)
        y = b.node("Conv", b.cast(b.cast(real, np.float64), np.float32), ones, group=x.shape[-1], **attributes)
    else:
        y = b.node("AveragePool", real, count_include_pad=1, **attributes)
    y = b.affine([frame.crop(b, y)], *factors(op, [step(x) / op.depth]), frame.order, np.float32)
    frame.leave(b, b.store(op, y))


def _wide_pool(b: Builder, op: ops.Pool) -> None:
    """ONNX pools only floats, so this gathers the windows along one axis at a time. Padding is one more position."""
    x, order = op.inputs[0], natural(op.output)
    values = b.centred(x, b.stored(x, order), np.int64)
    padding = np.int64(0 if op.mode == "sum" else x.type.qmin - x.type.zero_point)
    geometry = zip(op.kernel, op.stride, op.dilation, op.padding, strict=True)
    for axis, (size, stride, gap, before) in enumerate(geometry, len(order) - 1 - len(op.kernel)):
        taps = np.arange(op.output.shape[axis])[:, None] * stride + np.arange(size) * gap - before
        padded = b.node("Pad", values, np.array([0, 1], np.int64), padding, np.array([axis], np.int64))
        windows = b.node("Gather", padded, np.where((taps < 0) | (taps >= x.shape[axis]), -1, taps), axis=axis)
        values = b.node(f"Reduce{op.mode.title()}", windows, np.array([axis + 1], np.int64), keepdims=0)
    if op.mode == "sum":
        b.finish(op, [b.cast(values, precision(op))], [1], order, precision(op))
    else:
        b.define(op.output, Value(b.saturate(x, values, (x.type.qmin, x.type.qmax), np.int64), order))


class _Frame:
    """ONNX's view of a windowed op: one batch axis, channels, then `rank` spatial axes."""

    def __init__(self, op: ops.Windowed, rank: int) -> None:
        self._op, self.rank = op, rank
        added = (1,) * (rank - len(op.kernel))
        self.kernel, self._stride, self._dilation = op.kernel + added, op.stride + added, op.dilation + added
        x, y, first = op.inputs[0].shape, op.output.shape, -1 - len(op.kernel)
        self._sizes, self._wanted = x[first:-1] + added, y[first:-1] + added
        self._plain = len(x) == rank + 2 and not added
        self.order: Order = (0, rank + 1, *range(1, rank + 1))
        before = op.padding + (0,) * len(added)
        after, self._given = [], []
        for size, count, k, stride, gap, pad in zip(
            self._sizes, self._wanted, self.kernel, self._stride, self._dilation, before, strict=True
        ):
            extent = (k - 1) * gap + 1
            least = max((count - 1) * stride + extent - size - pad, 0)
            after.append(pad if (size + 2 * pad - extent) // stride + 1 == count else least)
            self._given.append((size + pad + after[-1] - extent) // stride + 1)
        self.pads = [*before, *after]

    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self._stride, "dilations": self._dilation, "pads": self.pads}

    def enter(self, b: Builder) -> str:
        x = self._op.inputs[0]
        if self._plain:
            return b.stored(x, self.order)
        folded = b.reshape(b.stored(x, natural(x)), (-1, *self._sizes, x.shape[-1]))
        return b.transposed(Value(folded, tuple(range(self.rank + 2))), self.order)

    def crop(self, b: Builder, y: str) -> str:
        if tuple(self._given) == self._wanted:
            return y
        starts, axes = np.zeros(self.rank, np.int64), np.arange(2, self.rank + 2)
        return b.node("Slice", y, starts, np.array(self._wanted, np.int64), axes)

    def leave(self, b: Builder, stored: str) -> None:
        y, value = self._op.output, Value(stored, self.order)
        if not self._plain:
            value = Value(b.reshape(b.transposed(value, tuple(range(self.rank + 2))), y.shape), natural(y))
        b.define(y, value)
