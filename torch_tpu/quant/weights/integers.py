"""Integer weights: symmetric, with one scale for each output channel, and a bias that cancels their mean error."""

import warnings
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.ops import Conv
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.scales import power_of_two, stored
from torch_tpu.quant.weights.cache import WeightCache

STORAGE = {4: DType.I4, 8: DType.I8, 16: DType.I16}
BITS = {storage: bits for bits, storage in STORAGE.items()}
_SLICE = 2**17  # weights rounded at once, which bounds the memory that it takes and keeps them in the cache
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


class Recipe(NamedTuple):
    """How one layer's weights are to be stored. `means` are those of its input's channels, in real units.

    Trained weights have `steps`, and take the least storage that holds them, from `storage` up.
    """

    storage: DType
    dyadic: bool = False
    means: np.ndarray | None = None
    refined: Refinement | None = None
    steps: np.ndarray | None = None


class StaleRefinement(UserWarning):
    """A layer is compiled otherwise than it was refined."""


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


def stored_weight(op: Conv, recipe: Recipe, cache: WeightCache) -> IntegerWeight:
    """The weight of an op whose input has its final type. That input's scales, if it has several, fold into it."""
    given, (storage, dyadic, means, refined, steps) = op.inputs[0].type, recipe
    scales = np.array(given.scale) if given.per_channel else None

    def make(weight: Tensor) -> IntegerWeight:
        assert weight.data is not None
        if storage.is_float:
            kind = TensorType.plain(storage)
            return IntegerWeight(replace(weight, type=kind, data=stored(weight.data, kind)), np.zeros(1))
        if steps is not None:
            return _trained(weight, steps, storage, scales)
        return _refined(weight, op.groups, recipe, scales) or _rounded(weight, op.groups, recipe, scales)

    known = None if means is None else means.tobytes()
    return cache.get(op.weight, (storage, dyadic, given.per_channel and given.scale, known, refined), make)


def _refined(weight: Tensor, groups: int, recipe: Recipe, input_scales: np.ndarray | None) -> IntegerWeight | None:
    if not (refined := recipe.refined):
        return None
    rows, bits = folded_rows(weight, groups, input_scales), BITS[recipe.storage]
    if (refined.recipe, refined.bits, refined.integers.shape) == (
        recipe_of(rows, bits, recipe.dyadic),
        bits,
        rows.shape,
    ):
        return refined.weight(weight)
    message = (
        "torch_tpu: some layers have another precision or scheme than when refine ran, so their weights are "
        "rounded to nearest. Run refine again with these options for the best accuracy."
    )
    warnings.warn(message, StaleRefinement, stacklevel=1)
    return None


def _rounded(weight: Tensor, groups: int, recipe: Recipe, input_scales: np.ndarray | None) -> IntegerWeight:
    """To nearest, a slice of outputs at a time. Raises FloatingPointError if a weight is not finite."""
    assert weight.data is not None
    count, width, limits = weight.shape[0], weight.shape[-1], limits_of(BITS[recipe.storage])
    integers = np.empty((count, weight.size // count), recipe.storage.numpy)
    scales, correction = np.empty(count, np.float32), np.zeros(count)
    means = recipe.means if recipe.means is None or input_scales is None else recipe.means / input_scales
    length = max(_SLICE // integers.shape[1], 1)
    for part in (slice(start, start + length) for start in range(0, count, length)):
        group = np.arange(count)[part] // (count // groups)
        real = weight.data[part].reshape(len(group), -1, width)
        if input_scales is not None:
            real = real * input_scales.astype(np.float32).reshape(groups, 1, -1)[group]
        rows = real.reshape(len(group), -1)
        scales[part] = _row_scales(rows, limits, recipe)
        steps = rows / scales[part, None]
        integers[part] = nearest = np.rint(steps).clip(*limits)
        if means is not None:
            lost = (steps - nearest).reshape(real.shape).sum(1, dtype=np.float64)
            correction[part] = (lost * means.reshape(groups, -1)[group]).sum(1) * scales[part]
    return IntegerWeight(_tensor(weight, integers, scales, recipe.storage, limits), correction)


def _row_scales(rows: np.ndarray, limits: tuple[int, int], recipe: Recipe) -> np.ndarray:
    peaks = np.maximum(rows.max(1), -rows.min(1))
    if not np.isfinite(peaks).all():
        raise FloatingPointError
    scales = np.where(peaks > 1e-30, peaks / np.float32(limits[1]), np.float32(1))
    if recipe.storage is DType.I4:
        tried = (scales[:, None] * np.float32(clip) for clip in _CLIPS)
        losses = [np.square(np.rint(rows / each).clip(*limits) * each - rows).sum(1) for each in tried]
        scales = scales * _CLIPS[np.argmin(losses, 0)].astype(np.float32)
    return power_of_two(scales).astype(np.float32) if recipe.dyadic else scales


def _trained(weight: Tensor, steps: np.ndarray, least: DType, input_scales: np.ndarray | None) -> IntegerWeight:
    """The integers that a model was trained with. Only a depthwise weight can take `input_scales` and keep them."""
    assert weight.data is not None
    integers = np.rint(weight.data.reshape(len(steps), -1) / steps[:, None])
    low, high = int(integers.min()), int(integers.max())
    dtype = next(d for d in BITS if BITS[d] >= BITS[least] and d.limits[0] <= low and high <= d.limits[1])
    scales = steps if input_scales is None else steps * input_scales
    return IntegerWeight(_tensor(weight, integers, scales, dtype, dtype.limits), np.zeros(len(steps)))
