"""Seeded graphs that reach the corners of the C kernels: every layout, rounding and kind of sum."""

import dataclasses

import numpy as np

from tests.graph_maker import I16, U8, GraphMaker
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS, Requant
from torch_tpu.ir.tensors import BOOL, F32, INDEX, DType, TensorType
from torch_tpu.ir.tflite import activations, arithmetic, grids

SHIFTED = dataclasses.replace(I16, zero_point=-900)
NARROW = TensorType(DType.U8, 0.1, 128, 120, 135)


def windows(seed, count=8):
    """Convolutions and pools of shapes that the tuned loops take, and of shapes that just miss them."""
    maker, outputs = GraphMaker(seed), []
    for number in range(seed, seed + count):
        channels = maker.pick(1, 3, 8, 12, 16, 19, 32, 40, 72)
        x = maker.input((1, maker.int(1, 5), maker.int(1, 11), channels), maker.pick(U8, U8, U8, I16, SHIFTED, NARROW))
        kernel = maker.pick((1, 1), (3, 3), (3, 3), (2, 4))
        window = {"stride": maker.pick(1, 1, 2), "dilation": maker.pick(1, 1, 1, 2), "padding": maker.pick(0, 1, 1, 2)}
        layer = {"weight": maker.pick(DType.I8, DType.I8, DType.I4, DType.I4, DType.I16), "relu": maker.chance(0.4)}
        layer["kind"] = maker.pick(U8, dataclasses.replace(U8, zero_point=0), I16, F32)
        if number % 4 == 0:
            outputs.append(maker.pool(x, maker.pick("max", "sum"), kernel, **window))
        elif number % 4 == 1:
            outputs.append(maker.conv(x, channels, kernel, groups=channels, **window, **layer))
        else:
            groups = maker.pick(1, 1, 2 - channels % 2)
            outputs.append(maker.conv(x, groups * maker.pick(1, 6, 16, 35), kernel, groups=groups, **window, **layer))
    return maker.finish(outputs)


def linears():
    """One pixel, with depths below a step and above a stage."""
    maker = GraphMaker()
    sizes = ((8, 32, DType.I8), (3, 3, DType.I4), (640, 70, DType.I8), (333, 5, DType.I4))
    return maker.finish([maker.conv(maker.input((1, a)), b, weight=weight, relu=True) for a, b, weight in sizes])


def long_sums():
    """Sums that pass 32 bits, with every weight and input at the end of its range."""
    maker, outputs = GraphMaker(), []
    for weight, groups, kernel in ((DType.I8, 1, 20), (DType.I4, 1, 20), (DType.I16, 1, 1), (DType.I8, 32, 600)):
        x = maker.input((kernel + 1, 32), dataclasses.replace(I16, qmax=-32000, zero_point=0))
        outputs.append(maker.conv(x, 32, (kernel,), padding=(0,), groups=groups, weight=weight, kind=F32))
        maker.ops[-1].weight.data[:] = maker.ops[-1].weight.type.qmin
    return maker.finish(outputs)


def roundings():
    """Small multipliers, with which many totals are ties, and shifts on both sides of 32."""
    maker, outputs = GraphMaker(), []
    x, y = (maker.input((60, 6), dataclasses.replace(I16, qmin=-40, qmax=40)) for _ in range(2))
    for rounding in ROUNDINGS:
        for factors, rshifts in (
            ([[1, 3, -1, 2**30, -5, 2**29]], [1, 2, 3, 32, 1, 31]),
            ([[2**30 - 1], [2**29]], [32]),
            ([[2**30, -(2**29), 2**30 - 1, 2**29 + 1, 3 * 2**28, 2**27]], [32, 33, 32, 34, 32, 33]),
            ([[3]], [0]),
        ):
            end = Requant(np.int32(factors), np.zeros(len(rshifts), np.int64), np.int32(rshifts), rounding, (100, 150))
            outputs.append(maker.emit(ops.WeightedSum, (x, y)[: len(factors)], maker.tensor(x.shape, U8), epilogue=end))
    return maker.finish(outputs)


def tflite_ops():
    maker, outputs = GraphMaker(), []
    for dtype, zero_point in ((DType.U8, 7), (DType.I16, 0)):
        a, b = (maker.input((9, 40), grids.grid(dtype, scale, zero_point)) for scale in (0.031, 0.0173))
        y = maker.tensor(a.shape, grids.grid(dtype, 0.04, zero_point))
        sum_of = ops.Mul(name="add", inputs=(a, b), outputs=(y,))
        maker.ops.append(arithmetic.staged_sum(sum_of, dtype is DType.I16, (y.type.qmin, y.type.qmax)))
        outputs.append(y)
    for width, scale in ((12, 0.2), (300, 0.01)):
        x = maker.input((9, width), grids.grid(DType.U8, scale))
        outputs.append(maker.tensor(x.shape, grids.fixed_output("softmax", DType.U8)))
        maker.ops.append(activations.softmax(x, outputs[-1], 1.0))
    for function in ("sigmoid", "tanh"):
        x = maker.input((500,), grids.grid(DType.I16, 0.0004))
        outputs.append(maker.tensor(x.shape, grids.fixed_output(function, DType.I16)))
        maker.ops.append(activations.logistic(function, x, outputs[-1]))
    return maker.finish(outputs)


def integers():
    """Sorts, 64-bit tensors, and floats that are only moved."""
    maker, outputs = GraphMaker(), []
    for kind, kept, descending in ((NARROW, 30, False), (INDEX, 4, True), (BOOL, 1, True)):
        x = maker.input((3, 30), kind)
        outputs.append(maker.emit(ops.Sort, (x,), maker.tensor((3, kept), INDEX), descending=descending))
    a, b = (maker.input((4, 9), TensorType(DType.I32, 1.0, 0, -(2**20), 2**20)) for _ in range(2))
    whole = TensorType(DType.I64, 1.0, 0, -(2**41), 2**41)
    unchanged = Requant(np.int32([[1]]), np.int64([0]), np.int32([0]), "half_up", (whole.qmin, whole.qmax))
    product = maker.emit(ops.Mul, (a, b), maker.tensor(a.shape, whole), epilogue=unchanged)
    quotient = maker.emit(ops.Div, (product, b), maker.tensor(a.shape, whole), epilogue=unchanged)
    outputs += [quotient, maker.pairwise("lt", product, quotient)]
    outputs += [maker.pairwise("eq", product, maker.reduce(product, "max", (axis,))) for axis in (0, 1)]
    real = maker.conv(maker.input((4, 9)), 5, kind=F32)
    return maker.finish([*outputs, maker.resample(real, 0, 7, 1, weighted=False)])
