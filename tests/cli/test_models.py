"""Model files, weights and input shapes."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.cli.nets import Net, Tagger
from tests.importers.onnx_models import node, save

FLOAT = "--precision f32 -o y.npz"


class Planted:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def outputs():
    return {name: torch.from_numpy(y) for name, y in np.load("y.npz").items()}


@pytest.mark.parametrize("form", ["plain.pt", "checkpoint.PTH", "tensors.safetensors"])
def test_weights_in_each_form(cli, x, form):
    torch.manual_seed(1)
    state = (model := Net().eval()).state_dict()
    torch.save(state, "plain.pt")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, "checkpoint.PTH")
    safetensors.torch.save_file(state, "tensors.safetensors")
    cli(f"run nets.py:Net --weights {form} -s x.npy {FLOAT}")
    torch.testing.assert_close(outputs()["output"], model(x))


def test_an_exported_program_keeps_its_modules_names_and_open_sizes(cli, net, x):
    torch.export.save(torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)), "net.pt2")
    cli(f"run net.pt2 -s x.npy {FLOAT}")
    torch.testing.assert_close(outputs()["output"], net(x))
    layers = cli.json("profile net.pt2 --input-shape 5x3x8x8 --precision f32 --runs 1")["layers"]
    assert [row["layer"] for row in layers if row["macs"]] == ["stem", "body", "head"]
    assert "contradicts" in cli.error("check net.pt2 --input-shape 1x3x9x9")


@pytest.mark.parametrize("name", ["nets.py:Tagger", "tagger.pt2"])
def test_several_inputs_and_outputs_go_by_name(cli, name):
    torch.manual_seed(0)
    model, ids, mask = Tagger().eval(), torch.randint(50, (4, 6)), torch.rand(4, 6) > 0.3
    torch.export.save(torch.export.export(model, (ids[:1],), {"mask": mask[:1]}), "tagger.pt2")
    np.savez("set.npz", mask=mask, ids=ids)
    cli(f"run {name} -s set.npz {FLOAT}")
    torch.testing.assert_close(outputs(), model(ids, mask))


def test_pickled_code_never_runs(cli, net, x):
    torch.save({"stem.weight": Planted()}, "planted.pt")
    assert "never loaded" in cli.error("check nets.py:Net --weights planted.pt -s x.npy")
    torch.export.save(torch.export.export(net, (x,)), "net.pt2")
    with zipfile.ZipFile("net.pt2") as source, zipfile.ZipFile("planted.pt2", "w") as planted:
        assert any("sample_inputs" in name for name in source.namelist())
        for name in source.namelist():
            planted.writestr(name, Path("planted.pt").read_bytes() if "sample_inputs" in name else source.read(name))
    assert "planted.pt2" in cli.error("check planted.pt2") and not Path("unpickled").exists()


def test_input_shape_fixes_symbols(cli):
    save(Path(), [node("Add", "a b")], {"a": ("batch", "steps", 4), "b": ("batch", "steps", 1)})
    assert "a float32[batch, steps, 4] are open" in cli.error("check model.onnx")
    for options, sizes in {
        "--input-shape steps=7": [1, 7],
        "--input-shape 2x3x4": [2, 3],
        "--input-shape 'b=[5, 6, 1]'": [5, 6],
    }.items():
        shapes = [x["shape"] for x in cli.json(f"check model.onnx {options}")["inputs"]]
        assert shapes == [[*sizes, 4], [*sizes, 1]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nets.py", "nets.py:Net"),
        ("nets.py:Nett", "'Net'"),
        ("gone.py:Net", "no such file"),
        ("gone.pt2", "no such file"),
        ("weights.pt", "--weights"),
        ("nets.py:broken", "KeyError at nets.py:"),
        ("nets.py:Net", "--input-shape"),
        ("nets.py:Net --input-shape 1x4x8x8", "The model raised RuntimeError"),
        ("nets.py:Net --input-shape 1x0x8", "not a shape"),
        ("nets.py:Net --input-shape y=1x3x8x8", "no input 'y'"),
        ("nets.py:Net --input-shape 1x3x8x8:flaot32", "'float32'"),
        ("nets.py:Net --input-shape 99999x3x9999x9999", "over the limit"),
        ("nets.py:Tagger --weights weights.pt", "lacks embed.weight"),
        ("nets.py:talkative --weights weights.pt", "has the unknown"),
        ("net.onnx --weights weights.pt", "its own weights"),
    ],
)
def test_a_bad_model_is_explained(cli, net, source, message):
    torch.save({key: value for key, value in net.state_dict().items() if "head" not in key}, "weights.pt")
    assert message in cli.error(f"check {source}")
