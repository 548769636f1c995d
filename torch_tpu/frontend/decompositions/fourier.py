"""Fourier transforms of fixed size as matrix products, and arithmetic on their complex results as on pairs of reals.

Each takes its operands apart and puts its result together. A later pass cancels those steps where they meet.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend.decompositions.registry import decomposes
from torch_tpu.frontend.recorder import Recorder
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten

MOST_POINTS = 4096  # the matrix has twice this squared


def _takes(t: Recorder, x: Tensor, *sizes: int) -> bool:
    plain = x.dtype in (torch.float32, torch.complex64) and x.numel() > 0
    return plain and not t.is_constant(x) and max(sizes, default=0) <= MOST_POINTS


def _waves(size: int, count: int, normalisation: int, forward: bool = True) -> np.ndarray:
    """The transform's first `count` rows. ATen numbers its normalisations by the power of √size that divides."""
    turns = np.arange(count)[:, None] * np.arange(size) % size / size
    return np.exp(turns * 2j * math.pi * (-1 if forward else 1)) / size ** (normalisation / 2)


def _real_rows(waves: np.ndarray) -> Tensor:
    """The real and the imaginary part of each row, in turn."""
    return torch.from_numpy(np.stack([waves.real, waves.imag], 1).reshape(2 * len(waves), -1).astype(np.float32))


def _transformed(t: Recorder, x: Tensor, axis: int, waves: np.ndarray) -> Tensor:
    x = x.movedim(axis, -1)
    if x.is_complex():
        x, waves = _parts(t, x).flatten(-2), np.stack([waves, waves * 1j], -1).reshape(len(waves), -1)
    y = functional.linear(x, _real_rows(waves).to(x.device))
    return _joined(t, y.unflatten(-1, (-1, 2))).movedim(-1, axis)


@decomposes(aten._fft_c2c.default)
def _fft(t: Recorder, x: Tensor, axes: Sequence[int], normalisation: int, forward: bool) -> Any:
    """`fft`, `rfft`, their inverses and their forms over several axes, of up to 4,096 points each."""
    if not _takes(t, x, *(x.shape[axis] for axis in axes)):
        return NotImplemented
    for axis in axes:
        with t.scope("fft"):
            x = _transformed(t, x, axis, _waves(x.shape[axis], x.shape[axis], normalisation, forward))
    return x


