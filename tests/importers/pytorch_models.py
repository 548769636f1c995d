"""Small models, quantised by each of PyTorch's own routes."""

import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn.quantized import FloatFunctional
from torch.nn import functional as F

from tests.harness import randomised


class Stubbed(nn.Module):
    """A residual CNN written for `torch.ao`'s eager mode."""

    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.skip = ao.QuantStub(), ao.DeQuantStub(), FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Linear(32, 6)
        randomised(self)

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = F.max_pool2d(self.skip.add_relu(x, self.block(x)), 2)
        return self.dequant(self.head(F.adaptive_avg_pool2d(x, 2).reshape(x.size(0), -1)))


class Residual(Stubbed):
    """The same layers, written for graph mode."""

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([torch.relu(x + self.block(x)), torch.sigmoid(x)], 3)
        return self.head(F.adaptive_avg_pool2d(x, 2).flatten(1))


def trained(model, x, steps=2):
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return model


def prepared_for_qat(x, backend="x86", version=1):
    model = Stubbed().train()
    model.qconfig = ao.get_default_qat_qconfig(backend, version)
    ao.fuse_modules_qat(model.stem, ["0", "1", "2"], inplace=True)
    return trained(ao.prepare_qat(model), x).eval().apply(ao.disable_observer)


def converted(model, *inputs):
    """Its activations take seven bits, so that x86 kernels without VNNI do not saturate."""
    activations = ao.MinMaxObserver.with_args(reduce_range=True)
    for module in model.eval().modules():
        transposed = isinstance(module, nn.modules.conv._ConvTransposeNd | nn.PReLU)
        weights = ao.default_weight_observer if transposed else ao.default_per_channel_weight_observer
        module.qconfig = ao.QConfig(activations, weights)
    prepared = ao.prepare(model)
    prepared(*inputs)
    return ao.convert(prepared)
