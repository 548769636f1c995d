import numpy as np
import pytest
import torch
from torch.nn import functional

from torch_tpu.ir.ops import Conv
from torch_tpu.ir.tensors import F32, Tensor
from torch_tpu.quant.weights import moments as moments_module
from torch_tpu.quant.weights.moments import Moments, patches
from torch_tpu.quant.weights.rounding import round_weights


def moments_of(inputs, errors):
    moments = Moments(len(inputs), inputs.shape[-1], errors.shape[-1])
    for number, (x, e) in enumerate(zip(inputs.chunk(4, 1), errors.chunk(4, 1), strict=True)):
        moments.add(number % 2, x, e)
    return moments


def correlated(rows, depth):
    return 20 * torch.randn(1, rows, depth).cumsum(2) / depth**0.5 + 100


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("stride", "dilation"), [((1, 1), (1, 1)), ((2, 3), (2, 1))])
def test_patches_times_weights_are_the_convolution(groups, stride, dilation):
    x, weight = torch.randint(256, (2, 4, 7, 8), dtype=torch.uint8), torch.randn(6, 4 // groups, 3, 2)
    expected = functional.conv2d(x - 9.0, weight, None, stride, (2, 1), dilation, groups).permute(0, 2, 3, 1)
    stored, rows = x.permute(0, 2, 3, 1).contiguous().numpy(), weight.permute(0, 2, 3, 1)
    geometry = {"kernel": (3, 2), "stride": stride, "dilation": dilation, "padding": (2, 1), "groups": groups}
    op = Conv(
        weight=Tensor("w", tuple(rows.shape), F32), outputs=(Tensor("y", tuple(expected.shape), F32),), **geometry
    )
    found = patches(op, stored, np.arange(expected.numel() // 6), 9) @ rows.reshape(groups, 6 // groups, -1).mT
    torch.testing.assert_close(found.transpose(0, 1).reshape(expected.shape), expected, rtol=1e-4, atol=1e-2)


def test_streamed_moments_equal_those_of_all_the_rows(monkeypatch):
    monkeypatch.setattr(moments_module, "_PANEL", 5)
    x = correlated(400, 12) + 3e4
    moments = moments_of(x, x[..., :3] / 1000)
    torch.testing.assert_close(moments.covariance()[0, 0], x[0].double().T.cov(correction=0).float(), rtol=0, atol=0.01)
    torch.testing.assert_close(moments.input_mean, x.mean(1, keepdim=True))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [4608, 50], ids=["whole", "in blocks"])
def test_outputs_are_nearer_than_with_the_nearest_integers(bits, width, monkeypatch):
    monkeypatch.setattr(moments_module, "MAX_WIDTH", width)
    (x, unseen), weights = correlated(4000, 131).split(2000, 1), torch.randn(1, 16, 131)
    integers, scales, left = round_weights(weights, moments_of(x, torch.zeros(1, 2000, 16)), 1, None, bits, False)
    high = 2 ** (bits - 1) - 1
    assert torch.equal(integers, integers.round()) and -high - (bits == 4) <= integers.min() < integers.max() <= high
    step = weights.abs().amax(2, keepdim=True) / high
    nearest = (unseen @ ((weights / step).round() * step - weights).mT).std(1).norm()
    assert (unseen @ (integers * scales[..., None] - weights).mT + left).square().mean(1).sum().sqrt() < 0.5 * nearest


def test_an_error_that_follows_the_inputs_is_undone_and_one_that_does_not_is_left():
    x, weights = 20 * torch.randn(1, 400, 32), torch.randn(1, 16, 32)

    def rounded(errors):
        integers, scales, _ = round_weights(weights, moments_of(x, errors), 1, None, 8, False)
        return integers * scales[..., None]

    assert (rounded(0.1 * x @ weights.mT) - 1.1 * weights).norm() < 0.25 * (0.1 * weights).norm()
    noise = 40 * torch.randn(1, 400, 16)
    assert (rounded(noise) - weights).norm() < 0.25 * torch.linalg.lstsq(x, noise).solution.norm()
