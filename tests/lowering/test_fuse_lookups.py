"""A constant list that a model indexes by a rounded value is one lookup, as in a softmax written in integers."""

import pytest
import torch

import torch_tpu
from tests.harness import Model, assert_device_equals_reference, kinds, without_dynamo
from tests.integers import decibels, in_integers
from torch_tpu.fx_ir.fake_quant import fake_quant

POWERS = (-torch.arange(129) / 16).exp()
WHOLE_POWERS = (POWERS * 4095).round()


def snapped(x, step=0.043, qmin=-128, qmax=127):
    return fake_quant(x, torch.tensor(step), torch.tensor(0.0), qmin, qmax, "half_even")


def looked_up(table, x):
    return table[(x * 16).round().clamp(0, 128).long()]


def uncalibrated(function, x):
    """The program, whose results are eager's. No op of it reads a float."""
    model = Model(lambda m, x: function(x))
    program = torch_tpu.export(without_dynamo(model, fallback="error"), x)
    assert not [op.name for op in program.ops if op.inputs[0].dtype.is_float and op.kind != "reshape"]
    assert_device_equals_reference(program, x)
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=1e-6)
    return program


@pytest.mark.parametrize("table", [WHOLE_POWERS, WHOLE_POWERS.long()])
def test_after_a_trained_byte_it_is_one_op(table):
    program = uncalibrated(lambda x: looked_up(table, snapped(x)).long(), torch.linspace(-6, 6, 999))
    assert [kind for kind in kinds(program) if kind != "reshape"] == ["lookup"]


@pytest.mark.parametrize("table", [WHOLE_POWERS, WHOLE_POWERS.int()])
def test_a_softmax_written_in_integers_is_exact_with_no_calibration(table, tmp_path):
    def softmax(x):
        x = snapped(x)
        powers = looked_up(table, x.amax(-1, keepdim=True) - x).long()
        return snapped(powers * 255 // powers.sum(-1, keepdim=True) / 255, 1 / 255, 0, 255)

    program = uncalibrated(softmax, 2 * torch.randn(40, 30))
    assert (kinds(program).count("lookup"), kinds(program).count("gather")) == (1, 0)
    program.to_c(tmp_path / "c")


def test_a_list_of_reals_in_a_calibrated_model():
    model = Model(lambda m, x: (y := looked_up(POWERS, x)) / y.sum(-1, keepdim=True))
    (actual,), (expected,), program = in_integers(model, lambda: (torch.rand(40, 30) * 9,))
    assert decibels(actual, expected) > 30
    assert (kinds(program).count("lookup"), kinds(program).count("gather")) == (1, 0)


def test_an_index_that_may_leave_the_list_is_still_checked():
    compiled = without_dynamo(Model(lambda m, x: WHOLE_POWERS[(snapped(x) * 50).round().clamp(min=0).long()]))
    compiled(torch.tensor([0.0, 1.0]))
    with pytest.raises(torch_tpu.TpuError, match="an index is outside"):
        compiled(torch.tensor([0.0, 5.0]))
