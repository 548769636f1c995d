"""Brevitas and ONNX models run on the device, in integers, with the scales that they brought."""

import copy
import runpy
from pathlib import Path

import brevitas.nn as qnn
import numpy as np
import pytest
import torch
from brevitas.proxy import ActQuantProxyFromInjector, TruncQuantProxyFromInjector
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

import torch_tpu
from tests.frontend.brevitas_models import IMAGE, MODELS, build, chain, conv, entry, settle, values
from tests.frontend.onnx_models import SmallNet, export, node, quantise, run_runtime, save
from tests.harness import assert_device_equals_reference
from torch_tpu.frontend.fake_quant import fake_quant

pytestmark = pytest.mark.filterwarnings("ignore:Computing zero point")
EXAMPLE = Path(__file__).parents[2] / "examples" / "brevitas_digits.py"


def on_device(model, **options):
    return torch.compile(model, backend="tpu", options={"fallback": "error", **options})


def require_within_a_step(found, expected, share=0.01):
    """For quantised outputs. Brevitas and ONNX Runtime sum in float32, so a near tie may go either way."""
    for ours, theirs in zip(values(found), values(expected), strict=True):
        gaps = theirs.unique().diff()
        step = float(gaps[gaps > 1e-6].min())
        assert (ours - theirs).abs().max() <= 1.05 * step + 1e-6
        assert ((ours - theirs).abs() > step / 4).float().mean() <= share


# These end in an accumulator, not in a quantiser.
UNROUNDED = {"adaptive_pool", "attention", "causal_attention", "dot_product_attention"}
# The share of values that may be a step off, where there are many ties or a table reads a 16-bit accumulator.
TIES = {"bilinear": 0.1, "conv_16_bits": 0.05, "add": 0.25, "sigmoid_after_conv": 0.03}


@pytest.mark.parametrize("name", MODELS)
def test_brevitas_layer_needs_no_calibration(name):
    model, shape = build(name)
    x, compiled = torch.randn(16, *shape), on_device(model)
    found, expected = compiled(x), model(x)
    if name in UNROUNDED:
        assert (found - expected).norm() <= 0.01 * expected.norm()
    elif name == "per_channel_activation":
        require_within_a_step(found.unbind(1), expected.unbind(1))
    else:
        require_within_a_step(found, expected, TIES.get(name, 0.01))
    require_integers_only(compiled, x)


def require_integers_only(compiled, x):
    """No float between the first quantise and the last dequantise, and the device equal to the reference."""
    program = torch_tpu.export(compiled, x)
    graph = program._executable.graph
    inputs = {port.tensor for port in graph.inputs}
    inner = {op.output for op in graph.ops if op.inputs[0] not in inputs} - {port.tensor for port in graph.outputs}
    assert not [tensor.name for tensor in inner if tensor.dtype.is_float]
    assert_device_equals_reference(program, x)


@pytest.mark.parametrize("name", ["rounding_pool", "flooring_pool", "narrowing_pool", "shifted_pool"])
def test_truncating_pool_is_brevitas_own_output(name):
    model, shape = build(name)
    x = torch.randn(64, *shape)
    found, expected = on_device(model)(x), model(x)
    torch.testing.assert_close(found.value, expected.value, rtol=1e-6, atol=1e-6)
    assert torch.equal(found.scale, expected.scale)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_residual_net_on_digits(bits, power_of_two):
    example = runpy.run_path(str(EXAMPLE))
    train_images, train_labels, images, _ = example["digits"]()
    torch.manual_seed(0)
    model = example["train"](example["ResidualNet"](bits, power_of_two, 8), train_images[:640], train_labels[:640], 1)
    compiled = on_device(model)
    found, expected = compiled(images), model(images).detach()
    assert (found.argmax(1) == expected.argmax(1)).float().mean() >= 0.995
    assert torch.equal(found, expected) or not power_of_two
    require_integers_only(compiled, images)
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
        return fake_quant(x, self.scale, self.zero_point, *((-1, 1) if self.rounding == "sign" else (0, 15)), self.rounding)


