"""Restates PyTorch's quantising ops as `fake_quant`, while the tracer runs them.

Each function takes the tracer and then the op's arguments, as a decomposition does. They are listed by the op's name,
since most of these ops exist only once their library has been imported.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu.fx_ir.fake_quant import fake_quant, to_integers
from torch_tpu.importers.pytorch.refusals import dynamic_scales, grouped_scales, other_format, refusal

_MOST_STEPS = 2**16  # a wider grid is a bias's, which the device carries at full precision


class Grid(NamedTuple):
    """`scale` and `zero_point` broadcast against the tensor."""

    scale: Tensor
    zero_point: Tensor
    qmin: int
    qmax: int
    rounding: str = "half_even"

    def decodes_like(self, other: "Grid") -> bool:
        return torch.equal(self.scale, other.scale) and torch.equal(self.zero_point, other.zero_point)


def block_shape(path: str, shape: Sequence[int], block: Sequence[int], qmin: int, qmax: int) -> list[int]:
    """The shape of the scales of a tensor that has one for each block. They may vary along one axis only."""
    counts = [size // length for size, length in zip(shape, block, strict=True)]
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if len(varying) > 1 or any(block[axis] > 1 for axis in varying):
        raise grouped_scales(path, math.prod(block), (qmax - qmin).bit_length())
    return counts


def _grid(t: Any, scale: Any, zero_point: Any, qmin: Any, qmax: Any, shape: Sequence[int] = ()) -> Grid:
    path = t.namer.place.path
    if not t.is_constant(scale, zero_point, qmin, qmax):
        raise dynamic_scales(path)
    scales = torch.as_tensor(scale).float().reshape(shape)
    if not (scales.isfinite() & (scales > 0)).all():
        raise refusal(path, "a quantiser's scale is zero, negative or not finite", "Quantise the model again")
    zeros = torch.zeros(shape) if zero_point is None else torch.as_tensor(zero_point).float().reshape(shape)
    return Grid(scales, zeros, int(qmin), int(qmax))


def _along(x: Tensor, axis: int) -> list[int]:
    return [x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim)]


def _snapped(t: Any, x: Tensor, grid: Grid) -> Tensor:
    x = x.float()
    if t.is_constant(x) and grid.rounding == "half_even":  # PyTorch multiplies by the reciprocal, which decides ties
        x = (x * grid.scale.reciprocal()).round() * grid.scale
    return fake_quant(x, *grid)


def _require_integers(t: Any, dtype: torch.dtype) -> None:
    if dtype.is_floating_point:
        raise other_format(t.namer.place.path, dtype)


# For integers that were just made: their node, and the floats on a grid that they stand for. Dequantising reads those
# floats, so the integers drop out of the graph unless the model computes on them or returns them.
_twins = WeakIdKeyDictionary()


def _quantise(t: Any, x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    _require_integers(t, dtype)
    real = _snapped(t, x, grid)
    integers = to_integers(real / grid.scale + grid.zero_point, grid.qmin, grid.qmax, dtype)
    _twins[integers] = t.node(integers), real, grid
    return integers


def _dequantise(t: Any, integers: Tensor, grid: Grid, dtype: Any) -> Tensor:
    _require_integers(t, integers.dtype)
    node, real, made_on = _twins.get(integers, (None, None, grid))
    if node is not t.node(integers) or not grid.decodes_like(made_on):
        real = (integers.float() - grid.zero_point) * grid.scale
        real = real if grid.qmax - grid.qmin >= _MOST_STEPS else fake_quant(real, *grid)
    return real.to(dtype if isinstance(dtype, torch.dtype) else torch.float32, copy=True)


def _fake_per_tensor(t: Any, x: Tensor, *numbers: Any) -> Tensor:
    return _snapped(t, x, _grid(t, *numbers)).to(x.dtype)


def _fake_per_channel(t: Any, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, qmin: int, qmax: int) -> Tensor:
    grid = _grid(t, scale, zero_point, qmin, qmax, _along(x, axis))
    rounding = "shifted_half_even" if zero_point.is_floating_point() else "half_even"
    return _snapped(t, x, grid._replace(rounding=rounding)).to(x.dtype)


def _learnt_per_tensor(t: Any, x: Tensor, scale: Tensor, zero_point: Tensor, qmin: int, qmax: int, _: float) -> Tensor:
    return _fake_per_tensor(t, x, scale, zero_point.round().clamp(qmin, qmax), qmin, qmax)


def _learnt_per_channel(
    t: Any, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, qmin: int, qmax: int, _: float
) -> Tensor:
    return _fake_per_channel(t, x, scale, zero_point.round().clamp(qmin, qmax).int(), axis, qmin, qmax)


def _quantise_per_tensor(t: Any, x: Tensor, scale: Any, zero_point: Any, qmin: Any, qmax: Any, dtype: Any) -> Tensor:
    return _quantise(t, x, _grid(t, scale, zero_point, qmin, qmax), dtype)


def _dequantise_per_tensor(
    t: Any, x: Tensor, scale: Any, zero_point: Any, qmin: Any, qmax: Any, _: Any, result: Any
) -> Tensor:
    return _dequantise(t, x, _grid(t, scale, zero_point, qmin, qmax), result)


def _quantise_per_channel(
    t: Any, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, qmin: int, qmax: int, dtype: Any
) -> Tensor:
    return _quantise(t, x, _grid(t, scale, zero_point, qmin, qmax, _along(x, axis)), dtype)


def _dequantise_per_channel(
    t: Any, x: Tensor, scale: Tensor, zero_point: Any, axis: int, qmin: int, qmax: int, _: Any, result: Any
) -> Tensor:
    return _dequantise(t, x, _grid(t, scale, zero_point, qmin, qmax, _along(x, axis)), result)


def _block_grid(
    t: Any, x: Tensor, block: Sequence[int], scale: Tensor, zero_point: Any, dtype: Any, qmin: Any, qmax: Any
) -> Grid:
    _require_integers(t, dtype)
    if not t.is_constant(scale):
        raise dynamic_scales(t.namer.place.path)
    qmin, qmax = torch.iinfo(dtype).min if qmin is None else qmin, torch.iinfo(dtype).max if qmax is None else qmax
    return _grid(t, scale, zero_point, qmin, qmax, block_shape(t.namer.place.path, x.shape, block, qmin, qmax))


def _quantise_blocks(t: Any, x: Tensor, block: Any, scale: Tensor, zero_point: Any, dtype: Any, *bounds: Any) -> Tensor:
    return _quantise(t, x, _block_grid(t, x, block, scale, zero_point, dtype, *bounds), dtype)


def _dequantise_blocks(t: Any, x: Tensor, *arguments: Any) -> Tensor:
    return _dequantise(t, x, _block_grid(t, x, *arguments[:-1]), arguments[-1])


def _group_grid(t: Any, x: Tensor, scale: Tensor, zero_point: Any, qmin: int, qmax: int, dtype: Any, size: int) -> Grid:
    block = [*[1] * (x.ndim - 1), min(size, x.shape[-1])]
    return _block_grid(t, x, block, scale, zero_point, dtype, qmin, qmax)


def _quantise_groups(t: Any, x: Tensor, *arguments: Any) -> Tensor:
    return _quantise(t, x, _group_grid(t, x, *arguments), arguments[-2])


def _dequantise_groups(t: Any, x: Tensor, *arguments: Any) -> Tensor:
    return _dequantise(t, x, _group_grid(t, x, *arguments[:-1]), arguments[-1])


def _per_token(t: Any, *_: Any) -> Tensor:
    raise dynamic_scales(t.namer.place.path)


def _float8(t: Any, *_: Any) -> Tensor:
    raise other_format(t.namer.place.path, "float8")


QUANTISER_OPS: dict[str, Callable[..., Tensor]] = {
    "aten::fake_quantize_per_tensor_affine": _fake_per_tensor,
    "aten::fake_quantize_per_channel_affine": _fake_per_channel,
    "aten::_fake_quantize_learnable_per_tensor_affine": _learnt_per_tensor,
    "aten::_fake_quantize_learnable_per_channel_affine": _learnt_per_channel,
    "quantized_decomposed::quantize_per_tensor": _quantise_per_tensor,
    "quantized_decomposed::dequantize_per_tensor": _dequantise_per_tensor,
    "quantized_decomposed::quantize_per_channel": _quantise_per_channel,
    "quantized_decomposed::dequantize_per_channel": _dequantise_per_channel,
    "quantized_decomposed::quantize_per_channel_group": _quantise_groups,
    "quantized_decomposed::dequantize_per_channel_group": _dequantise_groups,
    "quantized_decomposed::quantize_per_token": _per_token,
    "torchao::quantize_affine": _quantise_blocks,
    "torchao::dequantize_affine": _dequantise_blocks,
    "torchao::quantize_affine_float8_non_decomposed": _float8,
    "torchao::dequantize_affine_float8_non_decomposed": _float8,
}
