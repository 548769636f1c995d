import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, tpu
from tests.planted import chain, cosine, pictures, plain_int8, with_outlier
from torch_tpu import Target, TpuError, search_precision


def cycles(compiled, x):
    return sum(program.stats.cycles for program in torch_tpu.explain(compiled, x).programs)


def table_of(model, x):
    compiled = tpu(model)
    with torch_tpu.calibrate(compiled, method="minmax") as table:
        compiled(x)
    return table


@pytest.mark.parametrize(("fault", "at"), [("weights", 2), ("weights", 4), ("output", 1), ("output", 3)])
def test_it_widens_the_outlier_and_at_most_its_neighbours(fault, at):
    model, x = with_outlier(fault, at), pictures()
    compiled = plain_int8(model, x)
    assert cosine(compiled, model, x) < 0.95
    overrides = search_precision(compiled, [x], min_cosine=0.995)
    assert cosine(compiled, model, x) >= 0.995
    assert overrides and set(overrides) <= {f"conv{at + step}" for step in (-1, 0, 1)}
    assert torch.equal(plain_int8(model, x, overrides=overrides)(x), compiled(x))


def test_it_finds_what_trying_every_mix_finds():
    model, x = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 32), nn.Linear(32, 32)).eval(), torch.randn(4, 96)
    table, ladder, found = table_of(model, x), ("w4a8", "int8", "bf16"), []
    for mix in itertools.product(ladder, repeat=3):
        each = tpu(model, calibration=table, precision="int8", overrides=dict(zip("012", mix, strict=True)))
        found.append((cosine(each, model, x), cycles(each, x)))
    compiled = tpu(model, calibration=table, precision="int8")
    for goal in (0.99997, 0.9995, 0.997, 0.9):  # each search also undoes what the one before applied
        search_precision(compiled, x, min_cosine=goal, precisions=ladder)
        assert cosine(compiled, model, x) >= goal
        assert cycles(compiled, x) == min(count for reached, count in found if reached >= goal)


def test_four_bits_are_taken_only_where_they_save_cycles():
    model, x = chain(depth=2, width=32), torch.randn(4, 32, 10, 10)
    compiled = calibrated(model, x)
    before = cycles(compiled, x)
    overrides = search_precision(compiled, [x], min_cosine=0.5)
    assert cycles(compiled, x) < before if overrides else cycles(compiled, x) == before


def test_a_goal_out_of_reach_is_said_so_and_changes_nothing():
    model, x = with_outlier("weights"), pictures()
    compiled = plain_int8(model, x)
    before = compiled(x)
    with pytest.raises(
        TpuError, match=r"No mix of int8, int16 reached a cosine of 0.99 .* best was 0\.\d+.*allow bf16"
    ):
        search_precision(compiled, [x], min_cosine=0.99, precisions=["int16", "int8"])
    assert torch.equal(compiled(x), before)


def test_the_goal_holds_for_every_output_of_every_batch():
    model = Model(
        lambda m, x: {"loud": 1000 * m.good(x), "quiet": m.bad(x)}, good=chain(1), bad=with_outlier("weights")
    )
    batches = [pictures(), pictures(2)]
    compiled = plain_int8(model, torch.cat(batches))
    overrides = search_precision(compiled, batches, min_cosine=0.99, max_trials=12)
    assert overrides["bad.conv2"] == "bf16"
    assert all(y.cosine >= 0.99 for x in batches for y in torch_tpu.compare(compiled, x).outputs)


def test_a_metric_of_the_model_or_of_its_results_stands_in_for_the_cosine():
    model, x = with_outlier("weights"), pictures()
    labels, compiled = model(x).argmax(1), plain_int8(model, x)

    def accuracy(net):
        return (net(x).argmax(1) == labels).float().mean()

    def closeness(actual, expected):
        return -((actual - expected).norm() / expected.norm()).item()

    assert accuracy(compiled) < 0.8
    search_precision(compiled, [(x, labels)], metric=accuracy, min_metric=0.9, max_trials=10)
    assert accuracy(compiled) >= 0.9
    search_precision(compiled, [x], metric=closeness, min_metric=-0.012, max_trials=10)
    assert closeness(compiled(x), model(x)) >= -0.012


