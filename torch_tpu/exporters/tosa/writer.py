"""Transcribes each op as TOSA's operators, with its own multipliers and tables."""

import math
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import compute, finish
from torch_tpu.exporters.four_axes import (
    IN_ORDER,
    Pad,
    Resize,
    bias_of,
    clamp_in,
    in_four_axes,
    inexpressible,
    is_difference,
    nearest_walk,
    padding_after,
)
from torch_tpu.exporters.tosa import builder, routines
from torch_tpu.exporters.tosa.builder import DOUBLE_ROUND, INT8, INT16, INT32, INT48, PROPAGATE, Builder, Value
from torch_tpu.exporters.tosa.routines import UNIT, binary, rescale
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.files import FileLike, write_atomically
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Shape, Tensor
from torch_tpu.ir.tflite import arithmetic
from torch_tpu.ir.tflite.fixed_point import high_product
from torch_tpu.ir.tflite.grids import file_values, origin
from torch_tpu.ir.tflite.resampling import POSITION_BITS, bilinear_walk

_DTYPES = {DType.U8: INT8, DType.I16: INT16, DType.I32: INT32}


def write_tosa(path: FileLike, graph: Graph, target: Target) -> None:
    graph = in_four_axes(graph, target)
    b = Builder(reserved=(port.name for port in (*graph.inputs, *graph.outputs)))
    values = {port.tensor: b.port(port.name, port.tensor.shape, _dtype(port.tensor)) for port in graph.inputs}
    inputs = list(values.values())
    for op in graph.ops:
        b.layer = op.name
        operands = (
            values[x] if x.data is None else b.constant(file_values(x.data, x.type), _dtype(x)) for x in op.inputs
        )
        values[op.output] = _write(op, b, *operands)
    write_atomically(path, b.packed(inputs, [b.output(port.name, values[port.tensor]) for port in graph.outputs]))


@singledispatch
def _write(op: ops.Op, b: Builder, *inputs: Value) -> Value:
    raise inexpressible(op)


def _dtype(x: Tensor) -> int:
    return _DTYPES[x.dtype]


def _zero(x: Tensor) -> int:
    return x.type.zero_point - origin(x.type)


def _finish(b: Builder, op: ops.Op, total: Value, zero_point: int = 0) -> Value:
    """The op's epilogue, less its offset."""
    end, y = op.epilogue, op.output
    assert isinstance(end, Requant)
    rounding = DOUBLE_ROUND if end.rounding == "double" else builder.SINGLE_ROUND
    name = y.name if end.clamp == y.dtype.limits else ""
    result = rescale(b, total, _dtype(y), end.multiplier[0], end.rshift, rounding, (zero_point, _zero(y)), name)
    return _clamped(b, op, result)


def _clamped(b: Builder, op: ops.Op, x: Value) -> Value:
    assert op.epilogue is not None
    if op.epilogue.clamp == op.output.dtype.limits:
        return x
    bounds = (builder.packed_integers(file_values([bound], op.output.type), x.dtype) for bound in op.epilogue.clamp)
    return b.op("CLAMP", [x], *(bound.ljust(8, b"\0") for bound in bounds), PROPAGATE, name=op.output.name)


def _reshaped(b: Builder, x: Value, shape: Shape, name: str = "") -> Value:
    return b.op("RESHAPE", [x, b.shape(shape)], shape=shape, name=name)


def _sliced(b: Builder, x: Value, starts: Shape, shape: Shape, name: str = "") -> Value:
    return x if shape == x.shape else b.op("SLICE", [x, b.shape(starts), b.shape(shape)], shape=shape, name=name)


def _padded(b: Builder, x: Value, amounts: Any, value: int, name: str = "") -> Value:
    shape = tuple(np.add(x.shape, np.sum(amounts, 1)))
    return b.op("PAD", [x, b.shape(np.ravel(amounts).tolist()), b.constant(value, x.dtype)], shape=shape, name=name)


# Windows