@pytest.mark.parametrize(
    ("scale", "zero_point", "rounding"),
    [
        *((0.25, zero, name) for zero in (3.0, 4.0) for name in ("half_even", "shifted_half_even", "floor")),
        (0.25, 2.75, "shifted_half_even>>2"),
        (0.25, 2.75, "floor>>2"),
        (0.25, 0.0, "sign"),
        ([0.25, 0.5], 0.0, "sign"),
        ([0.25, 0.5], [3.0, 8.0], "shifted_half_even"),
        (0.25, [3.0, 8.0], "floor"),
    ],
)
def test_every_tie_goes_the_quantisers_way(scale, zero_point, rounding):
    model, x = Snap(scale, zero_point, rounding).eval(), (torch.arange(-128, 128) / 16).unsqueeze(1).repeat(1, 2)
    assert torch.equal(on_device(model)(x), model(x))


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
    with torch_tpu.calibrate(compiled):
        compiled(x)
    assert 0 < (compiled(x) - expected).norm() < 0.02 * expected.norm()
    require_integers_only(compiled, x)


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


def test_each_image_size_gets_brevitas_own_scale():
    model, _ = build("adaptive_pool")
    compiled = on_device(model)
    for x in (torch.randn(2, 4, 6, 6), torch.randn(3, 4, 9, 9), torch.randn(5, 4, 6, 6)):
        torch.testing.assert_close(compiled(x), model(x).detach(), rtol=1e-5, atol=1e-5)


def test_unsupported_quantiser_is_refused_by_compile():
    model = settle(nn.Sequential(entry(float_to_int_impl_type="ceil")), IMAGE)
    with pytest.raises(torch_tpu.TpuError, match=r"0\.act_quant.*CeilSte"):
        torch.compile(model, backend="tpu")(torch.randn(2, *IMAGE))


@pytest.mark.parametrize("dynamo", [False, True])
def test_float_onnx_file_takes_the_same_road(dynamo, tmp_path):
    torch.manual_seed(0)
    model, x = SmallNet(), torch.randn(32, 3, 8, 8)
    path = export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo)
    expected, errors = run_runtime(path, x), []
    for compiled in (on_device(model), on_device(torch_tpu.from_onnx(path))):
        torch.testing.assert_close(compiled(x[:5]), expected[:5], rtol=1e-4, atol=1e-5)
        with torch_tpu.calibrate(compiled):
            compiled(x)
        errors.append((compiled(x) - expected).norm())
    assert 0 < errors[1] < 1.5 * errors[0]
    require_integers_only(compiled, x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4},
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    ],
)
def test_quantised_onnx_file_needs_no_calibration(options, tmp_path):
    torch.manual_seed(0)
    x = torch.randn(64, 3, 8, 8)
    path = quantise(export(SmallNet(), (x,), tmp_path / "model.onnx", opset=17), [x], **options)
    compiled = on_device(torch_tpu.from_onnx(path))
    wide = options.get("activation_type") == QuantType.QUInt16  # a table is good to one step of 16 bits, no more
    require_within_a_step(compiled(x), run_runtime(path, x), share=1 if wide else 0.05)
    require_integers_only(compiled, x)


def test_onnx_conv_transpose_keeps_its_size_and_name(tmp_path):
    torch.manual_seed(0)
    layer = node("ConvTranspose", "x w", name="/up/Deconv", strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    path = save(tmp_path, [layer], {"x": [1, 2, 28, 28]}, constants={"w": torch.randn(2, 3, 3, 3)})
    x, compiled = torch.randn(1, 2, 28, 28), on_device(torch_tpu.from_onnx(path), overrides={"/up/*": "f32"})
    assert compiled(x).shape == (1, 3, 56, 56)
    torch.testing.assert_close(compiled(x), run_runtime(path, x), rtol=1e-4, atol=1e-5)
    assert "/up/Deconv" in [op.name for op in torch_tpu.export(compiled, x).ops]
