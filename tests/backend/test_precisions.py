"""Precisions, and mixing them by layer."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import TOLERANCE, assert_near, calibrated, check, small_cnn, tpu
from torch_tpu import Target, TpuError
from torch_tpu.ir.target import PRECISIONS


def chain():
    layers = (nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(6))
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_is_as_near_to_eager_as_its_bits_allow_and_no_nearer(precision):
    model, x = small_cnn(), torch.randn(4, 3, 6, 6)
    error = (check(model, x, precision=precision)(x) - model(x)).abs().max()
    assert (error < 1e-5) == (precision == "f32")


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(("int8", "int16", "bf16", "f16", "f32"), 2)))
def test_two_precisions_meet_with_casts_only_at_their_borders(outer, inner):
    model, x = chain(), torch.randn(16, 16)
    compiled = calibrated(model, x, precision=outer, overrides={"[23].*": inner}, fallback="error")
    assert_near(compiled(x), model(x), max(TOLERANCE[outer], TOLERANCE[inner]))
    coverage = torch_tpu.explain(compiled, x)
    assert [coverage.precisions[f"{n}.0"] for n in range(6)] == [outer, outer, inner, inner, outer, outer]
    layers_before_casts = [
        sum(earlier.kind == "conv" for earlier in ops[:index])
        for ops in [coverage.programs[0].ops]
        for index, op in enumerate(ops)
        if op.kind != "conv"
    ]
    assert sorted(set(layers_before_casts)) == layers_before_casts
    assert set(layers_before_casts) <= {2, 4}


@pytest.mark.parametrize(
    ("overrides", "changed"),
    [
        ({"stem": "f32"}, {"stem.0"}),
        ({"stem.*": "f32"}, {"stem.0"}),
        ({"block.1": "f32"}, {"block.0"}),
        ({"add": "f32"}, {"add"}),
        ({"*": "f32", "head": "int8"}, {"stem.0", "block.0", "add", "mean"}),
        ({"_orig_mod.head": "f32"}, {"head"}),
    ],
)
def test_a_glob_names_modules_fused_layers_and_ops_and_the_last_match_wins(overrides, changed):
    x = torch.randn(4, 3, 6, 6)
    precisions = torch_tpu.explain(calibrated(small_cnn(), x, overrides=overrides), x).precisions
    assert {name for name, precision in precisions.items() if precision == "f32"} == changed


@pytest.mark.parametrize("pattern", ["haed", "head.*.x", "layer4.*", "stem.9"])
def test_a_glob_that_matches_nothing_is_an_error_on_every_call(pattern):
    compiled = tpu(small_cnn(), overrides={"stem": "f16", pattern: "bf16"})
    for _ in range(2):
        with pytest.raises(TpuError, match=r"matches no module or layer.*'head'"):
            compiled(torch.randn(1, 3, 6, 6))


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"precision": "int16"}, {"overrides": {"head": "int8"}}])
def test_an_integer_precision_without_calibration_is_an_error(options):
    with pytest.raises(TpuError, match=r"not calibrated.*torch_tpu\.calibrate"):
        tpu(small_cnn(), **options)(torch.randn(1, 3, 6, 6))


def test_a_float_precision_stays_float_after_calibration():
    model, x = small_cnn(), torch.randn(2, 3, 6, 6)
    assert torch.equal(calibrated(model, x, precision="bf16")(x), tpu(model, precision="bf16")(x))


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"overrides": {"head": "bf16"}}])
def test_a_precision_that_the_target_lacks_is_an_error(options):
    target = replace(Target.preset("tiny"), precisions=("int8", "f32"))
    with pytest.raises(TpuError, match=r"'tiny' has no bf16\. Choose from int8, f32"):
        tpu(small_cnn(), target=target, **options)


def test_a_target_without_floats_needs_calibration_first():
    model, x, target = small_cnn(), torch.randn(4, 3, 6, 6), replace(Target.preset("tiny"), precisions=("int8",))
    with pytest.raises(TpuError, match="not calibrated"):
        tpu(model, target=target)(x)
    assert_near(calibrated(model, x, target=target)(x), model(x), 0.03)


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "power_of_two"])
def test_every_preset_and_both_engines_give_the_same_integers(scheme):
    model, x = small_cnn(), torch.randn(2, 3, 12, 12)
    expected = calibrated(model, x, scheme=scheme, engine="reference")(x)
    assert_near(expected, model(x), 0.05)
    for target in ("large", "edge", "tiny"):
        assert torch.equal(calibrated(model, x, scheme=scheme, target=target)(x), expected)