def test_a_metric_that_raises_leaves_the_model_as_it_was():
    compiled = plain_int8(with_outlier("weights"), x := pictures())
    before, divisors = compiled(x), iter([4, 2, 0])
    with pytest.raises(ZeroDivisionError):
        search_precision(compiled, [x], metric=lambda _: 1 / next(divisors), min_metric=1)
    assert torch.equal(compiled(x), before)


def test_it_keeps_to_its_trials():
    compiled, calls = plain_int8(with_outlier("weights"), x := pictures()), []
    with pytest.raises(TpuError, match=r"in 2 trials.*raise max_trials"):
        search_precision(compiled, [x], metric=lambda _: calls.append(1) or float("nan"), min_metric=0, max_trials=2)
    assert len(calls) == 2


def test_the_users_overrides_stand_and_only_the_targets_precisions_are_used():
    model, x = with_outlier("weights"), pictures()
    target = replace(Target.preset("edge"), precisions=("int8", "bf16", "f32"))
    compiled = plain_int8(model, x, target=target, overrides={"conv5": "f32"})
    assert search_precision(compiled, [x], min_cosine=0.99) == {"conv2": "bf16", "conv5": "f32"}
    assert search_precision(compiled, [x], min_cosine=0.1) == {"conv5": "f32"}


@pytest.mark.parametrize("precision", ["w4a8", "bf16", "f32"])
def test_it_starts_from_any_precision(precision):
    model, x = with_outlier("weights"), pictures()
    compiled = plain_int8(model, x, precision=precision)
    search_precision(compiled, [x], min_cosine=0.999)
    assert cosine(compiled, model, x) >= 0.999
    assert cycles(compiled, x) <= cycles(plain_int8(model, x, overrides={"conv2": "bf16"}), x)


def test_it_reaches_across_a_graph_break():
    def forward(m, x):
        x = m.first(x)
        torch._dynamo.graph_break()
        return m.second(x)

    model, x = Model(forward, first=chain(1), second=with_outlier("weights", 1)[:4]), pictures()
    compiled = plain_int8(model, x)
    assert search_precision(compiled, [x], min_cosine=0.999) == {"second.conv1": "bf16"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs one goal"),
        ({"min_cosine": 0.9, "metric": len, "min_metric": 1}, "needs one goal"),
        ({"metric": len}, "needs one goal"),
        ({"min_cosine": 99}, "from -1 to 1"),
        ({"min_cosine": float("nan")}, "from -1 to 1"),
        ({"metric": "top1", "min_metric": 1}, "neither one argument nor two"),
        ({"metric": lambda _: "good", "min_metric": 1}, "returned a str"),
        ({"metric": len, "min_metric": "1"}, "min_metric is '1'"),
        ({"min_cosine": 0.9, "precisions": "int8"}, "Pass a list"),
        ({"min_cosine": 0.9, "precisions": ["int9"]}, "Did you mean 'int8'"),
        ({"min_cosine": 0.9, "max_trials": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    compiled = calibrated(nn.Linear(4, 4).eval(), x := torch.randn(8, 4))
    with pytest.raises(TpuError, match=message):
        search_precision(compiled, [x], **arguments)


def test_it_needs_a_calibrated_model_in_eval_mode():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    with pytest.raises(TpuError, match="needs a calibrated model"):
        search_precision(tpu(model), [x], min_cosine=0.9)
    compiled = calibrated(model, x)
    model.train()
    with pytest.raises(TpuError, match="train mode"):
        search_precision(compiled, [x], min_cosine=0.9)
    assert not model[1].running_mean.any()
