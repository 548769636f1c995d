"""Integer arithmetic, computed indices and sorting keep every bit in ONNX."""

import numpy as np
import pytest
import torch

import torch_tpu
from tests.exporters.test_onnx_qdq import run_onnx
from tests.harness import Model, without_dynamo
from tests.lowering.test_integer_ops import ARITHMETIC, INDEXING, SORTS
from torch_tpu.exporters.onnx.qdq import onnx_model
from torch_tpu.program import executable_of

SEEDED = torch.Generator().manual_seed(0)
A, B = torch.randint(-(2**29), 2**29, (2, 5, 9), generator=SEEDED) >> torch.randint(30, (2, 5, 9), generator=SEEDED)
X = torch.randn(4, 5, 37, generator=SEEDED).mul(3).round()
CASES = {
    **{name: (function, (A, B | 1)) for name, function in ARITHMETIC.items()},
    **{name: (function, (X,)) for name, function in SORTS.items()},
    "indices": (INDEXING["several axes"], (X[:, :4, :3].clone(), torch.tensor([[0, 2, 1], [1, 1, 0]]))),
}


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_equals_eager(name):
    function, inputs = CASES[name]
    model = Model(lambda m, *x: function(*x))
    program = torch_tpu.export(without_dynamo(model, fallback="error", precision="f32"), *inputs)
    found = run_onnx(onnx_model(executable_of(program).graph), [x.numpy() for x in inputs])
    for y, truth in zip(found, torch.utils._pytree.tree_leaves(model(*inputs)), strict=True):
        np.testing.assert_array_equal(y, truth.numpy(), strict=True)
