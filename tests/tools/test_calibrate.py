"""A `calibrate` block starts afresh, and one that goes wrong leaves the model as it was."""

import contextlib

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, assert_near, calibrated, small_cnn, tpu
from torch_tpu import TpuError


def _raises(compiled, x):
    compiled(x * 50)
    raise OSError("the disk is gone")


def _interrupted(compiled, x):
    compiled(x * 50)
    raise KeyboardInterrupt


def _in_train_mode(compiled, x):
    try:
        compiled.train()(x)
    finally:
        compiled.eval()


def _swallows_an_error(compiled, x):
    with contextlib.suppress(TpuError):
        compiled(x * torch.nan)
    compiled(x * 50)


def _nested(compiled, x):
    with torch_tpu.calibrate(compiled):
        compiled(x * 50)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (_raises, OSError, "disk"),
        (_interrupted, KeyboardInterrupt, None),
        (lambda compiled, x: None, TpuError, "saw no batch"),
        (lambda compiled, x: compiled._orig_mod(x), TpuError, "saw no batch"),
        (lambda compiled, x: compiled(x[:0]), TpuError, "saw no batch"),
        (_in_train_mode, TpuError, "eval mode"),
        (_swallows_an_error, TpuError, "NaN in calibration batch 1"),
        (lambda compiled, x: compiled(x / 0), TpuError, "infinity in calibration batch 1"),
        (_nested, TpuError, "already being calibrated"),
        (torch_tpu.explain, TpuError, "Leave the calibrate block"),
    ],
)
def test_a_block_that_fails_keeps_the_previous_table(body, error, message):
    x = torch.randn(4, 3, 6, 6)
    compiled = calibrated(small_cnn(), x)
    before = compiled(x)
    with pytest.raises(error, match=message), torch_tpu.calibrate(compiled):
        body(compiled, x)
    assert torch.equal(compiled(x), before)


def test_each_block_starts_afresh():
    model, x = small_cnn(), torch.randn(4, 3, 6, 6)
    compiled = calibrated(model, x * 100)
    with torch_tpu.calibrate(compiled, method="minmax"):
        compiled(x)
    assert torch.equal(compiled(x), calibrated(model, x)(x))


def test_how_the_data_is_cut_into_batches_changes_nothing():
    model, x = small_cnn(), torch.randn(12, 3, 6, 6)
    with torch_tpu.calibrate(compiled := tpu(model), method="minmax"):
        for batch in x.split(5):
            compiled(batch)
    assert_near(compiled(x), calibrated(model, x)(x), 1e-3)


def test_a_saved_table_takes_the_place_of_the_loop(tmp_path):
    model, x = small_cnn(), torch.randn(4, 3, 6, 6)
    with torch_tpu.calibrate(compiled := tpu(model)) as table:
        compiled(x)
    table.save(tmp_path / "table")
    for given in (table, tmp_path / "table", str(tmp_path / "table")):
        assert torch.equal(tpu(model, calibration=given)(x[:3]), compiled(x)[:3])


@pytest.mark.parametrize("other", [lambda: small_cnn(4), lambda: nn.Conv2d(3, 4, 1).eval(), lambda: torch.sigmoid])
def test_a_table_from_another_model_is_an_error(other):
    x = torch.randn(4, 3, 6, 6)
    with torch_tpu.calibrate(compiled := tpu(small_cnn())) as table:
        compiled(x)
    with pytest.raises(TpuError, match="another model"):
        tpu(other(), calibration=table)(x)


def test_a_layer_that_runs_twice_has_a_range_for_each_run():
    model, x = Model(lambda m, x: m.linear(m.linear(x) * 1000), linear=nn.Linear(8, 8)), torch.randn(16, 8)
    assert_near(calibrated(model, x)(x), model(x), 0.03)


def test_a_view_has_one_range_before_a_write_and_another_after():
    def forward(m, x):
        part = x.clone()[:, :4]
        before = m.linear(part)
        return before, m.linear(part.mul_(1000))

    model, x = Model(forward, linear=nn.Linear(4, 4, bias=False)), torch.randn(16, 8)
    assert_near(calibrated(model, x, precision="int8")(x), model(x), 0.03)


def test_an_input_that_is_added_before_a_softmax_is_observed_if_a_layer_reads_it_too():
    model, x = Model(lambda m, x: (m.linear(x) + x).softmax(1), linear=nn.Linear(8, 8)), torch.randn(16, 8)
    assert_near(calibrated(model, x)(x), model(x), 0.03)


def test_a_function_that_is_passed_another_model_does_not_use_the_first_ones_ranges():
    compiled, x = tpu(lambda model, x: model(x)), torch.randn(8, 4)
    first, second = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).eval() for _ in range(2))
    second[0].weight.data *= 100
    with torch_tpu.calibrate(compiled):
        compiled(first, x)
    assert_near(compiled(first, x), first(x), 0.03)
    with pytest.warns(UserWarning, match="weights have changed"):
        compiled(second, x)
