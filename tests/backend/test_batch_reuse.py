"""A new batch size runs on an earlier program only where that gives the very same bits."""

import pytest
import torch
from torch import nn

import torch_tpu
from benchmarks.tiny_models import SameConv
from tests.harness import Model, calibrated, small_cnn, tpu
from torch_tpu.backend import session, shape_cache


def _with_token(m, x):
    tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), x.view(x.shape[0], 3, -1)[..., :4]], 1)
    return (tokens @ tokens.mT).softmax(-1) @ m.linear(tokens)


def _of(forward):
    return lambda: Model(forward, linear=nn.Linear(4, 4), token=nn.Parameter(torch.randn(1, 1, 4)))


MODELS = {
    "cnn": (small_cnn, True),
    "attention": (_of(_with_token), True),
    "mean of the batch": (_of(lambda m, x: m.linear(x - x.mean(0))), False),
    "softmax over the batch": (_of(lambda m, x: m.linear(x).softmax(0)), False),
    "size as a number": (_of(lambda m, x: m.linear(x) / x.shape[0]), False),
    "place in the batch": (_of(lambda m, x: m.linear(x) + torch.arange(len(x)).view(-1, 1, 1, 1) / 8), False),
    "rolled": (_of(lambda m, x: m.linear(x).roll(3, 0)), False),
    "flipped": (_of(lambda m, x: m.linear(x).flip(0)), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_new_batch_size_gives_the_bits_of_its_own_program(name, monkeypatch):
    (make, reuses), x, built, build = MODELS[name], torch.randn(8, 3, 4, 4), [], session.compile_graph
    compiled = calibrated(make(), x)
    compiled(x[:3])
    monkeypatch.setattr(session, "compile_graph", lambda *args: built.append(args) or build(*args))
    monkeypatch.setattr(shape_cache, "CALLS_IN_CHUNKS", 2)
    results = [compiled(x[:size]) for size in (2, 7, 7)]
    assert len(built) == (0 if reuses else 2)
    assert torch.equal(results[0], torch_tpu.export(compiled, x[:2])(x[:2]))
    assert torch.equal(results[1], compiled(x[:7]))
    assert len(built) == (2 if reuses else 3)


def test_padding_that_depends_on_the_size_does_not_stall_a_second_size():
    """With symbolic sizes, the guards of these layers would take Dynamo hours."""
    layers = (SameConv(2, 2, 3, 2 if depth % 4 == 0 else 1) for depth in range(20))
    compiled = tpu(model := nn.Sequential(*layers).eval())
    for x in (torch.randn(1, 2, 96, 96), torch.randn(1, 2, 75, 80)):
        torch.testing.assert_close(compiled(x), model(x))
