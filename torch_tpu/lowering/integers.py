"""Exact integer arithmetic. Each result's type is an interval that provably holds it, in 32 bits or else in 64."""

import itertools
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import BOOL, DType, TensorType
from torch_tpu.lowering.builder import (
    MOST_INTEGER,
    Builder,
    Known,
    Operand,
    Unsupported,
    Value,
    exact_sum,
    integer_type,
)

Interval = tuple[int, int]
_I32 = DType.I32.limits


def interval(x: Operand) -> Interval:
    if isinstance(x, Value):
        return x.tensor.type.qmin, x.tensor.type.qmax
    data = np.asarray(x.data if isinstance(x, Known) else x)
    return int(data.min()), int(data.max())


def _products(a: Interval, b: Interval) -> Interval:
    ends = [x * y for x, y in itertools.product(a, b)]
    return min(ends), max(ends)


def weighted(b: Builder, *terms: tuple[Operand, int], offset: int = 0, within: Interval | None = None) -> Value:
    """Σ term × factor + offset, of one or two terms, clamped to `within`."""
    parts = [_products(interval(x), (factor, factor)) for x, factor in terms]
    low, high = (sum(ends) + offset for ends in zip(*parts, strict=True))
    integer_type(low, high)  # the sum must fit before the clamp too
    if within:
        low, high = (min(max(end, within[0]), within[1]) for end in (low, high))
    terms = tuple((x, factor) if abs(factor) < 2**31 else (_mul(b, x, factor), 1) for x, factor in terms)
    kind = integer_type(low, high)
    op = ops.WeightedSum(epilogue=exact_sum([factor for _, factor in terms], offset, kind))
    return b.emit(op, *b.broadcast(*(x for x, _ in terms)), kind=kind)


def _mul(b: Builder, x: Operand, y: Operand) -> Value:
    kind = integer_type(*_products(interval(x), interval(y)))
    return b.emit(ops.Mul(epilogue=exact_sum([1], 0, kind)), *b.broadcast(x, y), kind=kind)


def product(b: Builder, x: Operand, y: Operand) -> Value:
    for tensor, number in ((x, y), (y, x)):
        if not isinstance(number, Value | Known):
            return weighted(b, (tensor, int(number)))
    return _mul(b, x, y)


def compare(b: Builder, function: str, x: Operand, y: Operand) -> Value:
    return b.emit(ops.Pairwise(function=function), *b.broadcast(x, y), kind=BOOL)


def in_storage(b: Builder, x: Value, kind: TensorType) -> Value:
    """The same integers, stored as `kind` stores them. Those outside its range saturate."""
    if x.tensor.dtype is kind.dtype:
        return x
    return b.emit(ops.WeightedSum(epilogue=exact_sum([1], 0, kind)), x, kind=kind)


def as_index(b: Builder, x: Operand) -> Value:
    """In 32 bits. What does not fit is outside any table, and stays so."""
    low, high = (min(max(end, _I32[0]), _I32[1]) for end in interval(x))
    return in_storage(b, b.value(x), integer_type(low, high))


def alike(b: Builder, values: list[Value]) -> tuple[list[Value], TensorType]:
    """Floats as they are, or integers in one storage; and a type that holds them all."""
    kinds = [x.tensor.type for x in values]
    if kinds[0].dtype.is_float or all(kind == BOOL for kind in kinds):
        return values, kinds[0]
    kind = integer_type(min(k.qmin for k in kinds), max(k.qmax for k in kinds))
    return [in_storage(b, x, kind) for x in values], kind


def extreme(b: Builder, function: str, x: Operand, y: Operand) -> Value:
    """The "max" or "min" of two integers."""
    for tensor, number in ((x, y), (y, x)):
        if isinstance(number, int) and not isinstance(number, bool):
            limits = (number, MOST_INTEGER) if function == "max" else (-MOST_INTEGER, number)
            return weighted(b, (tensor, 1), within=limits)
    values, kind = alike(b, b.broadcast(x, y))
    low, high = map(max if function == "max" else min, interval(x), interval(y))
    return b.emit(
        ops.Pairwise(function=function), *values, kind=kind if kind == BOOL else replace(kind, qmin=low, qmax=high)
    )


def choose(b: Builder, condition: Operand, x: Operand, y: Operand) -> Value:
    chosen, *values = b.broadcast(condition, x, y)
    values, kind = alike(b, values)
    return b.emit(ops.Select(), chosen, *values, kind=kind)


def magnitude(b: Builder, x: Value) -> Value:
    low, high = interval(x)
    return weighted(b, (extreme(b, "max", x, weighted(b, (x, -1))), 1), within=(0, max(high, -low)))


def quotient(b: Builder, x: Operand, y: Operand, floor: bool) -> Value:
    """x / y, rounded down or else towards zero."""
    if not isinstance(y, Value) and not np.all(y.data if isinstance(y, Known) else y):
        raise Unsupported("divides integers by zero")
    (low, high), (least, most) = interval(x), interval(y)
    size = max(-low, high)
    ends = (min(low // least, 0), max(high // least, 0)) if least > 0 else (-size, size)
    kind = integer_type(*ends)
    short = b.emit(ops.Div(epilogue=exact_sum([1], 0, kind)), *b.broadcast(x, y), kind=kind)
    if not floor or min(low, least) >= 0:
        return short
    rest = _rest(b, x, y, short, (-max(-least, most), max(-least, most)))
    overshot = compare(b, "lt", rest if least >= 0 else product(b, rest, sign(b, y)), 0)
    return weighted(b, (short, 1), (overshot, -1), within=ends)


def sign(b: Builder, x: Operand) -> Value:
    return weighted(b, (x, 1), within=(-1, 1))


def remainder(b: Builder, x: Operand, y: Operand, floor: bool) -> Value:
    """What `quotient` leaves: it has the sign of y if `floor`, and else that of x."""
    least, most = interval(y)
    size = max(-least, most, 1) - 1
    low, high = interval(y if floor else x)
    return _rest(b, x, y, quotient(b, x, y, floor), (-size * (low < 0), size * (high > 0)))


def _rest(b: Builder, x: Operand, y: Operand, times: Value, within: Interval) -> Value:
    taken = (product(b, times, y), -1) if isinstance(y, Value | Known) else (times, -int(y))
    return weighted(b, (x, 1), taken, within=within)


def wrapped(b: Builder, x: Value, within: Interval) -> Value:
    """As a narrower integer type would hold it."""
    low, high = within
    return weighted(b, (remainder(b, weighted(b, (x, 1), offset=-low), high - low + 1, floor=True), 1), offset=low)
