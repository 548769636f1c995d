"""Brevitas models run on the device, in integers, with the scales that they were trained with."""

import copy
import runpy
from pathlib import Path

import brevitas.nn as qnn
import pytest
import torch
import torch.nn.functional as F
from brevitas import quant
from torch import nn

import torch_tpu
from tests.harness import Model
from tests.importers.brevitas_models import IMAGE, MODELS, build, chain, conv, entry, settle, values
from tests.importers.on_device import integer_program, on_device, require_within_a_step
from torch_tpu.fx_ir.fake_quant import fake_quant

pytestmark = pytest.mark.filterwarnings("ignore:Computing zero point")
EXAMPLE = Path(__file__).parents[2] / "examples" / "brevitas_digits.py"

# These end in an accumulator, not in a quantiser.
UNROUNDED = {"adaptive_pool", *(name for name in MODELS if "attention" in name)}
# The share of values that may be a step off, where there are many ties or a table reads a 16-bit accumulator.
TIES = {"bilinear": 0.1, "conv_16_bits": 0.05, "add": 0.25, "sigmoid_after_conv": 0.03}


@pytest.mark.parametrize("name", MODELS)
def test_brevitas_layer_needs_no_calibration(name):
    model, shape = build(name)
    x = torch.randn(16, *shape)
    found, expected = integer_program(on_device(model), x)(x), model(x)
    if name in UNROUNDED:
        for ours, theirs in zip(values(found), values(expected), strict=True):
            assert (ours - theirs).norm() <= 0.01 * theirs.norm()
    elif name == "per_channel_activation":
        require_within_a_step(found.unbind(1), expected.unbind(1))
    else:
        require_within_a_step(found, expected, TIES.get(name, 0.01))


@pytest.mark.parametrize("name", ["rounding_pool", "flooring_pool", "narrowing_pool", "shifted_pool"])
def test_truncating_pool_is_brevitas_own_output(name):
    model, shape = build(name)
    x = torch.randn(64, *shape)
    found, expected = on_device(model)(x), model(x)
    torch.testing.assert_close(found.value, expected.value, rtol=1e-6, atol=1e-6)
    assert torch.equal(found.scale, expected.scale)


@pytest.mark.parametrize(("bits", "power_of_two"), [(8, True), (4, False), (2, True)])
def test_residual_net_on_digits(bits, power_of_two):
    example = runpy.run_path(str(EXAMPLE))
    train_images, train_labels, images, _ = example["digits"]()
    torch.manual_seed(0)
    model = example["train"](example["ResidualNet"](bits, power_of_two, 8), train_images[:640], train_labels[:640], 1)
    found, expected = integer_program(on_device(model), images)(images), model(images).detach()
    assert (found.argmax(1) == expected.argmax(1)).float().mean() >= 0.995
    assert torch.equal(found, expected) or not power_of_two
    if not power_of_two:
        x, stem, tail = images[:64], model.stem, model.tail
        for layers in ([model.pixels, stem], [stem[1], model.branch[:2]], tail, [tail[2], model.pool]):
            layer = nn.Sequential(*layers).eval()
            require_within_a_step(on_device(layer)(x), layer(x))
            x = layer(x).value.detach()


class Snap(nn.Module):
    """A first quantiser finer than the second, so that the second meets ties as integers."""

    def __init__(self, scale, zero_point, rounding):
        super().__init__()
        self.scale, self.zero_point, self.rounding = torch.tensor(scale), torch.tensor(zero_point), rounding

    def forward(self, x):
        x = fake_quant(x, torch.tensor(1 / 16), torch.tensor(0.0), -128, 127, "half_even")
        return fake_quant(
            x, self.scale, self.zero_point, *((-1, 1) if self.rounding == "sign" else (0, 15)), self.rounding
        )


@pytest.mark.parametrize(
    ("scale", "zero_point", "rounding"),
    [
        *((0.25, zero, name) for zero in (3.0, 4.0) for name in ("half_even", "shifted_half_even", "floor")),
        (0.25, 2.75, "shifted_half_even>>2"),
        (0.25, 2.75, "floor>>2"),
        (0.25, 0.0, "sign"),
        ([0.25, 0.5], 0.0, "sign"),
        ([0.25, 0.5], [3.0, 8.0], "shifted_half_even"),
        ([0.25, 0.5], [3.0, 8.0], "half_even"),
        (0.25, [3.0, 8.0], "floor"),
    ],
)
def test_every_tie_goes_the_quantisers_way(scale, zero_point, rounding):
    model, x = Snap(scale, zero_point, rounding).eval(), (torch.arange(-128, 128) / 16).unsqueeze(1).repeat(1, 2)
    assert torch.equal(on_device(model)(x), model(x))