@decomposes(aten._fft_r2c.default)
def _real_fft(t: Recorder, x: Tensor, axes: Sequence[int], normalisation: int, onesided: bool) -> Any:
    """`fft`, `rfft`, their inverses and their forms over several axes, of up to 4,096 points each."""
    if not _takes(t, x, *(x.shape[axis] for axis in axes)):
        return NotImplemented
    size = x.shape[axes[-1]]
    with t.scope("fft"):
        x = _transformed(t, x, axes[-1], _waves(size, size // 2 + 1 if onesided else size, normalisation))
    return _fft(t, x, axes[:-1], normalisation, True)


@decomposes(aten._fft_c2r.default)
def _inverse_real_fft(t: Recorder, x: Tensor, axes: Sequence[int], normalisation: int, size: int) -> Any:
    """`fft`, `rfft`, their inverses and their forms over several axes, of up to 4,096 points each."""
    if not _takes(t, x, size, *(x.shape[axis] for axis in axes)):
        return NotImplemented
    x = _fft(t, x, axes[:-1], normalisation, False).movedim(axes[-1], -1)
    bins = np.arange(x.shape[-1])
    mirrored = np.where(2 * bins % size == 0, 1, 2)[:, None]  # each other bin stands for its mirror image too
    with t.scope("fft"):
        matrix = _real_rows(_waves(size, len(bins), normalisation) * mirrored).T
        return functional.linear(_parts(t, x).flatten(-2), matrix.to(x.device)).movedim(-1, axes[-1])


@decomposes(aten.stft.default)
def _stft(t: Recorder, x: Tensor, size: int, hop: int | None, length: int | None, window: Any, *options: Any) -> Any:
    """A convolution, for a real signal, a constant window and up to 4,096 points."""
    normalised, onesided, as_complex, aligned = options
    if not _takes(t, x, size) or x.is_complex() or as_complex is None or aligned or not t.is_constant(window):
        return NotImplemented
    length = length or size
    window = torch.ones(length) if window is None else window
    if window.is_complex() or window.shape != (length,) or not length <= size <= x.shape[-1] or x.ndim > 2:
        return NotImplemented
    before = (size - length) // 2
    rows = _real_rows(_waves(size, size if onesided is False else size // 2 + 1, normalised)).to(x.device)
    kernel = rows * functional.pad(window.to(rows), (before, size - length - before))
    with t.scope("stft"):
        y = functional.conv1d(x.reshape(-1, 1, x.shape[-1]), kernel[:, None], stride=hop or size // 4)
    pairs = y.mT.reshape(*x.shape[:-1], y.shape[-1], -1, 2)
    return _joined(t, pairs).mT if as_complex else pairs.transpose(-2, -3)


def _parts(t: Recorder, z: Tensor) -> Tensor:
    return t.record(composites.as_pairs, z=z)


def _joined(t: Recorder, pairs: Tensor) -> Tensor:
    return t.record(composites.as_complex, x=pairs)


@decomposes(aten.abs.default)
def _abs(t: Recorder, z: Tensor) -> Any:
    """Complex numbers too, where they stay inside the model."""
    if not (z.is_complex() and _takes(t, z)):
        return NotImplemented
    with t.scope("abs"):
        return t.record(composites.magnitude, x=_parts(t, z))


@decomposes(aten.complex.default)
def _complex(t: Recorder, real: Tensor, imaginary: Tensor) -> Any:
    """Complex numbers too, where they stay inside the model."""
    if real.dtype != torch.float32 or t.is_constant(real, imaginary):
        return NotImplemented
    return _joined(t, torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _on_pairs(function: Any) -> Any:
    """Declines unless the result is complex and computed, and passes numbers on as tensors."""

    @functools.wraps(function)
    def decomposition(t: Recorder, a: Any, b: Any, *rest: Any) -> Any:
        if torch.result_type(a, b) != torch.complex64 or t.is_constant(a, b) or any(type(n) is complex for n in rest):
            return NotImplemented
        a, b = (
            side.to(torch.complex64 if side.is_complex() else torch.float32) for side in map(torch.as_tensor, (a, b))
        )
        return _joined(t, function(t, a, b, *rest))

    return decomposition


@decomposes(aten.mul.Tensor)
@_on_pairs
def _mul(t: Recorder, a: Tensor, b: Tensor) -> Tensor:
    """Complex numbers too, where they stay inside the model."""
    if not (a.is_complex() and b.is_complex()):
        return _parts(t, a) * b[..., None] if a.is_complex() else a[..., None] * _parts(t, b)
    (p, q), (r, s) = _parts(t, a).unbind(-1), _parts(t, b).unbind(-1)
    return torch.stack([p * r - q * s, p * s + q * r], -1)


@decomposes(aten.add.Tensor)
@_on_pairs
def _add(t: Recorder, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """Complex numbers too, where they stay inside the model."""
    first, second = (_parts(t, z) if z.is_complex() else functional.pad(z[..., None], (0, 1)) for z in (a, b))
    return torch.add(first, second, alpha=alpha)


@decomposes(aten.sub.Tensor)
def _sub(t: Recorder, a: Any, b: Any, alpha: Any) -> Any:
    """Complex numbers too, where they stay inside the model."""
    return _add(t, a, b, -alpha)


@decomposes(aten.div.Tensor)
def _div(t: Recorder, a: Any, b: Any) -> Any:
    """Complex numbers too, where they stay inside the model."""
    if not isinstance(a, Tensor) or not a.is_complex() or torch.as_tensor(b).is_complex():
        return NotImplemented
    return _mul(t, a, 1 / b)


@decomposes(aten.polar.default)
def _polar(t: Recorder, size: Tensor, angle: Tensor) -> Any:
    """Complex numbers too, where they stay inside the model."""
    return NotImplemented if t.is_constant(size, angle) else torch.complex(size * angle.cos(), size * angle.sin())
