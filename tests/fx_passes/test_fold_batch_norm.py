import pytest
import torch
from torch import nn

from tests.fx_passes.passes import calls, rewritten
from tests.harness import Model, randomised
from torch_tpu.fx_passes.fold_batch_norm import fold_batch_norm
from torch_tpu.fx_passes.fuse_activations import fuse_activations

IMAGE = (2, 4, 4, 4)  # every axis but the batch has the channels' size, so a wrong axis would go unnoticed by shapes


def folded(model, shape=IMAGE, before=()):
    return calls(rewritten([*before, fold_batch_norm], model, torch.randn(shape)))


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "op"),
    [
        (lambda: nn.Conv2d(4, 6, 3), lambda: nn.BatchNorm2d(6), IMAGE, "convolution"),
        (lambda: nn.Conv2d(4, 4, 3, groups=4, bias=False), lambda: nn.BatchNorm2d(4, 0.3), IMAGE, "convolution"),
        (lambda: nn.Conv1d(4, 1, 3), lambda: nn.BatchNorm1d(1, affine=False), (2, 4, 5), "convolution"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2), lambda: nn.BatchNorm2d(6), IMAGE, "convolution"),
        (lambda: nn.ConvTranspose3d(4, 4, 2), lambda: nn.BatchNorm3d(4), (1, 4, 2, 2, 2), "convolution"),
        (lambda: nn.Linear(4, 6), lambda: nn.BatchNorm1d(6), (3, 4), "linear"),
    ],
)
def test_batch_norms_fold_into_the_weights(layer, norm, shape, op):
    assert folded(randomised(nn.Sequential(layer(), norm(), norm())), shape) == [op]


def test_arithmetic_with_constants_folds_into_the_weights():
    gains = torch.rand(4, 1, 1) + 1
    model = Model(lambda m, x: torch.sub(3 - m.conv(x) * gains, gains, alpha=2) / -4, conv=nn.Conv2d(4, 4, 1))
    assert folded(model) == ["convolution"]


def test_a_layer_that_is_used_twice_is_folded_apart_for_each_use():
    model = Model(lambda m, x: (m.bn(m.conv(x)), m.conv(x)), conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4))
    assert folded(model) == ["convolution", "convolution"]


def test_a_result_with_another_reader_keeps_its_weights():
    model = Model(lambda m, x: (m.bn(y := m.conv(x)), y), conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4))
    assert folded(model) == ["convolution", "fused_alias"]


def test_a_scale_along_another_axis_stays_out_of_the_weights():
    assert folded(randomised(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm2d(4)))) == ["fused_linear"]
    gains = torch.randn(4)
    assert folded(Model(lambda m, x: m.conv(x) * gains, conv=nn.Conv2d(4, 4, 1))) == ["fused_convolution"]


def test_scales_along_two_axes_stay_apart():
    rows, columns = torch.randn(4, 1), torch.randn(4)
    assert folded(lambda x: x * rows * columns) == ["fused_alias", "fused_alias"]
    assert folded(lambda x: x * (rows * columns)) == ["mul"]


def test_a_quotient_takes_one_scale_and_not_one_for_each_channel():
    gains = torch.randn(4, 1, 1)
    assert folded(lambda x: x / x.exp() * 3) == ["exp", "fused_div"]
    assert folded(lambda x: x / x.exp() * gains) == ["exp", "div", "fused_alias"]


def test_nothing_folds_through_a_clamp():
    model = randomised(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)))
    assert folded(model, before=[fuse_activations]) == ["fused_convolution", "fused_alias"]


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: 2 / x, "reciprocal"),
        (lambda x: torch.div(x, 0.3, rounding_mode="floor"), "floor"),
        (lambda x: x[:1, :1] + torch.arange(4.0).view(4, 1, 1), "add"),
        (lambda x: x * torch.inf, "mul"),
    ],
)
def test_what_is_no_finite_scale_and_shift_stays(function, op):
    assert op in folded(function)
