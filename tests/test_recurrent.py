"""Recurrent layers and state-space blocks in integers, against eager and the reference."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

import torch_tpu
from benchmarks.sequence_models import MambaBlock
from tests.harness import Model, assert_near, calibrated, check, kinds, randomised
from torch_tpu.ir.formats.command_words import encode_commands

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 12),
    "stacked lstm": lambda: nn.LSTM(6, 12, num_layers=2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(6, 12, proj_size=5, bias=False),
    "gru": lambda: nn.GRU(6, 12),
    "stacked gru": lambda: nn.GRU(6, 12, num_layers=2, bidirectional=True, batch_first=True),
    "rnn": lambda: nn.RNN(6, 12),
}


def with_state(layer):
    return Model(lambda m, x, *state: m.layer(x, state if len(state) == 2 else state[0]), layer=layer)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("precision", ["f32", "bf16", "f16", "int16", "int8"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_an_initial_state(name, precision):
    layer = LAYERS[name]()
    widths = [layer.proj_size or 12, 12][: 1 + isinstance(layer, nn.LSTM)]
    state = [torch.randn(layer.num_layers * (1 + layer.bidirectional), 7, width) / 2 for width in widths]
    program = check(with_state(layer), torch.randn(7, 7, 6), *state, precision=precision)
    assert kinds(program).count("scan") == len(state[0])


def test_commands_do_not_grow_with_the_steps_and_errors_do_not_either():
    model = Model(lambda m, x: m.layer(x)[0], layer=nn.LSTM(16, 32))
    compiled = calibrated(model, torch.randn(50, 8, 16), fallback="error")
    short, long = (torch_tpu.export(compiled, torch.randn(steps, 1, 16))._executable for steps in (10, 1000))
    assert encode_commands(long.commands).nbytes <= 2 * encode_commands(short.commands).nbytes
    x = torch.randn(1000, 1, 16).clamp(-3, 3)
    with torch.no_grad():
        assert_near(compiled(x), model(x), 0.05)


def test_a_cell_in_a_python_loop():
    def forward(m, x):
        state = None
        for row in x:
            state = m.cell(row, state)
        return state

    check(Model(forward, cell=nn.LSTMCell(6, 12)), torch.randn(9, 16, 6))


class ScanningBlock(MambaBlock):
    def scan(self, decay, drive, read):
        def step(state, row):
            state = row[0] * state + row[1]
            return state, (state * row[2][:, None]).sum(-1)

        rows = [x.transpose(0, 1) for x in (decay, drive, read)]
        return scan(step, torch.zeros(drive[:, 0].shape), rows)[1].transpose(0, 1)


@pytest.mark.parametrize("kind", [MambaBlock, ScanningBlock])
def test_a_selective_scan_of_64_steps(kind):
    """Nearly all of the output comes through the scan."""
    block = randomised(kind(16))
    block.skip.data.zero_()
    block.contract.weight.data *= 1e5
    with torch.no_grad():
        program = check(block, torch.randn(4, 64, 16))
    assert "scan" in kinds(program)
    assert not any(x.dtype.is_float for op in program.ops for x in op.inputs)


def test_a_scan_in_a_python_loop_runs_at_lengths_that_calibration_did_not_see():
    block = randomised(MambaBlock(16))
    compiled = calibrated(block, torch.randn(16, 12, 16), fallback="error")
    for steps in (5, 20):
        x = torch.randn(2, steps, 16)
        with torch.no_grad():
            assert_near(compiled(x), block(x), 0.05)
