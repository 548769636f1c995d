"""A folder with a model in each format and some samples, and a way to run `torch-tpu` in it."""

import json
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import torch_tpu
from tests.cli.nets import Net
from tests.importers.onnx_models import export
from torch_tpu.cli.main import app


class Ran(NamedTuple):
    out: str
    err: str


class Cli:
    def __call__(self, line, code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.stdout + result.stderr
        return Ran(result.stdout, result.stderr)

    def json(self, line, code=0):
        facts = json.loads(self(f"{line} --json", code).out)
        assert facts["ok"] == (code == 0)
        return facts

    def error(self, line):
        return self.json(line, 2)["error"]


@pytest.fixture(scope="session")
def net():
    """The model that nets.py:Net builds."""
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, net):
    """x.npy holds the twelve pictures of images/, normalised with a mean of 0.5 and a std of 0.25."""
    folder = tmp_path_factory.mktemp("prepared")
    shutil.copy(Path(__file__).with_name("nets.py"), folder)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    (folder / "images").mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"images/p{number}.png")
    x = (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255 - 0.5) / 0.25
    np.save(folder / "x.npy", x.numpy())
    export(net, (x[:1],), folder / "net.onnx")
    compiled = torch.compile(net, backend="tpu")
    with torch_tpu.calibrate(compiled) as table:
        for row in x.split(1):
            compiled(row)
    table.save(folder / "table.json")
    torch_tpu.export(compiled, x[:1]).save(folder / "net.tpu")
    return folder


@pytest.fixture
def cli(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what a model's file adds to the path is undone
    return Cli()


@pytest.fixture
def x(prepared):
    return torch.from_numpy(np.load(prepared / "x.npy"))


@pytest.fixture
def on_device(prepared, x):
    """The saved program's scores for each sample."""
    return torch.cat(list(map(torch_tpu.load(prepared / "net.tpu"), x.split(1))))
