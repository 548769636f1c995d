from itertools import pairwise

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import calibrated
from torch_tpu.testing import assert_parity


@torch.no_grad()
def depthwise_net(spread, width=32, blocks=4):
    """The same function at every `spread`: each layer's channels are rescaled, and the next layer undoes it."""
    torch.manual_seed(0)
    convs = [nn.Conv2d(3, width, 1)]
    for _ in range(blocks):
        convs += [nn.Conv2d(width, width, 3, padding=1, groups=width), nn.Conv2d(width, width, 1)]
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight)
    for conv, after in pairwise(convs):
        factors = spread ** torch.linspace(0, 1, width)[torch.randperm(width)]
        conv.weight *= factors.view(-1, 1, 1, 1)
        conv.bias *= factors
        after.weight /= factors.view((-1, 1, 1, 1) if after.groups > 1 else (1, -1, 1, 1))
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())))[:-1].eval()


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "power_of_two"])
def test_equalisation_restores_int8_parity_where_channels_differ_a_hundredfold(scheme):
    model, (x, unseen) = depthwise_net(100), torch.randn(48, 3, 12, 12).split(32)
    options = {"method": "auto", "precision": "int8", "scheme": scheme}
    with pytest.raises(AssertionError, match="differs from eager"):
        assert_parity(calibrated(model, x, equalise=False, **options), unseen, min_cosine=0.99)
    compiled = calibrated(model, x, **options)
    restored = assert_parity(compiled, unseen, min_cosine=0.99).outputs[0]
    level = torch_tpu.compare(calibrated(depthwise_net(1), x, equalise=False, **options), unseen).outputs[0]
    assert restored.sqnr_db > level.sqnr_db - 3
    assert [op.kind for op in torch_tpu.export(compiled, unseen).ops] == ["conv"] * 9
    assert set(torch_tpu.explain(compiled, unseen).precisions.values()) == {"int8"}
