"""Arithmetic, comparisons, logic and casts, all with broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.formula import integer_threshold
from torch_tpu.ir.tensors import BOOL
from torch_tpu.lowering import integers
from torch_tpu.lowering.builder import Builder, Known, Operand, Unsupported, Value
from torch_tpu.lowering.rules.registry import rule


def _floats(b: Builder, *operands: Operand) -> list[Value]:
    return b.broadcast(*map(b.floating, operands))


def _sum(b: Builder, x: Operand, y: Operand, factor: float) -> Value:
    if b.is_float:
        return b.emit(ops.WeightedSum(epilogue=affine(1.0, factor)), *_floats(b, x, y))
    return integers.weighted(b, (x, 1), (y, int(factor)))


@rule(aten.add)
def add(b: Builder, x: Operand, *, other: Operand, alpha: float) -> Value:
    """Floats and integers; any `alpha`."""
    return _sum(b, x, other, alpha)


@rule(aten.sub)
def sub(b: Builder, x: Operand, *, other: Operand, alpha: float) -> Value:
    """Floats and integers; any `alpha`."""
    return _sum(b, x, other, -alpha)


@rule(aten.rsub)
def rsub(b: Builder, x: Operand, *, other: Operand, alpha: float) -> Value:
    """Floats and integers; any `alpha`."""
    return _sum(b, other, x, -alpha)


@rule(aten.mul)
def mul(b: Builder, x: Operand, *, other: Operand) -> Value:
    """Floats, integers and booleans."""
    if not b.is_float:
        return integers.product(b, x, other)
    return b.emit(ops.Mul(epilogue=affine(1.0)), *_floats(b, x, other))


@rule(aten.div)
def div(b: Builder, x: Operand, *, other: Operand, rounding_mode: str | None = None) -> Value:
    """Any `rounding_mode`."""
    if rounding_mode:
        return integers.quotient(b, x, other, floor=rounding_mode == "floor")
    if isinstance(other, Known) and other.data.all():
        return mul(b, x, other=Known(1 / other.data.astype(np.float64)))
    return b.emit(ops.Div(epilogue=affine(1.0)), *_floats(b, x, other))


@rule(composites.Pointwise)
def pointwise(b: Builder, x: Value, *, steps: tuple[ops.Step, ...]) -> Value:
    """Any function of one tensor: a formula in float, and a lookup table in integers."""
    return b.emit(ops.Formula(steps=steps), x)


@rule(composites.prelu)
def prelu(b: Builder, x: Value, *, slope: Operand) -> Value:
    """One constant slope, or one for each channel."""
    if not isinstance(slope, Known):
        raise Unsupported("with a computed slope is not supported")
    x = b.last(x, 1) if slope.data.size > 1 else x
    positive = b.emit(ops.Pairwise(function="max"), *b.broadcast(x, 0.0))
    return b.emit(ops.WeightedSum(epilogue=affine(1 - slope.data, slope.data)), positive, x)


def _extremum(b: Builder, x: Operand, *, other: Operand, function: str) -> Value:
    """Floats, integers and booleans."""
    if not b.is_float:
        return integers.extreme(b, function, x, other)
    return b.emit(ops.Pairwise(function=function), *_floats(b, x, other))


def _compare(b: Builder, x: Operand, *, other: Operand, function: str, swap: bool = False) -> Value:
    """Floats, integers and booleans. An integer program compares floats at 16 bits."""
    sides = [other, x] if swap else [x, other]
    if any(isinstance(side, Value) and side.is_float for side in sides):
        sides = [b.floating(side) for side in sides]
    for index, side in enumerate(sides):
        data = side.data if isinstance(side, Known) else side
        partner = sides[1 - index]
        if isinstance(partner, Value) and not partner.is_float and np.asarray(data).dtype.kind == "f":
            sides[index] = Known(integer_threshold(np.asarray(data), function, index))
    return integers.compare(b, function, *sides)


def truth(b: Builder, x: Operand) -> Operand:
    if not isinstance(x, Value):
        return Known(np.asarray(x.data if isinstance(x, Known) else x) != 0)
    return x if x.tensor.type == BOOL else _compare(b, x, other=0, function="ne")


def _logic(b: Builder, x: Operand, *, other: Operand, function: str, bitwise: bool) -> Value:
    """Booleans; the logical forms take any tensor."""
    if bitwise and any(side.tensor.type != BOOL for side in b.broadcast(x, other)):
        raise Unsupported("on integers is not supported")
    return b.emit(ops.Pairwise(function=function), *b.broadcast(truth(b, x), truth(b, other)), kind=BOOL)


def _variant(function: Callable[..., Value], op: Any, /, **fixed: Any) -> None:
    def lower(b: Builder, x: Operand, *, other: Operand) -> Value:
        return function(b, x, other=other, **fixed)

    lower.__doc__ = function.__doc__
    rule(op)(lower)


_variant(_extremum, aten.maximum, function="max")
_variant(_extremum, aten.minimum, function="min")
for _name in ("eq", "ne", "lt", "le"):
    _variant(_compare, getattr(aten, _name), function=_name)
_variant(_compare, aten.gt, function="lt", swap=True)
_variant(_compare, aten.ge, function="le", swap=True)
for _name, _function in (("and", "min"), ("or", "max"), ("xor", "ne")):
    _variant(_logic, getattr(aten, f"logical_{_name}"), function=_function, bitwise=False)
    _variant(_logic, getattr(aten, f"bitwise_{_name}"), function=_function, bitwise=True)


@rule(aten.logical_not)
def logical_not(b: Builder, x: Value) -> Value:
    """Any tensor."""
    return _compare(b, x, other=0, function="eq")


@rule(aten.bitwise_not)
def bitwise_not(b: Builder, x: Value) -> Value:
    """Booleans."""
    if x.tensor.type != BOOL:
        raise Unsupported("on integers is not supported")
    return logical_not(b, x)


@rule(aten.where.self)
def where(b: Builder, condition: Operand, *, self: Operand, other: Operand) -> Value:
    """Also masked_fill, tril and triu."""
    branches = map(b.floating, (self, other)) if b.is_float else (self, other)
    return integers.choose(b, truth(b, condition), *branches)
