"""Fourier transforms, whose complex values are pairs along a last axis."""

from typing import Any

import torch
from torch import Tensor

from torch_tpu.importers.onnx.graph import DTYPES
from torch_tpu.importers.onnx.ops.movement import as_scalar
from torch_tpu.importers.onnx.registry import op


def _signal(pairs: Tensor) -> Tensor:
    pairs = pairs.float() if pairs.dtype.itemsize < 4 else pairs
    return pairs[..., 0] if pairs.shape[-1] == 1 else torch.complex(pairs[..., 0], pairs[..., 1])


@op("DFT", lists=("length", "along"))
def dft(
    x: Tensor, length: Any = None, along: Any = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    """The axis is an attribute before opset 20, and an input from then on."""
    axis = axis if opset < 20 else as_scalar(-2 if along is None else along)
    transforms = (torch.fft.rfft, torch.fft.irfft) if onesided else (torch.fft.fft, torch.fft.ifft)
    result = transforms[inverse](_signal(x), as_scalar(length), axis % x.dim())
    return (torch.view_as_real(result) if result.is_complex() else result.unsqueeze(-1)).to(x.dtype)


@op("STFT", lists=("step", "length"))
def stft(x: Tensor, step: Any, window: Tensor | None = None, length: Any = None, *, onesided: int = 1) -> Tensor:
    signal = _signal(x if x.dim() == 3 else x.unsqueeze(-1))
    window = x.new_ones(as_scalar(length) or x.shape[1]) if window is None else window
    window = window.to(signal.real.dtype)
    bins = torch.stft(
        signal, len(window), as_scalar(step), None, window, center=False, onesided=bool(onesided), return_complex=True
    )
    return torch.view_as_real(bins).transpose(1, 2).to(x.dtype)


@op("MelWeightMatrix", lists=("bands", "length", "rate", "lowest", "highest"))
def mel_weights(
    bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, output_datatype: int = 1, device: Any = None
) -> Tensor:
    """Triangles between whole bins, spaced evenly in mels."""
    bands, length = as_scalar(bands), as_scalar(length)
    low, high = (torch.tensor([as_scalar(lowest), as_scalar(highest)], dtype=torch.float64) / 700).log1p()
    hertz = 700 * (low + torch.arange(bands + 2, dtype=torch.float64) * (high - low) / (bands + 2)).expm1()
    corners, bins = ((length + 1) * hertz / as_scalar(rate)).floor(), torch.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = torch.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)).clamp(min=0)
    return torch.where(bins == peak, 1, slopes).to(device, DTYPES[output_datatype])