def _framed(b: Builder, op: ops.Windowed, x: Value) -> tuple[Value, list[int]]:
    """The input and its padding on four sides. TOSA's last window must end just where they do."""
    (top, left), (bottom, right) = op.padding, padding_after(op)
    shape = (x.shape[0], x.shape[1] + min(bottom, 0), x.shape[2] + min(right, 0), x.shape[3])
    if min(shape) < 1:  # every window lies in the padding
        x = _padded(b, x, ((0, 0), (top, max(bottom, 0)), (left, max(right, 0)), (0, 0)), _zero(op.inputs[0]))
        return _framed(b, replace(op, padding=(0, 0), inputs=(replace(op.inputs[0], shape=x.shape),)), x)
    return _sliced(b, x, (0,) * 4, shape), [top, max(bottom, 0), left, max(right, 0)]


def _sums(b: Builder, op: ops.Conv, x: Value, weights: np.ndarray, bias: np.ndarray, is_depthwise: bool) -> Value:
    dtype, (x, padding) = INT32 if x.dtype == INT8 else INT48, _framed(b, op, x)
    layout = weights.transpose(1, 2, 3, 0).reshape(*op.kernel, x.shape[3], -1) if is_depthwise else weights
    operands = b.constant(layout, INT8, "weight"), b.constant(bias, dtype, "bias")
    zeros = b.constant(_zero(op.inputs[0]), x.dtype, "zero"), b.constant(0, INT8, "zero")
    attribute = padding, list(op.stride), list(op.dilation), False, dtype
    kind, shape = "DEPTHWISE_CONV2D" if is_depthwise else "CONV2D", (*op.output.shape[:3], len(weights))
    return b.op(kind, [x, *operands, *zeros], *attribute, shape=shape, dtype=dtype)


@_write.register
def _conv(op: ops.Conv, b: Builder, x: Value) -> Value:
    weights, bias, end = op.weight.data, bias_of(op), op.epilogue
    assert weights is not None and isinstance(end, Requant)
    if op.weight.dtype is DType.I16 or (x.dtype == INT16) != (end.rounding == "half_up"):
        raise inexpressible(op)
    if op.groups in (1, x.shape[3]):
        return _finish(b, op, _sums(b, op, x, weights, bias, op.groups > 1))
    parts, width = [], weights.shape[3]  # TOSA has no groups
    for group, rows in enumerate(np.split(np.arange(len(weights)), op.groups)):
        own = replace(end, multiplier=end.multiplier[:, rows], rshift=end.rshift[rows])
        part = replace(op, epilogue=own, outputs=(replace(op.output, name=f"{op.name}.group"),))
        inputs = _sliced(b, x, (0, 0, 0, group * width), (*x.shape[:3], width))
        parts.append(_finish(b, part, _sums(b, op, inputs, weights[rows], bias[rows], False)))
    return b.op("CONCAT", parts, 3, shape=op.output.shape, name=op.output.name)


@_write.register
def _pool(op: ops.Pool, b: Builder, x: Value) -> Value:
    (x, padding), y = _framed(b, op, x), op.output
    if op.mode == "max":
        if any(amount >= taps for amount, taps in zip(padding, np.repeat(op.kernel, 2), strict=True)):
            x, padding = (
                _padded(b, x, ((0, 0), padding[:2], padding[2:], (0, 0)), y.type.qmin - origin(y.type)),
                [0] * 4,
            )
        return b.op("MAX_POOL2D", [x], list(op.kernel), list(op.stride), padding, PROPAGATE, shape=y.shape, name=y.name)
    zeros = [b.constant(0, x.dtype, "zero")] * 2  # TFLite averages the raw integers
    attribute = list(op.kernel), list(op.stride), padding, INT32
    return _clamped(b, op, b.op("AVG_POOL2D", [x, *zeros], *attribute, shape=y.shape, name=y.name))


