import pytest
import torch

from tests.fx_passes.passes import calls, rewritten
from torch_tpu.fx_passes.find_linears import find_linears


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_a_product_with_a_constant_matrix_becomes_a_linear_layer(shape):
    weight = torch.randn(4, 4)
    assert calls(rewritten([find_linears], lambda x: x @ weight, torch.randn(shape))) == ["linear"]


@pytest.mark.parametrize(
    "product", [lambda x, w: x @ x, lambda x, w: w @ x[0], lambda x, w: x @ w[0], lambda x, w: x @ w[None]]
)
def test_any_other_product_stays(product):
    weight = torch.randn(4, 4)
    assert calls(rewritten([find_linears], lambda x: product(x, weight), torch.randn(4, 4)))[-1] == "matmul"


def test_a_constant_on_the_left_becomes_one_too():
    bank = torch.randn(5, 4)
    assert calls(rewritten([find_linears], lambda x: bank @ x, torch.randn(2, 4, 3))) == [
        "permute",
        "linear",
        "permute",
    ]
