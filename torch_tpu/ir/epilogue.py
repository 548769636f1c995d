"""The last step of every arithmetic op: from its exact terms to the stored output.

Each array's last axis has one entry, or one for each channel (position on the output's last axis).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

ROUNDINGS = ("half_up", "half_away", "half_even", "double")
UNBOUNDED = (-math.inf, math.inf)
TOTAL_BITS = 62


@dataclass(frozen=True, eq=False)
class Affine:
    """For float inputs: clamp(Σ term × scale + shift), in f32. NaN passes through the clamp."""

    scale: np.ndarray  # f32 [terms, channels]
    shift: np.ndarray  # f32 [channels]
    clamp: tuple[float, float] = UNBOUNDED

    @property
    def channels(self) -> int:
        return len(self.shift)


@dataclass(frozen=True, eq=False)
class Requant:
    """For integer inputs. With total = Σ term × multiplier + offset, and |total| < 2^62, the output is

    - as an integer: clamp(round(total / 2^rshift) + zero_point), with 0 ≤ rshift ≤ 62 and `clamp` in stored units;
    - as a float: clamp(f32(total) × 2^−rshift), with −64 ≤ rshift ≤ 126. Both steps are exact or correctly rounded.

    `offset` carries the bias, so a bias is never rounded to the accumulator's step and cannot overflow it.
    The rounding `double` is gemmlowp's: half up by min(rshift, 31) bits, then half away from zero by the rest.
    """

    multiplier: np.ndarray  # i32 [terms, channels], signed
    offset: np.ndarray  # i64 [channels]
    rshift: np.ndarray  # i32 [channels]
    rounding: str
    clamp: tuple[float, float]

    @property
    def channels(self) -> int:
        return len(self.offset)


Epilogue = Affine | Requant


def affine(*scales: Any, shift: Any = 0.0) -> Affine:
    """An epilogue with one scale for each term. Any argument may be a vector along the channels."""
    *rows, offset = np.broadcast_arrays(*(np.asarray(x, np.float32).reshape(-1) for x in (*scales, shift)))
    return Affine(np.stack(rows), offset.copy())
