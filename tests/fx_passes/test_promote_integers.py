import pytest
import torch

from tests.fx_passes.passes import calls, rewritten
from torch_tpu.fx_passes.promote_integers import promote_integers


def promoted(function):
    return calls(rewritten([promote_integers], function, torch.randn(3, 4), torch.randint(-5, 6, (3, 4))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n,
        lambda x, n: n / 2,
        lambda x, n: n.sigmoid(),
        lambda x, n: x > n,
        lambda x, n: torch.cat([n, x]),
    ],
)
def test_an_integer_that_float_arithmetic_reads_is_cast(function):
    assert promoted(function)[:-1] == ["_to_copy"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: n + n,
        lambda x, n: n > 0.5,
        lambda x, n: x * (n > 0),
        lambda x, n: x + torch.arange(4),
        lambda x, n: x.index_select(0, (n[0] > 0).sum(0, keepdim=True) // 2),
    ],
)
def test_integer_arithmetic_masks_indices_and_constants_stay(function):
    assert "_to_copy" not in promoted(function)
