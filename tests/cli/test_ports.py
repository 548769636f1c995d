"""States, integer inputs and TFLite files on the command line."""

from pathlib import Path

import numpy as np
import pytest

IMAGES = "--mean 0.5 --std 0.25"
COUNTER = """
import torch

class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2
"""


def test_states_start_as_the_model_was_built_and_carry_on_unless_reset(cli):
    steps = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    np.save("steps.npy", steps)
    Path("counter.py").write_text(COUNTER)
    assert len(cli.json("compile counter.py:Counter -s steps.npy --precision f32 -o c.tpu")["states"]) == 1
    for flag, expected in (("", steps.cumsum(0)), ("--reset", steps)):
        cli(f"run c.tpu -s steps.npy -o y.npz {flag}")
        np.testing.assert_allclose(*np.load("y.npz").values(), 2 * expected, atol=1e-5)
    cli("compile counter.py:Counter -s steps.npy -o c.tpu")
    cli("run c.tpu -s steps.npy -o y.npz")
    np.testing.assert_allclose(*np.load("y.npz").values(), 2 * steps.cumsum(0), atol=0.2)
    for line in ("dump c.tpu -o d.npz", "profile c.tpu", "golden c.tpu -o g", "run c.tpu --memory-image m.bin"):
        cli(f"{line} -s steps.npy")


@pytest.mark.parametrize("samples", ["x.npy", f"images {IMAGES}", "integers.npy"])
def test_an_integer_input_quantises_real_samples_and_takes_integers_as_they_are(cli, x, on_device, samples):
    (port,) = cli.json("compile nets.py:Net --calibration table.json -s x.npy --integer-inputs -o i.tpu")["inputs"]
    limits = np.iinfo(port["dtype"])
    integers = (np.rint(x.numpy() / np.float32(port["scale"])) + port["zero_point"]).clip(limits.min, limits.max)
    np.save("integers.npy", integers.astype(port["dtype"]))
    cli(f"run i.tpu -s {samples} -o y.npz")
    np.testing.assert_array_equal(*np.load("y.npz").values(), on_device)


def test_a_tflite_file_goes_to_integer_c_with_no_data(cli):
    cli("export net.onnx -s x.npy --target ethos-u55 --tflite net.tflite --tosa net.tosa")
    facts = cli.json("export net.tflite --target cortex-m4 --integer-inputs --integer-outputs --c c --name kws")
    assert not facts["c"]["uses_float"] and Path("c/kws.h").exists() and Path("net.tosa").exists()
    assert cli.json("check net.tflite --input-shape batch=3")["inputs"][0]["shape"][0] == 3
    assert "overwrite" in cli.error("export net.tflite --tflite net.tflite")
