"""Nets with one known fault of range, for the tools that must find it."""

from collections import OrderedDict

import torch
from torch import nn

from tests.harness import calibrated


def chain(depth=6, width=16):
    """`conv0`, `relu0`, `conv1` and so on, with values of about the same size throughout."""
    layers = OrderedDict()
    for number in range(depth):
        layers[f"conv{number}"] = conv = nn.Conv2d(width, width, 3, padding=1)
        layers[f"relu{number}"] = nn.ReLU()
        nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(layers).eval()


@torch.no_grad()
def with_outlier(fault, at=2):
    """With "weights", a huge weight in each row reads a silent channel. With "output", one channel is far too loud."""
    model = chain()
    before, layer, after = (model[2 * number] for number in (at - 1, at, at + 1))
    if fault == "weights":
        before.weight[0] = before.bias[0] = 0
        layer.weight[:, 0, 1, 1] = 150
    else:
        layer.weight[0] *= 500
        after.weight[:, 0] /= 500
    return model


def pictures(count=4):
    return torch.randn(count, 16, 10, 10)


def plain_int8(model, x, **options):
    """Without the per-channel scales and the 16-bit tensors that would mend the fault unasked."""
    return calibrated(model, x, **{"precision": "int8", "equalise": False, **options})


def cosine(compiled, model, x):
    with torch.no_grad():
        return torch.cosine_similarity(compiled(x).double().flatten(), model(x).double().flatten(), 0).item()


@torch.no_grad()
def fragile():
    """`loud` writes a large value into all its channels, which `quiet` cancels. Its output looks healthy in 8 bits."""
    first, loud, quiet = nn.Linear(16, 16), nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False)
    loud.weight.copy_(torch.eye(16).repeat(2, 1))
    loud.weight[16:] *= -1
    loud.weight[:, 0] = 127
    quiet.weight.copy_(torch.cat([torch.eye(16), -torch.eye(16)], 1))
    return nn.Sequential(OrderedDict(first=first, loud=loud, quiet=quiet)).eval()
