"""Ops that reach lowering only on integers: on floats they are part of a formula, or of an epilogue."""

from torch_tpu.fx_ir.graph import aten
from torch_tpu.lowering import integers
from torch_tpu.lowering.builder import MOST_INTEGER, Builder, Operand, Unsupported, Value
from torch_tpu.lowering.rules.registry import rule


@rule(aten.floor_divide)
def floor_divide(b: Builder, x: Operand, *, other: Operand) -> Value:
    """Exact on integers, where a computed divisor of 0 counts as 1."""
    return integers.quotient(b, x, other, floor=True)


@rule(aten.remainder)
def remainder(b: Builder, x: Operand, *, other: Operand) -> Value:
    """Exact on integers, where a computed divisor of 0 counts as 1."""
    return integers.remainder(b, x, other, floor=True)


@rule(aten.fmod)
def fmod(b: Builder, x: Operand, *, other: Operand) -> Value:
    """Exact on integers, where a computed divisor of 0 counts as 1."""
    return integers.remainder(b, x, other, floor=False)


@rule(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.relu)
def clamp(b: Builder, x: Value, **bounds: float | None) -> Value:
    """Exact."""
    if b.is_float:
        raise Unsupported("to NaN is not supported")
    low, high = (bounds or {"min": 0}).get("min"), bounds.get("max")
    most = MOST_INTEGER if high is None else int(high)
    return integers.weighted(b, (x, 1), within=(-MOST_INTEGER if low is None else min(int(low), most), most))


@rule(aten.neg)
def neg(b: Builder, x: Value) -> Value:
    """Exact."""
    return integers.weighted(b, (x, -1))


@rule(aten.abs)
def abs_(b: Builder, x: Value) -> Value:
    """Exact."""
    return integers.magnitude(b, x)


@rule(aten.pow)
def power(b: Builder, x: Operand, *, exponent: Operand) -> Value:
    """To a constant power, as far as 61 bits reach."""
    if b.is_float:
        raise Unsupported("of two tensors is not supported")
    if not isinstance(exponent, int) or not 0 < exponent < 62:
        raise Unsupported("of integers needs one number from 1 to 61 as its exponent")
    result = b.value(x)
    for _ in range(exponent - 1):
        result = integers.product(b, result, x)
    return result
