"""Writes at computed positions, against eager."""

import pytest
import torch

import torch_tpu
from tests.lowering.test_integer_ops import exactly

ROWS = torch.arange(3)


def put(x, index, values):
    x = x.clone()
    x[index] = values
    return x


WRITES = {
    "index_copy": lambda x, i, y: x.index_copy(2, i, y[:, :, :3]),
    "one axis, from the end": lambda x, i, y: put(x, (slice(None), i - 4), y[:, :3]),
    "a position for each row": lambda x, i, y: put(x, (ROWS, i), y[:, 0]),
    "axes apart": lambda x, i, y: put(x, (ROWS, slice(None), i), y[..., 0]),
    "inner axes": lambda x, i, y: put(x, (slice(None), i[:, None], i[:2]), y[0, 0, :2]),
    "scatter": lambda x, i, y: x.scatter(1, i.view(3, 1, 1).expand(3, 1, 4), y),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_equals_eager_and_never_reaches_a_neighbour(name):
    x, y = torch.randn(2, 3, 4, 5)
    program = exactly(WRITES[name], x, torch.tensor([3, 0, 2]), y)
    for outside in (9, -9):
        with pytest.raises(torch_tpu.TpuError, match="outside"):
            program(x, torch.tensor([3, outside, 2]), y)
