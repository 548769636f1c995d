"""What can be known of tensors without data: how large an op's result can be, and which of its inputs matter."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, singledispatch

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.float_graph import Pin, reals
from torch_tpu.ir.formula import evaluate
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.scales import magnitude_of, real_range

Interval = tuple[float, float]
Known = Mapping[Tensor, Interval]
EVERYTHING = (-math.inf, math.inf)
LARGEST = float(np.finfo(np.float32).max)
_SAMPLES = 4097
_ZOOM = 64  # a search that narrowed its interval by more than this looks again, closer


def interval_of(x: Tensor, known: Known) -> Interval:
    if x.data is not None:
        return float(x.extremes[0]), float(x.extremes[1])
    return known.get(x, EVERYTHING) if x.dtype.is_float else real_range(x.type)


def hull(intervals: Sequence[Interval]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


@singledispatch
def worst_case(op: ops.Op, known: Known) -> Interval:
    """An interval that holds the op's output whenever its inputs are in theirs."""
    inputs = [interval_of(x, known) for x in reals(op) or op.inputs]
    if op.passes_values or not reals(op):
        return hull(inputs)
    if not isinstance(op.epilogue, Affine):
        return EVERYTHING
    with np.errstate(invalid="ignore"):
        terms = zip(op.term_sizes([magnitude_of(*interval) for interval in inputs]), op.epilogue.scale, strict=True)
        sizes = sum(term * np.abs(scale, dtype=np.float64) for term, scale in terms) + np.abs(op.epilogue.shift)
    size, (low, high) = float(np.nan_to_num(np.max(sizes), nan=math.inf, posinf=math.inf)), op.epilogue.clamp
    return min(max(-size, low), high), max(min(size, high), low)


@worst_case.register
def _of_pin(op: Pin, known: Known) -> Interval:
    return real_range(op.type)


@worst_case.register
def _of_formula(op: ops.Formula, known: Known) -> Interval:
    given = interval_of(op.inputs[0], known)
    if not math.isfinite(magnitude_of(*given)):
        return EVERYTHING
    values = evaluate(op.steps, np.linspace(*given, _SAMPLES))
    return (float(values.min()), float(values.max())) if np.isfinite(values).all() else EVERYTHING


@singledispatch
def telling(op: ops.Op, x: Tensor, interval: Interval, wanted: Interval, known: Known, levels: int) -> Interval:
    """The part of `x`'s interval outside which the op's result stays as it is, to within one of `levels` steps.

    Results outside `wanted` are all alike to their own readers.
    """
    return _within(interval, *wanted) if op.passes_values else interval


@telling.register
def _of_table(op: ops.Formula, x: Tensor, interval: Interval, wanted: Interval, known: Known, levels: int) -> Interval:
    return _unsaturated(op.steps, interval, levels)


@lru_cache(1024)  # each input shape asks again
def _unsaturated(steps: tuple[ops.Step, ...], interval: Interval, levels: int) -> Interval:
    searches = 2
    while searches:
        points = np.linspace(*_within(interval, -LARGEST, LARGEST), _SAMPLES)
        if not np.isfinite(y := evaluate(steps, points)).all():
            break
        tolerance = np.ptp(y) / levels / 2
        first = int(np.argmax(np.abs(y - y[0]) > tolerance)) - 1
        last = len(y) - int(np.argmax(np.abs(y - y[-1])[::-1] > tolerance))
        if not 0 <= first < last < len(y):
            break
        low, high = min(float(points[first]), 0.0), max(float(points[last]), 0.0)
        interval = low if first else min(low, interval[0]), high if last < len(y) - 1 else max(high, interval[1])
        searches -= (last - first) * _ZOOM > len(y)
    return interval


@telling.register
def _unclamped(
    op: ops.WeightedSum, x: Tensor, interval: Interval, wanted: Interval, known: Known, levels: int
) -> Interval:
    """A residual branch may fall far below zero, but before a ReLU only as much counts as the shortcut can make up."""
    end, index = op.epilogue, op.inputs.index(x)
    if not isinstance(end, Affine) or op.inputs.count(x) > 1 or not end.scale.all():
        return interval
    rest = np.zeros((2, 1)) + end.shift
    with np.errstate(invalid="ignore"):
        if len(op.inputs) == 2:
            other = np.array(hull([interval_of(op.inputs[1 - index], known), (0.0, 0.0)]))
            rest = rest + np.sort(other[:, None] * end.scale[1 - index], 0)[::-1]
        limits = np.array([[max(end.clamp[0], wanted[0])], [min(end.clamp[1], wanted[1])]])
        ends = np.where(np.isinf(limits), limits, limits - rest) / end.scale[index]
    return _within(interval, float(ends.min()), float(ends.max()))


def _within(interval: Interval, low: float, high: float) -> Interval:
    return max(interval[0], min(low, 0.0)), min(interval[1], max(high, 0.0))


def period_of(steps: Sequence[ops.Step]) -> float | None:
    """The period of a formula that sees its input only through sines and cosines of one frequency."""
    slopes: list[float | None] = [1.0]  # against the input; 0 for a constant, and None for what is periodic
    frequencies = set()
    for number, step in enumerate(steps, 1):
        given = [slopes[arg] for arg in step.args]
        if not any(given):
            slopes.append(None if None in given else 0.0)
        elif step.function in ("sin", "cos"):
            frequencies.add(abs(given[0] or 0.0))
            slopes.append(None)
        elif None not in given and _is_linear(step.function, given):
            slopes.append(float(np.diff(evaluate(steps[:number], np.array([0.0, 1.0])))[0]))
        else:
            return None
    return math.tau / frequencies.pop() if slopes[-1] is None and len(frequencies) == 1 else None


def _is_linear(function: str, slopes: Sequence[float | None]) -> bool:
    return function in ("add", "sub") or (function == "mul" and 0 in slopes) or (function == "div" and not slopes[1])
