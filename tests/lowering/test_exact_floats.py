"""Integers that a model holds in floats stay exact, and a function with a jump is never interpolated."""

import pytest
import torch
from torch.nn import functional as F

from tests.harness import Model, kinds, on_device, without_dynamo
from tests.integers import decibels, in_integers
from torch_tpu import TpuError


def position(heat):
    return heat.flatten(2).argmax(2).float()


def by_floor(heat):
    row = ((i := position(heat)) / 96).floor()
    return row, i - row * 96


def heat_maps():
    heat = torch.rand(2, 17, 96 * 96)
    return (heat.scatter(2, torch.randint(96 * 96, (2, 17, 1)), 2).view(2, 17, 96, 96),)


STEPS = torch.arange(96.0) ** 2
COORDINATES = {
    "floor": by_floor,
    "stacked": lambda heat: torch.stack(by_floor(heat), -1) * 4 + 2,
    "operators": lambda heat: ((i := position(heat)) // 96, i % 96, i.fmod(49), (i - 99) // 49, (-i / 49).trunc()),
    "by a reciprocal": lambda heat: ((position(heat) + 0.5) * (1 / 96)).floor(),
    "rounding": lambda heat: ((i := position(heat) / 8).round(), (i - 500).ceil(), i.long(), (i - 500).int()),
    "clamped": lambda heat: ((position(heat) - 999).clamp(0, 5000), (position(heat) - 4000).abs()),
    "pairs": lambda heat: ((i := position(heat))[0] - i[1], torch.maximum(i[0], i[1]), i.sum(1), i[0] < i[1] + 1),
    "products": lambda heat: (sides := by_floor(heat))[0] * sides[1],
    "choices": lambda heat: torch.where((i := position(heat)) > 4000, i - 1, -i),
    "a table": lambda heat: STEPS[by_floor(heat)[1].long()].sum(1),
    "in integers": lambda heat: torch.stack([(i := heat.flatten(2).argmax(2)) // 96, i % 96]).float(),
}


@pytest.mark.parametrize("name", COORDINATES)
def test_coordinates_are_exact_whatever_calibration_saw(name, tmp_path):
    def near_the_corner_at_first(calls=[]):  # noqa: B006
        calls.append(None)
        return heat_maps() if len(calls) > 1 else (torch.linspace(2, 0, 96 * 96).view(96, 96).expand(2, 17, -1, -1),)

    model = Model(lambda m, x: COORDINATES[name](x))
    actual, expected, program = in_integers(model, near_the_corner_at_first, samples=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    program.to_c(tmp_path / "c")


@pytest.mark.parametrize("precision", ["f32", "bf16", "f16", "int16"])
def test_coordinates_are_exact_in_every_precision(precision):
    (heat,), model = heat_maps(), Model(lambda m, x: by_floor(x))
    compiled = on_device(model, heat, precision=precision, compiler=without_dynamo)
    torch.testing.assert_close(compiled(heat), model(heat), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["f32", "auto"])
def test_whole_numbers_that_arrive_as_floats(precision):
    model, x = Model(lambda m, x: (x // 49, x % 49, x.long() * 3)), torch.arange(-999.0, 9216)
    compiled = on_device(model, x, precision=precision, compiler=without_dynamo)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0)


JUMPS = {
    "floor": torch.floor,
    "ceil": lambda x: (x * 3).ceil() / 4,
    "round": lambda x: x.round().clamp(-99, 500),
    "trunc": torch.trunc,
    "long": lambda x: x.long(),
    "sign": torch.sign,
    "flag": lambda x: (x > 3).float() * 5,
    "choice": lambda x: torch.where(x < 7, -1.0, 2.0),
    "heaviside": lambda x: torch.heaviside(x, torch.zeros(())),
}


@pytest.mark.parametrize("precision", ["auto", "int16"])
@pytest.mark.parametrize("name", JUMPS)
def test_a_step_function_is_exact_away_from_its_steps(name, precision):
    def draw():
        """Across ±1,000, and close to either side of each of the first steps."""
        return (
            torch.cat([torch.randint(-1000, 1000, (99,)), torch.arange(-9, 9)])[:, None] + torch.tensor([0.1, 0.9]),
        )

    actual, expected, _ = in_integers(Model(lambda m, x: JUMPS[name](x)), draw, samples=2, precision=precision)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function", [lambda x: F.threshold(x, 5, -9), lambda x: F.hardshrink(x, 5), lambda x: x * (x > 5)]
)
def test_no_result_lies_inside_a_jump(function):
    x = torch.cat([torch.linspace(4, 6, 999), torch.tensor([-500.0, 500])])
    (actual,), _, _ = in_integers(Model(lambda m, x: function(x)), lambda: (x,), samples=1, precision="int16")
    assert not ((actual > 0.1) & (actual < 4.9)).any()


@pytest.mark.parametrize("function", [lambda x: x * (x > 0), lambda x: torch.where(x < 1, x * x, 2 * x - 1)])
def test_a_curve_that_compares_but_has_no_jump_stays_one_table(function):
    _, _, program = in_integers(Model(lambda m, x: function(x)), lambda: (torch.randn(99),), samples=1)
    assert kinds(program).count("lookup") == 1
    assert "pairwise" not in kinds(program)


def test_rounding_what_no_integer_holds_is_refused_and_a_clamp_mends_it():
    x = torch.tensor([3e10, 2.5])
    with pytest.raises(TpuError, match="Clamp them first"):
        in_integers(Model(lambda m, x: x.floor()), lambda: (x,))
    actual, expected, _ = in_integers(Model(lambda m, x: x.clamp(0, 99).floor()), lambda: (x,))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_fraction_of_a_large_number_feeds_an_eight_bit_layer():
    model = Model(lambda m, x: m.linear((x * 0.37).frac()), linear=torch.nn.Linear(8, 8))
    (actual,), (expected,), _ = in_integers(model, lambda: (torch.rand(64, 8) * 3000,))
    assert decibels(actual, expected) > 30
