"""`compare` ends with TFLite-Micro, and names the first layer at which a file is not the program."""

from pathlib import Path

import flatbuffers
import numpy as np

from tests.tflite import runtimes
from tests.tflite.files import File, classifier
from torch_tpu.tools import tflite_micro

MODEL = "nets.py:Net -s x.npy --target ethos-u55"


def test_an_export_agrees_until_a_bias_is_changed(cli):
    assert "XNNPACK" in cli(f"compare {MODEL}").out
    cli(f"export {MODEL} --tflite net.tflite")
    last = cli.json(f"compare {MODEL} --tflite net.tflite")["stages"][-1]
    assert last["stage"] == "tflite-micro" and {"stem", "body", "head"} <= {layer["name"] for layer in last["layers"]}
    file, builder = runtimes.unpacked(Path("net.tflite").read_bytes()), flatbuffers.Builder()
    (bias,) = (file.buffers[x.buffer] for x in file.subgraphs[0].tensors if x.name == b"body.bias")
    bias.data = (bias.data.view(np.int32) + 2000).view(np.uint8)
    builder.Finish(file.Pack(builder), b"TFL3")
    Path("net.tflite").write_bytes(builder.Output())
    found = cli.json(f"compare {MODEL} --tflite net.tflite", 1)["first_divergence"]
    assert found == {"stage": "tflite-micro", "layer": "body"}


def test_an_int8_file_is_held_to_its_own_run(cli, monkeypatch):
    Path("int8.tflite").write_bytes((file := classifier()).packed())
    np.save("q.npy", np.random.default_rng(0).normal(size=file.inputs[0].shape).astype("f4"))
    last = cli.json("compare int8.tflite -s q.npy")["stages"][-1]
    assert last["stage"] == "tflite-micro" and len(last["layers"]) == 6
    assert "other ports" in cli.error(f"compare {MODEL} --tflite int8.tflite")
    monkeypatch.setattr(tflite_micro, "is_installed", lambda: False)
    assert "pip install tflite-micro" in cli("compare int8.tflite -s q.npy").out


def test_the_runtimes_abort_is_reported(cli):
    file = File()
    x = file.input(1, 600, scale=0.001)
    file.op("SOFTMAX", [x], file.tensor(x.shape, scale=1 / 256, zero_point=-128), "Softmax", beta=1.0)
    Path("flat.tflite").write_bytes(file.packed())
    np.save("flat.npy", np.zeros(x.shape, "f4"))
    assert "aborted" in cli("compare flat.tflite -s flat.npy").out
