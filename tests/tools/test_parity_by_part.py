"""`assert_parity` and `compare` see a loss that an offset or a loud part hides from the plain cosine."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, without_dynamo
from torch_tpu.testing import assert_parity


def detections():
    return torch.cat([300 + 100 * torch.randn(2, 4, 50), (torch.randn(2, 6, 50) - 4).sigmoid()], 1)


def passed_on(x, precision):
    """The input has one scale, so what is quiet in it is lost on the way in."""
    return calibrated(Model(lambda m, x: x.relu() * 2), x, precision=precision, compiler=without_dynamo)


def test_dead_scores_fail_and_are_named():
    compiled = passed_on(x := detections(), "int8")
    with pytest.raises(AssertionError, match=r"centred cosine 0\.0000 in its part \[:, 4:10, :\] \(floor 0.8\)"):
        assert_parity(compiled, x)
    with pytest.raises(AssertionError, match="centred"):
        assert_parity(compiled, x, min_cosine=0.999)
    comparison = assert_parity(compiled, x, min_centred_cosine=-1)
    assert comparison.outputs[0].cosine > 0.9999 and "[:, 4:10, :]" in str(comparison)
    assert assert_parity(passed_on(x, "int16"), x).outputs[0].centred_cosine > 0.9


def test_a_signal_that_is_lost_under_its_offset_fails():
    x = 100 + 0.02 * torch.randn(4, 32)
    (output,) = torch_tpu.compare(compiled := passed_on(x, "int8"), x).outputs
    assert output.cosine > 0.9999 and output.centred_cosine < 0.7 and output.part == ""
    with pytest.raises(AssertionError, match="centred"):
        assert_parity(compiled, x)


@pytest.mark.parametrize("precision", ["int8", "w4a8"])
@pytest.mark.parametrize("head", [nn.ReLU(), nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(1), nn.AdaptiveAvgPool2d(1)])
def test_healthy_outputs_of_any_kind_pass(head, precision):
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 12, 3), head).eval(), torch.rand(2, 3, 9, 9)
    assert_parity(calibrated(model, x, precision=precision, compiler=without_dynamo), x)


def test_an_impossible_floor_is_refused():
    with pytest.raises(torch_tpu.TpuError, match="min_centred_cosine is 2"):
        assert_parity(None, min_centred_cosine=2)
