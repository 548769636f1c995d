"""Functions with jumps, which a table would interpolate, and casts from floats to integers."""

import contextlib
import math
from typing import Any

import torch

from torch_tpu.fx_ir.formulas import FORMULAS, INPUT
from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir.float_graph import Round
from torch_tpu.lowering import exact, integers
from torch_tpu.lowering.builder import MOST_INDEX, Builder, Unsupported, Value, integer_type
from torch_tpu.lowering.rules.elementwise import truth, where
from torch_tpu.lowering.rules.registry import rule

_ROUNDINGS: dict[Any, Any] = {op: FORMULAS[op](INPUT) for op in (aten.floor, aten.ceil, aten.round, aten.trunc)}


def _rounded(b: Builder, x: Value, op: Any) -> Value:
    """The integers. Past the magnitude that an integer input may have, they saturate."""
    if not x.is_float:
        return x
    if x.exact:
        with contextlib.suppress(Unsupported):
            whole = x.exact if x.exact.denominator == 1 else exact.evaluate(b, _ROUNDINGS[op].steps(), x.exact)
            return b.value(exact.times(b, whole, 1))
    low, high = (min(max(end, -MOST_INDEX), MOST_INDEX) for end in b.bounds(x))
    least, most = math.floor(low), math.ceil(high)
    if op is not aten.trunc or least >= 0:
        function = "floor" if op is aten.trunc else op.__name__
        return b.emit(Round(function=function), x, kind=integer_type(least, most))
    above = b.emit(Round(function="floor"), x, kind=integer_type(0, max(most, 0)))
    below = b.emit(Round(function="ceil"), x, kind=integer_type(least, 0))
    return integers.weighted(b, (above, 1), (below, 1))


def _register(op: Any) -> None:
    @rule(op.default)
    def rounding(b: Builder, x: Value) -> Value:
        """Never interpolated. An integer program rounds a tensor of 32 bits, to at most 2²⁹."""
        y = _rounded(b, x, op)
        return b.held_in_floats(y) if b.is_float else y


for _op in _ROUNDINGS:
    _register(_op)


@rule(aten.sign)
def sign(b: Builder, x: Value) -> Value:
    """Never interpolated: these are comparisons."""
    zero = 0.0 if x.is_float else 0
    y = integers.weighted(b, (integers.compare(b, "lt", zero, x), 1), (integers.compare(b, "lt", x, zero), -1))
    return b.held_in_floats(y) if b.is_float else y


@rule(aten.threshold)
def threshold(b: Builder, x: Value, *, threshold: float, value: float) -> Value:
    """Never interpolated: these are comparisons."""
    number = float if x.is_float else int
    return where(b, integers.compare(b, "le", x, number(threshold)), self=number(value), other=x)


@rule(aten.hardshrink)
def hardshrink(b: Builder, x: Value, *, lambd: float) -> Value:
    """Never interpolated: these are comparisons."""
    sides = integers.compare(b, "le", -float(lambd), x), integers.compare(b, "le", x, float(lambd))
    return where(b, integers.extreme(b, "min", *sides), self=0.0, other=x)


@rule(aten._to_copy)
def cast(b: Builder, x: Value, *, dtype: torch.dtype) -> Value:
    """Any cast. Integers in floats stay exact; other floats become integers of at most 2²⁹."""
    if dtype == torch.bool:
        return b.value(truth(b, x))
    if dtype == torch.float32:
        return x if x.is_float else b.held_in_floats(x)
    y = _rounded(b, x, aten.trunc)
    return integers.in_storage(b, y, integer_type(*integers.interval(y)))
