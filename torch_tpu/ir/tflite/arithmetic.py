"""TFLite's arithmetic operators. Each function derives the integers of a typed op from its scales.

TFLite forms some ratios in float32 and others in double, and the last bits of a multiplier depend on which.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.ops.tflite import StagedSum
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.ir.tflite.fixed_point import high_product, rescale, shortened, split_ratio
from torch_tpu.ir.tflite.grids import Clamp, nominal_scale, ratio

AnyOp = TypeVar("AnyOp", bound=ops.Op)
ADD_HEADROOM = {DType.U8: 20, DType.I16: 15}  # bits by which an add shifts its inputs left


def ending(multiplier: ArrayLike, offset: ArrayLike, rshift: ArrayLike, rounding: str, clamp: Clamp) -> Requant:
    """`multiplier` has a row for each term."""
    rows = np.atleast_2d(np.asarray(multiplier, np.int32))
    offset, rshift = (np.broadcast_to(vector, rows.shape[1:]) for vector in (offset, rshift))
    return Requant(rows, offset.astype(np.int64), rshift.astype(np.int32), rounding, clamp)


def rescaled(op: AnyOp, factor: ArrayLike, clamp: Clamp, bias: ArrayLike = 0, long: bool = False) -> AnyOp:
    """The op with the epilogue (term + bias) × factor. TFLite rounds a `long` sum, of 64 bits, only once."""
    multiplier, rshift = split_ratio(factor)
    if long:
        multiplier, rshift = shortened(multiplier), rshift - 16
    multiplier, offset = np.broadcast_arrays(multiplier, multiplier * np.asarray(bias, np.int64))
    return replace(op, epilogue=ending(multiplier, offset, rshift, "half_up" if long else "double", clamp))


def weight_scales(op: ops.Conv) -> np.ndarray:
    """A file's scale for each output's weights, which also says what the nominal scales on both sides leave out."""
    x, out = op.inputs[0].type, op.output.type
    scales = np.broadcast_to(op.weight.type.scale, op.output.shape[-1])
    scales = scales / float(nominal_scale(x)) if x.per_channel else scales
    return (scales * (float(nominal_scale(out)) / np.asarray(out.scale)) if out.per_channel else scales).astype("f4")


def conv(op: ops.Conv, bias: ArrayLike, clamp: Clamp, *, long: bool, float_product: bool = False) -> ops.Conv:
    """`bias` counts steps of the accumulator. FULLY_CONNECTED with one scale takes a `float_product`, in 32 bits."""
    scales: np.ndarray = weight_scales(op).astype(np.float32 if float_product else np.float64)
    product = (scales * nominal_scale(op.inputs[0].type)).astype(np.float64)
    return rescaled(op, product / float(nominal_scale(op.output.type)), clamp, bias, long)


def mul(op: ops.Mul, clamp: Clamp) -> ops.Mul:
    a, b, out = (float(nominal_scale(x.type)) for x in (*op.inputs, op.output))
    return rescaled(op, a * b / out, clamp)


def matmul(op: ops.MatMul, clamp: Clamp) -> ops.MatMul:
    a, b, out = (nominal_scale(x.type) for x in (*op.inputs, op.output))
    return rescaled(op, float(a * b) / float(out), clamp, long=op.output.dtype is DType.I16)


def requantise(op: ops.WeightedSum, clamp: Clamp) -> ops.WeightedSum:
    return rescaled(op, ratio(op.inputs[0].type, op.output.type), clamp)


def mean(op: ops.Reduce, clamp: Clamp) -> ops.Reduce:
    """TFLite divides the multiplier itself by the count, keeping what bits it can."""
    multiplier, rshift = map(int, split_ratio(ratio(op.inputs[0].type, op.output.type)))
    extra = min(op.depth.bit_length() - 1, 62 - rshift)
    return replace(op, epilogue=ending((multiplier << extra) // op.depth, 0, rshift + extra, "double", clamp))


def staged_sum(op: ops.Op, subtract: bool, clamp: Clamp) -> StagedSum:
    """The sum or difference of the op's inputs, in TFLite's three stages."""
    a, b = (x.type for x in op.inputs)
    *stages, last = _add_ratios(a, b, op.output.type)
    factors, rshifts = split_ratio(stages)
    staged = StagedSum(
        name=op.name,
        source=op.source,
        inputs=op.inputs,
        outputs=op.outputs,
        factors=tuple(factors.tolist()),
        shifts=tuple(rshifts.tolist()),
        lshift=ADD_HEADROOM[a.dtype],
        subtract=subtract,
    )
    return rescaled(staged, last, clamp)


def add(op: ops.Op, subtract: bool, clamp: Clamp) -> ops.WeightedSum | StagedSum:
    """The same, with one rounding if that gives the same for every pair of inputs, as it nearly always does."""
    a, b = (x.type for x in op.inputs)
    single = _single_rounding(a, b, op.output.type, subtract) if a.dtype is DType.U8 else None
    if single is None:
        return staged_sum(op, subtract, clamp)
    first, second, offset, rshift = single
    end = ending([[first], [second]], offset, rshift, "half_up", clamp)
    return ops.WeightedSum(name=op.name, source=op.source, inputs=op.inputs, outputs=op.outputs, epilogue=end)


def _add_ratios(a: TensorType, b: TensorType, out: TensorType) -> tuple[float, float, float]:
    common = 2 * max(float(nominal_scale(a)), float(nominal_scale(b)))
    last = common / (2 ** ADD_HEADROOM[a.dtype] * float(nominal_scale(out)))
    return float(nominal_scale(a)) / common, float(nominal_scale(b)) / common, last


@lru_cache(maxsize=1024)
def _single_rounding(a: TensorType, b: TensorType, out: TensorType, subtract: bool) -> tuple[int, ...] | None:
    """Two multipliers, an offset and an rshift that give TFLite's sum of all 65,536 pairs of bytes, if any do."""
    sign, (first, second, last) = -1 if subtract else 1, _add_ratios(a, b, out)
    x, y = np.arange(256)[:, None] - a.zero_point, np.arange(256) - b.zero_point
    headroom = ADD_HEADROOM[DType.U8]
    wanted = rescale(rescale(x << headroom, first) + sign * rescale(y << headroom, second), last)
    rshift = 30 - math.frexp(max(ratio(a, out), ratio(b, out)))[1]
    if not 1 <= rshift <= 48:
        return None
    m, n = round(math.ldexp(ratio(a, out), rshift)), sign * round(math.ldexp(ratio(b, out), rshift))
    total, low, high = x * m + y * n, -out.zero_point, 255 - out.zero_point
    wanted = wanted.clip(low, high)
    least = (wanted << rshift) - total - (1 << rshift >> 1)  # the least offset that reaches each wanted value
    offset = int(
        np.clip(0, least[wanted > low].max(initial=-(2**60)), least[wanted < high].min(initial=2**60) - 1 + 2**rshift)
    )
    fits = np.array_equal(high_product(total + offset, 1, rshift).clip(low, high), wanted)
    return (m, n, offset, rshift) if fits else None
