"""Every op in every precision, against eager and the reference, on samples that calibration never saw."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, check, clones, kinds, tpu, without_dynamo
from tests.lowering.rounding_bounds import assert_within_steps

IMAGE = (2, 4, 7, 6)
TOKENS = (2, 5, 8)


def layer(make, *shapes):
    return lambda: Model(lambda m, *x: m.layer(*x), layer=make()), shapes or (IMAGE,)


def function(f, *shapes):
    return lambda: Model(lambda m, *x: f(*x)), shapes or (IMAGE,)


def after_conv(f):
    """The op sees a channels-last tensor that is already quantised."""
    return lambda: Model(lambda m, x: f(m.conv(x)), conv=nn.Conv2d(4, 8, 1)), (IMAGE,)


def written_through_view(y):
    y[:, :2] = y[:, :2].sigmoid() * 2
    y[:, 3].mul_(-1)
    y.permute(0, 2, 3, 1)[..., ::3] += 1
    return y


def causal(q, k):
    scores = q @ k.mT / 3
    return scores.masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf).softmax(-1) @ k


CASES = {
    "conv1d": layer(lambda: nn.Conv1d(4, 6, 3, 2, 2, dilation=2), (2, 4, 11)),
    "conv2d same": layer(lambda: nn.Conv2d(4, 6, (2, 3), padding="same")),
    "conv2d unbatched": layer(lambda: nn.Conv2d(4, 6, 3), (4, 7, 6)),
    "conv2d grouped": layer(lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2)),
    "conv2d depthwise": layer(lambda: nn.Conv2d(4, 4, 3, 1, 2, 2, groups=4)),
    "conv2d reflect": layer(lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="reflect")),
    "conv2d replicate": layer(lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="replicate")),
    "conv2d circular": layer(lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="circular")),
    "conv3d": layer(lambda: nn.Conv3d(2, 3, 3, (1, 2, 1), 1), (1, 2, 4, 5, 6)),
    "transposed1d": layer(lambda: nn.ConvTranspose1d(4, 3, 2, 3, output_padding=2), (2, 4, 5)),
    "transposed2d": layer(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 3, 1, groups=2, dilation=2)),
    "transposed3d": layer(lambda: nn.ConvTranspose3d(4, 4, 3, 2, 1, groups=2), (2, 4, 2, 3, 3)),
    "linear": layer(lambda: nn.Linear(8, 3), TOKENS),
    "linear vector": layer(lambda: nn.Linear(8, 3), (8,)),
    "flatten linear": layer(lambda: nn.Sequential(nn.Conv2d(4, 2, 3), nn.Flatten(), nn.Linear(40, 3))),
    "max pool": after_conv(nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "max pool 1d": layer(lambda: nn.MaxPool1d(2, dilation=2), TOKENS),
    "max pool 3d": layer(lambda: nn.MaxPool3d(2)),
    "avg pool": after_conv(nn.AvgPool2d(3, 2, 1)),
    "avg pool uneven": after_conv(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "avg pool divisor": after_conv(nn.AvgPool2d(2, ceil_mode=True, divisor_override=3)),
    "avg pool 1d": layer(lambda: nn.AvgPool1d(3, 2), TOKENS),
    "adaptive avg": after_conv(nn.AdaptiveAvgPool2d((3, 4))),
    "adaptive avg even": after_conv(nn.AdaptiveAvgPool2d((7, 2))),
    "adaptive max": after_conv(nn.AdaptiveMaxPool2d((3, 4))),
    "global max": after_conv(nn.AdaptiveMaxPool2d(1)),
    "add": function(lambda a, b: torch.add(a, b, alpha=0.5), IMAGE, (4, 1, 6)),
    "sub": function(lambda a, b: torch.sub(a, b, alpha=2), (7, 1), IMAGE),
    "rsub": function(lambda a, b: torch.rsub(a, b, alpha=0.25), IMAGE, IMAGE),
    "mul": function(lambda a, b: a * b, IMAGE, (2, 4, 1, 1)),
    "div": function(lambda a, b: a / (b.sigmoid() + 1), IMAGE, (6,)),
    "scalars": after_conv(lambda y: (3 - (y + 1) * 2) / 4),
    "scalar tensor": function(lambda a, b: a * b + b, IMAGE, ()),
    "constant": after_conv(lambda y: y * torch.arange(42.0).view(7, 6) / 9 + torch.arange(6.0)),
    "maximum": function(lambda a, b: torch.maximum(a, b) - torch.minimum(a, b), IMAGE, (7, 6)),
    "compare": function(lambda a, b: ((a > b) & (a <= 1), ~(b >= 0.25) | (a < -1)), IMAGE, IMAGE),
    "where": function(lambda a, b: torch.where(torch.arange(6) % 2 == 0, a, b * 2), IMAGE, (7, 6)),
    "mean": after_conv(lambda y: (y.mean((2, 3)), y.mean(1, keepdim=True), y.mean((0, 3)), (y + 1).mean())),
    "sum": after_conv(lambda y: y.sum(-2)),
    "max": after_conv(lambda y: (y.max(1).values, y.amin((0, 2)), y.max())),
    "argmax": function(lambda a: (a.argmax(1), a.min(-1).indices, (a > 0).max(1).indices)),
    "variance": after_conv(lambda y: (y.std((2, 3)), *torch.var_mean(y, 1))),
    "batch norm": layer(lambda: nn.BatchNorm2d(4)),
    "batch norm 1d": layer(lambda: nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5)), TOKENS),
    "concat": function(lambda a, b: torch.cat([a.relu(), b * 2, a], 1) + 1, IMAGE, IMAGE),
    "stack": after_conv(lambda y: torch.stack([y, -y], 2)),
    "split": after_conv(lambda y: y.split([3, 5], 1)[1] * y.chunk(8, 1)[2]),
    "slice": after_conv(lambda y: y[1, ::3, -5:, None, 1:4]),
    "pad": after_conv(lambda y: F.pad(y, (1, -2, 0, 2, 1, 0), value=0.5)),
    "permute": after_conv(lambda y: y.permute(3, 0, 2, 1).reshape(6, -1).T + 1),
    "flip roll repeat": after_conv(lambda y: y.flip(1, 3).roll(2, 2).repeat(1, 2, 1, 1)),
    "index": after_conv(lambda y: y[:, [5, 0, 0]]),
    "unfold": after_conv(lambda y: y.unfold(2, 3, 2).unfold(-2, 2, 2)),
    "im2col": after_conv(nn.Unfold((2, 3), (2, 1), (1, 0), (1, 2))),
    "col2im": layer(lambda: nn.Fold((7, 8), (2, 3), (2, 1), (1, 0), (1, 2)), (2, 12, 21)),
    "scatter": after_conv(lambda y: y.slice_scatter(-y[:, :3], 1, 1, 7, 2).select_scatter(y[0] * 2, 0, -1)),
    "expand": after_conv(lambda y: y[:, :1].expand(3, 2, 4, 7, 6)),
    "channel shuffle": after_conv(nn.ChannelShuffle(2)),
    "pixel shuffle": after_conv(nn.PixelShuffle(2)),
    "pixel unshuffle": after_conv(lambda y: F.pixel_unshuffle(y[:, :, 1:], 2)),
    "write through view": after_conv(written_through_view),
    "nearest": after_conv(nn.Upsample(scale_factor=(2, 1.7))),
    "nearest exact": after_conv(nn.Upsample((4, 6), mode="nearest-exact")),
    "bilinear": after_conv(nn.Upsample(scale_factor=2, mode="bilinear")),
    "bilinear corners": after_conv(nn.Upsample((5, 11), mode="bilinear", align_corners=True)),
    "bilinear antialias": after_conv(lambda y: F.interpolate(y, (3, 4), mode="bilinear", antialias=True)),
    "bicubic": after_conv(nn.Upsample(scale_factor=1.5, mode="bicubic")),
    "linear resize": layer(lambda: nn.Upsample(13, mode="linear"), TOKENS),
    "relu6": after_conv(lambda y: F.relu6(y * 8)),
    "clamp": after_conv(lambda y: y.clamp(0.2, 0.7)),
    "prelu": layer(lambda: nn.PReLU(4)),
    "hard swish spelt out": after_conv(lambda y: y * (y + 3).clamp(0, 6) / 6),
    **{
        name: after_conv(getattr(F, name))
        for name in (
            "leaky_relu",
            "sigmoid",
            "tanh",
            "silu",
            "gelu",
            "mish",
            "hardsigmoid",
            "hardswish",
            "elu",
            "softplus",
        )
    },
    "rrelu": after_conv(nn.RReLU().eval()),
    "gelu tanh": after_conv(nn.GELU("tanh")),
    "softmax": after_conv(nn.Softmax(1)),
    "log softmax": after_conv(nn.LogSoftmax(-1)),
    "normalize": after_conv(F.normalize),
    "layer norm": layer(lambda: nn.LayerNorm(8), TOKENS),
    "layer norm 2 axes": layer(lambda: nn.LayerNorm((7, 6))),
    "rms norm": layer(lambda: nn.RMSNorm(8), TOKENS),
    "rms norm spelt out": function(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), TOKENS),
    "group norm": layer(lambda: nn.GroupNorm(2, 4)),
    "instance norm": layer(lambda: nn.InstanceNorm2d(4, affine=True)),
    "matmul": function(lambda a, b: a @ b, (3, 2, 5, 8), (2, 8, 4)),
    "einsum": function(lambda a, b: torch.einsum("btd,bsd->bts", a, b), TOKENS, TOKENS),
    "attention": function(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), TOKENS, TOKENS),
    "attention spelt out": function(causal, TOKENS, TOKENS),
    "multihead": layer(lambda: nn.MultiheadAttention(8, 2, batch_first=True), TOKENS, TOKENS, TOKENS),
    "encoder": layer(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS),
    "lstm": layer(lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), TOKENS),
    "lstm projected": layer(lambda: nn.LSTM(8, 6, proj_size=3), TOKENS),
    "gru": layer(lambda: nn.GRU(8, 6, 2), TOKENS, (2, 5, 6)),
    "rnn": layer(lambda: nn.RNN(8, 6, bias=False), TOKENS),
}


def check_case(name, precision, compiler=without_dynamo, batch=None, wrap=lambda model, inputs: model):
    """The sample that is checked is quieter than calibration's, so that its errors are rounding and not clipping."""
    make, shapes = CASES[name]
    model, integer = make(), precision not in ("f32", "bf16", "f16")
    inputs, *seen = ([torch.randn(shape) * (1.25 if n else 1) for shape in shapes] for n in range(1 + 6 * integer))
    compiled = compiler(wrap(model, tuple(inputs)), precision=precision, fallback="error")
    if integer:
        with torch_tpu.calibrate(compiled, method="minmax"):
            for sample in seen:
                compiled(*clones(sample))
        inputs = [
            x.clamp(-2, 2).clamp(*torch.stack(others).aminmax()) for x, *others in zip(inputs, *seen, strict=True)
        ]
    inputs = [x[:batch] for x in inputs] if batch else inputs
    with torch.no_grad():
        actual, program = compiled(*clones(inputs)), torch_tpu.export(compiled, *inputs)
    assert_within_steps(actual, model, inputs, seen, program, precision)
    if integer:
        assert not [op.name for op in program.ops if op.inputs[0].dtype.is_float and not op.copies]
        assert_device_equals_reference(program, *inputs)


