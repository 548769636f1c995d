"""Random tensors. They come from torch's generator, as the standard leaves the meaning of `seed` open."""

from typing import Any

import torch
from torch import Tensor

from torch_tpu.importers.onnx.graph import DTYPES
from torch_tpu.importers.onnx.registry import op

RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def _blank(like: Tensor | None, shape: list[int] | None, to: int, device: Any) -> Tensor:
    if like is None:
        return torch.zeros(shape or [], dtype=DTYPES[to] if to else torch.float32, device=device)
    return torch.zeros_like(like, dtype=DTYPES[to] if to else None)


@op("RandomNormal", "RandomNormalLike")
def normal(
    like: Tensor | None = None,
    *,
    shape: list[int] | None = None,
    to: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    device: Any = None,
) -> Tensor:
    return torch.randn_like(_blank(like, shape, to, device)) * scale + mean


@op("RandomUniform", "RandomUniformLike")
def uniform(
    like: Tensor | None = None,
    *,
    shape: list[int] | None = None,
    to: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
    device: Any = None,
) -> Tensor:
    return torch.rand_like(_blank(like, shape, to, device)) * (high - low) + low


@op("Bernoulli")
def bernoulli(chances: Tensor, *, to: int = 0, seed: float = 0.0) -> Tensor:
    return torch.bernoulli(chances).to(DTYPES[to] if to else chances.dtype)


@op("Multinomial")
def multinomial(logits: Tensor, *, to: int = 0, sample_size: int = 1, seed: float = 0.0) -> Tensor:
    return torch.multinomial(logits.softmax(-1), sample_size, replacement=True).to(DTYPES[to] if to else torch.int32)
