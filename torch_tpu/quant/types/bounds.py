"""What can be known of tensors without data: from trained quantisers, and from the ranges of an op's inputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.float_graph import Pin
from torch_tpu.ir.formula import evaluate
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.scales import magnitude_of, real_range

Interval = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)
_SAMPLES = 4097


def passes_values(op: ops.Op) -> bool:
    """Whether every output of the op is one of its inputs, so that it keeps their type."""
    if isinstance(op, ops.Pool | ops.Reduce):
        return op.mode in ("max", "min")
    if isinstance(op, ops.Pairwise):
        return op.function in ("max", "min")
    return isinstance(op, ops.Movement | ops.Select) or (isinstance(op, ops.Resample) and op.weights is None)


def float_inputs(op: ops.Op) -> list[Tensor]:
    return [x for x in op.inputs if x.dtype.is_float]


def interval_of(x: Tensor, known: Mapping[Tensor, Interval]) -> Interval:
    if x.data is not None:
        return float(x.data.min()), float(x.data.max())
    return known.get(x, EVERYTHING) if x.dtype.is_float else real_range(x.type)


def worst_case(op: ops.Op, known: Mapping[Tensor, Interval]) -> Interval:
    """An interval that holds the op's output whenever its inputs are in theirs."""
    if isinstance(op, Pin):
        return real_range(op.type)
    inputs = [interval_of(x, known) for x in float_inputs(op) or op.inputs]
    if passes_values(op) or isinstance(op, ops.Convert):
        return min(low for low, _ in inputs), max(high for _, high in inputs)
    sizes = [magnitude_of(*interval) for interval in inputs]
    if isinstance(op, ops.Formula) and math.isfinite(sizes[0]):
        values = evaluate(op.steps, np.linspace(*inputs[0], _SAMPLES))
        return (float(values.min()), float(values.max())) if np.isfinite(values).all() else EVERYTHING
    if not isinstance(op.epilogue, Affine):
        return EVERYTHING
    with np.errstate(invalid="ignore"):
        terms = zip(_term_sizes(op, sizes), op.epilogue.scale, strict=True)
        size = float(
            np.max(sum(term * np.abs(scale, dtype=np.float64) for term, scale in terms) + np.abs(op.epilogue.shift))
        )
    size, (low, high) = math.inf if math.isnan(size) else size, op.epilogue.clamp
    return min(max(-size, low), high), max(min(size, high), low)


def _term_sizes(op: ops.Op, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
    if isinstance(op, ops.Conv):
        assert op.weight.data is not None
        return [np.abs(op.weight.data).reshape(len(op.weight.data), -1).sum(1, dtype=np.float64) * sizes[0]]
    if isinstance(op, ops.Resample):
        assert op.weights is not None
        return [float(np.abs(op.weights).sum(1).max()) * sizes[0]]
    if isinstance(op, ops.Pool | ops.Reduce | ops.Mul | ops.MatMul):
        return [op.depth * math.prod(sizes)]
    if isinstance(op, ops.RowWise):
        return [1.0 if isinstance(op, ops.Softmax) else math.sqrt(op.output.shape[-1])]
    return sizes if isinstance(op, ops.WeightedSum) else [math.inf]


def unsaturated(formulas: Sequence[ops.Op], interval: Interval, levels: int) -> Interval:
    """The part of an interval outside which every formula is flat, to within one of `levels` output steps."""
    for _ in range(2):  # the second pass looks closer, if the first cut most of it away
        x = np.linspace(*interval, _SAMPLES)
        first, last = len(x) - 1, 0
        for op in formulas:
            if not isinstance(op, ops.Formula) or not np.isfinite(y := evaluate(op.steps, x)).all():
                return interval
            tolerance = np.ptp(y) / levels / 2
            first = min(first, int(np.argmax(np.abs(y - y[0]) > tolerance)) - 1)
            last = max(last, len(x) - int(np.argmax(np.abs(y - y[-1])[::-1] > tolerance)))
        if not 0 <= first < last < len(x):
            return interval
        interval = min(float(x[first]), 0.0), max(float(x[last]), 0.0)
    return interval


def unclamped(op: ops.WeightedSum, x: Tensor, interval: Interval, known: Mapping[Tensor, Interval]) -> Interval:
    """The part of an input's interval outside which the sum is clamped, whatever the other input is.

    A residual branch may fall far below zero, but before a ReLU only as much counts as the shortcut can make up.
    """
    end, index = op.epilogue, op.inputs.index(x)
    if not isinstance(end, Affine) or op.inputs.count(x) > 1 or not (end.scale > 0).all():
        return interval
    rest = np.zeros((2, 1)) + end.shift
    if len(op.inputs) == 2:
        low, high = interval_of(op.inputs[1 - index], known)
        rest = rest + np.array([[max(high, 0)], [min(low, 0)]]) * end.scale[1 - index]
    with np.errstate(invalid="ignore"):
        lows, highs = (np.array(end.clamp)[:, None] - rest) / end.scale[index]
    return max(interval[0], min(float(lows.min()), 0.0)), min(interval[1], max(float(highs.max()), 0.0))
