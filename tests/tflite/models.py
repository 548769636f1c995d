"""Seeded random models of every layer that TFLite's arithmetic takes."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.harness import Model, randomised

ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.Hardtanh, nn.PReLU),
    lambda: nn.LeakyReLU(0.1),
    lambda: nn.Hardtanh(0.1, 0.6),
)


def _by_rank(x, name):
    return getattr(nn, name.format(x.dim() - 2))


def conv(r, x):
    channels, kernel = x.shape[1], r.choice([1, 2, 3, 3, 5])
    groups = r.choice([1, 1, channels, 2 - channels % 2])
    outputs, dilation = groups * r.randint(1, 2 if groups > 2 else 6), r.choice([1, 1, 2])
    stride, padding = r.choice([(1, "same"), (r.randint(1, 3), r.randint(0, 2))])
    layer = _by_rank(x, "Conv{}d")(channels, outputs, kernel, stride, padding, dilation, groups, r.random() < 0.8)
    return nn.Sequential(layer, _by_rank(x, "BatchNorm{}d")(outputs)) if r.random() < 0.4 else layer


def transposed_conv(r, x):
    stride = r.randint(1, 2)
    return _by_rank(x, "ConvTranspose{}d")(
        x.shape[1], r.randint(1, 6), r.randint(2, 4), stride, r.randint(0, 1), stride - 1
    )


def pool(r, x):
    kernel, stride, rounds_up = r.randint(2, 3), r.randint(1, 2), r.random() < 0.3
    padding = r.randint(0, kernel // 2)
    return r.choice(
        [
            _by_rank(x, "MaxPool{}d")(kernel, stride, padding, r.choice([1, 1, 2]), ceil_mode=rounds_up),
            _by_rank(x, "AvgPool{}d")(kernel, stride, padding, rounds_up, r.random() < 0.5),
            _by_rank(x, "AdaptiveAvgPool{}d")(r.randint(1, 3)),
            _by_rank(x, "AdaptiveMaxPool{}d")(r.randint(1, 3)),
        ]
    )


def activation(r, x):
    return r.choice(ACTIVATIONS)()


def norm(r, x):
    return _by_rank(x, "BatchNorm{}d")(x.shape[1])


def branch(r, x):
    join = r.choice(
        [
            torch.add,
            torch.add,
            torch.sub,
            torch.mul,
            torch.maximum,
            lambda a, b: torch.cat([a, b], 1),
            lambda a, b: 0.5 * a - 2 * b,
        ]
    )
    side = nn.Sequential(_by_rank(x, "Conv{}d")(x.shape[1], x.shape[1], 3, padding=1), activation(r, x))
    return Model(lambda m, x: join(x, m.side(x)), side=side)


def excite(r, x):
    make, axes = _by_rank(x, "Conv{}d"), tuple(range(2, x.dim()))
    gate = nn.Sequential(
        make(x.shape[1], 4, 1), nn.SiLU(), make(4, x.shape[1], 1), r.choice([nn.Sigmoid, nn.Hardsigmoid])()
    )
    return Model(lambda m, x: x * m.gate(x.mean(axes, keepdim=True)), gate=gate)


def constant(r, x):
    value, join = (
        torch.randn(r.choice([(), x.shape[1:], (x.shape[1], *[1] * (x.dim() - 2))])),
        r.choice([torch.add, torch.mul]),
    )
    return Model(lambda m, x: join(x, value))


def pad(r, x):
    amounts, mode = (
        [r.randint(0, 2) for _ in range(2 * x.dim() - 4)],
        r.choice(["constant", "constant", "reflect", "replicate"]),
    )
    value = r.choice([0, 0.5]) if mode == "constant" else None
    return Model(lambda m, x: functional.pad(x, amounts, mode, value))


def cut(r, x):
    index = (slice(None), *(slice(r.randint(0, 1), r.choice([None, -1]), r.choice([1, 1, 2])) for _ in x.shape[1:]))
    return Model(lambda m, x: x[index])


def resize(r, x):
    smooth, factor = "linear" if x.dim() == 3 else "bilinear", r.choice([2, 2, 1.5, 3, 0.5])
    mode, aligned = r.choice([("nearest", None), ("nearest-exact", None), (smooth, False), (smooth, True)])
    return nn.Upsample(scale_factor=factor, mode=mode, align_corners=aligned)


def move(r, x):
    moves = [
        lambda m, x: x.transpose(1, -1),
        lambda m, x: x.flatten(2) if x.dim() == 4 else x.unsqueeze(2),
        lambda m, x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda m, x: functional.pixel_shuffle(x, 2),
        lambda m, x: x[:, :1].expand(-1, 3, *x.shape[2:]),
    ]
    return Model(r.choice(moves))


def reduce(r, x):
    function, axis = r.choice([torch.mean, torch.mean, torch.sum, torch.amax, torch.amin]), r.randint(1, x.dim() - 1)
    return Model(lambda m, x: function(x, axis, keepdim=True))


def linear(r, x):
    return nn.Linear(x.shape[-1], r.randint(2, 9))


def attend(r, x):
    return Model(
        lambda m, x: (m.key(x) @ x.transpose(-1, -2) * 0.4).softmax(-1) @ x, key=nn.Linear(x.shape[-1], x.shape[-1])
    )


def softmax(r, x):
    return nn.Softmax(r.choice([1, -1]))


STEPS = (
    *[conv, activation] * 4,
    *(
        branch,
        branch,
        pool,
        pool,
        transposed_conv,
        norm,
        excite,
        constant,
        pad,
        cut,
        resize,
        move,
        reduce,
        linear,
        attend,
        softmax,
    ),
)
_MOST_ELEMENTS = 6000


def random_model(seed):
    """A model, its input, and the options to compile it with: int8, int16 or a mix."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    y = x = torch.randn(r.choice([1, 1, 2]), r.randint(1, 6), *(r.randint(5, 12) for _ in range(r.choice([1, 2, 2]))))
    layers, count = [], r.randint(2, 7)
    while len(layers) < count:
        layer = randomised(r.choice(STEPS)(r, y))
        try:
            result = layer(y).detach()
        except (RuntimeError, IndexError):  # it does not fit this shape
            continue
        if 4 <= result.numel() <= _MOST_ELEMENTS and result.isfinite().all() and result.std() > 1e-3:
            y, layers = result, [*layers, layer]
    if r.random() < 0.3:
        layers += [nn.Flatten(), nn.Linear(y[0].numel(), 5)]
    options = {"precision": r.choice(["int8", "int8", "int8", "int16"])}
    if r.random() < 0.2:
        options["overrides"] = {str(r.randrange(count)): r.choice(["int8", "int16"])}
    return nn.Sequential(*layers).eval(), x, options
