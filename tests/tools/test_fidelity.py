"""Calibration checks its result against float, widens what loses most, and warns when that is not enough."""

import ast
import re
import warnings

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, small_cnn, tpu
from tests.integers import decibels
from tests.planted import fragile
from torch_tpu import CalibrationTable, TpuError
from torch_tpu.backend.session import session_of

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")


def calibrated(model, calls, **options):
    """A call is a tuple of arguments, or a dict of keywords."""
    compiled = tpu(model, **options)
    with torch_tpu.calibrate(compiled) as table, torch.no_grad():
        for call in calls:
            compiled(**call) if isinstance(call, dict) else compiled(*call)
    return compiled, table


def batches(count=8):
    return [(torch.randn(64, 16),) for _ in range(count)]


@torch.no_grad()
def ratio(compiled, model, *args, **kwargs):
    return decibels(compiled(*args, **kwargs), model(*args, **kwargs))


def test_the_tensor_that_loses_is_widened():
    model, x = fragile(), torch.randn(64, 16)
    compiled, table = calibrated(model, batches())
    assert ratio(compiled, model, x) > 25 > 15 > ratio(calibrated(model, batches(), fidelity=None)[0], model, x)
    assert torch_tpu.explain(compiled, x).precisions["quiet"] == "int16"
    assert max(table._contents.widenings, key=lambda each: each.share).key == "loud:linear"


def test_a_healthy_model_is_left_as_it_is():
    model, calls = small_cnn(), [(torch.randn(16, 3, 8, 8),)]
    assert calibrated(model, calls)[1] == calibrated(model, calls, fidelity=None)[1]


def test_a_higher_goal_is_reached_too():
    model, calls = small_cnn(), [(torch.randn(64, 3, 8, 8),)]
    usual, higher = (ratio(calibrated(model, calls, fidelity=goal)[0], model, *calls[0]) for goal in (0.99, 0.999999))
    assert higher > max(usual + 6, 50)


def test_a_saved_table_gives_the_same_program_and_holds_no_sample(tmp_path):
    model, (x,) = fragile(), (calls := batches())[0]
    compiled, table = calibrated(model, calls)
    table.save(tmp_path / "table.json")
    again = tpu(model, calibration=tmp_path / "table.json")
    for name, each in (("a", compiled), ("b", again)):
        torch_tpu.export(each, x).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() and torch.equal(compiled(x), again(x))
    assert CalibrationTable.load(tmp_path / "table.json") == table and session_of(compiled).collector is None


def test_the_order_of_the_batches_changes_nothing():
    model, calls = fragile(), batches()
    assert calibrated(model, calls)[1]._contents.widenings == calibrated(model, calls[::-1])[1]._contents.widenings


def test_keywords_nesting_and_varying_shapes():
    model = Model(lambda m, *, parts, gain: m.net(parts["x"][0] + parts["y"]) * gain, net=fragile())

    def call(rows):
        return {"parts": {"x": [torch.randn(rows, 16)], "y": torch.randn(rows, 16)}, "gain": 2}

    assert ratio(calibrated(model, map(call, (2, 90, 3, 5, 70)))[0], model, **call(33)) > 25


@pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")
@pytest.mark.parametrize("cut", [1, 2])
def test_a_loss_is_followed_across_a_graph_break(cut):
    def forward(m, x):
        x = m.before(x)
        torch._dynamo.graph_break()
        return m.after(x)

    net = fragile()
    model = Model(forward, before=net[:cut], after=net[cut:])
    assert ratio(calibrated(model, batches())[0], model, torch.randn(64, 16)) > 25


@pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")
def test_the_check_fires_no_hook_and_advances_no_state():
    def forward(m, x):
        m.calls.add_(1)
        return m.net(x.mul_(2))

    model, fired, calls = Model(forward, net=fragile(), calls=nn.Buffer(torch.zeros(()))), [], batches(3)
    model.net.first.register_forward_hook(lambda *_: fired.append(1))
    doubled, seed = [2 * x for (x,) in calls], torch.get_rng_state()
    assert calibrated(model, calls)[1]._contents.widenings
    assert len(fired) == model.calls == 3 and torch.equal(seed, torch.get_rng_state())
    assert all(torch.equal(x, wanted) for (x,), wanted in zip(calls, doubled, strict=True))


def test_quiet_scores_beside_loud_boxes_are_judged_alone():
    model = Model(lambda m, x: torch.cat([m.boxes(x) * 1000, m.net(x)], 1), boxes=nn.Linear(16, 4), net=fragile())
    compiled, x = calibrated(model, batches())[0], torch.randn(64, 16)
    assert decibels(compiled(x)[:, 4:], model(x)[:, 4:].detach()) > 25


def test_a_class_is_judged_by_the_scores_before_it():
    model, x = Model(lambda m, x: m.net(x).argmax(1), net=fragile()), torch.randn(500, 16)
    assert (calibrated(model, batches())[0](x) == model(x)).float().mean() > 0.93


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"precision": "int8"}, "precision='auto'"), ({"overrides": {"*": "int8"}}, "Remove the override")],
)
def test_a_fixed_precision_is_kept_and_one_warning_names_the_layer(options, remedy):
    model, x = fragile(), torch.randn(64, 16)
    with pytest.warns(UserWarning, match=rf"centred cosine of 0\.\d+ .* arises in .*loud.*{remedy}") as said:
        compiled, _ = calibrated(model, batches(), **options)
        compiled(x)
    assert len(said) == 1 and set(torch_tpu.explain(compiled, x).precisions.values()) == {"int8"}


def test_a_goal_out_of_reach_gives_remedies_that_work():
    """No table of 2,049 entries follows so quick a wave."""
    model, calls, overrides = Model(lambda m, x: m.a(x).tanh().mul(900).sin(), a=nn.Linear(16, 16)), batches(), {}
    for _ in range(3):
        with warnings.catch_warnings(record=True, action="always") as said:
            compiled, _ = calibrated(model, calls, fidelity=0.9999, overrides=overrides)
        for each in (each for each in said if "fidelity" in str(each.message)):
            assert each.filename == __file__
            overrides |= ast.literal_eval(re.search(r"overrides=(\{.*?\})", str(each.message))[1])
    assert overrides and not said and ratio(compiled, model, *calls[0]) > 37


@pytest.mark.parametrize("goal", [0, 1, -0.5, "high", True, float("nan")])
def test_a_goal_is_a_cosine(goal):
    with pytest.raises(TpuError, match="between 0 and 1"):
        tpu(fragile(), fidelity=goal)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(x) * nn.functional.hardsigmoid(m.conv(x).mean((2, 3), keepdim=True)),
        lambda m, x: m.norm(m.conv(x).tanh()),
        lambda m, x: nn.functional.interpolate(m.conv(x), (5, 13), mode="bilinear"),
    ],
)
def test_the_check_judges_ops_that_tflite_spells_as_convolutions(forward):
    model, x = Model(forward, conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8)).eval(), torch.randn(4, 3, 9, 9)
    with pytest.warns(UserWarning, match="under the fidelity goal"):
        calibrated(model, [(x,)], target="ethos-u55", precision="int8", fidelity=0.9999999)


def test_the_check_differentiates_a_table_that_holds_a_constant():
    model = Model(lambda m, x: m.linear(torch.maximum(x.exp(), torch.tensor([0.7])).log()), linear=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="under the fidelity goal"), torch.inference_mode():
        calibrated(model.eval(), [(torch.randn(4, 8),)], precision="int8", fidelity=0.9999999)
