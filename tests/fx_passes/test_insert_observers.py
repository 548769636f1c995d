import torch
from torch import nn

from tests.fx_passes.passes import rewritten
from tests.harness import Model
from torch_tpu.fx_passes.insert_observers import insert_observers


def observed(model, *inputs):
    """For each key: the tensor that its observer saw, its channel axis, and whether it is an input."""
    seen = {}
    rewritten(
        [lambda graph: insert_observers(graph, lambda layer, *rest: seen.update({layer.key: rest}))], model, *inputs
    )
    return seen


def test_inputs_and_computed_tensors_are_seen_with_the_axis_that_a_weight_multiplies():
    model = Model(lambda m, x: m.linear(m.conv(x).tanh()), conv=nn.Conv1d(3, 4, 1), linear=nn.Linear(5, 2))
    x = torch.randn(2, 3, 5)
    seen = observed(model, x)
    assert {key: tuple(rest) for key, (_, *rest) in seen.items()} == {
        ":convolution<input": (1, True),
        ":convolution": (None, False),
        ":tanh": (2, False),
        ":linear": (None, False),
    }
    assert torch.equal(seen[":tanh"][0], model.conv(x).tanh())


def test_integers_booleans_constants_and_mere_views_are_not_observed():
    table = torch.randn(4, 3)

    def function(x, ids):
        return torch.where(ids[:, None] > 0, table.index_select(0, ids), x.T.reshape(2, 3))

    assert set(observed(function, torch.randn(2, 3), torch.tensor([0, 3]))) == {
        ":index_select",
        ":where",
        ":where<input",
    }


def test_a_slice_has_a_range_of_its_own():
    assert torch.equal(observed(lambda x: x[:2].sin(), torch.arange(9.0))[":slice"][0], torch.arange(2.0))


def test_the_steps_of_a_recurrence_are_observed():
    model = Model(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(3, 4))
    assert any("tanh" in key for key in observed(model, torch.randn(5, 2, 3)))
