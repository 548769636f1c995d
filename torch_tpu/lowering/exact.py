"""Floats that hold integers, such as a position after `.float()`, are computed in integers for as long as they can be.

Such a value has a twin, an `Exact`. A node whose operands all have one gets its own, with no calibrated range
and no rounding. Twins that nothing needs are dead ops, which lowering drops.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from torch_tpu.fx_ir.composites import Fused, Pointwise, ranking
from torch_tpu.fx_ir.formulas import INPUT, clamp
from torch_tpu.fx_ir.graph import MOVEMENT, aten
from torch_tpu.ir.ops import Step
from torch_tpu.ir.tensors import BOOL
from torch_tpu.lowering import integers
from torch_tpu.lowering.builder import Builder, Exact, Known, Operand, Unsupported, Value

_READS = (aten.index, aten.index_select, aten.gather)
_KEEP_WHOLE = {
    *(*MOVEMENT, *_READS, aten.cat, aten.constant_pad_nd, aten.where, ranking),
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.maximum, aten.minimum, aten.sum, aten.cumsum),
    *(aten.amax, aten.amin, aten.argmax, aten.argmin, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
}
_MOST_DENOMINATOR = 2**20
_F32_ERROR = 2**-23
_MOST_CONSTANT = 2**31


def twin(
    b: Builder, apply: Callable[[Mapping[str, Any]], Value], target: Any, fused: Fused | None, args: Mapping[str, Any]
) -> Value | Exact | None:
    """The node's result, if it is made of integers; or else its twin, if it has one. `apply` is the node's rule."""
    op, is_float = getattr(target, "overloadpacket", target), b.is_float
    if not (op in _KEEP_WHOLE or isinstance(target, Pointwise)) or not _worth_trying(b, op, args):
        return None
    try:
        first = next(iter(args.values()))
        if isinstance(target, Pointwise) or op is aten.alias:
            found = evaluate(b, args.get("steps", INPUT.steps()), first.exact)
        else:
            b.is_float = False
            found = Exact(apply(_whole_arguments(b, args)))
        found = _after_epilogue(b, found, fused) if fused else found
        if found.denominator > 1 or (op in MOVEMENT and not fused):  # calibration knows a view by its source
            return found
        whole = b.value(times(b, found, 1))
        return b.held_in_floats(whole) if is_float else whole
    except Unsupported:
        return None
    finally:
        b.is_float = is_float


def _worth_trying(b: Builder, op: Any, args: Mapping[str, Any]) -> bool:
    """Flags and bytes alone are as exact in the narrow types that floats get. Whole constants start a twin too."""
    operands = [x for arg in args.values() for x in (arg if isinstance(arg, list) else [arg])]
    computed = [x for x in operands if isinstance(x, Value) and x.is_float]
    if op is aten.where or op in _READS:
        lists = all(x.data.ndim <= 1 for x in operands if isinstance(x, Known) and x.data.dtype.kind == "f")
        return lists and all(x.exact for x in computed) and b.is_float
    return any(x.exact and x.exact.integers and x.exact.integers.tensor.dtype.itemsize >= 4 for x in computed)


def _constant(number: float) -> Exact:
    """The simple fraction that a float stands for, as 0.1 does for a tenth."""
    ratio = Fraction(number if abs(number) < _MOST_CONSTANT else 0).limit_denominator(_MOST_DENOMINATOR)
    if not math.isclose(ratio, number, rel_tol=_F32_ERROR):
        raise Unsupported("is not exact")
    return Exact(None, Fraction(0), ratio)


def times(b: Builder, x: Exact, factor: int) -> Operand:
    """x × factor, for a multiple of its denominator."""
    scale, offset = int(x.scale * factor), int(x.offset * factor)
    if x.integers is None:
        return offset
    return x.integers if (scale, offset) == (1, 0) else integers.weighted(b, (x.integers, scale), offset=offset)


def _whole_arguments(b: Builder, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With integers in place of floats."""

    def whole(x: Any) -> Any:
        if isinstance(x, list | tuple) and not isinstance(x, Known):
            return [whole(item) for item in x]
        if isinstance(x, Value) and x.is_float:
            if x.exact is None or x.exact.denominator > 1:
                raise Unsupported("is not exact")
            return times(b, x.exact, 1)
        data = x.data if isinstance(x, Known) else np.asarray(x if isinstance(x, float) else 0)
        if data.dtype.kind != "f":
            return x
        if not ((np.abs(data) < _MOST_CONSTANT) & (data == np.rint(data))).all():
            raise Unsupported("is not exact")
        return Known(data.astype(np.int64)) if isinstance(x, Known) else int(x)

    return {name: whole(x) for name, x in arguments.items()}