@pytest.mark.parametrize("rounding", ["half_even", "shifted_half_even"])
@pytest.mark.parametrize("zero_point", [101.0, 102.0])
def test_ties_of_an_average_on_a_float_scale(zero_point, rounding):
    """The truth is worked out on the integers, since in float32 a tie may be missed by an ulp."""
    scale = 0.0371

    def snap(x):
        return fake_quant(x, torch.tensor(scale), torch.tensor(zero_point), 0, 255, rounding)

    steps = torch.randint(-100, 100, (4, 3, 8, 8)).float()
    before = zero_point if rounding == "shifted_half_even" else 0
    expected = (F.avg_pool2d(steps, 2) + before).round() - before
    found = on_device(Model(lambda m, x: snap(F.avg_pool2d(snap(x), 2))))(steps * scale)
    assert torch.equal((found / scale).round(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_bit_width": 4, "weight_narrow_range": False},
        {"weight_bit_width": 2},
        {"weight_quant": quant.SignedBinaryWeightPerTensorConst},
        {"weight_bit_width": 4, "weight_quant": quant.ShiftedUint8WeightPerChannelFloat},
    ],
)
def test_weights_of_four_bits_or_fewer_are_packed(options):
    model = settle(chain(qnn.QuantLinear(512, 512, **options), entry()), (512,))
    x = torch.randn(4, 512)
    program = integer_program(on_device(model), x)
    require_within_a_step(program(x), model(x))
    weights = model[1].weight.numel()
    assert weights / 2 <= program.stats.weight_bytes < 0.65 * weights
    assert program.stats.ddr_bytes < 0.75 * weights


class PaddedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = qnn.QuantMultiheadAttention(64, 1, batch_first=True)

    def forward(self, x, padding=None):
        return self.attention(x, x, x, key_padding_mask=padding)


def test_attention_gives_padding_no_weight():
    model, x = settle(PaddedAttention(), (9, 64)), torch.randn(3, 9, 64)
    padding = torch.arange(9) >= torch.tensor([[9], [4], [1]])
    (result, weights), expected = integer_program(on_device(model), x, padding)(x, padding), model(x, padding)
    assert not weights.transpose(1, 2)[padding].any()
    require_within_a_step(weights, expected[1], share=0.03)
    assert (result - expected[0]).norm() < 0.01 * expected[0].norm()


@pytest.mark.parametrize("tail", [nn.LogSoftmax(1), Model(lambda m, x: x.exp().sum(1).log())])
def test_function_too_steep_for_a_worst_case_range_is_a_gap(tail):
    model = settle(chain(nn.Flatten(), qnn.QuantLinear(144, 10), tail), IMAGE)
    x, compiled = torch.randn(8, *IMAGE), on_device(model)
    torch.testing.assert_close(compiled(x), model(x).detach(), rtol=1e-4, atol=1e-4)
    assert torch_tpu.explain(compiled, x).gaps


def test_quantised_weights_alone_are_kept_through_calibration():
    model = settle(nn.Sequential(conv(weight_bit_width=3), nn.ReLU(), conv(weight_bit_width=3)), IMAGE)
    x, compiled = torch.randn(8, *IMAGE), on_device(model)
    assert [name[0] for name in torch_tpu.explain(compiled, x).gaps] == ["0", "2"]
    with torch_tpu.calibrate(compiled):
        compiled(x)
    program = integer_program(compiled, x)
    for op, layer in zip(program.ops, (model[0], model[2]), strict=True):
        assert op.weight.data.tolist() == layer.quant_weight().int().permute(0, 2, 3, 1).tolist()
    assert (program(x) - model(x)).norm() < 0.02 * model(x).norm()


