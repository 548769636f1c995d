"""Convolutions, linear layers and matrix products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.tensors import F32, Shape
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value, channels_last, natural
from torch_tpu.lowering.rules.registry import rule
from torch_tpu.lowering.rules.trained_weights import trained_conv


def per_axis(values: int | Sequence[int], count: int) -> Shape:
    """ATen lets one number stand for every spatial axis."""
    values = [values] if isinstance(values, int) else list(values)
    return tuple(values * count if len(values) == 1 else values)


def _conv(
    b: Builder,
    x: Operand,
    weight: Operand,
    bias: np.ndarray,
    layout: Callable[[np.ndarray], np.ndarray],
    sizes: Sequence[int],
    **geometry: object,
) -> Value:
    """`layout` takes the ATen weight to the device's. The result has the spatial `sizes`."""
    assert isinstance(weight, Known)
    x = b.value(x)
    if not x.is_float or not b.is_float:
        raise Unsupported("on integers is not supported")
    channel = x.rank - len(sizes) - 1
    x = b.arrange(x, channels_last(x.rank, len(sizes))) if sizes else b.last(x, channel)
    data = np.ascontiguousarray(layout(weight.data), np.float32)  # perhaps the model's own, until it is stored
    constant = b.tensor(data.shape, F32, data, "weight")
    if x.channel_axis == channel:
        b.notes.channel_keys[x.tensor] = x.key
    op = ops.Conv(weight=constant, kernel=data.shape[1:-1], epilogue=affine(1.0, shift=bias), **geometry)  # type: ignore[arg-type]
    shape = (*x.shape[:channel], len(data), *sizes)
    return b.emit(op, x, shape=shape) if weight.steps is None else trained_conv(b, op, x, shape, layout(weight.steps))


def _bias(weight: Operand, bias: Operand | None) -> np.ndarray:
    if isinstance(weight, Value) or isinstance(bias, Value):
        raise Unsupported("with a weight or bias computed from the input is not supported")
    return bias.data if isinstance(bias, Known) else np.zeros(1)


@rule(aten.linear)
def linear(b: Builder, x: Value, *, weight: Known, bias: Known | None) -> Value:
    """Any number of leading axes."""
    return _conv(b, x, weight, _bias(weight, bias), lambda w: w, ())


@rule(aten.convolution)
def convolution(
    b: Builder,
    x: Value,
    *,
    weight: Known,
    bias: Known | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    """1-D, 2-D and 3-D; grouped, depthwise, dilated and transposed; every padding mode. Weights must be constants."""
    shifts, sizes = _bias(weight, bias), b.shape[2:]  # the output's size already counts output_padding
    stride, padding, dilation = (per_axis(values, len(sizes)) for values in (stride, padding, dilation))
    if transposed:
        return _transposed(b, x, weight, shifts, stride, padding, dilation, groups)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _conv(b, x, weight, shifts, lambda w: np.moveaxis(w, 1, -1), sizes, **geometry)


def _transposed(
    b: Builder, x: Value, weight: Known, bias: np.ndarray, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    """A plain convolution with a set of channels for each phase of the stride, then a shuffle. It inserts no zeros."""
    batch, channels, *sizes = b.shape
    count, width = len(sizes), channels // groups
    taps = [((k - 1) * d) // s + 1 for k, d, s in zip(weight.shape[2:], dilation, stride, strict=True)]
    firsts = [min(p // s, t - 1) for p, s, t in zip(padding, stride, taps, strict=True)]
    lengths = [(n - 1 + p) // s - first + 1 for n, p, s, first in zip(sizes, padding, stride, firsts, strict=True)]

    def layout(w: np.ndarray) -> np.ndarray:
        spread = np.zeros((*w.shape[:2], *(t * s for t, s in zip(taps, stride, strict=True))), w.dtype)
        spread[:, :, *(slice(0, k * d, d) for k, d in zip(w.shape[2:], dilation, strict=True))] = w
        split = spread.reshape(groups, -1, width, *(n for pair in zip(taps, stride, strict=True) for n in pair))
        tap_axes, phase_axes = range(3, 3 + 2 * count, 2), range(4, 4 + 2 * count, 2)
        return (
            np.flip(split, tuple(tap_axes))
            .transpose(0, *phase_axes, 2, *tap_axes, 1)
            .reshape(-1, *taps, len(w) // groups)
        )

    shifts = np.broadcast_to(bias, channels).reshape(groups, 1, width).repeat(math.prod(stride), 1)
    ones, before = (1,) * count, tuple(t - 1 - first for t, first in zip(taps, firsts, strict=True))
    y = _conv(b, x, weight, shifts, layout, lengths, stride=ones, padding=before, dilation=ones, groups=groups)
    y = b.reshape(b.permute(y, y.order), (batch * lengths[0], *lengths[1:], groups, *stride, width))
    y = b.permute(y, (*(axis for i in range(count) for axis in (i, count + 1 + i)), count, 2 * count + 1))
    y = b.reshape(
        b.arrange(y, natural(y.rank)), (batch, *(n * s for n, s in zip(lengths, stride, strict=True)), channels)
    )
    for axis, (size, pad, step, first) in enumerate(zip(sizes, padding, stride, firsts, strict=True), 1):
        y = b.strided(y, axis, pad - first * step, 1, size)
    return b.permute(y, (0, count + 1, *range(1, count + 1)))


@rule(aten.matmul)
def matmul(b: Builder, x: Operand, *, other: Operand) -> Value:
    """Two activations, or an activation and a constant; batch axes broadcast."""
    if not b.is_float:
        raise Unsupported("on integers is not supported")
    left, right = b.value(x), b.value(other)
    right = b.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    rank = max(left.rank, right.rank)
    left, right = (b.reshape(side, (1,) * (rank - side.rank) + side.shape) for side in (left, right))
    transposed = right.order.index(rank - 2) > right.order.index(rank - 1)
    right = b.arrange(right, (*range(rank - 2), rank - 1, rank - 2) if transposed else natural(rank))
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    op = replace(ops.MatMul(transposed=transposed), epilogue=affine(1.0))
    return b.reshape(b.emit(op, b.arrange(left, natural(rank)), right, shape=shape), b.shape)