def _after_epilogue(b: Builder, x: Exact, fused: Fused) -> Exact:
    expression = INPUT
    if fused.scale is not None and fused.shift is not None:
        if len(fused.scale) > 1:
            raise Unsupported("is not exact")
        expression = expression * fused.scale.item() + fused.shift.item()
    return evaluate(b, clamp(expression, *fused.clamp).steps(), x)


def evaluate(b: Builder, steps: Sequence[Step], x: Exact) -> Exact:
    """A formula, if it has no curve in it."""
    if not all(step.function in _FUNCTIONS or not step.args for step in steps):
        raise Unsupported("is not exact")
    results = [x]
    for step in steps:
        args = [results[arg] for arg in step.args]
        if args and all(arg.integers is None for arg in args):
            raise Unsupported("is not exact")
        results.append(_FUNCTIONS[step.function](b, *args) if args else _constant(step.value))
    return results[-1]


def _alike(b: Builder, *operands: Exact) -> tuple[list[Operand], Fraction]:
    """The operands as integers, and the unit that they count."""
    common = math.lcm(*(x.denominator for x in operands))
    return [times(b, x, common) for x in operands], Fraction(1, common)


def _add(b: Builder, x: Exact, y: Exact) -> Exact:
    if x.integers is None or y.integers is None:
        return Exact(x.integers or y.integers, x.scale + y.scale, x.offset + y.offset)
    common = math.lcm(x.scale.denominator, y.scale.denominator)
    total = integers.weighted(b, (x.integers, int(x.scale * common)), (y.integers, int(y.scale * common)))
    return Exact(total, Fraction(1, common), x.offset + y.offset)


def _scaled(x: Exact, factor: Fraction | int) -> Exact:
    return Exact(x.integers, x.scale * factor, x.offset * factor)


def _mul(b: Builder, x: Exact, y: Exact) -> Exact:
    if x.integers is None or y.integers is None:
        return _scaled(y, x.offset) if x.integers is None else _scaled(x, y.offset)
    product = integers.product(b, times(b, x, x.denominator), times(b, y, y.denominator))
    return Exact(product, Fraction(1, x.denominator * y.denominator))


def _div(b: Builder, x: Exact, y: Exact) -> Exact:
    if y.integers is not None or not y.offset:
        raise Unsupported("is not exact")
    return _scaled(x, 1 / y.offset)


def _floor(b: Builder, x: Exact) -> Exact:
    return x if x.denominator == 1 else Exact(integers.quotient(b, times(b, x, x.denominator), x.denominator, True))


def _round(b: Builder, x: Exact) -> Exact:
    """Half to even: half up, less one where that lands exactly on an odd number."""
    if x.denominator == 1:
        return x
    raised = x._replace(offset=x.offset + Fraction(1, 2))
    unit = raised.denominator
    on_odd = integers.compare(b, "eq", integers.remainder(b, times(b, raised, unit), 2 * unit, True), unit)
    return _add(b, _floor(b, raised), Exact(on_odd, Fraction(-1)))


def _extreme(function: str) -> Callable[[Builder, Exact, Exact], Exact]:
    def extreme(b: Builder, x: Exact, y: Exact) -> Exact:
        sides, unit = _alike(b, x, y)
        return Exact(integers.extreme(b, function, *sides), unit)

    return extreme


def _comparison(function: str) -> Callable[[Builder, Exact, Exact], Exact]:
    return lambda b, x, y: Exact(integers.compare(b, function, *_alike(b, x, y)[0]))


def _select(b: Builder, condition: Exact, x: Exact, y: Exact) -> Exact:
    chosen = times(b, condition, condition.denominator)
    if not (isinstance(chosen, Value) and chosen.tensor.type == BOOL):
        chosen = integers.compare(b, "ne", chosen, 0)
    sides, unit = _alike(b, x, y)
    return Exact(integers.choose(b, chosen, *sides), unit)


_FUNCTIONS: dict[str, Callable[..., Exact]] = {
    "add": _add,
    "sub": lambda b, x, y: _add(b, x, _scaled(y, -1)),
    "mul": _mul,
    "div": _div,
    "abs": lambda b, x: _extreme("max")(b, x, _scaled(x, -1)),
    "floor": _floor,
    "round": _round,
    "select": _select,
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _comparison(name) for name in ("eq", "lt", "le")},
}
