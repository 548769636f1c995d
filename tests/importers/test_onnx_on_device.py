"""ONNX files take the same road as modules, and quantised ones run in integers with the scales that they brought."""

import numpy as np
import onnx.reference
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

import torch_tpu
from tests.harness import assert_near, calibrated, kinds
from tests.importers.on_device import integer_program, on_device, require_within_a_step
from tests.importers.onnx_models import SmallNet, export, node, quantise, run_runtime, save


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
    integer_program(compiled, x)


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
    require_within_a_step(integer_program(compiled, x)(x), run_runtime(path, x), share=1 if wide else 0.05)


def test_onnx_conv_transpose_keeps_its_size_and_name(tmp_path):
    torch.manual_seed(0)
    layer = node("ConvTranspose", "x w", name="/up/Deconv", strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    path = save(tmp_path, [layer], {"x": [1, 2, 28, 28]}, constants={"w": torch.randn(2, 3, 3, 3)})
    x, compiled = torch.randn(1, 2, 28, 28), on_device(torch_tpu.from_onnx(path), overrides={"/up/*": "f32"})
    assert compiled(x).shape == (1, 3, 56, 56)
    torch.testing.assert_close(compiled(x), run_runtime(path, x), rtol=1e-4, atol=1e-5)
    assert "/up/Deconv" in [op.name for op in torch_tpu.export(compiled, x).ops]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_inputs_and_outputs_stay_on_the_device(dtype, tmp_path):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = random.integers(limits.min, limits.max, (2, 3, 5, 5), dtype, endpoint=True)
    constants = {"xs": 0.02, "xz": dtype(7), "ws": 0.01, "wz": np.int8(0), "ys": 0.113, "yz": dtype(33)}
    constants["w"] = random.integers(-127, 127, (4, 3, 3, 3), np.int8)
    path = save(tmp_path, [node("QLinearConv", "x xs xz w ws wz ys yz")], {"x": x}, constants=constants)
    model, x = torch_tpu.from_onnx(path), torch.from_numpy(x)
    reference = onnx.reference.ReferenceEvaluator(str(path)).run(None, {"x": x.numpy()})[0]
    torch.testing.assert_close(integer_program(on_device(model), x)(x), torch.from_numpy(reference), rtol=0, atol=0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, keep):
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, keep[:, None, None].bool())


@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_attention_is_whole_with_a_boolean_mask(dynamo, tmp_path):
    x, keep = 3 * torch.randn(4, 6, 8), (torch.arange(6) < torch.tensor([[6], [3], [1], [0]])).long()
    model = Attention()
    path = export(model, (x, keep), tmp_path / "model.onnx", dynamo=dynamo, dynamic=(0, 1))
    compiled = calibrated(torch_tpu.from_onnx(path), x, keep, fallback="error")
    program = integer_program(compiled, x, keep)
    assert_near(program(x, keep), model(x, keep).detach(), 0.05)
    (softmax,) = (op for op in program.ops if op.kind == "softmax")
    assert softmax.inputs[1].dtype.value == "bool"
    assert kinds(program).count("matmul") == 2 and "weighted_sum" not in kinds(program)


class WritesToASlice(nn.Module):
    def forward(self, x):
        y = x * 2
        y[:, 1:3] = y[:, 1:3].sigmoid()
        return y


def test_assignment_to_a_slice_stays_on_the_device(tmp_path):
    x = torch.randn(2, 4, 3)
    model = torch_tpu.from_onnx(export(WritesToASlice(), (x,), tmp_path / "model.onnx"))
    torch.testing.assert_close(on_device(model)(x), WritesToASlice()(x))