@_write.register
def _resize(op: Resize, b: Builder, x: Value) -> Value:
    y, scale, offset, border = op.output, list[int](), list[int](), list[int]()
    for size, count in zip(x.shape[1:3], y.shape[1:3], strict=True):
        if op.bilinear:
            first, step = bilinear_walk(size, count, op.sampling)
            common = math.gcd(1 << POSITION_BITS, step, first)
            unit, step, first = (1 << POSITION_BITS) // common, step // common, first // common
        else:
            unit, step, first = nearest_walk(size, count, op.sampling)
        scale += unit, step
        offset.append(first)
        border.append(first + (count - 1) * step - (size - 1) * unit)
    inputs = [x, *map(b.shape, (scale, offset, border))]
    if not op.bilinear:
        return b.op("RESIZE", inputs, builder.NEAREST, shape=y.shape, name=y.name)
    total = b.op("RESIZE", inputs, builder.BILINEAR, shape=y.shape, dtype=INT32)
    bits = (scale[0] * scale[2]).bit_length() - 1
    return rescale(b, total, x.dtype, UNIT + 1, 30 + bits, name=y.name)  # the 1 sends ties away from zero


# Arithmetic


@_write.register(ops.WeightedSum)
@_write.register(ops.StagedSum)
def _sum(op: ops.WeightedSum | ops.StagedSum, b: Builder, *inputs: Value) -> Value:
    assert op.epilogue is not None
    if len(inputs) == 1:
        is_clamp = op.inputs[0].type == op.output.type and op.epilogue.clamp != op.output.dtype.limits
        return _clamped(b, op, inputs[0]) if is_clamp else _finish(b, op, inputs[0], _zero(op.inputs[0]))
    staged, terms = arithmetic.staged_sum(op, is_difference(op), clamp_in(op)), []
    at_once = inputs[0].dtype == INT8 and _rounds_alike(staged)
    for x, tensor, factor, shift in zip(inputs, op.inputs, staged.factors, staged.shifts, strict=True):
        zeros = _zero(tensor), 0
        if at_once or (factor, shift) == (UNIT, 31):  # the input with the larger scale is only halved
            terms.append(rescale(b, x, INT32, factor, shift - staged.lshift, zero_points=zeros))
            continue
        if x.dtype == INT8:
            raised = rescale(b, x, INT32, UNIT, 30 - staged.lshift, zero_points=zeros)
        else:  # a rescale's result has at most 30 bits
            raised = routines.shifted_left(b, rescale(b, x, INT32), staged.lshift)
        terms.append(rescale(b, raised, INT32, factor, shift, DOUBLE_ROUND))
    return _finish(b, staged, binary(b, "SUB" if staged.subtract else "ADD", *terms))


def _rounds_alike(op: ops.StagedSum) -> bool:
    """Whether every sum of two bytes is the same if each is rescaled in one step, which Vela fuses with the add."""
    a, b = op.inputs
    steps = np.arange(256)[:, None] - a.type.zero_point, np.arange(256) - b.type.zero_point
    stages = zip(steps, op.factors, op.shifts, strict=True)
    x, y = (high_product(part, factor, shift - op.lshift) for part, factor, shift in stages)
    return np.array_equal(finish(op, [x - y if op.subtract else x + y]), finish(op, [compute(op, *steps)]))


@_write.register
def _mul(op: ops.Mul, b: Builder, *inputs: Value) -> Value:
    centred = (rescale(b, x, INT32, zero_points=(_zero(t), 0)) for x, t in zip(inputs, op.inputs, strict=True))
    return _finish(b, op, binary(b, "MUL", *centred))


@_write.register
def _matmul(op: ops.MatMul, b: Builder, x: Value, y: Value) -> Value:
    if op.transposed:
        y = b.op("TRANSPOSE", [y], [0, 2, 1], shape=(y.shape[0], y.shape[2], y.shape[1]))
    zeros = (b.constant(_zero(tensor), x.dtype, "zero") for tensor in op.inputs)
    total = b.op("MATMUL", [x, y, *zeros], shape=op.output.shape, dtype=INT32 if x.dtype == INT8 else INT48)
    return _finish(b, op, total)


