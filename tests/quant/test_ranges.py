"""Calibration methods against the values themselves."""

import functools

import numpy as np
import pytest
import torch

from torch_tpu.ir.layer import Layer
from torch_tpu.quant.calibration.observer import Observation, observe
from torch_tpu.quant.calibration.ranges import METHODS, choose_range


def squared_error(x, low, high):
    step = (high - low) / 255
    return ((x.clamp(low, high) / step).round() * step - x).square().mean().item()


def long_tailed(count=200_000):
    return torch.distributions.Laplace(0.5, 1.0).sample((count,))


@pytest.mark.parametrize("method", METHODS)
def test_neither_the_order_nor_the_size_of_batches_matters(method):
    x = long_tailed().view(100, -1) * torch.logspace(-3, 0, 100)[:, None]
    batches = [observe(part, 1, Layer()) for part in x.split(7)]
    whole = choose_range(observe(x, 1, Layer()), method)
    for order in (batches, batches[::-1]):
        assert choose_range(functools.reduce(Observation.merged, order), method) == whole


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[0.0], [3.0], [-1e-30, 1e-30], [-3e38, 3e38], [0.0] * 99_999 + [1.0]])
def test_a_range_holds_zero_and_stays_within_what_was_seen(method, values):
    low, high, threshold = choose_range(observe(torch.tensor(values), None, Layer()), method)
    assert min(*values, 0) * 1.0001 <= low <= 0 <= high <= max(*values, 0) * 1.0001
    assert (threshold > 0) == any(values)


@pytest.mark.parametrize("method", ["mse", "cosine"])
def test_searching_finds_the_least_error(method):
    x = long_tailed()
    low, high, _ = choose_range(observe(x, None, Layer()), method)
    shares = np.linspace(0.4, 1, 13)
    least = min(squared_error(x, a * x.min().item(), b * x.max().item()) for a in shares for b in shares)
    assert squared_error(x, low, high) < 1.02 * least


@pytest.mark.parametrize("method", ["percentile", "kl"])
def test_a_lone_outlier_is_clipped_and_the_body_kept(method):
    x = torch.cat([torch.randn(500_000), torch.tensor([40.0])])
    assert 3 < choose_range(observe(x, None, Layer()), method).threshold < 8
