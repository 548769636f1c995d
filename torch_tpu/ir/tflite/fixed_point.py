"""The fixed-point routines that TFLite's integer operators are defined by, on arrays of i64.

A fraction has 31 fraction bits unless its function says otherwise, so ONE is just under 1.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from torch_tpu.ir.ops.tflite import NEWTON_START

Array = np.ndarray
ONE = 2**31 - 1


def round_away(real: ArrayLike) -> Array:
    real = np.asarray(real, np.float64)
    return np.copysign(np.floor(np.abs(real) + 0.5), real)


def split_ratio(ratio: ArrayLike) -> tuple[Array, Array]:
    """The multiplier and rshift that TFLite gives a ratio. One under about 2^−32 becomes 0."""
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    multiplier = round_away(np.ldexp(fraction, 31)).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, rshift = multiplier >> carried, 31 - exponent.astype(np.int64) - carried
    return np.where(rshift > 62, 0, multiplier), np.where(rshift > 62, 31, rshift)


def shortened(multiplier: Array) -> Array:
    """The upper half of a multiplier, which is all that TFLite uses beside 16-bit values and 64-bit sums."""
    return np.minimum(multiplier + 2**15 >> 16, 2**15 - 1)


def high_product(a: ArrayLike, b: ArrayLike, bits: int = 31) -> Array:
    """a × b / 2^bits, rounded half up."""
    return np.multiply(a, b, dtype=np.int64) + (1 << bits >> 1) >> bits


def shift_away(x: Array, bits: int) -> Array:
    """x / 2^bits, rounded half away from zero."""
    return np.sign(x) * (np.abs(x) + (1 << bits >> 1) >> bits)


def rescale(x: Array, ratio: float) -> Array:
    """x × ratio as TFLite has it: the rounding `double`."""
    multiplier, rshift = map(int, split_ratio(ratio))
    first = min(max(rshift, 0), 31)
    return shift_away(high_product(x, multiplier, first), max(rshift - 31, 0))


def exp_of_negative(x: Array, integer_bits: int) -> Array:
    """e^x for x ≤ 0 with 31 − integer_bits fraction bits: a series over the last quarter, times a factor a bit."""
    quarter = 1 << 29 - integer_bits
    part = (x & quarter - 1) - quarter
    t = (part << integer_bits) + 2**28  # about −1/8
    square = high_product(t, t)
    higher = shift_away(high_product(square, square), 2) + high_product(square, t)
    series = t + shift_away(high_product(higher, _fraction(1 / 3)) + square, 1)
    centre = _fraction(math.exp(-1 / 8))
    result = centre + high_product(centre, series)
    for bit in range(integer_bits + 2):
        factor = _fraction(math.exp(-(2.0 ** (bit - 2))))
        result = np.where((part - x) & quarter << bit, high_product(result, factor), result)
    return np.where(x == 0, ONE, result)


def one_over_one_plus(x: Array) -> Array:
    return np.minimum(_two_over_one_plus(x) << 1, ONE)


def sigmoid(x: Array) -> Array:
    """Of x with 27 fraction bits."""
    positive = one_over_one_plus(exp_of_negative(-np.abs(x), 4))
    return np.select([x > 0, x < 0], [positive, ONE - positive], 2**30)


def tanh(x: Array) -> Array:
    """Of x with 27 fraction bits."""
    return np.sign(x) * np.minimum(_two_over_one_plus(exp_of_negative(-np.abs(x), 5)) - 2**29 << 2, ONE)


def _two_over_one_plus(x: Array) -> Array:
    """With 29 fraction bits, by three of Newton's steps."""
    half = x + 2**31 >> 1
    guess = NEWTON_START[0] + high_product(half, NEWTON_START[1])
    for _ in range(3):
        guess = guess + (high_product(guess, 2**29 - high_product(half, guess)) << 2)
    return guess


def _fraction(real: float) -> int:
    return round(real * 2**31)
