"""Quantisers, and the conversions between integers and the floats that they stand for."""

import torch
from torch import Tensor

from torch_tpu.fx_ir.fake_quant import fake_quant, to_integers
from torch_tpu.importers.onnx.graph import DTYPES, Node, type_name
from torch_tpu.importers.onnx.registry import op


def _on_axis(values: Tensor, x: Tensor, axis: int) -> Tensor:
    if values.numel() == 1:
        return values.reshape(()) if values.dim() else values
    return values.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim())) if values.dim() == 1 else values


@op(":FakeQuant")
def quantiser(x: Tensor, scale: Tensor, zero_point: Tensor, *, axis: int, qmin: int, qmax: int) -> Tensor:
    x = x.float() if x.dtype.itemsize < scale.dtype.itemsize else x
    return fake_quant(x, _on_axis(scale, x, axis), _on_axis(zero_point, x, axis), qmin, qmax, "half_even")


@op(":Integers")
def integers(x: Tensor, scale: Tensor, zero_point: Tensor, *, axis: int, qmin: int, qmax: int, storage: str) -> Tensor:
    steps = x.float() / _on_axis(scale, x, axis).float() + _on_axis(zero_point, x, axis).float()
    return to_integers(steps, qmin, qmax, getattr(torch, storage))


@op(":Real")
def real(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int) -> Tensor:
    steps = x.float() if zero_point is None else x.float() - _on_axis(zero_point, x, axis).float()
    return (steps * _on_axis(scale, x, axis)).to(scale.dtype)


def _refused_variant(node: Node) -> str | None:
    if node.attributes.get("block_size"):
        return "blocked scales"
    if node.attributes.get("precision", 0) not in (0, 1):
        return f"precision={type_name(node.attributes['precision'])}"
    stored = node.attributes.get("output_dtype", 0)
    if stored and stored not in DTYPES and type_name(stored) not in ("uint16", "int4", "uint4", "int2", "uint2"):
        return f"output_dtype={type_name(stored)}"
    return None


@op("QuantizeLinear", limit=_refused_variant)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    output_dtype: int = 0,
    block_size: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Only for scales that the graph computes: a node with constant ones becomes a quantiser."""
    dtype = zero_point.dtype if zero_point is not None else DTYPES[output_dtype] if output_dtype else torch.uint8
    steps = torch.round((x.float() if dtype.itemsize > 1 else x) / _on_axis(scale, x, axis)).float()
    steps = steps if zero_point is None else steps + _on_axis(zero_point, x, axis)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@op("DequantizeLinear", limit=_refused_variant)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    output_dtype: int = 0,
    block_size: int = 0,
) -> Tensor:
    result = real(x, scale, zero_point, axis=axis)
    return result.to(DTYPES[output_dtype]) if output_dtype else result
