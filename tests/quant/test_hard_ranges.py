"""Values that no one 16-bit scale can hold. Each stays in integers, and its C computes the same."""

import ast
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.exporters.c_build import needs_gcc, self_test
from tests.harness import Model, assert_near, calibrated
from tests.integers import calibrated_on, decibels, in_integers
from torch_tpu import TpuError

pytestmark = [needs_gcc, pytest.mark.filterwarnings("error:torch_tpu")]


def ratio_in_c(model, draw, folder, part=..., **options):
    (actual,), (expected,), program = in_integers(model, draw, **options)
    self_test(program.to_c(folder / "c"))
    return decibels(actual[part], expected[part])


def rows():
    return (torch.randn(4, 100, 16),)


def anchored(fill, after=torch.sigmoid):
    anchors = torch.randn(100, 4)
    anchors[::10] = fill
    return Model(lambda m, x: after(m.linear(x) + m.anchors), linear=nn.Linear(16, 4), anchors=nn.Buffer(anchors))


@pytest.mark.parametrize("precision", ["auto", "int8", "int16"])
@pytest.mark.parametrize("fill", [torch.finfo().max, torch.finfo().min, 1e9, math.inf, -math.inf])
def test_a_sentinel_before_a_sigmoid_drowns_nothing(fill, precision, tmp_path):
    assert ratio_in_c(anchored(fill), rows, tmp_path, (slice(None), slice(1, 10)), precision=precision) > 30


@pytest.mark.parametrize("after", [torch.tanh, F.relu6, F.hardsigmoid, lambda x: (x * 2).clamp(-3, 3)])
def test_nor_before_anything_else_that_saturates(after, tmp_path):
    assert ratio_in_c(anchored(1e30, after), rows, tmp_path, (slice(None), slice(1, 10))) > 30


@pytest.mark.parametrize("fill", [1e30, math.inf])
@pytest.mark.parametrize("after", [lambda x: x, lambda x: x.amin(1), lambda x: (x * x + 1).reciprocal().cumsum(2)])
def test_a_sentinel_that_matters_is_right_or_refused_with_a_remedy_that_works(fill, after):
    model, (x,) = anchored(fill, after), rows()
    try:
        actual = calibrated_on(model, rows)(x)
    except TpuError as error:
        overrides = ast.literal_eval(re.search(r"overrides=(\{.*?\})", str(error))[1])
        actual = calibrated_on(model, rows, overrides=overrides)(x)
    ordinary = (expected := model(x).detach()).abs() < 100
    assert decibels(actual[ordinary], expected[ordinary]) > 30 and (actual[~ordinary] > 1e20).all()


def spectrogram(compress):
    steps, bins = torch.arange(256.0), torch.arange(129.0)[:, None]
    angles, stft = 2 * math.pi * bins * steps / 256, nn.Conv1d(1, 258, 256, 128, bias=False)
    stft.weight.data = (torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(256))[:, None]
    bank = (1 - (bins.T - torch.linspace(4, 124, 32)[:, None]).abs() / 4).relu()

    def forward(m, x):
        re, im = m.stft(x).chunk(2, 1)
        return compress(m.bank @ (re**2 + im**2))

    return Model(forward, stft=stft, bank=nn.Buffer(bank))


def tones():
    """With noise 30 dB below them."""
    tone = torch.sin(torch.arange(2048) * (0.2 + 2.5 * torch.rand(2, 1, 1)))
    return (tone + torch.randn_like(tone) * math.sqrt(0.5e-3),)


COMPRESSIONS = {
    "log": lambda power: (power + 1e-6).log(),
    "decibels": lambda power: 10 * power.clamp(min=1e-10).log10(),
    "cube root": lambda power: (power + 1e-6) ** (1 / 3),
    "inverse root": lambda power: (power + 1e-2).rsqrt(),
    "reciprocal": lambda power: 1 / (power + 0.1),
}


@pytest.mark.parametrize("precision", ["auto", "int16"])
@pytest.mark.parametrize("name", COMPRESSIONS)
def test_a_wide_range_before_a_steep_function(name, precision, tmp_path):
    assert ratio_in_c(spectrogram(COMPRESSIONS[name]), tones, tmp_path, precision=precision) > 20


WAVES = {
    "sin": torch.sin,
    "both": lambda angles: torch.cat([angles.sin(), angles.cos()], -1),
    "joined first": lambda angles: torch.cat([angles, angles + math.pi / 2], -1).sin(),
    "in turns": lambda angles: torch.cos(2 * math.pi * angles),
}


@pytest.mark.parametrize("times", [lambda: torch.rand(32) * 1000, lambda: torch.randint(1000, (32,))])
@pytest.mark.parametrize("name", WAVES)
def test_a_phase_wraps(name, times, tmp_path):
    rates = nn.Buffer(torch.exp(-math.log(10000) * torch.arange(16) / 16))
    model = Model(lambda m, t: WAVES[name](t[:, None] * m.rates), rates=rates)
    assert ratio_in_c(model, lambda: (times(),), tmp_path) > 30


def by_means(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=0).add(1e-6).rsqrt()


NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "root mean square": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "difference of means": by_means,
    "by deviation": lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    "by length": lambda x: 8 * x / x.norm(dim=-1, keepdim=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_one_massive_token_in_a_residual_stream_drowns_no_other(name, tmp_path):
    def forward(m, x):
        x = m.first(x) + m.massive
        for layer in m.layers:
            x = x + layer(NORMS[name](x))
        return m.head(NORMS[name](x))

    massive = torch.zeros(32, 64)
    massive[0, 7] = 25_800
    layers = {"first": nn.Linear(64, 64), "layers": nn.ModuleList(nn.Linear(64, 64) for _ in range(3))}
    model = Model(forward, massive=nn.Buffer(massive), head=nn.Linear(64, 16), **layers)
    assert ratio_in_c(model, lambda: (torch.randn(2, 32, 64),), tmp_path, (slice(None), slice(1, None))) > 30


@pytest.mark.parametrize("gain", [1e-20, 1e-30, 5e-33, 1e-37, 1e-44])
@pytest.mark.parametrize("last", [nn.LayerNorm(16), nn.BatchNorm1d(16), nn.Linear(16, 16)], ids=repr)
@pytest.mark.parametrize("after", [[], [nn.Linear(16, 4)]], ids=len)
def test_a_channel_that_training_has_killed_is_no_reason_to_refuse(gain, last, after):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), last, *after).eval(), torch.randn(64, 8)
    last.weight.data[3], last.bias.data[3] = gain, gain / 3
    assert_near(calibrated(model, x)(x), model(x), 0.03)


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_the_log_softmax_of_one_value_is_zero(precision):
    x = torch.randn(4, 1, 5)
    assert not calibrated(Model(lambda m, x: x.log_softmax(1)), x, precision=precision)(x).any()
