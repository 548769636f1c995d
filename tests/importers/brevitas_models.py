"""Small Brevitas models, one for each kind of layer and quantiser, with scales and statistics set from data."""

import brevitas.nn as qnn
import torch
import torch.nn.functional as F
from brevitas import quant
from brevitas.core.bit_width import BitWidthConst
from brevitas.core.function_wrapper import Identity
from brevitas.core.quant import IntQuant, RescalingIntQuant
from brevitas.core.scaling import ConstScaling, IntScaling
from brevitas.core.zero_point import ZeroZeroPoint
from brevitas.nn.mixin import QuantWeightMixin
from brevitas.quant_tensor import QuantTensor
from torch import nn

IMAGE = (4, 6, 6)
PER_CHANNEL = quant.Int8WeightPerChannelFloat


def entry(**options):
    return qnn.QuantIdentity(return_quant_tensor=True, **options)


def conv(**options):
    return qnn.QuantConv2d(4, 4, 3, padding=1, **options)


def chain(*layers, **options):
    return nn.Sequential(entry(**options), *layers)


def conv_block(bits, **options):
    return chain(conv(weight_bit_width=bits, **options), nn.BatchNorm2d(4), qnn.QuantReLU(bit_width=bits))


class Branches(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.entry, self.left, self.right, self.join = entry(), conv(), conv(), join

    def forward(self, x):
        x = self.entry(x)
        if isinstance(self.join, qnn.QuantCat):
            return self.join([self.left(x), self.right(x)])
        return self.join(self.left(x), self.right(x))


class WorkingCat(qnn.QuantCat):
    """The installed QuantCat raises AttributeError, so this is what a user who trains with it has to write."""

    def forward(self, parts):
        return self.pack_output(self.output_quant(torch.cat([self.input_quant(part) for part in parts], 1)))


class ReadsFields(nn.Module):
    """Uses QuantTensors as Brevitas's own example networks do."""

    def __init__(self):
        super().__init__()
        self.entry, self.conv, self.exit = entry(), conv(), entry()

    def forward(self, x):
        x = self.entry(x)
        y = self.entry(self.conv(x))
        assert isinstance(y, QuantTensor)
        y += x
        y = self.exit(F.max_pool2d(F.relu(y), 2))
        return {"flat": y.view(y.size(0), -1), "steps": [y.value / y.scale], "both": torch.cat([y, y], dim=1).value}


class OwnLayer(QuantWeightMixin, nn.Linear):
    output_channel_dim = 0

    def __init__(self):
        nn.Linear.__init__(self, 6, 5)
        QuantWeightMixin.__init__(self, weight_quant=quant.Int8WeightPerTensorFloat, weight_bit_width=5)

    def forward(self, x):
        return F.linear(x.value, self.quant_weight().value, self.bias)


class BareQuantiser(nn.Module):
    def __init__(self):
        super().__init__()
        integers = IntQuant(narrow_range=True, signed=True, input_view_impl=Identity())
        self.quantiser = RescalingIntQuant(
            integers, ConstScaling(2.0), IntScaling(True, True), ZeroZeroPoint(), BitWidthConst(4)
        )

    def forward(self, x):
        return self.quantiser(x)[0]


class SharedQuantisers(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.relu = entry(), qnn.QuantReLU(return_quant_tensor=True)
        self.first = conv(bias_quant=quant.Int8BiasPerTensorFloatInternalScaling)
        self.second = conv(weight_quant=self.first.weight_quant, bias_quant=self.first.bias_quant)

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(self.entry(x)))))


class SelfAttention(nn.Module):
    def __init__(self, causal=False, **options):
        super().__init__()
        self.attention = qnn.QuantMultiheadAttention(8, 2, batch_first=True, **options)
        self.causal = causal

    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if self.causal else None
        return self.attention(x, x, x, attn_mask=mask, need_weights=False)[0]


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = qnn.QuantMultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, packed_in_proj=False)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.attention(x[:2], x, x)


class DotProductAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.attention = qnn.QuantIdentity(), qnn.QuantScaledDotProductAttention()

    def forward(self, x):
        x = self.entry(x)
        return self.attention(x, x, x)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.table, self.exit = qnn.QuantIdentity(), qnn.QuantEmbedding(9, 8), entry()

    def forward(self, x):
        return self.exit(self.entry(x) + self.table(torch.arange(x.shape[1])))


def per_channel_relu():
    return qnn.QuantReLU(
        scaling_per_output_channel=True,
        per_channel_broadcastable_shape=(1, 4, 1, 1),
        scaling_stats_permute_dims=(1, 0, 2, 3),
    )