@pytest.mark.parametrize("precision", ["f32", "int8", "int16", "bf16", "f16"])
@pytest.mark.parametrize("name", CASES)
def test_op_matches_eager(name, precision):
    dynamo = precision == "int8" or name == "encoder"  # that has a fast path to turn off
    check_case(name, precision, tpu if dynamo else without_dynamo)


@pytest.mark.parametrize("name", ["conv1d", "conv2d grouped", "conv2d depthwise", "transposed2d", "linear"])
def test_four_bit_weights(name):
    check_case(name, "w4a8")


@pytest.mark.parametrize("precision", ["f32", "int8", "int16", "bf16", "f16"])
def test_embedding(precision):
    model = Model(lambda m, ids: m.out(m.words(ids)), words=nn.Embedding(50, 8, padding_idx=0), out=nn.Linear(8, 3))
    assert kinds(check(model, torch.randint(50, (2, 5)), precision=precision)) == ["gather", "conv"]


@pytest.mark.parametrize(
    "name",
    [
        "conv2d reflect",
        "adaptive avg",
        "max pool",
        "bilinear",
        "write through view",
        "group norm",
        "batch norm",
        "layer norm",
    ],
)
def test_an_exported_and_decomposed_op_stays_on_the_device(name):
    check_case(
        name, "int8", tpu, wrap=lambda model, inputs: torch.export.export(model, inputs).run_decompositions().module()
    )


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (_, shapes) in CASES.items()
        if set(shapes) in ({IMAGE}, {TOKENS}) and name not in ("slice", "expand", "encoder")
    ],
)
def test_a_calibration_serves_a_batch_of_one(name):
    """An axis of size 1 changes what broadcasts and fuses, and must not change what calibration is asked for."""
    check_case(name, "int8", batch=1)
