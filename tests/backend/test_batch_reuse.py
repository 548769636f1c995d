"""A batch runs on a program for another size only where that gives the very same bits."""

import pytest
import torch
from torch import nn

import torch_tpu
from benchmarks.tiny_models import SameConv
from tests.harness import Model, calibrated, small_cnn, tpu
from torch_tpu.backend import first_sizes, session, shape_cache
from torch_tpu.compiler import known_plans, shares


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


@pytest.fixture
def traces(monkeypatch):
    """The graphs that Dynamo has traced, for models that all count as large."""
    made, start = [], session.Segment.__init__
    monkeypatch.setattr(first_sizes, "LEAST_MODULES", 0)
    monkeypatch.setattr(session.Segment, "__init__", lambda *args: made.append(args[1]) or start(*args))
    torch.compiler.reset()
    return made


@pytest.mark.parametrize("name", MODELS)
def test_one_trace_serves_every_batch_of_a_large_model(name, traces):
    compiled = tpu(model := MODELS[name][0]().eval())
    for count in (8, 3, 2, 11, 1):
        x = torch.randn(count, 3, 4, 4)
        torch.testing.assert_close(compiled(x), model(x))
        assert len(traces) == 1 + (count == 1)


def test_one_trace_serves_every_count_of_tokens(traces):
    compiled = tpu(model := Model(lambda m, ids: m.table(ids).mean(1), table=nn.Embedding(9, 4)).eval())
    for shape in ((4, 5), (4, 7), (2, 3)):
        ids = torch.randint(9, shape)
        torch.testing.assert_close(compiled(ids), model(ids))
    assert len(traces) == 1


def test_sizes_stay_fixed_if_the_user_says_so(traces):
    compiled = torch.compile(small_cnn().eval(), backend="tpu", dynamic=False)
    for count in (8, 3):
        compiled(torch.randn(count, 3, 4, 4))
    assert len(traces) == 2


def test_a_branch_on_the_batch_size_is_followed(traces):
    compiled = tpu(model := _of(lambda m, x: m.linear(x) * 2 if len(x) > 4 else m.linear(x) - 1)().eval())
    for count in (8, 3, 5):
        x = torch.randn(count, 3, 4, 4)
        torch.testing.assert_close(compiled(x), model(x))


def test_code_that_cannot_take_a_symbol_is_traced_with_its_first_size(traces):
    compiled = tpu(model := _of(lambda m, x: m.linear(x) * len(f"{x.shape[0]:b}"))().eval())
    x = torch.randn(8, 3, 4, 4)
    torch.testing.assert_close(compiled(x), model(x))
    assert len(traces) == 1


def test_a_wrong_shape_is_reported_in_numbers(traces):
    with pytest.raises(Exception, match=r"\[6, 5\]|6x5"):
        tpu(nn.Linear(4, 4).eval())(torch.randn(6, 5))


def test_a_share_and_a_small_batch_have_one_plan_until_the_weights_change(monkeypatch):
    plans, plan, x = [], known_plans.plan, torch.randn(6, 4, 4, 4)
    monkeypatch.setattr(shares, "_LEAST_MACS", 1)
    monkeypatch.setattr(shares, "_MACS_FOR_A_WEIGHT", 0)
    compiled = calibrated(model := nn.Conv2d(4, 4, 3).eval(), x, precision="int8")
    whole = compiled(x)
    monkeypatch.setattr(known_plans, "plan", lambda *args, **more: plans.append(args) or plan(*args, **more))
    assert torch.equal(compiled(x[:1]), whole[:1]) and not plans
    with torch.no_grad():
        model.bias.zero_()
    with pytest.warns(UserWarning, match="weights have changed"):
        changed = compiled(x[:1])
    assert len(plans) == 1 and not torch.equal(changed, whole[:1])


def test_new_lengths_give_the_bits_of_a_first_call():
    """Whatever one length leaves in the caches must suit the next."""

    def forward(m, ids):
        return m.layer(m.words(ids) + m.places.weight[: ids.shape[1]] * 3).mean(1)

    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model, ids = (
        Model(forward, words=nn.Embedding(50, 16), places=nn.Embedding(40, 16), layer=layer),
        torch.randint(50, (3, 40)),
    )
    compiled = tpu(model.eval())
    with torch_tpu.calibrate(compiled) as table:
        compiled(ids)
    for length in (2, 8, 16, 37):
        assert torch.equal(compiled(ids[:, :length]), tpu(model, calibration=table)(ids[:, :length]))


def test_writes_in_place_to_a_sketch_leave_the_graph_right():
    def forward(m, x):
        a, b = m.linear(x), m.linear(x * 2)
        a[:, :2] += b[:, 2:]
        return a.relu_(), b.add_(1).mul_(a)

    compiled = tpu(model := Model(forward, linear=nn.Linear(4, 4)).eval())
    for x in map(torch.randn, [(2, 4), (3, 4), (5, 4)]):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_result_that_is_overwritten_with_a_constant_keeps_its_values():
    def forward(m, x):
        steps = m.linear(x).fill_(1)
        y = m.linear(x).add_(2)
        return y[:, steps[0].long()]

    compiled = tpu(model := Model(forward, linear=nn.Linear(4, 4)).eval())
    for x in map(torch.randn, [(2, 4), (3, 4), (5, 4)]):
        torch.testing.assert_close(compiled(x), model(x))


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