@_write.register
def _extremum(op: ops.Pairwise, b: Builder, *inputs: Value) -> Value:
    x, y = (rescale(b, each, INT32) for each in inputs)
    return rescale(b, binary(b, f"{op.function.upper()}IMUM", x, y), inputs[0].dtype, name=op.output.name)


@_write.register
def _reduce(op: ops.Reduce, b: Builder, x: Value) -> Value:
    y, axis = op.output, op.axes[0]
    if op.mode == "argmax":
        found = b.op("ARGMAX", [x], axis, PROPAGATE, shape=tuple(np.delete(y.shape, axis)), dtype=INT32)
        return _reshaped(b, found, y.shape, y.name)
    if op.mode == "min":
        return b.op("REDUCE_MIN", [x], axis, PROPAGATE, shape=y.shape, name=y.name)
    if x.dtype == INT8:  # a depthwise convolution with ones is far quicker on a chip than a reduction
        kernel = x.shape[1] // y.shape[1], x.shape[2]
        geometry: dict[str, Any] = {"kernel": kernel, "stride": (1, 1), "dilation": (1, 1), "padding": (0, 0)}
        conv = ops.Conv(inputs=op.inputs, outputs=op.outputs, weight=y, **geometry)
        ones = np.ones((x.shape[3], *kernel, 1), np.int8)
        return _finish(b, op, _sums(b, conv, x, ones, np.zeros(len(ones), int), True))
    total = rescale(b, x, INT32)
    for axis in op.axes:
        total = b.op("REDUCE_SUM", [total], axis, shape=(*total.shape[:axis], 1, *total.shape[axis + 1 :]))
    return _finish(b, op, total)


# Activations


@_write.register
def _lookup(op: ops.Lookup, b: Builder, x: Value) -> Value:
    y = op.output
    table = b.constant(file_values(op.table, y.type), x.dtype, "table")
    if x.dtype == INT8:
        return b.op("TABLE", [x, table], name=y.name)
    return rescale(b, b.op("TABLE", [x, table], dtype=INT32), INT16, UNIT, 30 + routines.TABLE_BITS, name=y.name)


@_write.register
def _softmax(op: ops.TfliteSoftmax, b: Builder, x: Value) -> Value:
    return routines.softmax(b, op, x)


@_write.register
def _logistic(op: ops.Logistic, b: Builder, x: Value) -> Value:
    return routines.logistic(b, op, x)


# Movement


@_write.register
def _reshape(op: ops.Reshape, b: Builder, x: Value) -> Value:
    return _reshaped(b, x, op.output.shape, op.output.name)


@_write.register
def _strided(op: ops.Strided, b: Builder, x: Value) -> Value:
    y = op.output
    if op.order != IN_ORDER:
        return b.op("TRANSPOSE", [x], list(op.order), shape=y.shape, name=y.name)
    spans = tuple((count - 1) * step + 1 for count, step in zip(y.shape, op.steps, strict=True))
    x = _sliced(b, x, op.starts, spans, y.name if spans == y.shape else "")
    for axis, step in enumerate(op.steps):
        if step > 1:  # a slice has no steps, so a pool of one element takes them
            outer, inner, count = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), y.shape[axis]
            rows, shape = (
                _reshaped(b, x, (1, outer, x.shape[axis], inner)),
                (*x.shape[:axis], count, *x.shape[axis + 1 :]),
            )
            rows = b.op("MAX_POOL2D", [rows], [1, 1], [1, step], [0] * 4, PROPAGATE, shape=(1, outer, count, inner))
            x = _reshaped(b, rows, shape, y.name if shape == y.shape else "")
    return x


@_write.register
def _concat(op: ops.Concat, b: Builder, *parts: Value) -> Value:
    return b.op("CONCAT", parts, op.axis, shape=op.output.shape, name=op.output.name)


@_write.register
def _pad(op: Pad, b: Builder, x: Value) -> Value:
    return _padded(b, x, op.amounts, op.value - origin(op.output.type), op.output.name)
