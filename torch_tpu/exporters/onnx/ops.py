"""Each op as ONNX nodes."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import onnx
from onnx import helper

from torch_tpu.exporters.onnx import tables
from torch_tpu.exporters.onnx import windows as onnx_windows
from torch_tpu.exporters.onnx.builder import Builder, Order, Value, is_wide, natural, precision, step, storage
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.ops.tflite import Logistic, StagedSum, TfliteSoftmax
from torch_tpu.ir.tensors import Tensor

_COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual"}


def add_ops(b: Builder, graph_ops: Sequence[ops.Op]) -> None:
    for op in graph_ops:
        b.layer = op.name
        _add(op, b)


def dequantised(b: Builder, tensor: Tensor, order: Order) -> str:
    """The real values, by the tensor's own scales."""
    if tensor.dtype.is_float or not (tensor.type.per_channel or is_wide(tensor)):
        return b.real(tensor, order)
    centred = b.cast(b.centred(tensor, b.stored(tensor, order), np.float64), np.float32)
    return b.node("Mul", centred, b.by_channel(np.asarray(tensor.type.scale), order))


def quantised(b: Builder, tensor: Tensor, real: str, order: Order) -> str:
    """From f32 to stored values, by the tensor's own scales."""
    kind = tensor.type
    if kind.dtype.is_float:
        return b.narrowed(tensor, real)
    if kind.per_channel or is_wide(tensor):
        steps = b.node("Round", b.node("Div", real, b.by_channel(np.asarray(kind.scale), order)))
        return b.saturate(tensor, b.cast(steps, np.float64), (kind.qmin, kind.qmax))
    limits = np.iinfo(kind.dtype.numpy)
    if (kind.qmin, kind.qmax) != (limits.min, limits.max):
        real = b.node("Clip", real, *(np.float32((q - kind.zero_point) * step(tensor)) for q in (kind.qmin, kind.qmax)))
    return b.quantise(tensor, real)


def _exact(b: Builder, tensor: Tensor, order: Order) -> str:
    """Stored values in a type that every runtime can compare."""
    x = b.stored(tensor, order)
    return x if tensor.dtype.is_float else b.cast(x, np.int64 if is_wide(tensor) else np.float32)


def _define(b: Builder, op: ops.Op, x: str, order: Order, cast: bool = False) -> None:
    b.define(op.output, Value(b.cast(x, storage(op.output)) if cast else x, order))


def _filled(b: Builder, op: ops.Op, x: str, order: Order, given: Sequence[int] | None = None) -> str:
    """Broadcasts to the output's shape where no input has it."""
    if (given or np.broadcast_shapes(*(y.shape for y in op.inputs))) == op.output.shape:
        return x
    return b.node("Expand", x, np.array([op.output.shape[axis] for axis in order], np.int64))


@singledispatch
def _add(op: ops.Op, b: Builder) -> None:
    raise TpuError(f"{op.name}: ONNX export has no form for {op.kind}. Export the model without that layer.")


_add.register(ops.Conv, lambda op, b: onnx_windows.conv(b, op))
_add.register(ops.Pool, lambda op, b: onnx_windows.pool(b, op))
_add.register(ops.Lookup | Logistic, lambda op, b: tables.lookup(b, op))


@_add.register
def _matmul(op: ops.MatMul, b: Builder) -> None:
    (x, y), order = op.inputs, natural(op.output)
    product = b.node("MatMul", b.real(x, order), b.real(y, (*order[:-2], *order[:-3:-1]) if op.transposed else order))
    given = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *op.output.shape[-2:])
    b.finish(op, [_filled(b, op, product, order, given)], [step(x) * step(y)], order)


