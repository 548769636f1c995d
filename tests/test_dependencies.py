"""One use of each dependency. `.ci/lowest` runs this at the lowest versions that pyproject.toml declares."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import torch_tpu
from tests.importers.onnx_models import node, run_runtime, save
from torch_tpu.cli.main import app


def test_a_sequential_compiled_in_place_runs_on_the_device(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.randn(2, 3, 6, 6)
    expected = model(x)
    model.compile(backend="tpu")
    with torch_tpu.calibrate(model, method="kl"):
        model(x)
    assert not torch.equal(model(x), expected)
    torch_tpu.export(model, x).save(file := io.BytesIO())
    assert torch.equal(torch_tpu.load(io.BytesIO(file.getvalue()))(x), model(x))


def test_the_command_line_takes_an_onnx_file_and_images_to_every_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Conv", "x w", "c"), node("HannWindow", "n", "h"), node("Mul", "c h")]
    save(tmp_path, nodes, {"x": [1, 3, 6, 6]}, constants={"w": torch.randn(4, 3, 3, 3), "n": 4})
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    for line in (
        "--help",
        "compile --help",
        "compile model.onnx -s a.png --target ethos-u55 -o p.tpu",
        "run p.tpu -s a.png -o y.npz",
        "export p.tpu --c c --onnx q.onnx --tflite q.tflite",
        "check q.tflite",
        "report p.tpu -o page.html",
    ):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    expected = run_runtime("model.onnx", np.float32(pixels / 255).transpose(2, 0, 1)[None])
    np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=0.03 * float(expected.abs().max()))
