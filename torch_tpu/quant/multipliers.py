"""From real factors to `multiplier`, `offset` and `rshift`, with the most precision that provably cannot overflow."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.ir.epilogue import TOTAL_BITS, Requant
from torch_tpu.ir.tensors import TensorType

_WORST_MULTIPLIER = 2**-7  # relative error
_FAR_APART = 2**12


class RatioError(ArithmeticError):
    """No multiplier can join an input's steps to the output's."""


def requant(
    factors: np.ndarray,
    shift: np.ndarray,
    clamp: tuple[float, float],
    bounds: Sequence[int | np.ndarray],
    out: TensorType,
    rounding: str,
    *,
    nudge: float | None = None,
    shift_only: bool = False,
) -> Requant:
    """The epilogue for real = clamp(Σ term × factor + shift), where each |term| is within its bound.

    A `nudge`, in output steps, marks a trained quantiser, whose ties must not depend on float error. With `shift_only`
    the factors are powers of two, and the shift is rounded to whole accumulator steps so that multipliers become 1.
    """
    scale = np.asarray(out.scale, np.float64)
    *rows, offset = np.broadcast_arrays(
        *(row / scale for row in factors), np.atleast_1d(shift / scale + (nudge or 0.0))
    )
    ratios = np.stack(rows) if nudge is None else _snapped(np.stack(rows))
    if len(offset) == 1:
        bounds = [np.max(bound) for bound in bounds]
    sizes = np.stack([np.abs(row) * bound for row, bound in zip(ratios, bounds, strict=True)])
    if not out.dtype.is_float:  # a greater offset saturates the output just the same
        offset = offset.clip(-(saturating := sizes.sum(0) + 2.0 * out.magnitude + 2), saturating)
    reach = sizes.sum(0) + np.abs(offset)
    if not np.isfinite(reach).all():
        raise RatioError
    least, most = (-64, 126) if out.dtype.is_float else (0, TOTAL_BITS)
    room = [
        bits - np.frexp(np.maximum(size, 1e-300) * (1 + 2**-20))[1]
        for bits, size in ((31, np.abs(ratios).max(0)), (TOTAL_BITS - 1, reach))
    ]
    rshift = np.minimum(np.minimum(*room), most)
    if rshift.min() < least:
        raise RatioError
    multiplier, offset = (np.rint(np.ldexp(real, rshift)).astype(np.int64) for real in (ratios, offset))
    multiplier = _cancelling(ratios, multiplier)
    # A term matters if it can move the output: by a step, or as a float by what 16 bits would show of the largest.
    # A channel that needs the greatest shift is dead: its values are near the least that a float can hold.
    matters = (sizes > reach / 2**16) & (rshift < most) if out.dtype.is_float else sizes > 1
    if (matters & (np.abs(np.ldexp(ratios, rshift) - multiplier) > _WORST_MULTIPLIER * np.abs(multiplier))).any():
        raise RatioError
    if shift_only:
        spare = np.minimum(np.frexp(np.bitwise_or.reduce(multiplier & -multiplier))[1] - 1, rshift - least).clip(0)
        spare = np.where((np.abs(multiplier) >> spare << spare == np.abs(multiplier)).all(0), spare, 0)
        multiplier, offset, rshift = (
            multiplier >> spare,
            (offset + (1 << spare.astype(np.int64) >> 1)) >> spare,
            rshift - spare,
        )
    limits = clamp if out.dtype.is_float else stored_clamp(clamp, out, nudge or 0.0)
    return Requant(multiplier.astype(np.int32), offset, rshift.astype(np.int32), rounding, limits)


def _cancelling(ratios: np.ndarray, multiplier: np.ndarray) -> np.ndarray:
    """Two terms whose steps are a large power of two apart keep that very ratio, as `x - x.floor()` needs."""
    if len(ratios) != 2 or not ratios.all():
        return multiplier
    small = int(np.abs(ratios[1]).max() < np.abs(ratios[0]).max())
    times = ratios / ratios[small]
    if (np.abs(np.frexp(times)[0]) != 0.5).any() or np.abs(times).max() < _FAR_APART:
        return multiplier
    return (np.trunc(multiplier[1 - small] / times[1 - small]) * times).astype(np.int64)


def stored_clamp(clamp: tuple[float, float], out: TensorType, nudge: float = 0.0) -> tuple[int, int]:
    """Real bounds in stored units. With several scales, `shares_clamp` must hold."""
    scale = float(np.max(out.scale))
    low, high = (int(np.clip(np.rint(bound / scale + nudge) + out.zero_point, out.qmin, out.qmax)) for bound in clamp)
    return low, high


def shares_clamp(clamp: tuple[float, float], out: TensorType) -> bool:
    """Whether one pair of stored bounds serves every channel."""
    if not out.per_channel:
        return True
    smallest = TensorType(out.dtype, float(np.min(out.scale)), out.zero_point, out.qmin, out.qmax)
    return stored_clamp(clamp, smallest) == stored_clamp(clamp, out)


def _snapped(ratios: np.ndarray) -> np.ndarray:
    """Ratios within f32 error of a number with few bits become that number."""
    fraction, exponent = np.frexp(ratios)
    short = np.rint(fraction * 256) / 256
    return np.where(np.abs(short - fraction) < 4e-7, np.ldexp(short, exponent), ratios)


def exponent_constants(scale: float, fraction_bits: int) -> tuple[int, int, int]:
    """For Softmax: the multiplier, rshift and limit that take a difference of stored logits to a base-2 exponent."""
    per_step = min(scale / math.log(2), 32) * 2**fraction_bits
    limit = min(math.ceil(32 * 2**fraction_bits / per_step), 65535)
    rshift = max(min(30 - math.frexp(per_step * limit)[1], 31), 0)
    return round(math.ldexp(per_step, rshift)), rshift, limit
