import torch
from torch import nn

from tests.fx_passes.passes import calls, rewritten, traced
from tests.harness import Model
from torch_tpu.fx_passes.fold_constants import fold_constants


def test_all_that_follows_from_constants_is_folded_whatever_the_op():
    def forward(m, x):
        weight = m.linear.weight
        return x @ (weight / weight.norm()).sort().values.T + torch.arange(4).cumsum(0)

    graph = rewritten([], Model(forward, linear=nn.Linear(4, 4)), torch.randn(2, 4))
    assert calls(graph) == ["matmul", "add"]
    assert len(graph.find_nodes(op="get_attr")) == 2


def test_what_follows_from_an_inputs_shape_alone_is_folded():
    assert calls(rewritten([], lambda x: x * (torch.ones_like(x) + x.new_full((4,), 2)), torch.randn(2, 4))) == ["mul"]


def test_what_reads_an_input_stays():
    assert calls(rewritten([], lambda x: (x * 0 + 1).sin(), torch.randn(4))) == ["mul", "add", "sin"]


def test_random_numbers_stay():
    graph = traced(lambda x: x + torch.rand(4) * 2, torch.randn(4))
    fold_constants(graph)
    assert calls(graph) == ["rand", "mul", "add"]
