"""The quantised operators that compute, as the finished integer ops that give TFLite-Micro's results.

A function takes a builder, the operator, and a value for each operand that is an activation. Values are stored
integers, in the file's layout.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tpu.importers.tflite.graph import Operand, Operator, Unsupported
from torch_tpu.importers.tflite.real_ops import bounds_of, distinct_axes, geometry, sampling_of
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import DType, Shape, Tensor, TensorType
from torch_tpu.ir.tflite import arithmetic, resampling
from torch_tpu.ir.tflite.grids import ACTIVATIONS, Clamp, clamp_of, nominal_scale, origin, ratio
from torch_tpu.lowering.builder import Builder, Value, natural

INTEGER: dict[str, Callable[..., Tensor]] = {}
_MOST_TAPS = 2**22  # along one axis of a padded average pool
_SQUARE_HEADROOM = 7  # bits by which the inputs of a squared difference are shifted left


def integer(*kinds: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        INTEGER.update(dict.fromkeys(kinds, function))
        return function

    return register


def value_of(x: Tensor) -> Value:
    return Value(x, natural(len(x.shape)), x.shape)


def reshaped(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    if x.data is not None:
        return replace(x, shape=shape, data=x.data.reshape(shape))
    return x if x.shape == shape else b.add(ops.Reshape(), [x], shape, x.type, "reshape")


def permuted(b: Builder, x: Tensor, order: Shape) -> Tensor:
    if x.data is not None:
        return replace(x, shape=tuple(x.shape[axis] for axis in order), data=x.data.transpose(order).copy())
    return b.arrange(value_of(x), order).tensor


def typed(b: Builder, op: Any, inputs: list[Tensor], shape: Shape, kind: TensorType, role: str = "") -> Any:
    """The op with its tensors and name, ready for its integers."""
    y = b.tensor(shape, kind, role=role)
    return replace(op, name=y.name, source=b.layer.source, inputs=tuple(inputs), outputs=(y,))


def put(b: Builder, op: ops.Op) -> Tensor:
    b.emitted.append(replace(op, name=op.output.name, source=b.layer.source))
    return op.output


def whole(kind: TensorType) -> Clamp:
    return kind.qmin, kind.qmax


def _last(b: Builder, operator: Operator, op: Any, *inputs: Tensor, shape: Shape | None = None) -> Any:
    """The op that writes the operator's output."""
    return typed(b, op, list(inputs), shape or operator.output.shape or (1,), operator.output.type)


def _clamp(operator: Operator) -> Clamp:
    return clamp_of(bounds_of(operator.options), operator.output.type)


def _alike(b: Builder, *operands: Tensor) -> list[Tensor]:
    rank = max(len(x.shape) for x in operands)
    return [reshaped(b, x, (1,) * (rank - len(x.shape)) + x.shape) for x in operands]


# Weights


