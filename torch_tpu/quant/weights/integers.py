"""Integer weights: symmetric, with one scale for each output channel, and a bias that cancels their mean error."""

import warnings
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.scales import power_of_two

T = TypeVar("T")
STORAGE = {4: DType.I4, 8: DType.I8, 16: DType.I16}
_CLIPS = np.linspace(1, 0.4, 13)  # fractions of a channel's largest weight, tried at four bits


class IntegerWeight(NamedTuple):
    """`correction` is added to each output's real accumulator."""

    tensor: Tensor
    correction: np.ndarray


@dataclass(frozen=True, eq=False)
class Refinement:
    """What `refine` chose for one layer, a row for each output. It holds only for the inputs that `recipe` digests."""

    recipe: str
    bits: int
    integers: np.ndarray  # i8 [outputs, depth]
    scales: np.ndarray  # f32
    correction: np.ndarray  # f32

    def weight(self, like: Tensor) -> IntegerWeight:
        tensor = _tensor(like, self.integers, self.scales, STORAGE[self.bits], limits_of(self.bits))
        return IntegerWeight(tensor, self.correction.astype(np.float64))


class StaleRefinement(UserWarning):
    """A layer is compiled otherwise than it was refined."""


class WeightCache:
    """Lets the programs of one model, at any shapes, share their constants and the work of quantising them."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[np.ndarray, dict[Hashable, Any]]] = {}

    def get(self, weight: Tensor, recipe: Hashable, make: Callable[[Tensor], T]) -> T:
        assert weight.data is not None
        entry = self._entries.get(weight.name)
        if entry is None or not np.array_equal(entry[0], weight.data):
            entry = self._entries[weight.name] = weight.data, {}
        data, made = entry
        if recipe not in made:
            while len(made) >= 4:
                del made[next(iter(made))]
            made[recipe] = make(replace(weight, data=data))
        return made[recipe]


def by_input_channel(values: np.ndarray, weight: np.ndarray, groups: int) -> np.ndarray:
    """A vector along a convolution's input channels, shaped to broadcast against its weight."""
    rows = values.reshape(groups, -1)
    rows = rows if groups == 1 else rows.repeat(len(weight) // groups, 0)
    return rows.reshape(len(rows), *[1] * (weight.ndim - 2), -1)


def _tensor(like: Tensor, integers: np.ndarray, scales: np.ndarray, dtype: DType, limits: tuple[int, int]) -> Tensor:
    kind = TensorType(dtype, tuple(scales.tolist()), 0, *limits)
    return Tensor(like.name, like.shape, kind, integers.astype(dtype.numpy, copy=False).reshape(like.shape))


def limits_of(bits: int) -> tuple[int, int]:
    return (-8, 7) if bits == 4 else (-(2 ** (bits - 1)) + 1, 2 ** (bits - 1) - 1)


def folded_rows(weight: Tensor, groups: int, input_scales: np.ndarray | None) -> np.ndarray:
    """The real weight, a row for each output, multiplied by its input's per-channel scales if there are any."""
    real = weight.data
    assert real is not None
    if input_scales is not None:
        real = real * by_input_channel(input_scales.astype(np.float32), real, groups)
    return real.reshape(len(real), -1)


def recipe_of(rows: np.ndarray, bits: int, dyadic: bool) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(rows).data, 2 * bits + dyadic):08x}"


def quantise_weight(
    weight: Tensor,
    groups: int,
    bits: int,
    dyadic: bool,
    input_scales: np.ndarray | None,
    means: np.ndarray | None,
    refined: Refinement | None = None,
) -> IntegerWeight:
    """`input_scales` fold into the weight. `means` are those of the input's channels, in real units."""
    rows, (low, high) = folded_rows(weight, groups, input_scales), limits_of(bits)
    if refined:
        if (refined.recipe, refined.bits, refined.integers.shape) == (recipe_of(rows, bits, dyadic), bits, rows.shape):
            return refined.weight(weight)
        message = (
            "torch_tpu: some layers have another precision or scheme than when refine ran, so their weights are "
            "rounded to nearest. Run refine again with these options for the best accuracy."
        )
        warnings.warn(message, StaleRefinement, stacklevel=1)
    peaks = np.maximum(rows.max(1), -rows.min(1))
    scales = np.where(peaks > 1e-30, peaks / np.float32(high), np.float32(1))
    if bits == 4:
        losses = [
            np.square(np.rint(rows / s).clip(low, high) * s - rows).sum(1)
            for s in (scales[:, None] * np.float32(clip) for clip in _CLIPS)
        ]
        scales = scales * _CLIPS[np.argmin(losses, 0)].astype(np.float32)
    if dyadic:
        scales = power_of_two(scales).astype(np.float32)
    steps = rows / scales[:, None]
    integers = np.rint(steps).clip(low, high)
    correction = np.zeros(len(rows))
    if means is not None:
        means = means if input_scales is None else means / input_scales
        lost = (steps - integers).reshape(groups, len(rows) // groups, -1, weight.shape[-1]).sum(2, dtype=np.float64)
        correction = (lost * means.reshape(groups, 1, -1)).sum(2).ravel() * scales
    return IntegerWeight(_tensor(weight, integers, scales, STORAGE[bits], (low, high)), correction)


def trained_weight(weight: Tensor, steps: np.ndarray, packs: bool, input_scales: np.ndarray | None) -> IntegerWeight:
    """The integers that a model was trained with, in the least storage that holds them.

    Only a depthwise weight can take `input_scales` without being rounded again.
    """
    assert weight.data is not None
    integers = np.rint(weight.data.reshape(len(steps), -1) / steps[:, None])
    low, high = int(integers.min()), int(integers.max())
    dtype = next(d for d in (DType.I4, DType.I8, DType.I16)[not packs :] if d.limits[0] <= low and high <= d.limits[1])
    scales = steps if input_scales is None else steps * input_scales
    return IntegerWeight(_tensor(weight, integers, scales, dtype, dtype.limits), np.zeros(len(steps)))
