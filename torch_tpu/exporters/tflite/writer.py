"""Transcribes each op as a TFLite operator, and checks that the runtime will derive its integers from the scales."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from torch_tpu.exporters.four_axes import (
    IN_ORDER,
    Pad,
    Resize,
    bias_of,
    clamp_in,
    in_four_axes,
    inexpressible,
    is_difference,
    padding_after,
    same_integers,
)
from torch_tpu.exporters.tflite.builder import Builder
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import FileLike, write_atomically
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Shape, Tensor
from torch_tpu.ir.tflite import activations, arithmetic
from torch_tpu.ir.tflite.grids import ACTIVATIONS, Clamp, clamp_of, fixed_output, nominal_scale, ratio
from torch_tpu.ir.tflite.resampling import same_padding

_SAME, _VALID = 0, 1


def write_tflite(path: FileLike, graph: Graph, target: Target) -> None:
    write_atomically(path, tflite_bytes(graph, target))


def tflite_bytes(graph: Graph, target: Target) -> bytes:
    graph, b = in_four_axes(graph, target), Builder()
    for op in graph.ops:
        _write(op, b)
    return b.packed(graph)


@singledispatch
def _write(op: ops.Op, b: Builder) -> None:
    raise inexpressible(op)


def _finish(b: Builder, op: ops.Op, kind: str, inputs: list[int], options: str = "", **fields: Any) -> None:
    """The operator, with the op's clamp fused if it has a field for that and the clamp is of the ReLU family."""
    y, clamp = op.output, clamp_in(op)
    fuses = bool(options) and hasattr(getattr(b.schema, f"{options}OptionsT")(), "fusedActivationFunction")
    clamps = [
        clamp_of(bounds, replace(y.type, qmin=y.dtype.limits[0], qmax=y.dtype.limits[1]))
        for bounds in ACTIVATIONS.values()
    ]
    if clamp in clamps[: None if fuses else 1]:
        b.operator(
            kind, inputs, y, options, **fields, **{"fusedActivationFunction": clamps.index(clamp)} if fuses else {}
        )
        return
    unclamped = replace(y, name=f"{y.name}.unclamped")
    b.operator(kind, inputs, unclamped, options, **fields)
    _write_clamp(b, unclamped, y, clamp)


def _write_clamp(b: Builder, x: Tensor, y: Tensor, clamp: Clamp) -> None:
    if clamp == (y.type.zero_point, y.dtype.limits[1]):
        b.operator("RELU", [b[x]], y)
        return
    sides = [side for side in (0, 1) if clamp[side] != y.dtype.limits[side]] or [0]
    for side in sides:
        bound = Tensor(f"{y.name}.bound", (1,) * 4, y.type, np.full((1,) * 4, clamp[side]))
        result = y if side == sides[-1] else replace(y, name=f"{y.name}.raised")
        b.operator(("MAXIMUM", "MINIMUM")[side], [b[x], b[bound]], result, "MaximumMinimum")
        x = result


def _need(op: ops.Op, derived: ops.Op) -> None:
    if not same_integers(op, derived):
        raise inexpressible(op)


# Windows


def _framed(b: Builder, op: ops.Windowed, fill: int) -> tuple[int, dict[str, int]]:
    """The input, padded or cut unless SAME or VALID says as much, and the options for sliding over it."""
    x, options = op.inputs[0], {"strideH": op.stride[0], "strideW": op.stride[1]}
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(op.kernel, op.dilation, strict=True)]
    same = list(map(same_padding, x.shape[1:3], extents, op.stride))
    after = padding_after(op)
    if same == list(zip(op.output.shape[1:3], op.padding, strict=True)) and max(*op.padding, *after) > 0:
        return b[x], options | {"padding": _SAME}
    amounts = ((0, 0), *((first, max(last, 0)) for first, last in zip(op.padding, after, strict=True)), (0, 0))
    if np.any(amounts):
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
        x = _step(b, Pad(amounts=amounts, value=fill), x, f"{op.name}.padded", shape)
    cuts = [-last if last <= -step else 0 for last, step in zip(after, op.stride, strict=True)]
    if any(cuts):
        shape = (x.shape[0], x.shape[1] - cuts[0], x.shape[2] - cuts[1], x.shape[3])
        x = _step(b, ops.Strided(order=IN_ORDER, starts=(0,) * 4, steps=(1,) * 4), x, f"{op.name}.cut", shape)
    return b[x], options | {"padding": _VALID}


def _step(b: Builder, op: ops.Op, x: Tensor, name: str, shape: Shape) -> Tensor:
    y = Tensor(name, shape, x.type)
    _write(replace(op, name=name, inputs=(x,), outputs=(y,)), b)
    return y


