"""MLPerf Tiny's four architectures, with TensorFlow's SAME padding, no final softmax, and untrained weights."""

import itertools

import torch
from torch import nn


class SameConv(nn.Conv2d):
    """Pads as TensorFlow does: any odd row or column goes after the image."""

    def forward(self, x):
        pads = []
        for size, kernel, stride in zip(x.shape[:1:-1], self.kernel_size[::-1], self.stride[::-1], strict=True):
            total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
            pads += [total // 2, total - total // 2]
        return super().forward(nn.functional.pad(x, pads) if any(pads) else x)


def _layer(inputs, outputs, kernel, stride=1, groups=1, relu=True):
    conv = SameConv(inputs, outputs, kernel, stride, groups=groups)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


def _separable(inputs, outputs, stride=1):
    return nn.Sequential(_layer(inputs, inputs, 3, stride, groups=inputs), _layer(inputs, outputs, 1))


def _head(inputs, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(_layer(inputs, outputs, 3, stride), _layer(outputs, outputs, 3, relu=False))
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def ds_cnn():
    return nn.Sequential(_layer(1, 64, (10, 4), 2), *(_separable(64, 64) for _ in range(4)), _head(64, 12))


def resnet_8():
    return nn.Sequential(_layer(3, 16, 3), Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2), _head(64, 10))


def mobilenet():
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, *[1] * 5, 2, 1]
    blocks = (_separable(*pair, stride) for pair, stride in zip(itertools.pairwise(widths), strides, strict=True))
    return nn.Sequential(_layer(3, 8, 3, 2), *blocks, _head(256, 2))


def autoencoder():
    pairs = itertools.pairwise([640, *[128] * 4, 8, *[128] * 4])
    hidden = (nn.Sequential(nn.Linear(*pair), nn.BatchNorm1d(pair[1]), nn.ReLU()) for pair in pairs)
    return nn.Sequential(*hidden, nn.Linear(128, 640))


MODELS = {
    "DS-CNN": (ds_cnn, (1, 1, 49, 10)),
    "ResNet-8": (resnet_8, (1, 3, 32, 32)),
    "MobileNet": (mobilenet, (1, 3, 96, 96)),
    "autoencoder": (autoencoder, (1, 640)),
}
