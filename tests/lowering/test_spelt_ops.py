"""Ops that decompositions spell: exact in float, and above 30 dB in integers on samples that calibration never saw."""

import pytest
import torch
from torch import fft
from torch.nn import functional as F

from tests.harness import Model, assert_near, on_device, tpu, without_dynamo
from tests.integers import decibels, in_integers

HANN = torch.hann_window(24)
FILTER = torch.randn(9, dtype=torch.complex64)


def spectrum(x, **options):
    return torch.stft(x, 32, **{"window": torch.hann_window(32), "return_complex": True, **options})


CASES = {
    "cumsum": (lambda x: (x.cumsum(1), x.mT.cumsum(-1), x.cumsum(0)), (4, 9, 6)),
    "long cumsum": (lambda x: x.cumsum(-1), (16, 1100)),
    "computed kernel": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2), 2), (2, 4, 9, 8), (6, 2, 3, 2), (6,)),
    "correlation": (lambda x, w: F.conv2d(x.view(1, 8, 9, 9), w.view(8, 1, 4, 4), groups=8), (2, 4, 9, 9), (8, 4, 4)),
    "computed kernel 1d": (lambda x, w: F.conv1d(x, w, padding="same"), (3, 20), (4, 3, 5)),
    "computed kernel 3d": (F.conv3d, (1, 2, 4, 5, 6), (3, 2, 2, 3, 2)),
    "computed transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, (3, 0), 1, 2), (2, 4, 5, 5), (4, 3, 3, 2)),
    "computed bias": (lambda x, b: F.conv1d(x, HANN.view(4, 2, 3), b.mean(1)), (2, 2, 20), (4, 99)),
    "topk": (lambda x: ((2 * x).topk(5, 1).values, (x + 1).sort().values), (4, 30, 9)),
    "transformer": (
        lambda x, theta: F.grid_sample(
            x.cumsum(2), F.affine_grid(theta.tanh() / 2, (16, 1, 5, 6), True), "bilinear", "border", True
        ),
        (16, 1, 9, 4),
        (16, 2, 3),
    ),
    "curves": (lambda x: ((y := x.tanh()).sinh(), y.cosh(), (y / 2).atanh(), x.sigmoid().logit(0.1)), (999,)),
    "logsumexp": (lambda x: x.logsumexp((0, 2)), (3, 99, 4)),
    "odds and ends": (lambda x: (*(2 * x).aminmax(dim=1), (y := x.tanh()).addcdiv(y, y + 2).rot90(3)), (99, 4)),
    "polar": (lambda x, y: (torch.polar(x, y) / 3).real, (999,), (999,)),
    "rfft": (lambda x: (fft.rfft(x).abs(), fft.rfft(x, 20, 0, "ortho").imag), (15, 16)),
    "fft": (lambda x: (torch.view_as_real(fft.fft(x)), fft.fft2(x).real, fft.ifft(x)[:, 1:].abs()), (12, 9)),
    "filter": (lambda x: (fft.irfft(fft.rfft(x) * FILTER), fft.irfft2(fft.rfft2(x) * 2 - 1j, (8, 15))), (8, 16)),
    "complex parts": (lambda x, y: (torch.complex(x, y) + x).T.abs(), (9, 12), (12,)),
    "stft": (lambda x: spectrum(x).abs(), (2, 200)),
    "stft power": (lambda x: (spectrum(x, center=False, hop_length=5)[:-1].abs() ** 2).log1p(), (200,)),
    "stft short window": (
        lambda x: torch.view_as_real(spectrum(x, window=HANN, win_length=24, normalized=True, onesided=False)),
        (2, 200),
    ),
}


def model_of(name):
    function, *shapes = CASES[name]
    return Model(lambda m, *x: function(*x)), lambda: tuple(torch.randn(shape) for shape in shapes)


@pytest.mark.parametrize("name", CASES)
def test_in_float(name):
    model, draw = model_of(name)
    inputs, compiler = draw(), tpu if name in ("stft", "rfft") else without_dynamo
    assert_near(on_device(model, *inputs, precision="f32", compiler=compiler)(*inputs), model(*inputs), 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_in_integers(name, tmp_path):
    actual, expected, program = in_integers(*model_of(name), samples=32)
    assert min(map(decibels, actual, expected)) > 30
    program.to_c(tmp_path / "c")


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_in_float(mode, padding, corners):
    model = Model(lambda m, x, grid: F.grid_sample(x, grid, mode, padding, corners))
    for shape in [(2, 3, 5, 7)] + [(2, 3, 4, 1, 5)] * (mode == "bilinear"):
        inputs = torch.randn(shape), 1.5 * torch.randn(2, *[4] * (len(shape) - 2), len(shape) - 2)
        assert_near(on_device(model, precision="f32", compiler=without_dynamo)(*inputs), model(*inputs), 2e-5)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_grid_sample_in_integers(mode, tmp_path):
    model = Model(lambda m, x, grid: F.grid_sample(x, grid, mode, align_corners=False))
    (actual,), (expected,), program = in_integers(
        model, lambda: (torch.randn(2, 4, 40, 200), torch.rand(2, 9, 11, 2) * 2.2 - 1.1)
    )
    assert decibels(actual, expected) > 30
    program.to_c(tmp_path / "c")


def test_a_complex_output_is_put_together_on_the_host():
    model, x = Model(lambda m, x: fft.rfft(x).conj() * 2), torch.randn(3, 16)
    with pytest.warns(UserWarning, match="on the host"):
        torch.testing.assert_close(without_dynamo(model)(x), model(x))
