"""TFLite's average pool and resizing, which work on a file's raw integers and keep their scale.

A weighted mean over two axes is a `Resample` of each, with the first kept exact in 32 bits.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import TOTAL_BITS, Requant
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite.arithmetic import ending
from torch_tpu.ir.tflite.grids import Clamp, nominal_scale

POSITION_BITS = 10  # fraction bits of a position in a bilinear resize
_MOST_TOTAL = 2**24  # of the weights in one mean


class Taps(NamedTuple):
    """For each output along one axis, the inputs that it reads and their weights, which add up to `total`."""

    indices: np.ndarray
    weights: np.ndarray

    @property
    def total(self) -> int:
        return int(self.weights[0].sum())


class Sampling(NamedTuple):
    """The options of both resizing operators."""

    align_corners: bool
    half_pixel_centers: bool


class Window(NamedTuple):
    """Of an average pool with SAME padding, along one axis."""

    kernel: int
    stride: int


SAMPLINGS = (Sampling(False, False), Sampling(False, True), Sampling(True, False))


def same_padding(size: int, extent: int, stride: int) -> tuple[int, int]:
    """The outputs under TFLite's SAME padding, and how much of it comes before the input."""
    count = -(-size // stride)
    return count, max((count - 1) * stride + extent - size, 0) // 2


def nearest_indices(size: int, count: int, sampling: Sampling) -> np.ndarray:
    aligned = sampling.align_corners and count > 1
    step = np.float32(size - aligned) / np.float32(count - aligned)
    positions = (np.arange(count, dtype=np.float32) + np.float32(sampling.half_pixel_centers / 2)) * step
    return np.minimum(np.floor(positions.astype(np.float64) + sampling.align_corners / 2), size - 1).astype(np.int32)


def bilinear_walk(size: int, count: int, sampling: Sampling) -> tuple[int, int]:
    """The first output's position among the inputs, and the step between outputs."""
    aligned = sampling.align_corners and count > 1
    step = ((size - aligned << POSITION_BITS) + (count - aligned) // 2) // (count - aligned)
    return (step // 2 - (1 << POSITION_BITS - 1)) * sampling.half_pixel_centers, step


def bilinear_taps(size: int, count: int, sampling: Sampling) -> Taps:
    first, step = bilinear_walk(size, count, sampling)
    lower, part = np.divmod(first + step * np.arange(count), 1 << POSITION_BITS)
    indices = np.stack([lower, lower + (part > 0)], 1).clip(0, size - 1)
    return Taps(indices, np.stack([(1 << POSITION_BITS) - part, part], 1))


def average_taps(size: int, kernel: int, stride: int) -> Taps:
    """Under SAME padding, which does not count."""
    count, before = same_padding(size, kernel, stride)
    indices = np.arange(count)[:, None] * stride + np.arange(kernel) - before
    inside = (indices >= 0) & (indices < size)
    counts = inside.sum(1, keepdims=True)
    total = min(math.lcm(*np.unique(counts).tolist()), 2 * _MOST_TOTAL)  # where that cuts it, `divides_exactly` fails
    return Taps(indices.clip(0, size - 1), inside * (total // counts))


def divided(count: int, x: TensorType, out: TensorType, origin: int, clamp: Clamp) -> Requant:
    """From a sum of `count` values to their mean as it is stored, rounded half away from the stored value `origin`.

    The multiplier is a little too large, which moves a tie away from the origin and is too little to move the rest.
    """
    multiplier, rshift = _reciprocal(count, x)
    offset = (x.zero_point - origin) * count * multiplier + (origin - out.zero_point << rshift)
    return ending(multiplier, offset, rshift, "half_up", clamp)


def divides_exactly(count: int, x: TensorType) -> bool:
    """Whether the error of `divided` stays below the least distance between a mean and a tie."""
    multiplier, rshift = _reciprocal(count, x)
    excess = multiplier * count - (1 << rshift)
    return count < _MOST_TOTAL and 2 * count * excess * 256**x.dtype.itemsize < 1 << rshift


def _reciprocal(count: int, x: TensorType) -> tuple[int, int]:
    rshift = min(29 + count.bit_length(), TOTAL_BITS - 2 - 8 * x.dtype.itemsize)
    return (1 << rshift) // count + 1, rshift


def weighted_mean(x: Tensor, out: Tensor, down: Taps, across: Taps, end: Requant) -> list[ops.Op]:
    """Over the height and width of an image."""
    reach = x.type.magnitude * down.total
    exact = TensorType(DType.I32, float(nominal_scale(x.type)) / down.total, 0, -reach, reach)
    rows = Tensor(f"{out.name}.rows", (*out.shape[:2], *x.shape[2:]), exact)
    unrounded = ending(1, 0, 0, "half_up", (-reach, reach))
    return [
        replace(_resample(1, down), inputs=(x,), outputs=(rows,), epilogue=unrounded),
        replace(_resample(2, across), inputs=(rows,), outputs=(out,), epilogue=end),
    ]


def _resample(axis: int, taps: Taps) -> ops.Resample:
    return ops.Resample(axis=axis, indices=taps.indices.astype(np.int32), weights=taps.weights.astype(np.int32))


def weighings(size: int, count: int, width: int) -> Iterator[tuple[Sampling | Window, Taps]]:
    """Each way in which an operator takes `size` inputs to `count` outputs, reading up to `width` for each."""
    for sampling in SAMPLINGS if width <= 2 else ():
        yield sampling, bilinear_taps(size, count, sampling)
    stride = -(-size // count)
    while -(-size // stride) == count and stride <= max(size, width):
        yield Window(width, stride), average_taps(size, width, stride)
        stride += 1


def one_operator(down: Sampling | Window, across: Sampling | Window) -> bool:
    """Whether one operator can weigh the height and the width in these ways."""
    return isinstance(across, Window) if isinstance(down, Window) else isinstance(across, Sampling) and down == across
