import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.fx_passes.passes import calls, rewritten
from torch_tpu.fx_ir.graph import outputs_of
from torch_tpu.fx_passes.fold_batch_norm import fold_batch_norm
from torch_tpu.fx_passes.fuse_activations import fuse_activations
from torch_tpu.fx_passes.fuse_pointwise import fuse_pointwise
from torch_tpu.ir.formula import evaluate

X = torch.linspace(-7.01, 7.02, 60).view(3, 20)


def fused(function, *inputs):
    return rewritten([fold_batch_norm, fuse_activations, fuse_pointwise], function, *(inputs or [X]))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.sigmoid, torch.expm1, torch.ceil, torch.trunc, torch.sign, torch.round, torch.exp2, torch.erf),
        *(F.gelu, F.mish, F.selu, F.celu, F.softsign, F.logsigmoid, F.tanhshrink, F.hardshrink, F.softshrink),
        lambda x: x * F.relu6(x + 3) / 6,
        lambda x: (x + 3).clamp(0, 6) / 6 * x,
        lambda x: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3))),
        lambda x: x * (x > 0.5),
        lambda x: torch.where(x <= 1, x * x, 2 - x),
        lambda x: torch.sub(x.abs().log1p(), x, alpha=0.5),
        lambda x: torch.rsub(x.cos(), x, alpha=3),
        lambda x: F.softplus(x, 2, 3),
        lambda x: F.threshold(x, 0.3, -2),
        lambda x: 1.5**x + x.abs() ** 1.3,
    ],
)
def test_a_curve_becomes_one_node_whose_formula_gives_eagers_numbers(function):
    graph = fused(function)
    assert calls(graph) == ["pointwise"]
    formula = evaluate(outputs_of(graph)[0].target.steps, X.double().numpy())
    np.testing.assert_allclose(formula, function(X.double()), rtol=1e-6, atol=1e-6)


def test_a_middle_value_with_another_reader_is_still_computed():
    assert calls(fused(lambda x: ((y := x.sigmoid()).log(), y))) == ["pointwise", "pointwise"]


def test_what_is_only_linear_or_clamped_stays_out_of_a_table():
    assert "pointwise" not in calls(fused(lambda x: (x * 2 + 1).relu() / 3))


def test_a_function_of_two_tensors_is_not_merged():
    assert calls(fused(lambda x, y: x.sigmoid() * y, X, -X)) == ["pointwise", "mul"]


def test_a_constant_for_each_channel_is_not_merged():
    gains = torch.randn(20)
    assert calls(fused(lambda x: (x * gains).tanh())) == ["fused_alias", "pointwise"]


def test_a_run_too_long_for_one_formula_is_cut():
    def long(x):
        for step in range(60):
            x = (x + step).sin()
        return x

    found = calls(fused(long))
    assert set(found) == {"pointwise"}
    assert 2 < len(found) < 6