def weight_tensor(b: Builder, weight: Operand | None, layout: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    if weight is None or weight.data is None or weight.dtype not in ("int8", "uint8") or not weight.scales:
        raise Unsupported("whose weights are not 8-bit constants")
    steps = np.ascontiguousarray(layout(weight.data.astype(np.int16) - weight.zero_point))
    dtype = DType.I8 if steps.min() >= -128 and steps.max() <= 127 else DType.I16
    scales = np.broadcast_to(np.maximum(weight.scales, np.finfo("f4").smallest_subnormal), len(steps))
    limits = dtype.limits if dtype is DType.I8 else (-255, 255)
    return b.tensor(
        steps.shape, TensorType(dtype, tuple(scales.tolist()), 0, *limits), steps.astype(dtype.numpy), "weight"
    )


def with_bias(op: ops.Conv, bias: Operand | None, clamp: Clamp, float_product: bool) -> ops.Conv:
    """TFLite-Micro sums in the bias's width, which for 16 bits is 64 unless the bias says 32."""
    if bias and (bias.data is None or bias.data.dtype.kind != "i"):
        raise Unsupported("whose bias is not an integer constant")
    long = op.inputs[0].dtype is DType.I16 and (bias is None or bias.dtype == "int64")
    steps = 0 if bias is None or bias.data is None else bias.data.ravel()
    return arithmetic.conv(op, steps, clamp, long=long, float_product=float_product)


@integer("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    _, given, bias = (*operator.inputs, None)[:3]
    weight = weight_tensor(b, given, lambda w: w if operator.kind == "CONV_2D" else w.transpose(3, 1, 2, 0))
    kernel, groups = weight.shape[1:3], x.shape[3] // weight.shape[3]
    stride, dilation, before, _ = geometry(operator.options, x.shape[1:3], kernel)
    op = ops.Conv(weight=weight, groups=groups, kernel=kernel, stride=stride, dilation=dilation, padding=before)
    return put(b, with_bias(_last(b, operator, op, x), bias, _clamp(operator), float_product=False))


@integer("TRANSPOSE_CONV")
def transposed_conv(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    """A convolution with the flipped kernel, over the input spread out with zeros."""
    _, given, _, bias = (*operator.inputs, None)[:4]
    weight = weight_tensor(b, given, lambda w: w[:, ::-1, ::-1])
    kernel = weight.shape[1:3]
    stride, _, before, _ = geometry(operator.options, operator.output.shape[1:3], kernel)
    for axis, step in enumerate(stride, 1):
        if step > 1:
            outer, inner = x.shape[: axis + 1], x.shape[axis + 1 :]
            gaps = np.full((*outer, step - 1, *inner), x.type.zero_point, x.dtype.numpy)
            parts = reshaped(b, x, (*outer, 1, *inner)), b.tensor(gaps.shape, x.type, gaps, "gaps")
            spread = b.add(ops.Concat(axis=axis + 1), parts, (*outer, step, *inner), x.type, "spread")
            x = reshaped(b, spread, (*outer[:-1], outer[-1] * step, *inner))
    padding = tuple(taps - 1 - first for taps, first in zip(kernel, before, strict=True))
    op = ops.Conv(weight=weight, kernel=kernel, stride=(1, 1), dilation=(1, 1), padding=padding)
    return put(b, with_bias(_last(b, operator, op, x), bias, _clamp(operator), float_product=False))


@integer("FULLY_CONNECTED")
def fully_connected(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    _, given, bias = (*operator.inputs, None)[:3]
    weight = weight_tensor(b, given, lambda w: w)
    x = reshaped(b, x, (*operator.output.shape[:-1], weight.shape[1]))
    one_scale, is_old = given is not None and len(given.scales) == 1, operator.output.dtype == "uint8"
    op = with_bias(_last(b, operator, ops.Conv(weight=weight), x), bias, _clamp(operator), one_scale and not is_old)
    if is_old:  # only LiteRT runs it, and rounds once
        op = replace(op, epilogue=replace(op.epilogue, rounding="half_away"))  # type: ignore[type-var]
    return put(b, op)


@integer("BATCH_MATMUL")
def matmul(b: Builder, operator: Operator, x: Tensor, y: Tensor) -> Tensor:
    x, y = _alike(b, x, y)
    if operator.options.get("adjX"):
        x = permuted(b, x, (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2))
    op = ops.MatMul(transposed=bool(operator.options.get("adjY")))
    return put(b, arithmetic.matmul(_last(b, operator, op, x, y), _clamp(operator)))


# Elementwise


@integer("ADD", "SUB")
def add(b: Builder, operator: Operator, x: Tensor, y: Tensor) -> Tensor:
    op = _last(b, operator, ops.WeightedSum(), *_alike(b, x, y))
    return put(b, arithmetic.add(op, operator.kind == "SUB", _clamp(operator)))


@integer("MUL")
def mul(b: Builder, operator: Operator, x: Tensor, y: Tensor) -> Tensor:
    return put(b, arithmetic.mul(_last(b, operator, ops.Mul(), *_alike(b, x, y)), _clamp(operator)))


@integer("QUANTIZE")
def requantise(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    if x.type == operator.output.type:
        return x
    return put(b, arithmetic.requantise(_last(b, operator, ops.WeightedSum(), x), _clamp(operator)))


@integer("RELU")
def relu(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    clamp = clamp_of(ACTIVATIONS["RELU"], operator.output.type)
    return put(b, arithmetic.requantise(_last(b, operator, ops.WeightedSum(), x), clamp))


@integer("PRELU")
def prelu(b: Builder, operator: Operator, x: Tensor, alpha: Tensor) -> Tensor:
    """The two sides are rescaled apart, and one of them is always zero."""
    (x, alpha), out, shape = _alike(b, x, alpha), operator.output.type, operator.output.shape

    def side(role: str, kind: TensorType, clamp: Clamp) -> Tensor:
        return put(b, arithmetic.requantise(typed(b, ops.WeightedSum(), [x], x.shape, kind, role), clamp))

    below = side("below", x.type, (x.type.qmin, x.type.zero_point))
    leak = put(b, arithmetic.mul(typed(b, ops.Mul(), [below, alpha], shape, out, "leak"), whole(out)))
    above = side("above", out, (out.zero_point, out.qmax))
    return put(b, arithmetic.add(_last(b, operator, ops.WeightedSum(), above, leak), False, whole(out)))


@integer("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, operator: Operator, x: Tensor, y: Tensor) -> Tensor:
    """The difference is an add's first two stages, with less headroom."""
    if x.dtype is not DType.U8:
        raise Unsupported("on int16")
    out, most = operator.output.type, 255 << _SQUARE_HEADROOM
    step = 2 * float(max(nominal_scale(x.type), nominal_scale(y.type))) / 2**_SQUARE_HEADROOM
    kind = TensorType(DType.I32, step, 0, -most, most)
    staged = arithmetic.staged_sum(
        typed(b, ops.WeightedSum(), _alike(b, x, y), operator.output.shape, kind, "sub"), True, whole(kind)
    )
    z = put(b, replace(staged, lshift=_SQUARE_HEADROOM, epilogue=arithmetic.ending(1, 0, 0, "half_up", whole(kind))))
    return put(
        b, arithmetic.rescaled(_last(b, operator, ops.Mul(), z, z), step**2 / float(nominal_scale(out)), whole(out))
    )


# Whole axes and windows


@integer("MEAN", "SUM")
def reduce(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    given = operator.inputs[1]
    assert given is not None and given.data is not None
    axes, rank = tuple(distinct_axes(given.data.ravel().tolist(), len(x.shape))), len(x.shape)
    if axes[-1] - axes[0] >= len(axes):
        x = permuted(b, x, (*axes, *(axis for axis in range(rank) if axis not in axes)))
        axes = tuple(range(len(axes)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    op, clamp = _last(b, operator, ops.Reduce(mode="sum", axes=axes), x, shape=shape), _clamp(operator)
    factor = ratio(x.type, op.output.type)
    y = put(b, arithmetic.mean(op, clamp) if operator.kind == "MEAN" else arithmetic.rescaled(op, factor, clamp))
    return reshaped(b, y, operator.output.shape or (1,))


@integer("AVERAGE_POOL_2D")
def average_pool(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    o = operator.options
    kernel = o["filterHeight"], o["filterWidth"]
    stride, _, before, after = geometry(o, x.shape[1:3], kernel)
    if any(before + after):
        if max(x.shape[1:3]) * max(kernel) > _MOST_TAPS:
            raise Unsupported("over so large a window")
        return _weighted_mean(b, operator, x, *map(resampling.average_taps, x.shape[1:3], kernel, stride))
    end = _divided(operator, x, kernel[0] * kernel[1])
    op = ops.Pool(mode="sum", kernel=kernel, stride=stride, dilation=(1, 1), padding=before, epilogue=end)
    return put(b, _last(b, operator, op, x))


@integer("RESIZE_BILINEAR")
def bilinear(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    sizes = zip(x.shape[1:3], operator.output.shape[1:3], strict=True)
    taps = (resampling.bilinear_taps(size, count, sampling_of(operator.options)) for size, count in sizes)
    return _weighted_mean(b, operator, x, *taps)


def _weighted_mean(b: Builder, operator: Operator, x: Tensor, down: resampling.Taps, across: resampling.Taps) -> Tensor:
    end = _divided(operator, x, down.total * across.total)
    for op in resampling.weighted_mean(x, b.tensor(operator.output.shape, operator.output.type), down, across, end):
        b.notes.layers[put(b, op)] = b.layer
    return op.output


def _divided(operator: Operator, x: Tensor, count: int) -> Any:
    if not resampling.divides_exactly(count, x.type):
        raise Unsupported("over so large a window")
    zero = 0 if operator.output.dtype == "uint8" else origin(x.type)
    return resampling.divided(count, x.type, operator.output.type, zero, _clamp(operator))
