import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.fx_passes.passes import calls, rewritten
from tests.harness import Model
from torch_tpu.fx_ir.graph import layer_of, outputs_of
from torch_tpu.fx_passes.fuse_activations import fuse_activations


def fused(forward):
    return rewritten([fuse_activations], Model(forward, conv=nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 3, 3) * 9)


@pytest.mark.parametrize(
    "clamp",
    [
        torch.relu,
        torch.relu_,
        F.relu6,
        lambda y: F.hardtanh(y, -1, 2),
        lambda y: y.clamp(max=-1),
        lambda y: y.clamp(2, 1),
        lambda y: y.relu().clamp_max(3),
        lambda y: y.clamp(-3, -1).relu(),
        lambda y: y.clamp(1, 2).clamp(-9, 9),
    ],
)
def test_clamps_join_a_convolution_or_a_residual_add(clamp):
    assert calls(fused(lambda m, x: clamp(m.conv(x)))) == ["fused_convolution"]
    assert calls(fused(lambda m, x: clamp(m.conv(x) + x))) == ["convolution", "fused_add"]


def test_the_fused_layer_has_the_convolutions_name_and_the_clamps_range():
    layer = layer_of(*outputs_of(fused(lambda m, x: m.conv(x).relu())))
    assert (layer.name, layer.key) == ("convolution", ":relu")


def test_a_result_with_another_reader_is_not_clamped():
    assert calls(fused(lambda m, x: ((y := m.conv(x)).relu(), y))) == ["convolution", "fused_alias"]
    assert calls(fused(lambda m, x: (y := m.conv(x)).relu() - y)) == ["convolution", "fused_alias", "sub"]


def test_an_op_with_no_epilogue_is_not_joined():
    assert calls(fused(lambda m, x: F.max_pool2d(x, 2).relu())) == ["max_pool2d", "fused_alias"]


def test_integers_and_computed_bounds_stay():
    assert calls(fused(lambda m, x: x.argmax(1).clamp(1, 2))) == ["argmax", "clamp"]
    assert calls(fused(lambda m, x: m.conv(x).clamp(min=x))) == ["convolution", "maximum"]