@_write.register
def _conv(op: ops.Conv, b: Builder) -> None:
    x, bias, scales, weights = op.inputs[0], bias_of(op), arithmetic.weight_scales(op), op.weight.data
    assert weights is not None
    long = getattr(op.epilogue, "rounding", "") == "half_up"
    if op.weight.dtype is DType.I16 or x.dtype is not op.output.dtype:
        raise inexpressible(op)

    def operands(weights: np.ndarray, scales: np.ndarray, axis: int = 0) -> list[int]:
        return [
            b.constant(f"{op.name}.weight", weights, scales, axis),
            b.constant(f"{op.name}.bias", bias.astype(np.int64 if long else np.int32), scales * nominal_scale(x.type)),
        ]

    if not same_integers(op, arithmetic.conv(op, bias, clamp_in(op), long=long)):  # so an imported FULLY_CONNECTED
        _need(op, arithmetic.conv(op, bias, clamp_in(op), long=long, float_product=True))
        if op.kernel + op.stride != (1,) * 4 or op.groups > 1:
            raise inexpressible(op)
        inputs = [b[x], *operands(weights[:, 0, 0], scales[:1])]
        _finish(b, op, "FULLY_CONNECTED", inputs, "FullyConnected", keepNumDims=True)
        return
    framed, options = _framed(b, op, x.type.zero_point)
    options |= {"dilationHFactor": op.dilation[0], "dilationWFactor": op.dilation[1]}
    if op.groups == x.shape[3] > 1:
        inputs = [framed, *operands(weights.transpose(3, 1, 2, 0), scales, 3)]
        options["depthMultiplier"] = len(weights) // op.groups
        _finish(b, op, "DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", **options)
    else:
        _finish(b, op, "CONV_2D", [framed, *operands(weights, scales)], "Conv2D", **options)


@_write.register
def _pool(op: ops.Pool, b: Builder) -> None:
    framed, options = _framed(b, op, op.output.type.qmin)
    options |= {"filterHeight": op.kernel[0], "filterWidth": op.kernel[1]}
    _finish(b, op, "MAX_POOL_2D" if op.mode == "max" else "AVERAGE_POOL_2D", [framed], "Pool2D", **options)


@_write.register
def _resize(op: Resize, b: Builder) -> None:
    kind, table = ("BILINEAR", "Bilinear") if op.bilinear else ("NEAREST_NEIGHBOR", "NearestNeighbor")
    inputs = [b[op.inputs[0]], b.integers(f"{op.name}.size", op.output.shape[1:3])]
    aligned, half = op.sampling
    b.operator(f"RESIZE_{kind}", inputs, op.output, f"Resize{table}", alignCorners=aligned, halfPixelCenters=half)


# Arithmetic


@_write.register(ops.WeightedSum)
@_write.register(ops.StagedSum)
def _sum(op: ops.WeightedSum | ops.StagedSum, b: Builder) -> None:
    inputs, clamp = [b[x] for x in op.inputs], clamp_in(op)
    if len(inputs) == 2:
        table = "Sub" if is_difference(op) else "Add"
        _finish(b, op, table.upper(), inputs, table, potScaleInt16=False)
        return
    assert isinstance(op, ops.WeightedSum)
    _need(op, arithmetic.requantise(op, clamp))
    if op.inputs[0].type == op.output.type:
        _write_clamp(b, op.inputs[0], op.output, clamp)
    else:
        _finish(b, op, "QUANTIZE", inputs)


@_write.register
def _mul(op: ops.Mul, b: Builder) -> None:
    _need(op, arithmetic.mul(op, clamp_in(op)))
    _finish(b, op, "MUL", [b[x] for x in op.inputs], "Mul")


@_write.register
def _matmul(op: ops.MatMul, b: Builder) -> None:
    _need(op, arithmetic.matmul(op, clamp_in(op)))
    _finish(b, op, "BATCH_MATMUL", [b[x] for x in op.inputs], "BatchMatMul", adjY=op.transposed)


@_write.register
def _extremum(op: ops.Pairwise, b: Builder) -> None:
    b.operator(f"{op.function.upper()}IMUM", [b[x] for x in op.inputs], op.output, "MaximumMinimum")


@_write.register
def _reduce(op: ops.Reduce, b: Builder) -> None:
    x, y = op.inputs[0], op.output
    if op.mode == "argmax":
        found = replace(y, name=f"{y.name}.found", shape=tuple(np.delete(y.shape, op.axes).tolist()))
        inputs = [b[x], b.integers(f"{op.name}.axis", op.axes[0])]
        b.operator("ARG_MAX", inputs, found, "ArgMax", outputType=b.schema.TensorType.INT32)
        _write(ops.Reshape(inputs=(found,), outputs=(y,)), b)
        return
    kind = "REDUCE_MIN" if op.mode == "min" else "MEAN"
    if op.mode == "sum" and not same_integers(op, arithmetic.mean(op, clamp_in(op))):
        _need(op, arithmetic.rescaled(op, ratio(x.type, y.type), clamp_in(op)))
        kind = "SUM"
    _finish(b, op, kind, [b[x], b.integers(f"{op.name}.axes", op.axes)], "Reducer", keepDims=True)


