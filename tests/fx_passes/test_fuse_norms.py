"""Norms and softmaxes are found however they are spelt, and what only resembles one is left alone."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.fx_passes.passes import calls, rewritten
from tests.harness import Model
from tests.integers import decibels, in_integers
from torch_tpu.fx_passes.fuse_norms import fuse_norms
from torch_tpu.fx_passes.fuse_softmax import fuse_softmax
from torch_tpu.fx_passes.split_long_norms import split_long_norms

WEIGHT, BIAS = torch.linspace(0.5, 2, 8), torch.linspace(-1, 1, 8)
SHAPE = (8, 8, 8)  # so that a statistic broadcasts along the wrong axis too


def mean(x, dim=-1):
    return x.mean(dim, keepdim=True)


def as_flax(x):
    first, second = x.sum(1) * 0.125, (x * x).sum(1) * 0.125
    variance = torch.maximum(torch.tensor(0.0), second - first * first).view(-1, 1, 8).expand(len(x), 1, 8)
    return (x - first.view(-1, 1, 8)) * ((variance + 1e-6).sqrt().reciprocal() * WEIGHT[:, None]) + BIAS[:, None]


def as_keras(x):
    gain = (mean((x - mean(x)) ** 2) + 1e-3).rsqrt() * WEIGHT
    return x * gain + (BIAS - mean(x) * gain)


def in_groups(x):
    rows = x.view(len(x), 2, 4, 8)
    return ((rows - mean(rows, (2, 3))) / (rows.var((2, 3), keepdim=True) + 1e-5).sqrt()).view(x.shape)


def from_flat_statistics(x):
    spread = (x.flatten(1).var(1) + 1e-5).sqrt().view(-1, 1, 1)
    return (x - x.flatten(1).mean(1).view(-1, 1, 1)) / spread


NORMS = {
    "difference of means": lambda x: (x - mean(x)) / (mean(x * x) - mean(x) ** 2 + 1e-5).sqrt(),
    "flax": as_flax,
    "keras": as_keras,
    "groups": in_groups,
    "flat statistics": from_flat_statistics,
    "weight first": lambda x: WEIGHT * (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-5) ** 0.5 + BIAS,
    "std plus eps": lambda x: (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-7),
    "reciprocal": lambda x: x * (1 / (1e-6 + x.square().sum(1, keepdim=True) / 8).sqrt()),
    "scaled norm": lambda x: x / (x.norm(2, -1, keepdim=True) * 8**-0.5 + 1e-8),
    "clamped norm": lambda x: x * (3 / x.norm(dim=-1).clamp(min=1e-5).unsqueeze(-1)),
    "normalize": partial(F.normalize, dim=0),
    "magnitudes": lambda x: x * (mean(x.abs() ** 2) + 1e-6).pow(-0.5),
    "of a sum": lambda x: (y := x + x.sin()) * (mean(y**2) + 1e-6).rsqrt(),
}
OTHERS = {
    "not lined up": lambda x: x / (x * x).mean(-1).sqrt(),
    "wrong axis": lambda x: x / (x * x).mean(-1).sqrt().unsqueeze(1),
    "two axes": lambda x: (x - mean(x, 1)) / x.std(-1, keepdim=True),
    "not centred": lambda x: x / x.std(-1, keepdim=True),
    "centred above only": lambda x: (x - mean(x)) / mean(x * x).sqrt(),
    "half centred": lambda x: (x - mean(x) / 2) / x.std(-1, keepdim=True),
    "large eps": lambda x: (x - mean(x)) / (x.std(-1, keepdim=True) + 0.01),
    "large floor": lambda x: x / mean(x * x).clamp(min=1).sqrt(),
    "weighted squares": lambda x: x / mean(x * x * WEIGHT).sqrt(),
    "another tensor": lambda x: x.cos() / mean(x * x).sqrt(),
    "transposed": lambda x: x.mT / mean(x * x).sqrt(),
    "times the root": lambda x: x * mean(x * x).sqrt(),
    "apart axes": lambda x: x / mean(x * x, (0, 2)).sqrt(),
}


def fused(function):
    return calls(rewritten([partial(fuse_norms, for_integers=True), fuse_softmax], function, torch.randn(SHAPE)))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_found(name):
    found = fused(NORMS[name])
    assert {"normalise", "fused_normalise"} & set(found)
    assert not {"mean", "sum", "sqrt", "rsqrt", "pow"} & set(found)


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_resembles_a_norm_is_left(name):
    assert not {"normalise", "fused_normalise"} & set(fused(OTHERS[name]))


def test_a_float_program_keeps_an_eps_outside_the_root():
    graph = rewritten([fuse_norms], NORMS["std plus eps"], torch.randn(SHAPE) * 1e-7)
    assert "sqrt" in calls(graph)


@pytest.mark.parametrize("name", ["difference of means", "flax", "keras", "std plus eps"])
def test_a_norm_of_rows_with_large_means_and_mixed_sizes_reaches_40_db(name, tmp_path):
    def draw():
        return ((torch.randn(4, 8, 8) + 4) * torch.logspace(-1.5, 0, 4).view(4, 1, 1),)

    model = Model(lambda m, x: NORMS[name](x))
    (actual,), (expected,), program = in_integers(model, draw)
    assert min(map(decibels, actual, expected)) > 40  # 16 bits over ±16 leave the quietest rows 47 dB
    program.to_c(tmp_path / "c")


def as_jax(x):
    most = torch.maximum(torch.tensor(-torch.inf), x.amax(1)).view(8, 1, 8)
    return (powers := (x - most).exp()) / powers.sum(1).view(8, 1, 8).expand(SHAPE)


@pytest.mark.parametrize("function", [as_jax, lambda x: (powers := x.exp()) / powers.sum(-1, keepdim=True)])
def test_a_softmax_is_found(function):
    assert fused(function) == ["softmax"]


def test_a_sum_that_is_not_lined_up_makes_no_softmax():
    assert "softmax" not in fused(lambda x: (powers := x.exp()) / powers.sum(-1))


@pytest.mark.parametrize("length", [2**18 + 4096, 2**18 + 3])
def test_a_norm_too_long_for_local_memory(length, tmp_path):
    def draw():
        return ((torch.randn(1, 2, length) + 1) * torch.linspace(0, 2, length) * torch.tensor([[1], [0.02]]),)

    for function in (F.instance_norm, partial(F.normalize, dim=2)):
        assert calls(rewritten([fuse_norms, split_long_norms], function, *draw())).count("normalise") == 1
    (actual,), (expected,), program = in_integers(Model(lambda m, x: F.instance_norm(x)), draw, samples=2)
    assert min(map(decibels, actual[0], expected[0])) > 30
    program.to_c(tmp_path / "c")