@_add.register
def _reduce(op: ops.Reduce, b: Builder) -> None:
    x = op.inputs[0]
    if op.mode.startswith("arg"):
        merged = b.reshape(_exact(b, x, natural(x)), (math.prod(x.shape[: op.axes[0]]), op.depth, -1))
        found = b.node("ArgMax" if op.mode == "argmax" else "ArgMin", merged, axis=1)
        return _define(b, op, b.reshape(found, op.output.shape), natural(x), cast=True)
    order, dtype = b.order_of(x), precision(op)
    axes = np.array([order.index(axis) for axis in op.axes], np.int64)
    if op.mode != "sum":
        _define(b, op, b.node(f"Reduce{op.mode.title()}", _exact(b, x, order), axes), order, cast=True)
    elif dtype != np.float32:
        b.finish(op, [b.node("ReduceSum", b.centred(x, b.stored(x, order), dtype), axes)], [1], order, dtype)
    else:
        b.finish(op, [b.node("ReduceMean", b.real(x, order), axes)], [step(x) / op.depth], order)


@_add.register
def _resample(op: ops.Resample, b: Builder) -> None:
    x, order, dtype = op.inputs[0], b.order_of(op.inputs[0]), precision(op)
    axis = order.index(op.axis)
    taps = np.array([axis + 1], np.int64)
    if op.weights is None:
        picked = b.node("Gather", _exact(b, x, order), op.indices, axis=axis)
        return _define(b, op, b.node("ReduceMax", picked, taps, keepdims=0), order, cast=True)
    weights = op.weights.astype(dtype).reshape(*op.weights.shape, *[1] * (len(order) - axis - 1))
    (values,), units, _, _ = _operands(op, b)
    weighted = b.node("Mul", b.node("Gather", values, op.indices, axis=axis), weights)
    b.finish(op, [b.node("ReduceSum", weighted, taps, keepdims=0)], units, order, dtype)


def _operands(op: ops.Op, b: Builder) -> tuple[list[str], list[float], Order, Any]:
    """Arithmetic that involves indices is exact."""
    order, dtype = b.order_of(*op.inputs), precision(op)
    if dtype != np.float32:
        return [b.centred(x, b.stored(x, order), dtype) for x in op.inputs], [1.0] * len(op.inputs), order, dtype
    return [b.real(x, order) for x in op.inputs], list(map(step, op.inputs)), order, dtype


@_add.register
def _weighted_sum(op: ops.WeightedSum, b: Builder) -> None:
    terms, units, order, dtype = _operands(op, b)
    b.finish(op, [_filled(b, op, terms[0], order), *terms[1:]], units, order, dtype)


@_add.register
def _mul(op: ops.Mul, b: Builder) -> None:
    terms, units, order, dtype = _operands(op, b)
    b.finish(op, [_filled(b, op, b.node("Mul", *terms), order)], [math.prod(units)], order, dtype)


@_add.register
def _div(op: ops.Div, b: Builder) -> None:
    order = b.order_of(*op.inputs)
    if op.inputs[0].dtype.is_float:
        quotient = b.node("Div", *(b.real(x, order) for x in op.inputs))
        return b.finish(op, [_filled(b, op, quotient, order)], [1], order)
    x, y = (b.centred(x, b.stored(x, order), np.int64) for x in op.inputs)
    divisor = b.node("Where", b.node("Equal", y, np.int64(0)), np.int64(1), y)
    dtype = np.int64 if precision(op) == np.int64 else np.float64
    quotient = b.cast(b.node("Div", b.node("Mul", x, np.int64(1 << op.lshift)), divisor), dtype)
    b.finish(op, [_filled(b, op, quotient, order)], [1], order, dtype)


@_add.register
def _pairwise(op: ops.Pairwise, b: Builder) -> None:
    order = b.order_of(*op.inputs)
    if op.function in ("max", "min"):
        result = b.node(op.function.title(), *(_exact(b, x, order) for x in op.inputs))
    else:
        dtype = np.float32 if op.inputs[0].dtype.is_float else np.int64
        result = b.node(_COMPARISONS[op.function], *(b.centred(x, b.stored(x, order), dtype) for x in op.inputs))
        result = b.node("Not", result) if op.function == "ne" else result
    _define(b, op, _filled(b, op, result, order), order, cast=True)


@_add.register
def _select(op: ops.Select, b: Builder) -> None:
    order = b.order_of(*op.inputs[1:], op.inputs[0])
    condition = b.cast(b.stored(op.inputs[0], order), np.bool_)
    chosen = b.node("Where", condition, *(_exact(b, x, order) for x in op.inputs[1:]))
    _define(b, op, _filled(b, op, chosen, order), order, cast=True)


