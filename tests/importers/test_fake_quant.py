"""Each rounding of `fake_quant` gives the integers worked out by hand."""

import pytest
import torch

from torch_tpu.fx_ir.fake_quant import fake_quant

STEPS = [-9.0, -1.5, -0.5, 0.0, 0.5, 1.5, 1.75, 9.0]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half_even", [-4, -2, 0, 0, 0, 2, 2, 3]),
        ("shifted_half_even", [-4, -1, -1, 0, 1, 1, 2, 3]),
        ("floor", [-4, -2, -1, 0, 0, 1, 1, 3]),
        ("sign", [-1, -1, -1, 1, 1, 1, 1, 1]),
    ],
)
def test_roundings(rounding, expected):
    found = fake_quant(torch.tensor(STEPS) / 4, torch.tensor(0.25), torch.tensor(1.0), -3, 4, rounding)
    assert (found * 4).tolist() == expected


@pytest.mark.parametrize("noise", [-1e-4, 1e-4])
def test_float_error_does_not_decide_a_truncation(noise):
    x, grid = torch.tensor([0.5, 1.0, 1.5]) + noise, (torch.tensor(1.0), torch.tensor(0.0), 0, 7)
    assert fake_quant(x, *grid, "half_even>>2").tolist() == [0, 1, 2]
    assert fake_quant(x, *grid, "floor>>2").tolist() == [0, 1, 1]
