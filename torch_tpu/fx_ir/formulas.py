"""Pointwise ATen ops as formulas. An entry takes the op's arguments in schema order, and may decline with None."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tpu.ir.ops import Step

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Expression:
    function: str
    args: tuple["Expression", ...] = ()
    value: float = 0.0

    def steps(self) -> tuple[Step, ...]:
        """The expression in order of evaluation, with each repeated part computed once."""
        numbers: dict[Step, int] = {}
        seen = {INPUT: 0}

        def number(part: Expression) -> int:
            if part not in seen:
                step = Step(part.function, tuple(map(number, part.args)), part.value)
                seen[part] = numbers.setdefault(step, len(numbers) + 1)
            return seen[part]

        number(self * 1.0 if self is INPUT else self)
        return tuple(numbers)

    def __add__(self, other: Any) -> "Expression":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Expression":
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Expression":
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> "Expression":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Expression":
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Expression":
        return apply("div", other, self)

    def __neg__(self) -> "Expression":
        return self * -1.0

    def __lt__(self, other: Any) -> "Expression":
        return apply("lt", self, other)

    def __gt__(self, other: Any) -> "Expression":
        return apply("lt", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


INPUT = Expression("input")


def constant(value: float) -> Expression:
    return Expression("const", value=float(value))


def apply(function: str, *args: Any) -> Expression:
    return Expression(function, tuple(x if isinstance(x, Expression) else constant(x) for x in args))


def _named(function: str) -> Callable[..., Expression]:
    return lambda *args: apply(function, *args)


exp, log, sqrt, tanh, erf, floor = map(_named, ("exp", "log", "sqrt", "tanh", "erf", "floor"))
sigmoid, softplus, select, equal, at_most = map(_named, ("sigmoid", "softplus", "select", "eq", "le"))


def clamp(x: Expression, low: float, high: float) -> Expression:
    x = x if low == -math.inf else apply("max", x, low)
    return x if high == math.inf else apply("min", x, high)


def _gelu(x: Expression, approximate: str) -> Expression:
    curve = tanh(x * (1 + x * x * 0.044715) * math.sqrt(2 / math.pi)) if approximate == "tanh" else erf(x * 0.5**0.5)
    return x * 0.5 * (curve + 1)


def _pow(x: Any, exponent: Any) -> Expression:
    if isinstance(exponent, Expression) and exponent.function == "const":
        exponent = exponent.value
    if not isinstance(x, Expression) or isinstance(exponent, Expression):
        return apply("pow", x, exponent)
    short = {2: x * x, 3: x * x * x, 0.5: sqrt(x), -0.5: 1 / sqrt(x), -1: 1 / x}
    return short.get(exponent) or apply("pow", x, exponent)


def _truncate(x: Expression) -> Expression:
    return select(x < 0, -floor(-x), floor(x))


def _div(a: Any, b: Any, rounding: str | None = None) -> Expression | None:
    return None if rounding else apply("div", a, b)


def _log1p(x: Expression) -> Expression:
    """log(1 + x), with the rounding of 1 + x cancelled."""
    near = x + 1
    return select(equal(near, 1), x, select(x > 1, log(near), log(near) * x / (near - 1)))


def _expm1(x: Expression) -> Expression:
    half = tanh(x * 0.5)
    return select(x > 0.5, exp(x) - 1, half * 2 / (1 - half))


def _logit(x: Expression, eps: float | None) -> Expression:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


FORMULAS: dict[Any, Callable[..., Expression | None]] = {
    **{getattr(aten, name): _named(name) for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos")},
    aten.tanh: tanh,
    aten.erf: erf,
    aten.sigmoid: sigmoid,
    aten.round: lambda x, decimals=0: None if decimals else apply("round", x),
    aten.ceil: lambda x: -floor(-x),
    aten.trunc: _truncate,
    aten.sign: lambda x: (x > 0) - (x < 0),
    aten.rsqrt: lambda x: 1 / sqrt(x),
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: _pow,
    aten.log1p: _log1p,
    aten.expm1: _expm1,
    aten.log2: lambda x: log(x) / math.log(2),
    aten.log10: lambda x: log(x) / math.log(10),
    aten.exp2: lambda x: apply("pow", 2, x),
    aten.tan: lambda x: apply("sin", x) / apply("cos", x),
    aten.sinh: lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    aten.cosh: lambda x: (exp(x) + exp(-x)) * 0.5,
    aten.atanh: lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    aten.logit: _logit,
    aten.silu: lambda x: x * sigmoid(x),
    aten.gelu: _gelu,
    aten.mish: lambda x: x * tanh(softplus(x)),
    aten.softplus: lambda x, beta, threshold: select(x * beta > threshold, x, softplus(x * beta) / beta),
    aten.log_sigmoid: lambda x: -softplus(-x),
    aten.hardsigmoid: lambda x: clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * clamp(x + 3, 0, 6) / 6,
    aten.leaky_relu: lambda x, slope: select(x > 0, x, x * slope),
    aten.elu: lambda x, alpha, scale, inner: select(x > 0, x, _expm1(x * inner) * alpha) * scale,
    aten.celu: lambda x, alpha: select(x > 0, x, _expm1(x / alpha) * alpha),
    aten.threshold: lambda x, threshold, value: select(at_most(x, threshold), value, x),
    aten.hardshrink: lambda x, limit: select(at_most(apply("abs", x), limit), 0, x),
    aten.softshrink: lambda x, limit: x - clamp(x, -limit, limit),
    # These have rules of their own, and join a formula only as part of a longer one.
    aten.alias: lambda x: x,
    aten._to_copy: lambda x, dtype, *_: x if dtype == torch.float32 else 1 - equal(x, 0),
    aten.add: lambda a, b, alpha: apply("add", a, _scaled(b, alpha)),
    aten.sub: lambda a, b, alpha: apply("sub", a, _scaled(b, alpha)),
    aten.rsub: lambda a, b, alpha: apply("sub", b, _scaled(a, alpha)),
    aten.mul: _named("mul"),
    aten.div: _div,
    aten.maximum: _named("max"),
    aten.minimum: _named("min"),
    aten.lt: _named("lt"),
    aten.le: at_most,
    aten.gt: lambda a, b: apply("lt", b, a),
    aten.ge: lambda a, b: at_most(b, a),
    aten.eq: equal,
    aten.ne: lambda a, b: 1 - equal(a, b),
    aten.where: select,
}

# Ops that stay as they are unless a run joins them to something curved.
LINEAR = frozenset((aten.alias, aten._to_copy, aten.add, aten.sub, aten.rsub, aten.mul, aten.div))

# Ops that can put a jump in a formula.
STEPS = frozenset(
    (
        *(aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.threshold, aten.hardshrink),
        *(aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne, aten._to_copy),
    )
)
