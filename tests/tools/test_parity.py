import ast
import re

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, small_cnn, tpu
from tests.planted import chain, pictures, plain_int8, with_outlier
from torch_tpu.testing import assert_parity
from torch_tpu.tools import program_runs


def failure(compiled, *args, match, **floors):
    with pytest.raises(AssertionError, match=match) as caught:
        assert_parity(compiled, *args, **floors)
    assert isinstance(caught.value, torch_tpu.TpuError)
    return caught.value


def advised(error):
    return ast.literal_eval(re.search(r"options=(\{.*\}\})", str(error))[1])


def two_faced():
    """No precision brings it near to eager."""
    return Model(lambda m, x: m.net(x if torch.compiler.is_compiling() else -x), net=chain(1))


def test_a_sound_model_passes_and_its_input_is_left_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), small_cnn()).eval(), torch.randn(4, 3, 8, 8)
    kept = x.clone()
    comparison = assert_parity(calibrated(model, x), x)
    assert comparison.bit_exact and 0.99 < comparison.outputs[0].cosine < 1
    assert torch.equal(x, kept)


@pytest.mark.parametrize("fault", ["weights", "output"])
def test_a_failure_names_the_layer_and_its_advice_passes(fault):
    model, x = with_outlier(fault), pictures()
    compiled = plain_int8(model, x, overrides={"conv0": "int16"})
    before = compiled(x)
    error = failure(compiled, x, match=r"(?s)output: cosine 0\.\d+ \(floor 0.9\).*worst layer: conv2 .*check passes")
    assert error.comparison.blame[0].name == "conv2"
    assert torch.equal(compiled(x), before)
    options = advised(error)
    assert {"conv0", "conv2"} <= set(options["overrides"]) <= {"conv0", "conv2", "conv3"}
    assert_parity(plain_int8(model, x, **options), x)


def test_advice_that_only_helps_says_so():
    model, x = with_outlier("weights"), pictures()
    error = failure(plain_int8(model, x), x, min_cosine=0.9999999, match="it comes nearer")
    assert assert_parity(plain_int8(model, x, **advised(error)), x).outputs[0].cosine > 0.99


def test_no_advice_is_given_that_does_not_help():
    compiled = plain_int8(two_faced(), x := pictures())
    assert "overrides" not in str(failure(compiled, x, match="does not help"))


def test_each_output_is_judged_apart():
    model = Model(
        lambda m, x: {"loud": 1000 * m.good(x), "quiet": m.bad(x)}, good=chain(1), bad=with_outlier("weights")
    )
    assert "loud:" not in str(failure(plain_int8(model, x := pictures()), x, match="quiet: cosine"))


def test_each_floor_can_be_set():
    compiled = plain_int8(with_outlier("weights"), x := pictures())
    failure(compiled, x, min_cosine=0.1, match=r"\(floor 0.1\).*\(floor 0.5\)")
    failure(compiled, x, min_euclidean=-1, match=r"\(floor 0.9\).*\(floor -1\)")
    assert assert_parity(compiled, x, min_cosine=0.1, min_euclidean=-1).outputs[0].cosine < 0.9


@pytest.mark.parametrize("floor", [2, "0.9", True, float("nan")])
def test_an_impossible_floor_is_refused(floor):
    with pytest.raises(torch_tpu.TpuError, match="from -1 to 1"):
        assert_parity(tpu(chain(1), precision="f32"), pictures(), min_cosine=floor)


@pytest.mark.parametrize(("precision", "floor"), [("f32", 0.9999), ("bf16", 0.95), ("int16", 0.9)])
def test_the_floors_follow_the_precision(precision, floor):
    compiled = calibrated(two_faced(), x := pictures(), precision=precision)
    failure(compiled, x, match=rf"cosine \S+ \(floor {floor}\)")


def test_an_uncalibrated_model_fails_unless_a_precision_was_named():
    model, x = chain(2), pictures()
    failure(tpu(model), x, match="not calibrated")
    failure(tpu(model, overrides={"conv0": "bf16"}), x, match="not calibrated")
    assert assert_parity(tpu(model, precision="f32"), x).outputs[0].sqnr_db > 100
    assert assert_parity(tpu(model, overrides={"*": "bf16"}), x).outputs[0].sqnr_db < 100


@pytest.mark.parametrize(
    "function",
    [lambda x: x, lambda x: x.cummax(-1).values, lambda x: x.t().contiguous().cummax(-1).values, lambda x: x.shape[0]],
    ids=["identity", "host", "host after a copy", "no tensor"],
)
def test_it_fails_if_nothing_ran_on_the_device(function):
    failure(tpu(function, precision="f32"), torch.randn(3, 4), match="Nothing ran on the device")


def test_it_fails_in_train_mode_and_refuses_a_model_that_is_not_compiled():
    model, x = chain(1).train(), pictures()
    assert failure(tpu(model, precision="f32"), x, match="train mode").comparison is None
    with pytest.raises(torch_tpu.TpuError, match="not compiled for the tpu backend"):
        assert_parity(model, x)


def test_it_fails_if_the_device_differs_from_the_reference(monkeypatch):
    honest = program_runs.reference.run_op
    monkeypatch.setattr(
        program_runs.reference, "run_op", lambda op, xs: [y + (op.name == "conv1") for y in honest(op, xs)]
    )
    failure(plain_int8(chain(3), x := pictures()), x, match=r"differs from the reference at conv1\.")


def test_zeros_pass_only_against_zeros():
    compiled = plain_int8(Model(lambda m, x: 2 * x), x := torch.randn(16, 4))
    assert assert_parity(compiled, 0 * x).outputs[0].cosine == 1
    failure(compiled, 1e-5 * x, match="cosine 0.000000")


def test_nans_pass_where_eager_has_them_too_but_not_alone():
    compiled, x = tpu(nn.Linear(4, 4).eval(), precision="f32"), torch.randn(3, 4)
    x[0, 0] = torch.nan
    assert assert_parity(compiled, x).outputs[0].sqnr_db > 100
    failure(compiled, x * torch.nan, match="all NaN")


def test_integer_outputs_score_the_share_that_is_equal():
    model, x = Model(lambda m, x: m.net(x).argmax(1), net=with_outlier("weights")), pictures()
    compiled = plain_int8(model, x)
    share = (compiled(x) == model(x)).double().mean().item()
    assert failure(compiled, x, match="worst layer: net.conv2").comparison.outputs[0].cosine == pytest.approx(share)
