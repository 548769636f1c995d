"""Real models, compiled for `mcu`: their C gives the device's bits, and their ONNX nearly."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import torch_tpu
from benchmarks.sequence_models import MambaBlock
from tests.exporters.c_build import WARNINGS, needs_gcc, run, self_test
from tests.harness import Model, assert_device_equals_reference, assert_near, on_device, small_cnn, tpu
from tests.importers.onnx_models import run_runtime

PIXELS = {"mean": (0.5, 0.4, 0.3), "std": 0.25, "layout": "nhwc"}


def cnn():
    pixels = torch.randint(256, (1, 48, 48, 3), dtype=torch.uint8)
    x = ((pixels / 255 - torch.tensor(PIXELS["mean"])) / PIXELS["std"]).permute(0, 3, 1, 2)
    model = small_cnn(48)
    return model, on_device(model, x, target="mcu"), (x,), (pixels,), {"pixel_input": PIXELS}


def transformer():
    def forward(m, ids, padding):
        return m.head(m.encoder(m.embed(ids), src_key_padding_mask=padding)[:, 0])

    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = Model(forward, embed=nn.Embedding(100, 32), encoder=encoder, head=nn.Linear(32, 8))
    inputs = torch.randint(100, (2, 12)), torch.arange(12) >= torch.tensor([[12], [7]])
    return model, on_device(model, *inputs, target="mcu"), inputs, inputs, {}


def mamba():
    model, x = MambaBlock(16).eval(), torch.randn(1, 10, 16)
    return model, on_device(model, x, target="mcu"), (x,), (x,), {}


def four_bit_brevitas():
    qnn = pytest.importorskip("brevitas.nn")
    layers = [qnn.QuantIdentity(return_quant_tensor=True)]
    for channels in (3, 16):
        layers += [qnn.QuantConv2d(channels, 16, 3, weight_bit_width=4), nn.BatchNorm2d(16), qnn.QuantReLU(bit_width=4)]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), qnn.QuantLinear(256, 10, weight_bit_width=4))
    with torch.no_grad():
        model(torch.randn(8, 3, 12, 12))
    x = torch.randn(1, 3, 12, 12)
    return model.eval(), tpu(model, target="mcu", fallback="error"), (x,), (x,), {}


def dense_block():
    def forward(m, x):
        return m.head(torch.cat([x, m.grow(x).relu(), 9 * m.other(x)], 1))

    layers = {name: nn.Conv2d(width, 4, 3, padding=1) for name, width in (("grow", 3), ("other", 3), ("head", 11))}
    model, x = Model(forward, **layers), torch.randn(1, 3, 8, 8)
    return model, on_device(model, x, target="mcu"), (x,), (x,), {}


every_model = pytest.mark.parametrize("make", [cnn, transformer, mamba, four_bit_brevitas, dense_block])


@every_model
def test_onnx_runtime_agrees(tmp_path, make):
    _, compiled, inputs, given, ports = make()
    program = torch_tpu.export(compiled, *inputs, **ports)
    onnx.checker.check_model(path := program.to_onnx(tmp_path / "net.onnx"), full_check=True)
    assert_near(run_runtime(path, *given), program(*given), 0.01)


@needs_gcc
@every_model
def test_c_is_bit_exact(tmp_path, make):
    model, compiled, inputs, given, ports = make()
    program = torch_tpu.export(compiled, *inputs, integer_outputs=True, **ports)
    (port,), y = program.outputs, program(*given)
    assert_near((y.float() - port.zero_point) * torch.tensor(port.scale), model(*inputs).detach(), 0.05)
    assert_device_equals_reference(program, *given)
    footprint = program.to_c(tmp_path, *given)
    assert f"0 of {y.numel()}" in self_test(footprint, lazy=True).stdout
    assert footprint.uses_float == any(x.is_floating_point() for x in given)
    if make is four_bit_brevitas:
        assert all(np.abs(op.weight.data).max() <= 8 for op in program.ops if op.kind == "conv")
    if make is cnn:
        assert any(np.prod(group.slices) > 1 for group in program._executable.groups)
    if shutil.which("arm-none-eabi-gcc"):
        run("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", *WARNINGS, "-c", "model.c", cwd=tmp_path)