SHIFTED = {"act_quant": quant.ShiftedUint8ActPerTensorFloat}
MODELS = {
    **{f"conv_{bits}_bits": (lambda bits=bits: conv_block(bits), IMAGE) for bits in (2, 3, 8, 16)},
    "per_channel": (lambda: conv_block(4, weight_quant=PER_CHANNEL), IMAGE),
    "per_channel_activation": (lambda: chain(conv(), per_channel_relu()), IMAGE),
    "zero_points": (
        lambda: chain(conv(weight_quant=quant.ShiftedUint8WeightPerChannelFloat), entry(**SHIFTED), **SHIFTED),
        IMAGE,
    ),
    "unsigned_bit": (lambda: chain(conv(), qnn.QuantReLU(bit_width=1), conv(), entry()), IMAGE),
    "narrow": (lambda: chain(conv(), entry(bit_width=3, narrow_range=True), narrow_range=True), IMAGE),
    "floor": (lambda: chain(conv(weight_float_to_int_impl_type="ceil"), entry(float_to_int_impl_type="floor")), IMAGE),
    "bipolar": (
        lambda: chain(
            conv(weight_quant=quant.SignedBinaryWeightPerTensorConst),
            nn.BatchNorm2d(4),
            entry(act_quant=quant.SignedBinaryActPerTensorConst),
            act_quant=quant.SignedBinaryActPerTensorConst,
        ),
        IMAGE,
    ),
    "ternary": (
        lambda: chain(
            conv(weight_quant=quant.SignedTernaryWeightPerTensorConst),
            entry(act_quant=quant.SignedTernaryActPerTensorConst),
        ),
        IMAGE,
    ),
    "accumulator_aware": (lambda: chain(conv(weight_quant=quant.Int8AccumulatorAwareWeightQuant), entry()), IMAGE),
    "quantised_bias": (lambda: chain(conv(bias_quant=quant.Int32Bias, return_quant_tensor=True), entry()), IMAGE),
    "lone_layer": (
        lambda: conv(input_quant=quant.Int8ActPerTensorFloat, output_quant=quant.Int8ActPerTensorFloat),
        IMAGE,
    ),
    "conv1d": (lambda: chain(qnn.QuantConv1d(4, 6, 3, stride=2, padding="same", groups=2), entry()), (4, 9)),
    "conv3d": (lambda: chain(qnn.QuantConv3d(2, 3, 2), entry()), (2, 3, 4, 4)),
    "conv_transpose": (lambda: chain(qnn.QuantConvTranspose2d(4, 3, 3, 2, weight_quant=PER_CHANNEL), entry()), IMAGE),
    "grouped_transpose": (
        lambda: chain(qnn.QuantConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), entry()),
        IMAGE,
    ),
    "linear": (lambda: chain(nn.Flatten(), qnn.QuantLinear(144, 7), nn.BatchNorm1d(7), entry()), IMAGE),
    "hard_tanh": (lambda: chain(conv(), qnn.QuantHardTanh(min_val=-0.5, max_val=0.5, bit_width=4)), IMAGE),
    "sigmoid": (lambda: chain(qnn.QuantSigmoid()), IMAGE),
    "tanh": (lambda: chain(qnn.QuantTanh()), IMAGE),
    "sigmoid_after_conv": (lambda: chain(conv(), qnn.QuantSigmoid()), IMAGE),
    "unquantised_relu": (
        lambda: chain(qnn.QuantReLU(act_quant=None, return_quant_tensor=True), conv(), entry()),
        IMAGE,
    ),
    "add": (lambda: Branches(qnn.QuantEltwiseAdd()), IMAGE),
    "cat": (lambda: Branches(WorkingCat()), IMAGE),
    "rounding_pool": (lambda: chain(qnn.TruncAvgPool2d(3)), IMAGE),
    "flooring_pool": (lambda: chain(qnn.TruncAvgPool2d(3, trunc_quant=quant.TruncTo8bit)), IMAGE),
    "narrowing_pool": (lambda: chain(qnn.TruncAvgPool2d(2, bit_width=4)), IMAGE),
    "shifted_pool": (lambda: chain(qnn.TruncAvgPool2d(2), **SHIFTED), IMAGE),
    "adaptive_pool": (
        lambda: chain(qnn.TruncAdaptiveAvgPool2d(1), nn.Flatten(), qnn.QuantLinear(4, 3, bias_quant=quant.Int16Bias)),
        IMAGE,
    ),
    "nearest": (lambda: chain(qnn.QuantUpsample(scale_factor=2), conv(), entry()), IMAGE),
    "bilinear": (lambda: chain(qnn.QuantUpsample(scale_factor=2, mode="bilinear")), IMAGE),
    "reads_fields": (ReadsFields, IMAGE),
    "own_layer": (lambda: chain(OwnLayer(), entry()), IMAGE),
    "bare_quantiser": (lambda: nn.Sequential(BareQuantiser(), conv(), entry()), IMAGE),
    "shared_quantisers": (SharedQuantisers, IMAGE),
    "embedding": (Positions, (5, 8)),
    "scale_bias": (lambda: chain(qnn.QuantScaleBias(4, bias=True), entry()), IMAGE),
    "attention": (SelfAttention, (5, 8)),
    "causal_attention": (lambda: SelfAttention(causal=True, packed_in_proj=False), (5, 8)),
    "attention_with_quantised_scores": (
        lambda: SelfAttention(
            causal=True,
            softmax_input_quant=quant.Int8ActPerTensorFloatMinMaxInit,
            softmax_input_min_val=-2.0,
            softmax_input_max_val=2.0,
        ),
        (5, 8),
    ),
    "cross_attention": (CrossAttention, (5, 8)),
    "dot_product_attention": (DotProductAttention, (2, 5, 4)),
}


def settle(model, shape):
    """Sets the model's scales and statistics as a few steps of training would, and returns it in eval mode."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            nn.init.normal_(module.weight)
            nn.init.normal_(module.bias, std=0.3)
    with torch.no_grad():
        for _ in range(3):
            model.train()(torch.randn(8, *shape))
    return model.eval()


def build(name):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    return settle(make(), shape), shape


def values(outputs):
    """The tensors of a nested result, with QuantTensors reduced to their values."""
    if isinstance(outputs, QuantTensor):
        return [outputs.value.detach()]
    if isinstance(outputs, dict | list | tuple):
        return [leaf for part in (outputs.values() if isinstance(outputs, dict) else outputs) for leaf in values(part)]
    return [outputs.detach()]
