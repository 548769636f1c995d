"""Streaming models follow eager for a long time, with the same bits in calls, in a loaded program and in C."""

import copy
import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu
from tests.exporters.c_build import needs_gcc, run
from tests.harness import Model, tpu

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")


def _spotter(m, x):
    x = x[..., None]
    for index, conv in enumerate(m.convs):
        window = torch.cat([m.pasts[index], x], -1)
        m.pasts[index], x = window[..., 1:], conv(window).relu()
    return m.head(x[..., 0])


def _recurrent(m, x):
    y, m.state = m.layer(x[None], m.state)
    return m.head(y[0])


def spotter():
    convs = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=gap) for gap in (1, 2))
    return Model(_spotter, convs=convs, pasts=[torch.zeros(1, 8, size) for size in (2, 4)], head=nn.Linear(8, 4))


def gru():
    return Model(_recurrent, layer=nn.GRU(8, 16), state=torch.zeros(1, 1, 16), head=nn.Linear(16, 4))


def lstm():
    state = torch.zeros(1, 1, 16), torch.zeros(1, 1, 16)
    return Model(_recurrent, layer=nn.LSTM(8, 16), state=state, head=nn.Linear(16, 4))


def _in_c(program, frames, folder):
    program.to_c(folder)
    sources = [path.name for path in folder.glob("*.c") if path.name != "self_test.c"]
    run("gcc", "-shared", "-fPIC", *sources, "-o", "model.so", cwd=folder)
    library, results = ctypes.CDLL(str(folder / "model.so")), np.zeros((len(frames), 1, 4), np.float32)
    for x, y in zip(frames.numpy(), results, strict=True):
        assert library.model_run(x.ctypes, y.ctypes) == 0
    return torch.from_numpy(results)


@needs_gcc
@pytest.mark.parametrize("make", [spotter, gru, lstm])
@torch.no_grad()
def test_a_thousand_frames(make, tmp_path):
    model, frames = make(), torch.rand(1000, 1, 8) * 4 - 2
    with torch_tpu.calibrate(compiled := tpu(copy.deepcopy(model))) as table:
        for x in frames[:100]:
            compiled(x)
    compiled = tpu(copy.deepcopy(model), calibration=table, fallback="error")
    torch_tpu.export(compiled, frames[0]).save(tmp_path / "model.tpu")
    program = torch_tpu.load(tmp_path / "model.tpu")
    expected, called, loaded = (torch.stack([step(x) for x in frames]) for step in (model, compiled, program))
    assert torch.equal(called, loaded)
    assert torch.equal(_in_c(program, frames, tmp_path / "c"), loaded)
    for part in (slice(100), slice(-100, None)):
        assert (loaded - expected)[part].std() < 0.05 * (expected - expected.mean(0)).std()
