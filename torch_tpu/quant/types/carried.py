"""How far a model's trained quantisers carry it with no calibration."""

from collections.abc import Mapping
from functools import singledispatch

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import FloatGraph, Pin, computed_reals, reals
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.tensors import Tensor, TensorType
from torch_tpu.quant.scales import magnitude_of, real_range
from torch_tpu.quant.types.bounds import EVERYTHING, Known, hull, telling, worst_case

FINE_ENOUGH = 256  # the greatest magnitude at which 16 bits still serve an exponential or a table
_MOST_WHOLE = 2**24  # f32 holds every integer up to here


def pinned_type(op: ops.Op, pinned: Mapping[Tensor, TensorType]) -> TensorType | None:
    """The trained grid that the op's output lies on: its own, or the one that all of the values it passes on share."""
    if isinstance(op, Pin):
        return op.type
    kinds = {pinned.get(x) for x in computed_reals(op)}
    if not op.passes_values or len(kinds) != 1 or (kind := kinds.pop()) is None:
        return None
    low, high = real_range(kind)
    zeros = all(x.data is None or (not x.data.any() and low <= 0 <= high) for x in reals(op))
    return kind if zeros and (not kind.per_channel or op.keeps_channels) else None


def carries(op: ops.Op, source: FloatGraph, carried: Mapping[Tensor, bool], intervals: Known) -> bool | None:
    """None if the op's output needs calibration. Otherwise, whether its worst case is close enough to fit 16 bits."""
    given, first = computed_reals(op), op.inputs[0]
    if isinstance(op, Pin):
        return True
    if not source.trained or not all(x in carried for x in given):
        return None
    if not given:
        if first.dtype.is_float:
            return first in source.notes.weight_steps or None
        return first.type.magnitude <= 2**15 if first.type.magnitude <= _MOST_WHOLE else None
    return _through(op, all(carried[x] for x in given), source, intervals)


@singledispatch
def _through(op: ops.Op, tight: bool, source: FloatGraph, intervals: Known) -> bool | None:
    """Sums and copies keep what they are given. An op that magnifies errors must be given tight bounds."""
    if op.reads is ops.Reads.PRODUCTS:
        return False if tight and (op.matrix is None or op.matrix in source.notes.weight_steps) else None
    return tight if tight or op.passes_values or op.reads in (ops.Reads.SUMS, ops.Reads.WINDOWS) else None


@_through.register
def _unbounded(op: ops.Div | Scan, tight: bool, source: FloatGraph, intervals: Known) -> None:
    return None


@_through.register
def _table(op: ops.Formula | ops.Softmax, tight: bool, source: FloatGraph, intervals: Known) -> bool | None:
    """Both the input and the result take 16 bits. The input is trimmed only where all of its readers are flat."""
    x = op.inputs[0]
    parts = [telling(reader, x, intervals[x], EVERYTHING, intervals, 2**16) for reader in source.readers[x]]
    read = magnitude_of(*(intervals[x] if x in source.exported else hull(parts)))
    written = magnitude_of(*worst_case(op, intervals))
    return ((tight or read <= FINE_ENOUGH) and written <= max(read, FINE_ENOUGH)) or None
