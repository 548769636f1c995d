"""The types that tensors get: joined concats, equalisation, and where `auto` widens."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, calibrated, check, kinds
from tests.planted import cosine, pictures, with_outlier
from torch_tpu.quant.scales import SCHEMES


def dense_block(gain):
    def forward(m, x):
        features = [m.stem(x)]
        for depth, layer in enumerate(m.layers):
            features.append(layer(torch.cat(features, 1)) * gain**depth)
        return m.head(torch.cat(features, 1))

    unit = lambda width: nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 8, 3, padding=1))  # noqa: E731
    layers = nn.ModuleList(unit(8 * n) for n in range(1, 5))
    return Model(forward, stem=nn.Conv2d(3, 8, 1), layers=layers, head=unit(40))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("gain", [1, 3])
def test_a_dense_block_requantises_no_part(scheme, gain):
    program = check(dense_block(gain), torch.randn(4, 3, 8, 8), scheme=scheme)
    assert kinds(program).count("weighted_sum") <= 5 + 1  # the BatchNorms, and the first may read a lone part


@pytest.mark.parametrize("activation", [F.relu, F.silu])
def test_a_skip_connection_joins_without_a_copy(activation):
    def forward(m, x):
        skip = activation(m.down(x))
        up = F.interpolate(activation(m.middle(F.max_pool2d(skip, 2))), scale_factor=2)
        return m.out(torch.cat([skip, up], 1))

    model = Model(forward, down=nn.Conv2d(3, 8, 1), middle=nn.Conv2d(8, 8, 1), out=nn.Conv2d(16, 4, 3, padding=1))
    assert "weighted_sum" not in kinds(check(model, torch.randn(4, 3, 8, 8)))


def test_a_small_part_of_a_joined_tensor_keeps_its_own_scale():
    def forward(m, x):
        small = m.first(x)
        return m.out(torch.cat([small, 300 * m.second(small)], 1))

    model = Model(forward, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 8, 1), out=nn.Conv2d(16, 4, 1))
    model.out.weight.data[:, 8:] /= 300
    check(model, torch.randn(4, 3, 8, 8), equalise=False)


@pytest.mark.parametrize("precision", ["auto", "int8", "int16"])
def test_a_loud_channel_moves_into_the_weights(precision):
    model, x = with_outlier("output"), pictures(16)
    compiled = calibrated(model, x, precision=precision)
    assert cosine(compiled, model, pictures()) > 0.999
    assert cosine(calibrated(model, x, precision=precision, equalise=False, fidelity=None), model, x) < 0.99
    assert_device_equals_reference(torch_tpu.export(compiled, x), x)


def test_a_slice_that_calibration_never_took_is_equalised_too():
    model = Model(lambda m, x, last: m.head(m.first(x)[:, -last:]), first=nn.Linear(16, 16), head=nn.Linear(16, 8))
    model.first.weight.data[0] *= 500
    model.head.weight.data[:, 0] /= 500
    x = torch.randn(64, 32, 16)
    compiled = calibrated(model, x, 0, precision="int8")
    for tokens in (32, 1):
        assert cosine(lambda x: compiled(x, 1), lambda x: model(x, 1), x[:, :tokens]) > 0.999


def test_a_channel_that_hardly_fired_in_calibration_is_not_clipped_later():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    model[0].weight.data, model[0].bias.data = torch.eye(32), torch.full((32,), -2.0)
    x = torch.randn(64, 32)
    x[0, 0], x[1, 1] = 5.0, -5.0
    later = 2 + 2.5 * torch.rand(16, 32)
    assert cosine(calibrated(model, x), model, later) > 0.999


def test_a_convolution_that_sees_only_padding_gets_no_bias_correction():
    model, x = nn.Conv1d(3, 4, 2, padding=1, dilation=2, bias=False).eval(), torch.randn(64, 3, 1) - 2
    assert not calibrated(model, x)(x).any()


def test_auto_widens_only_the_tensor_that_eight_bits_would_ruin():
    """A few rows are a thousand times louder than the rest, which no factor for each channel can mend."""

    def forward(m, x):
        return m.last(torch.tanh(m.second(F.layer_norm(m.first(x), (32,)))))

    model = Model(forward, first=nn.Linear(32, 32, bias=False), second=nn.Linear(32, 32), last=nn.Linear(32, 32))
    x = torch.randn(4096, 32)
    x[:2] *= 1000
    compiled = calibrated(model, x)
    chosen = torch_tpu.explain(compiled, x).precisions
    assert [chosen[name] for name in ("first", "second", "last")] == ["int16", "int8", "int8"]
    assert cosine(compiled, model, x) > 0.99 > cosine(calibrated(model, x, precision="int8"), model, x)