@_add.register
def _formula(op: ops.Formula, b: Builder) -> None:
    order = b.order_of(op.inputs[0])
    results, varies = [b.stored(op.inputs[0], order)], [True]
    for line in op.steps:
        args = [results[arg] for arg in line.args]
        varies.append(any(varies[arg] for arg in line.args))
        if line.function == "const":
            with np.errstate(over="ignore"):
                results.append(b.constant(np.float32(line.value)))
        elif line.function == "select":
            results.append(b.node("Where", b.cast(args[0], np.bool_), *args[1:]))
        elif line.function in _COMPARISONS:
            results.append(b.cast(b.node(_COMPARISONS[line.function], *args), np.float32))
        else:
            results.append(b.node(line.function.title(), *args))
    result = results[-1] if varies[-1] else _filled(b, op, results[-1], order, (0,))
    _define(b, op, b.narrowed(op.output, result), order)


@_add.register
def _staged_sum(op: StagedSum, b: Builder) -> None:
    (x, y), units, order, _ = _operands(op, b)
    stages = zip(op.factors, op.shifts, units, strict=True)
    first, second = (factor * 2.0 ** (op.lshift - shift) / unit for factor, shift, unit in stages)
    scaled = b.node("Mul", x, np.float32(first)), b.node("Mul", y, np.float32(second))
    b.finish(op, [_filled(b, op, b.node("Sub" if op.subtract else "Add", *scaled), order)], [1], order)


@_add.register
def _tflite_softmax(op: TfliteSoftmax, b: Builder) -> None:
    order = b.order_of(op.inputs[0])
    x, axis = _exact(b, op.inputs[0], order), np.array([order.index(len(order) - 1)], np.int64)
    below = b.cast(b.node("Sub", b.node("ReduceMax", x, axis), x), np.int64)
    weights = b.node("Gather", op.exponentials.astype(np.float32), below)
    steps = b.node("Div", b.node("Mul", weights, np.float32(256)), b.node("ReduceSum", weights, axis))
    _define(b, op, b.node("Min", b.node("Round", steps), np.float32(255)), order, cast=True)


@_add.register
def _softmax(op: ops.Softmax, b: Builder) -> None:
    x, order = op.inputs[0], b.order_of(op.inputs[0])
    axis, logits, unit = order.index(len(order) - 1), b.real(x, order), 1.0
    keep = b.cast(b.stored(op.inputs[1], order), np.bool_) if op.inputs[1:] else None

    def masked(values: str, fill: float) -> str:
        return b.node("Where", keep, values, np.float32(fill)) if keep else values

    if not x.dtype.is_float:
        per_step, unit = op.exp_multiplier * math.log(2) / 2 ** (op.exp_rshift + ops.EXP2_BITS), 2.0**-ops.SOFTMAX_BITS
        if abs(per_step / step(x) - 1) > 1e-4:
            logits = b.node("Mul", logits, np.float32(per_step / step(x)))
        if op.exp_limit < x.type.qmax - x.type.qmin and math.exp(-op.exp_limit * per_step) > unit:
            highest = b.node("ReduceMax", masked(logits, -math.inf), np.array([axis], np.int64))
            logits = b.node("Max", logits, b.node("Sub", highest, np.float32(op.exp_limit * per_step)))
    b.finish(op, [masked(b.node("Softmax", masked(logits, -math.inf), axis=axis), 0)], [unit], order)


@_add.register
def _norm(op: ops.Norm, b: Builder) -> None:
    x, order, length = op.inputs[0], natural(op.output), op.output.shape[-1]
    eps, unit = (op.eps, 1.0) if x.dtype.is_float else (op.int_eps * (step(x) / length) ** 2, 2.0**-ops.NORM_BITS)
    real = b.real(x, order)
    if op.centre:
        term = b.node("LayerNormalization", real, np.ones(length, np.float32), epsilon=float(eps))
    else:
        power = b.node("ReduceMean", b.node("Mul", real, real), np.array([-1], np.int64))
        term = b.node("Div", real, b.node("Sqrt", b.node("Add", power, np.float32(eps))))
    b.finish(op, [term], [unit], order)


