"""Rescaling, and TFLite's softmax and 16-bit sigmoid spelt in TOSA's 32-bit operators."""

from typing import Any

import numpy as np

from torch_tpu.exporters.tosa.builder import INT8, INT16, INT32, INT48, PROPAGATE, SINGLE_ROUND, Builder, Value
from torch_tpu.ir import ops
from torch_tpu.ir.ops.tflite import NEWTON_START, SIGMOID_KNOTS, SUM_INTEGER_BITS

UNIT = 2**30  # the multiplier that with an rshift of 30 changes nothing
TABLE_BITS = 7  # fraction bits of a 16-bit table's index, and of its result


def rescale(
    b: Builder,
    x: Value,
    dtype: int,
    multiplier: Any = UNIT,
    rshift: Any = 30,
    rounding: int = SINGLE_ROUND,
    zero_points: tuple[int, int] = (0, 0),
    name: str = "",
) -> Value:
    """(x − zero point) × multiplier / 2^rshift + zero point, saturating. A 48-bit sum takes a 16-bit multiplier."""
    is_long = x.dtype == INT48
    factors = b.constant(multiplier, INT16 if is_long else INT32, "multiplier"), b.constant(rshift, INT8, "rshift")
    zeros = (b.constant(zero, kind, "zero") for zero, kind in zip(zero_points, (x.dtype, dtype), strict=True))
    attribute = not is_long, rounding, np.size(multiplier) > 1, False, False
    return b.op("RESCALE", [x, *factors, *zeros], *attribute, dtype=dtype, name=name)


def binary(b: Builder, kind: str, x: Value | int, y: Value | int, *attribute: Any, name: str = "") -> Value:
    """An operator of two operands that broadcast. MUL's attribute is its rshift, which rounds half up."""
    like = x if isinstance(x, Value) else y
    assert isinstance(like, Value)
    operands = [
        z if isinstance(z, Value) else b.constant(np.full([1] * len(like.shape), z), like.dtype) for z in (x, y)
    ]
    shape = np.broadcast_shapes(*(z.shape for z in operands))
    if kind == "MUL":
        return b.op(kind, [*operands, b.constant(attribute or 0, INT8, "rshift")], shape=shape, name=name)
    return b.op(kind, operands, *[PROPAGATE] * kind.endswith("IMUM"), *attribute, shape=shape, name=name)


def shifted_right(b: Builder, x: Value, bits: Value | int, rounds: bool = False) -> Value:
    return binary(b, "ARITHMETIC_RIGHT_SHIFT", x, bits, rounds)


def shifted_left(b: Builder, x: Value, bits: Value | int) -> Value:
    return binary(b, "LOGICAL_LEFT_SHIFT", x, bits)


def _as_index(b: Builder, x: Value) -> Value:
    return rescale(b, x, INT16, UNIT, 30 - TABLE_BITS)


def _entry(b: Builder, index: Value, entries: np.ndarray) -> Value:
    """One of 256 entries of up to 15 bits, shifted left by TABLE_BITS."""
    return b.op("TABLE", [index, b.constant(np.pad(entries, (256, 1), "edge"), INT16, "table")], dtype=INT32)


def softmax(b: Builder, op: ops.TfliteSoftmax, x: Value) -> Value:
    row, axis = (*x.shape[:-1], 1), len(x.shape) - 1
    peak = b.op("REDUCE_MAX", [x], axis, PROPAGATE, shape=row)
    index = _as_index(b, binary(b, "SUB", rescale(b, peak, INT32), rescale(b, x, INT32)))
    table = op.exponentials  # in pieces of 7, 12 and 12 bits
    low, middle, high = (_entry(b, index, piece) for piece in (table & 127, table >> 7 & 4095, table >> 19))
    powers = binary(b, "ADD", binary(b, "ADD", shifted_right(b, low, TABLE_BITS), middle), shifted_left(b, high, 12))
    total = b.op("REDUCE_SUM", [shifted_right(b, powers, SUM_INTEGER_BITS, True)], axis, shape=row)
    zeros = b.op("CLZ", [total])
    half = shifted_left(b, total, binary(b, "SUB", zeros, 1))
    guess = binary(b, "ADD", binary(b, "MUL", half, NEWTON_START[1], 31), NEWTON_START[0])
    for _ in range(3):
        error = binary(b, "SUB", 2**29, binary(b, "MUL", half, guess, 31))
        guess = binary(b, "ADD", guess, binary(b, "MUL", binary(b, "MUL", guess, error, 31), 4))
    doubled = binary(b, "ADD", binary(b, "MINIMUM", guess, 2**30), binary(b, "MINIMUM", guess, 2**30 - 1))  # saturating
    shares = shifted_right(b, binary(b, "MUL", powers, doubled, 31), 4)  # as the whole shift may be over 31
    result = shifted_right(b, shares, binary(b, "SUB", 31, zeros), True)
    return rescale(b, result, INT8, zero_points=(0, -128), name=op.output.name)


def logistic(b: Builder, op: ops.Logistic, x: Value) -> Value:
    """Works out the distance from the function's middle, and gives it the argument's sign."""
    bits, is_sigmoid = op.fraction_bits, op.function == "sigmoid"
    argument = rescale(b, x, INT32, op.gain << 16, op.shift + 16)
    sign = binary(b, "MAXIMUM", binary(b, "MINIMUM", argument, 1), -1)
    size = binary(b, "MINIMUM", binary(b, "MUL", argument, sign), 255 << bits)
    knot = shifted_right(b, size, bits)
    index, rest = _as_index(b, knot), binary(b, "SUB", size, shifted_left(b, knot, bits))
    base = shifted_left(b, _entry(b, index, SIGMOID_KNOTS - 2**15), bits - TABLE_BITS)
    slope = shifted_right(b, _entry(b, index, np.diff(SIGMOID_KNOTS, append=SIGMOID_KNOTS[-1])), TABLE_BITS)
    distance = shifted_right(b, binary(b, "ADD", base, binary(b, "MUL", rest, slope)), 10 if is_sigmoid else 8, True)
    result = binary(b, "MUL", binary(b, "MINIMUM", distance, 2**14 - 1) if is_sigmoid else distance, sign)
    return rescale(b, binary(b, "ADD", result, 2**14) if is_sigmoid else result, INT16, name=op.output.name)
