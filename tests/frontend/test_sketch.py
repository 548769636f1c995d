"""A sketch has the sizes, strides and dtype that running the op would give, or there is none."""

import itertools

import pytest
import torch

from torch_tpu.frontend.sketch import Sketcher
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten

LAYOUTS = {
    "dense": lambda *shape: torch.randn(shape),
    "transposed": lambda *shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    "heads first": lambda *shape: torch.randn(shape[1], shape[0], *shape[2:]).transpose(0, 1),
    "expanded": lambda *shape: torch.randn(1, *shape[1:]).expand(shape),
    "half": lambda *shape: torch.randn(shape).half(),
}
CALLS = {
    "linear": lambda a, b: (aten.linear.default, {"input": (x := a(2, 3, 4)), "weight": b(5, 4).to(x), "bias": None}),
    "dot": lambda a, b: (aten.linear.default, {"input": a(3, 4).float(), "weight": torch.randn(4), "bias": None}),
    "matmul": lambda a, b: (aten.matmul.default, {"self": (x := a(2, 3, 4, 5)), "other": b(1, 3, 5, 6).to(x)}),
    "one matrix": lambda a, b: (aten.matmul.default, {"self": (x := a(3, 4, 5)), "other": b(1, 5, 6).to(x)}),
    "add": lambda a, b: (aten.add.Tensor, {"self": a(2, 1, 4), "other": b(3, 4)}),
    "scale": lambda a, b: (aten.mul.Tensor, {"self": a(2, 3, 4), "other": 0.5}),
    "gelu": lambda a, b: (aten.gelu.default, {"self": a(2, 3, 4)}),
    "softmax": lambda a, b: (composites.softmax, {"x": a(2, 3, 4), "dim": 2, "keep": b(2, 1, 4) > 0}),
    "norm": lambda a, b: (composites.normalise, {"x": a(2, 3, 4), "dim": 2, "centre": True, "eps": 1e-5}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sketch_is_laid_out_as_the_result(name):
    sketched = 0
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        target, named = CALLS[name](first, second)
        if (sketch := Sketcher()(target, named)) is not None:
            real, sketched = target(**named), sketched + 1
            assert (sketch.shape, sketch.stride(), sketch.dtype) == (real.shape, real.stride(), real.dtype)
    assert bool(sketched) == (name != "dot")
