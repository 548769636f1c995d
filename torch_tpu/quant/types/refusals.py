"""What integers cannot compute, or the target cannot hold. Each is refused by name, with a remedy."""

import math
import warnings
from collections.abc import Iterable

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph, reals
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.scales import WIDE_STEPS, magnitude_of
from torch_tpu.quant.types.bounds import Interval
from torch_tpu.quant.types.constraints import EXACT, Constraints
from torch_tpu.quant.types.ranges import Ranges

_CANCELLATION = 24  # where terms computed in 8 bits cancel to this fraction, a tenth of the result is rounding error
_COLLAPSE_RATIO = 4096  # a part this far below the whole is left with a few steps of 16 bits


class Collapse(UserWarning):
    """A tensor joins values too unequal for one scale."""


def in_float(source: FloatGraph, tensors: Iterable[Tensor]) -> str:
    """The overrides that keep the writers of these tensors in float."""
    return f"overrides={dict.fromkeys((source.layer(x).name for x in tensors), 'f32')}"


def around(ranges: Ranges, x: Tensor) -> str:
    """The overrides that keep a huge tensor in float, with all that it makes huge or is made huge by."""
    source, least = ranges.source, ranges.magnitude(x) / _COLLAPSE_RATIO
    found, pending = dict[Tensor, None](), [x]
    while pending:
        y = pending.pop()
        for op in (*filter(None, [source.producer.get(y)]), *source.readers[y]):
            if op.output not in found:
                found[op.output] = None
                pending += [each for each in (*reals(op), op.output) if ranges.magnitude(each) >= least]
    return in_float(source, found)


def finite(ranges: Ranges, x: Tensor, interval: Interval) -> Interval:
    if not math.isfinite(magnitude_of(*interval)):
        raise TpuError(
            f"{ranges.source.layer(x)}: this tensor holds infinity, which no integer can stand for. "
            f"Clamp it, or keep it and its readers in float, with {around(ranges, x)}."
        )
    return interval


def dwarfed(ranges: Ranges, op: ops.Op, constant: Tensor) -> TpuError:
    return TpuError(
        f"{ranges.source.layer(op.output)}: a constant holds {ranges.magnitude(constant):.0e} among far smaller "
        f"values, which one integer scale would round to zero. Use a smaller one, or {around(ranges, constant)}."
    )


def check_join(constraints: Constraints, op: ops.Op, ratio: float) -> None:
    """`ratio` is that of the output's range to its smallest part's."""
    y = op.output
    if (
        ratio <= _COLLAPSE_RATIO
        or constraints.needs[y] <= EXACT
        or (y in constraints.wide and ratio < _COLLAPSE_RATIO**2)
    ):
        return
    message = (
        f"{constraints.source.layer(y)} joins values {ratio:.0e} times larger than the rest, which one integer "
        "scale would round to zero. Use smaller values, or keep it and its readers in float, "
        f"with {around(constraints.ranges, y)}."
    )
    if any(part.data is not None for part in reals(op)):
        raise TpuError(message)
    warnings.warn(message, Collapse, stacklevel=2)


def check_rounding(ranges: Ranges, op: ops.Op) -> None:
    """Of a float to an integer. With a step above one, no value near it would come out right."""
    x = op.inputs[0]
    if op.reads is ops.Reads.STEPS and x in ranges.entries and (size := ranges.magnitude(x)) > WIDE_STEPS:
        raise TpuError(
            f"{ranges.source.layer(op.output)}: it rounds values as large as {size:.0e}, and integers reach "
            f"{WIDE_STEPS:.0e}. Clamp them first."
        )


def check_cancellation(constraints: Constraints, op: ops.Op) -> None:
    """Of a sum whose terms come from layers with 8-bit weights."""
    ranges, source, tensors = constraints.ranges, constraints.source, (*op.inputs, op.output)
    if op.terms != 2 or len(set(op.inputs)) != 2 or source.trained or not all(x in ranges.entries for x in tensors):
        return
    assert op.epilogue is not None
    result, gains = ranges.magnitude(op.output), np.abs(op.epilogue.scale).min(1)  # type: ignore[union-attr]
    if not result or result in np.abs(np.array(op.epilogue.clamp, np.float32)):
        return
    ratio = min(float(gain) * ranges.magnitude(x) for gain, x in zip(gains, op.inputs, strict=True)) / result
    if ratio > _CANCELLATION and any(_is_coarse(constraints, x) for x in op.inputs):
        raise TpuError(
            f"{source.layer(op.output)}: its inputs cancel to 1/{ratio:.0f} of their size, which leaves mostly their "
            f"rounding errors. Keep these layers in float, with {in_float(source, tensors)}, "
            "and those before them if need be."
        )


def _is_coarse(constraints: Constraints, x: Tensor) -> bool:
    op = constraints.source.producer.get(x)
    while op and len(op.inputs) == 1 and (op.copies or op.reads in (ops.Reads.CURVES, ops.Reads.WINDOWS)):
        op = constraints.source.producer.get(op.inputs[0])
    return bool(op and op.matrix and not constraints.of[op].precision.is_float and constraints.weight_bits(op) < 16)