@_add.register
def _sort(op: ops.Sort, b: Builder) -> None:
    order, count = b.order_of(op.inputs[0]), np.array(op.output.shape[-1:], np.int64)
    found = b.node(
        "TopK", _exact(b, op.inputs[0], order), count, axis=order.index(len(order) - 1), largest=op.descending
    )
    b.nodes[-1].output.append(positions := b.unique(f"{found}/positions"))
    _define(b, op, positions, order, cast=True)


@_add.register
def _convert(op: ops.Convert, b: Builder) -> None:
    order = b.order_of(op.inputs[0])
    _define(b, op, quantised(b, op.output, dequantised(b, op.inputs[0], order), order), order)


@_add.register
def _reshape(op: ops.Reshape, b: Builder) -> None:
    x = op.inputs[0]
    long_axes = [axis for axis in b.order_of(x) if x.shape[axis] > 1]
    order = b.order_of(x) if long_axes == sorted(long_axes) else natural(x)
    _define(b, op, b.reshape(b.stored(x, order), op.output.shape), natural(op.output))


@_add.register
def _strided(op: ops.Strided, b: Builder) -> None:
    x, shape = op.inputs[0], op.output.shape
    result, order = b.stored(x, b.order_of(x)), tuple(map(op.order.index, b.order_of(x)))
    taken = tuple(size if stride else 1 for size, stride in zip(shape, op.steps, strict=True))
    if taken != tuple(x.shape[axis] for axis in op.order):
        starts, strides, counts = (np.array(v, np.int64)[list(order)] for v in (op.starts, op.steps, taken))
        ends = starts + strides * (counts - 1) + 1
        result = b.node("Slice", result, starts, ends, np.arange(len(order)), np.maximum(strides, 1))
    _define(b, op, _filled(b, op, result, order, taken), order)


@_add.register
def _concat(op: ops.Concat, b: Builder) -> None:
    order = b.order_of(*op.inputs)
    _define(b, op, b.node("Concat", *(b.stored(x, order) for x in op.inputs), axis=order.index(op.axis)), order)


@_add.register
def _gather(op: ops.Gather, b: Builder) -> None:
    _define(b, op, b.node("Gather", *(b.stored(x, natural(x)) for x in op.inputs)), natural(op.output))


@_add.register
def _scatter(op: ops.Scatter, b: Builder) -> None:
    base, positions, update = op.inputs
    order = b.order_of(base, update)
    along = b.reshape(b.stored(positions, (0,)), [-1 if axis == op.axis else 1 for axis in order])
    indices = b.node("Expand", along, np.array([update.shape[axis] for axis in order], np.int64))
    operands = b.stored(base, order), indices, b.stored(update, order)
    _define(b, op, b.node("ScatterElements", *operands, axis=order.index(op.axis)), order)


@_add.register
def _scan(op: Scan, b: Builder) -> None:
    def declared(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(storage(tensor)), tensor.shape)

    inner = Builder(b)
    inputs = [declared(b.unique(port.tensor.name), port.tensor) for port in op.body.inputs]
    for info, port in zip(inputs, op.body.inputs, strict=True):
        inner.define(port.tensor, Value(info.name, natural(port.tensor)))
    add_ops(inner, op.body.ops)
    results = [port.tensor for port in op.body.outputs]
    outputs = [declared(inner.node("Identity", inner.stored(y, natural(y))), y) for y in results]
    operands, names = [b.stored(x, natural(x)) for x in op.inputs], [b.unique(y.name) for y in op.outputs]
    attributes: dict[str, Any] = {"num_scan_inputs": len(op.inputs) - op.carries}
    for key, count in (("scan_input_directions", len(inputs)), ("scan_output_directions", len(outputs))):
        if op.reverse and count > op.carries:
            attributes[key] = [1] * (count - op.carries)
    body = helper.make_graph(inner.nodes, b.unique(f"{op.name}/body"), inputs, outputs)
    b.nodes.append(helper.make_node("Scan", operands, names, b.unique(f"{op.name}/Scan"), body=body, **attributes))
    for y, name in zip(op.outputs, names, strict=True):
        b.define(y, Value(name, natural(y)))
