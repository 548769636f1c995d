"""A Python loop over steps becomes one scan, whose program does not grow with the steps."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.exporters.c_build import needs_gcc, self_test
from tests.harness import Model, check, kinds, without_dynamo
from tests.integers import calibrated_on, decibels, in_integers


def elman(m, x, order=lambda steps: steps):
    h, ys = torch.zeros(len(x), 8), []
    for step in order(range(x.shape[1])):
        ys.append(h := torch.tanh(m.a(x[:, step]) + m.b(h)))
    return torch.stack(ys, 1)


def last_only(m, x):
    h = m.a(x[:, 0])
    for row in x.unbind(1):
        h = 0.9 * h + torch.sigmoid(m.b(h)) * row
    return h


def with_a_cell(m, x):
    h = c = torch.zeros(len(x), 8)
    for row in x.transpose(0, 1):
        h, c = m.cell(row, (h, c))
    return m.a(h + c)


def in_pairs(m, x):
    h, ys = torch.ones(len(x), 1, 8), []
    for pair in x.split(2, 1):
        h = m.b(h).relu() * 0.5 + pair.mean(1, keepdim=True)
        ys.append(m.a(pair) * h)
    return torch.cat(ys, 1)


LOOPS = {
    "elman": elman,
    "backwards": lambda m, x: elman(m, x, reversed),
    "last only": last_only,
    "a cell": with_a_cell,
    "in pairs": in_pairs,
}


def looping(function):
    return Model(function, a=nn.Linear(8, 8, bias=False), b=nn.Linear(8, 8, bias=False), cell=nn.LSTMCell(8, 8))


def steps(count):
    return lambda: (torch.randn(32, count, 8),)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_one_scan_that_follows_eager(name):
    model = looping(LOOPS[name])
    assert kinds(check(model, *steps(24)(), precision="f32", compiler=without_dynamo)).count("scan") == 1
    (actual,), (expected,), program = in_integers(model, steps(24))
    assert decibels(actual, expected) > 30 and kinds(program).count("scan") == 1


@needs_gcc
@pytest.mark.parametrize("target", ["mcu", "cortex-m4"])
def test_flash_does_not_grow_with_the_steps(target, tmp_path):
    programs = [in_integers(looping(elman), steps(count), samples=2, target=target)[2] for count in (16, 64)]
    short, long = (program.to_c(tmp_path / str(number)) for number, program in enumerate(programs))
    assert long.flash_bytes < min(1.5 * short.flash_bytes, 32 * 1024)
    self_test(long)


def test_a_rolled_loop_is_compared_refined_and_reported(tmp_path):
    model, (x,) = looping(with_a_cell), steps(16)()
    compiled = calibrated_on(model, steps(16), compiler=lambda model, **_: torch.compile(model, backend="tpu"))
    torch_tpu.refine(compiled, [x])
    comparison = torch_tpu.compare(compiled, x)
    assert comparison.bit_exact and min(layer.sqnr_db for layer in (*comparison.layers, *comparison.outputs)) > 25
    assert "good" in torch_tpu.export(compiled, x).report(tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: elman(m, x[:, :7]),
        lambda m, x: elman(m, x, lambda _: (0, 1, 3, 4, 8, 9, 11, 15, 16, 22)),
        lambda m, x: sum(m.a(x[:, step]).tanh() * (1 + step) for step in range(24)),
    ],
    ids=["short", "uneven", "constants of its own"],
)
def test_any_other_loop_stays_unrolled_and_right(function):
    (actual,), (expected,), program = in_integers(looping(function), steps(24))
    assert decibels(actual, expected) > 25 and "scan" not in kinds(program)