def test_batch_norm_does_not_round_the_weights_again():
    model, shape = build("conv_2_bits")
    model[3] = qnn.QuantIdentity(act_quant=None)
    x = torch.randn(8, *shape)
    torch.testing.assert_close(on_device(model)(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def test_float_bias_is_carried_at_full_precision():
    torch.manual_seed(0)
    model = settle(chain(conv(weight_bit_width=2), bit_width=2), IMAGE)
    x = torch.randn(8, *IMAGE)
    torch.testing.assert_close(on_device(model)(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def test_calibration_fills_only_the_gaps():
    torch.manual_seed(0)
    quantised = chain(conv(weight_bit_width=2), qnn.QuantReLU(bit_width=2), bit_width=3)
    model = settle(nn.Sequential(quantised, nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)), IMAGE)
    x, compiled = torch.randn(32, *IMAGE), on_device(model)
    expected = model(x).detach()
    torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)
    assert torch_tpu.explain(compiled, x).gaps == ["1", "3"]
    with torch_tpu.calibrate(compiled):
        compiled(x)
    assert 0 < (compiled(x) - expected).norm() < 0.02 * expected.norm()
    integer_program(compiled, x)


def test_model_trains_on_and_the_device_follows():
    model, shape = build("conv_8_bits")
    x, compiled = torch.randn(8, *shape), on_device(model)
    before, state = compiled(x), copy.deepcopy(model.state_dict())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    model.train()(x).square().mean().backward()
    optimiser.step()
    model.eval()
    assert not torch.equal(compiled(x), before)
    require_within_a_step(compiled(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1].weight_quant, "disable_quant", True),
        lambda model: setattr(model[1], "bias", nn.Parameter(model[1].bias.detach() + 1)),
        lambda model: model.__setitem__(2, nn.Identity().eval()),
    ],
)
def test_device_follows_a_change_to_the_modules(change):
    model, shape = build("conv_2_bits")
    x, compiled = torch.randn(8, *shape), on_device(model)
    before = compiled(x)
    change(model)
    assert not torch.equal(compiled(x), before)
    require_within_a_step(compiled(x), model(x))


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = chain(conv(), qnn.QuantReLU()), nn.Sequential(conv(), qnn.QuantIdentity())

    def features(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.features(x))


def test_the_method_that_was_compiled_is_the_one_that_runs():
    model, x = settle(TwoMethods(), IMAGE), torch.randn(4, *IMAGE)
    features, result = model.features(x), model(x)
    model.features, model.forward = on_device(model.features), on_device(model.forward)
    require_within_a_step(model.features(x), features)
    require_within_a_step(model(x), result)
    assert [name.partition(".")[0] for name in torch_tpu.explain(model.forward, x).precisions] == ["body", "head"]


def test_function_that_calls_an_unconverted_model_says_so():
    model, x = settle(qnn.QuantIdentity(), (4,)), torch.randn(2, 4)
    with pytest.warns(UserWarning, match=r"from_brevitas\(model, x\)"):
        torch.compile(lambda x: model(x) + 1, backend="tpu")(x)


@pytest.mark.parametrize("name", ["conv_3_bits", "sigmoid_after_conv", "attention"])
def test_calibration_leaves_trained_layers_as_they_are(name):
    model, shape = build(name)
    x, compiled = torch.randn(4, *shape), on_device(model)
    before = compiled(x)
    with torch_tpu.calibrate(compiled):
        compiled(x / 100)
    assert torch.equal(compiled(x), before)


def test_each_image_size_gets_brevitas_own_scale():
    model, _ = build("adaptive_pool")
    compiled = on_device(model)
    for x in (torch.randn(2, 4, 6, 6), torch.randn(3, 4, 9, 9), torch.randn(5, 4, 6, 6)):
        torch.testing.assert_close(compiled(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def test_unsupported_quantiser_is_refused_by_compile():
    model = settle(nn.Sequential(entry(float_to_int_impl_type="ceil")), IMAGE)
    with pytest.raises(torch_tpu.TpuError, match=r"0\.act_quant.*CeilSte"):
        torch.compile(model, backend="tpu")(torch.randn(2, *IMAGE))


def test_two_quantisers_with_one_grid_and_two_roundings_share_no_result():
    grid = {"scaling_impl_type": "const", "min_val": -4.0, "max_val": 4.0}
    nearest, floor = (qnn.QuantIdentity(float_to_int_impl_type=name, **grid) for name in ("round", "floor"))
    model, x = Model(lambda m, x: (m.nearest(x), m.floor(x)), nearest=nearest, floor=floor), torch.randn(4000)
    torch.testing.assert_close(on_device(model)(x), model(x), rtol=0, atol=1e-6)
