"""TFLite's add, softmax and 16-bit sigmoid."""

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import Array, compute, shift_round
from torch_tpu.ir.ops.tflite import SIGMOID_KNOTS, SUM_INTEGER_BITS, Logistic, StagedSum, TfliteSoftmax
from torch_tpu.ir.tflite.fixed_point import high_product, one_over_one_plus


@compute.register
def _staged_sum(op: StagedSum, a: Array, b: Array) -> Array:
    stages = zip((a, b), op.factors, op.shifts, strict=True)
    a, b = (shift_round((x << op.lshift) * factor, np.array(shift), "double") for x, factor, shift in stages)
    return a - b if op.subtract else a + b


@compute.register
def _softmax(op: TfliteSoftmax, x: Array) -> Array:
    powers = op.exponentials.astype(np.int64)[x.max(-1, keepdims=True) - x]
    total = shift_round(powers, np.array(SUM_INTEGER_BITS), "half_up").sum(-1, keepdims=True)
    length = np.frexp(total)[1].astype(np.int64)  # in bits
    mantissa = total << np.maximum(32 - length, 0) >> np.maximum(length - 32, 0)
    shares = high_product(powers, one_over_one_plus(mantissa - 2**31))
    return np.minimum(shift_round(shares, length + SUM_INTEGER_BITS - 9, "half_up"), 255)


@compute.register
def _logistic(op: Logistic, x: Array) -> Array:
    argument, bits = shift_round(x.astype(np.int64) * op.gain, np.array(op.shift), "half_up"), op.fraction_bits
    knot, rest = np.divmod(np.abs(argument), 1 << bits)
    low, high = (SIGMOID_KNOTS[np.minimum(index, 255)].astype(np.int64) for index in (knot, knot + 1))
    value = (low << bits) + rest * (high - low)  # sigmoid(|argument|), with 16 + bits fraction bits
    if op.function == "tanh":
        return np.sign(argument) * (value - 2**23 + 2**7 >> 8)
    value = np.where(knot < 255, value, 2**25 - 2**10)
    return np.where(argument >= 0, value + 2**9, 2**25 - value + 2**9 - 1) >> 10
