"""A batch runs on a program for another size only where that gives the very same bits."""

import pytest
import torch
from torch import nn

import torch_tpu
from benchmarks.tiny_models import SameConv
from tests.harness import Model, calibrated, small_cnn, tpu
from torch_tpu.backend import session, shape_cache
from torch_tpu.compiler import shares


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
    monkeypatch.setattr(shape_cache, "BORROWED_CALLS", 2)
    results = [compiled(x[:size]) for size in (2, 7, 7)]
    assert len(built) == (0 if reuses else 2)
    assert torch.equal(results[0], torch_tpu.export(compiled, x[:2])(x[:2]))
    assert torch.equal(results[1], compiled(x[:7]))
    assert len(built) == (2 if reuses else 3)


SHARED = {
    **{name: (make, reuses or name == "size as a number") for name, (make, reuses) in MODELS.items()},
    "padded batch": (_of(lambda m, x: nn.functional.pad(m.linear(x), (0, 0, 0, 0, 0, 0, 4, 4))), False),
    "rows of samples": (_of(lambda m, x: m.linear(x.flatten(0, 2)).view(len(x), -1).softmax(-1)), True),
    "samples against samples": (_of(lambda m, x: m.linear(x).flatten(1) @ x.flatten(1).T), False),
    "samples last": (_of(lambda m, x: m.linear(x).transpose(0, 3)), False),
    "with a total": (_of(lambda m, x: (m.linear(x), x.sum((0, 1)))), False),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("count", [8, 3])
def test_a_batch_in_shares_gives_the_bits_of_the_whole_program(name, count, monkeypatch):
    (make, splits), x, runs, run = SHARED[name], torch.randn(count, 3, 4, 4), [], shares.Shares.__call__
    monkeypatch.setattr(shares, "_LEAST_MACS", 1)
    monkeypatch.setattr(shares, "_MACS_FOR_A_WEIGHT", 0)
    monkeypatch.setattr(shares.Shares, "__call__", lambda *args: runs.append(count // args[0].size) or run(*args))
    compiled = calibrated(make(), x, precision="int8")
    torch.testing.assert_close(compiled(x), torch_tpu.export(compiled, x)(x), rtol=0, atol=0)
    assert set(runs) == ({count} if splits or (name, count) == ("rolled", 3) else set())


def test_a_new_size_is_traced_with_real_values_where_an_op_refuses_zeros():
    model = Model(lambda m, x: 1000 // (m.linear(x) * 0.01 + m.linear(x).sign() * 5).long(), linear=nn.Linear(4, 4))
    compiled = tpu(model.eval())
    for x in map(torch.randn, [(2, 4), (3, 4), (5, 4)]):
        assert torch.equal(compiled(x), model(x))


def test_padding_that_depends_on_the_size_does_not_stall_a_second_size():
    """With symbolic sizes, the guards of these layers would take Dynamo hours."""
    layers = (SameConv(2, 2, 3, 2 if depth % 4 == 0 else 1) for depth in range(20))
    compiled = tpu(model := nn.Sequential(*layers).eval())
    for x in (torch.randn(1, 2, 96, 96), torch.randn(1, 2, 75, 80)):
        torch.testing.assert_close(compiled(x), model(x))
