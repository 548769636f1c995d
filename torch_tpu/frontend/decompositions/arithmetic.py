"""Elementwise ops and matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(t: Recorder, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value), x)


@decomposes(aten.tril.default)
def _tril(t: Recorder, x: Tensor, diagonal: int, op: Any = aten.tril.default) -> Any:
    if t.is_constant(x):
        return NotImplemented
    keep = op(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
    return torch.where(keep, x, x.new_zeros(()))


@decomposes(aten.triu.default)
def _triu(t: Recorder, x: Tensor, diagonal: int) -> Any:
    return _tril(t, x, diagonal, aten.triu.default)


@decomposes(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _mm(t: Recorder, a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


@decomposes(aten.addmm.default, aten.baddbmm.default)
def _addmm(t: Recorder, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    if not a.is_floating_point():
        return NotImplemented
    product = torch.matmul(a, b) if alpha == 1 else torch.matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@decomposes(aten.linear.default)
def _linear(t: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if t.is_constant(weight, bias) and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return NotImplemented
    product = torch.matmul(x, weight.t())
    return product if bias is None else product + bias


@decomposes(aten.addcmul.default)
def _addcmul(t: Recorder, x: Tensor, a: Tensor, b: Tensor, value: float) -> Tensor:
    return torch.add(x, a * b, alpha=value)


@decomposes(aten.addcdiv.default)
def _addcdiv(t: Recorder, x: Tensor, a: Tensor, b: Tensor, value: float) -> Tensor:
    return torch.add(x, a / b, alpha=value)


@decomposes(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(t: Recorder, start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start + (end - start) * weight


@decomposes(aten.glu.default)
def _glu(t: Recorder, x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@decomposes(aten.prelu.default)
def _prelu(t: Recorder, x: Tensor, weight: Tensor) -> Tensor:
    if weight.numel() == 1 and t.is_constant(weight):
        return functional.leaky_relu(x, weight.item())
    slope = weight.reshape(-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else weight.reshape(())
    return t.record(composites.prelu, x=x, slope=slope.to(x.dtype))


@decomposes(aten.rrelu.default)
def _rrelu(t: Recorder, x: Tensor, lower: float, upper: float, training: bool, _: Any) -> Tensor:
    """In eval mode."""
    if training:
        t.refuse_training()
    return functional.leaky_relu(x, (lower + upper) / 2)


@decomposes(aten.clamp.Tensor, aten.clamp_min.Tensor)
def _clamp(t: Recorder, x: Tensor, low: Tensor | None, high: Tensor | None = None) -> Tensor:
    if all(bound is None or (bound.ndim == 0 and t.is_constant(bound)) for bound in (low, high)):
        return x.clamp(None if low is None else low.item(), None if high is None else high.item())
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@decomposes(aten.clamp_max.Tensor)
def _clamp_max(t: Recorder, x: Tensor, high: Tensor) -> Tensor:
    return _clamp(t, x, None, high)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default, aten.floor_divide.Scalar)
def _rounded_div(t: Recorder, x: Any, y: Any, rounding: str | None = "floor") -> Any:
    if t.is_constant(x, y) or not torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return getattr(torch, rounding)(x / y) if rounding else x / y


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(t: Recorder, x: Any, y: Any, rounding: str = "floor") -> Any:
    times = _rounded_div(t, x, y, rounding)
    return times if times is NotImplemented else x - times * y


@decomposes(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(t: Recorder, x: Tensor, y: Any) -> Any:
    return _remainder(t, x, y, "trunc")


@decomposes(aten.round.decimals)
def _round(t: Recorder, x: Tensor, decimals: int) -> Any:
    if t.is_constant(x) or not x.is_floating_point():
        return NotImplemented
    return (x * 10.0**decimals).round() / 10.0**decimals


@decomposes(aten.frac.default)
def _frac(t: Recorder, x: Tensor) -> Tensor:
    return x - x.trunc()


@decomposes(aten.heaviside.default)
def _heaviside(t: Recorder, x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))


@decomposes(aten.__lshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar)
def _left_shift(t: Recorder, x: Tensor, bits: int) -> Any:
    """By a number."""
    return x * 2**bits if _can_shift(x, bits) else NotImplemented


@decomposes(aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)
def _right_shift(t: Recorder, x: Tensor, bits: int) -> Any:
    """By a number."""
    return x // 2**bits if _can_shift(x, bits) else NotImplemented


@decomposes(aten.bitwise_and.Scalar)
def _low_bits(t: Recorder, x: Tensor, mask: int) -> Any:
    """On integers, a mask of the low bits."""
    return x % (mask + 1) if not mask & mask + 1 and mask >= 0 and _can_shift(x, mask.bit_length()) else NotImplemented


def _can_shift(x: Tensor, bits: int) -> bool:
    return not x.is_floating_point() and x.dtype != torch.bool and 0 <= bits < torch.iinfo(x.dtype).bits - 1
