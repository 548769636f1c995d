"""Quantising, rounding and the epilogue, which all ops share."""

from functools import singledispatch

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.tensors import TensorType

Array = np.ndarray


def quantise(x: Array, kind: TensorType) -> Array:
    with np.errstate(all="ignore"):
        if kind.dtype.is_float:
            return x.astype(np.float32).astype(kind.dtype.numpy)
        steps = np.nan_to_num(np.rint(x.astype(np.float32) / np.asarray(kind.scale, np.float32)))
    return np.clip(steps.astype(np.float64) + kind.zero_point, kind.qmin, kind.qmax).astype(kind.dtype.numpy)


def dequantise(stored: Array, kind: TensorType) -> Array:
    return centred(stored, kind).astype(np.float32) * np.asarray(kind.scale, np.float32)


def shift_round(total: Array, rshift: Array, rounding: str) -> Array:
    """total / 2^rshift, rounded to an integer."""
    if rounding == "double":
        first = np.minimum(rshift, 31)
        return shift_round(shift_round(total, first, "half_up"), rshift - first, "half_away")
    unit = np.int64(1) << rshift.astype(np.int64)
    floor = total >> rshift
    twice_rest = 2 * (total - floor * unit)
    tie_goes_up = True if rounding == "half_up" else total > 0 if rounding == "half_away" else floor % 2 == 1
    return floor + ((twice_rest > unit) | ((twice_rest == unit) & tie_goes_up))


def centred(stored: Array, kind: TensorType) -> Array:
    return stored.astype(np.float64) if kind.dtype.is_float else stored.astype(np.int64) - kind.zero_point


def finish(op: ops.Op, terms: list[Array]) -> Array:
    end, out = op.epilogue, op.output.type
    assert end is not None
    if isinstance(end, Affine):
        real = sum(term * scale for term, scale in zip(terms, end.scale, strict=True)) + end.shift
        return np.clip(real, *end.clamp).astype(np.float32)
    total = sum(term * factor for term, factor in zip(terms, end.multiplier, strict=True)) + end.offset
    if out.dtype.is_float:
        return np.clip(np.ldexp(total.astype(np.float32), -end.rshift), *np.array(end.clamp, np.float32))
    return np.clip(shift_round(total, end.rshift, end.rounding) + out.zero_point, int(end.clamp[0]), int(end.clamp[1]))


def product(op: ops.Op, a: Array, b: Array) -> Array:
    """a @ b. Doubles hold integers below 2^53 exactly, and BLAS is far quicker than an integer matmul."""
    if a.dtype == np.int64 and np.max(op.term_bounds()[0]) >= 2**53:
        return a @ b.astype(np.int64)
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


@singledispatch
def compute(op: ops.Op, *inputs: Array) -> Array:
    """An arithmetic op's term from its centred inputs, or any other op's output from its stored ones."""
    raise NotImplementedError(op.kind)