# Activations


@_write.register
def _softmax(op: ops.TfliteSoftmax, b: Builder) -> None:
    b.operator("SOFTMAX", [b[op.inputs[0]]], op.output, "Softmax", beta=op.beta)


@_write.register
def _logistic(op: ops.Logistic, b: Builder) -> None:
    b.operator("LOGISTIC" if op.function == "sigmoid" else "TANH", [b[op.inputs[0]]], op.output)


@_write.register
def _lookup(op: ops.Lookup, b: Builder) -> None:
    """A table is written as the operator that gives the very same values."""
    x, y = op.inputs[0], op.output

    def gives(table: Callable[..., np.ndarray], *args: float) -> bool:
        return x.dtype is y.dtype is DType.U8 and np.array_equal(op.table, table(x.type, y.type, *args))

    if y.type == fixed_output("sigmoid", DType.U8) and gives(activations.sigmoid_table):
        b.operator("LOGISTIC", [b[x]], y)
    elif y.type == fixed_output("tanh", DType.U8) and gives(activations.tanh_table):
        b.operator("TANH", [b[x]], y)
    elif activations.has_hard_swish(x.type, y.type) and gives(activations.hard_swish_table):
        b.operator("HARD_SWISH", [b[x]], y, "HardSwish")
    elif gives(activations.silu_table):
        gate = Tensor(f"{y.name}.gate", x.shape, fixed_output("sigmoid", DType.U8))
        b.operator("LOGISTIC", [b[x]], gate)
        b.operator("MUL", [b[x], b[gate]], y, "Mul")
    elif x.dtype is DType.U8 and gives(activations.leaky_relu_table, alpha := _slope(op)):
        b.operator("LEAKY_RELU", [b[x]], y, "LeakyRelu", alpha=alpha)
    else:
        where = f"{op.name} ({op.source})" if op.source else op.name
        raise TpuError(
            f"{where}: TFLite has no table operator, and this activation is none that it has. Write TOSA instead, with "
            "to_tosa (--tosa), or use ReLU, ReLU6, LeakyReLU, Sigmoid, Tanh, Hardsigmoid, Hardswish or SiLU."
        )


def _slope(op: ops.Lookup) -> float:
    """The middle of the slopes of a leaky ReLU whose table has the same sum. Each entry falls as the slope grows."""
    x, y, total = op.inputs[0].type, op.output.type, int(op.table.sum())

    def first_below(limit: int) -> float:
        low, high = 0.0, activations.MAX_SLOPE
        for _ in range(48):
            middle = (low + high) / 2
            is_below = activations.leaky_relu_table(x, y, middle).sum() < limit
            low, high = (low, middle) if is_below else (middle, high)
        return high

    return (first_below(total + 1) + first_below(total)) / 2


# Movement


@_write.register
def _reshape(op: ops.Reshape, b: Builder) -> None:
    y = op.output
    b.operator("RESHAPE", [b[op.inputs[0]], b.integers(f"{y.name}.shape", y.shape)], y, "Reshape", newShape=y.shape)


@_write.register
def _strided(op: ops.Strided, b: Builder) -> None:
    x, y = b[op.inputs[0]], op.output
    if op.order != IN_ORDER:
        b.operator("TRANSPOSE", [x, b.integers(f"{y.name}.order", op.order)], y, "Transpose")
        return
    ends = [start + step * (count - 1) + 1 for start, step, count in zip(op.starts, op.steps, y.shape, strict=True)]
    bounds = {"starts": op.starts, "ends": ends, "steps": op.steps}
    b.operator("STRIDED_SLICE", [x, *(b.integers(f"{y.name}.{k}", v) for k, v in bounds.items())], y, "StridedSlice")


@_write.register
def _concat(op: ops.Concat, b: Builder) -> None:
    b.operator("CONCATENATION", [b[x] for x in op.inputs], op.output, "Concatenation", axis=op.axis)


@_write.register
def _pad(op: Pad, b: Builder) -> None:
    y = op.output
    inputs = [b[op.inputs[0]], b.integers(f"{y.name}.amounts", op.amounts)]
    if op.value == y.type.zero_point:
        b.operator("PAD", inputs, y, "Pad")
    else:
        b.operator("PADV2", [*inputs, b[Tensor(f"{y.name}.fill", (1,), y.type, np.array([op.value]))]], y, "PadV2")
