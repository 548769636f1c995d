"""No call, hook or other model changes how a later plain call runs."""

import contextlib
import copy
import random
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import torch_tpu
from tests.harness import Model, assert_near, calibrated, tpu
from torch_tpu import TpuError
from torch_tpu.backend import weight_changes

pytestmark = pytest.mark.filterwarnings("error:torch_tpu", "ignore:torch_tpu. the weights have changed")
DEBUG = False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
        self.head = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(x)))
        return self.head(self.logged(x) * 2) + x

    def logged(self, x):
        if DEBUG:
            print(end="")
        return x


def sequential():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()


def block():
    return Block().eval()


def precisions(compiled, x):
    return set(torch_tpu.explain(compiled, x).precisions.values())


def _wrong_call(*wrong, error=Exception):
    def event(model, compiled, x):
        with pytest.raises(error):
            compiled(*(make(x) for make in wrong))

    return event


def _misspelt_export(model, compiled, x):
    with pytest.raises(TypeError):
        torch_tpu.export(compiled, x, integer_output=True)


def _hooked(kind, hook):
    def event(model, compiled, x):
        layer = next(module for module in model.modules() if isinstance(module, kind))
        with layer.register_forward_hook(hook):
            assert_near(compiled(x), model(x), 0.05)

    return event


def _debugging(model, compiled, x):
    global DEBUG
    DEBUG = True
    try:
        assert_near(compiled(x), model(x), 0.05)
    finally:
        DEBUG = False


def _gradients(model, compiled, x):
    assert_near(torch.func.jacrev(lambda x: compiled(x).sum())(x), torch.func.jacrev(lambda x: model(x).sum())(x), 1e-5)


def _training(model, compiled, x):
    kept = copy.deepcopy(model.state_dict())
    compiled.train()(x)
    model.eval().load_state_dict(kept)


_read = []
EVENTS = {
    "two arguments": _wrong_call(torch.clone, torch.clone, error=TypeError),
    "no argument": _wrong_call(error=TypeError),
    "no tensor": _wrong_call(lambda x: None),
    "a list": _wrong_call(lambda x: [x]),
    "a sparse tensor": _wrong_call(torch.Tensor.to_sparse),
    "a wrong shape": _wrong_call(lambda x: x[:, :2]),
    "misspelt export": _misspelt_export,
    "vmap": lambda model, compiled, x: assert_near(torch.vmap(compiled)(x[None])[0], model(x), 1e-5),
    "jacrev": _gradients,
    "printing after relu": _hooked(nn.ReLU, lambda _, __, y: print(y.mean(), end="")),
    "printing after conv": _hooked(nn.Conv2d, lambda _, __, y: print(y.abs().max(), end="")),
    "reading conv": _hooked(nn.Conv2d, lambda _, __, y: _read.append(y)),
    "measuring conv": _hooked(nn.Conv2d, lambda _, __, y: _read.append(y.abs().mean())),
    "a global switch": _debugging,
    "train mode": _training,
}


@pytest.mark.parametrize("make", [sequential, block])
def test_plain_calls_of_two_models_never_change_whatever_happens_between_them(make):
    models, x, order = [make(), make()], torch.randn(2, 3, 6, 6), random.Random(0)
    compiled = [calibrated(model, x) for model in models]
    expected = [run(x) for run in compiled]
    assert not any(torch.allclose(y, model(x), atol=1e-5) for y, model in zip(expected, models, strict=True))
    for name in order.sample([*EVENTS], len(EVENTS)):
        which = order.randrange(2)
        with warnings.catch_warnings(action="ignore"):
            EVENTS[name](models[which], compiled[which], x)
        assert all(torch.equal(run(x), y) for run, y in zip(compiled, expected, strict=True)), name
    assert precisions(calibrated(make(), x), x) == {"int8"}


def test_a_function_that_was_once_called_without_tensors_still_compiles():
    compiled, x = tpu(lambda x: x * 2 + 1), torch.randn(4)
    with warnings.catch_warnings(action="ignore"):
        assert compiled(3) == 7
    assert len(torch_tpu.explain(compiled, x).programs) == 1


def test_the_warning_names_what_made_dynamo_give_up():
    model, x = sequential(), torch.randn(2, 3, 6, 6)
    model[2].register_forward_hook(lambda *_: print(end=""))
    with pytest.warns(UserWarning, match=r"builtin.*test_odd_calls\.py"):
        tpu(model)(x)


def test_a_hook_that_reads_a_fused_value_gets_it_and_changes_no_result():
    model, x, seen = block(), torch.randn(2, 3, 6, 6), []
    compiled = calibrated(model, x)
    expected = compiled(x)
    model.conv.register_forward_hook(lambda _, __, y: seen.append(y))
    assert torch.equal(compiled(x), expected)
    model(x)
    assert_near(seen[0], seen[1], 0.02)


@pytest.mark.parametrize("cut_when_calibrated", [False, True])
def test_a_tensor_at_a_new_cut_takes_the_range_of_the_value_that_it_is(cut_when_calibrated, tmp_path):
    model, x = block(), torch.randn(2, 3, 6, 6)

    def cut(wanted):
        return model.relu.register_forward_hook(lambda *_: print(end="")) if wanted else contextlib.nullcontext()

    with cut(cut_when_calibrated), torch_tpu.calibrate(compiled := tpu(model)) as table:
        compiled(x)
    table.save(tmp_path / "table.json")
    with cut(not cut_when_calibrated), warnings.catch_warnings(action="ignore"):
        compiled = tpu(model, calibration=tmp_path / "table.json")
        assert_near(compiled(x), model(x), 0.05)
        found = torch_tpu.explain(compiled, x).precisions
    assert {found[name] for name in ("conv", "head", "add")} == {"int8"}


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.2),
        lambda conv: parametrize.register_parametrization(conv, "weight", Halved().eval()),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_weights_may_be_pruned_or_parametrised_after_calibration(edit):
    model, x = sequential(), torch.randn(2, 3, 6, 6)
    compiled = calibrated(model, x)
    edit(model[0])
    for _ in range(2):
        assert_near(compiled(x), model(x), 0.15)
    assert precisions(compiled, x) == {"int8"}
    assert torch.equal(torch_tpu.export(compiled, x)(x), compiled(x))


def test_two_tensors_may_be_passed_where_calibration_had_one():
    model = Model(lambda m, a, b: m.left(a) + m.right(b) * b, left=nn.Linear(4, 4), right=nn.Linear(4, 4))
    x = torch.randn(64, 4)
    with torch_tpu.calibrate(compiled := tpu(model)):
        compiled(x, x)
    assert_near(compiled(x / 2, x.flip(0) / 2), model(x / 2, x.flip(0) / 2), 0.05)


def test_a_fused_optimisers_step_on_one_row_of_a_large_embedding_is_seen(monkeypatch):
    monkeypatch.setattr(weight_changes, "WHOLE_BYTES", 0)
    model, ids = nn.Embedding(4096, 8).eval(), torch.tensor([5])
    compiled = tpu(model)
    compiled(ids)
    model(ids).sum().backward()
    torch.optim.Adam(model.parameters(), 1.0, fused=True).step()
    assert torch.equal(compiled(ids), model(ids))


def test_weights_are_read_in_full_after_a_spell_in_train_mode(monkeypatch):
    monkeypatch.setattr(weight_changes, "WHOLE_BYTES", 0)
    model, ids = nn.Embedding(4096, 8).eval(), torch.tensor([5])
    compiled = tpu(model)
    compiled(ids)
    with pytest.warns(UserWarning, match="train mode"):
        compiled.train()(ids)
    model.weight.data[5] += 1
    assert torch.equal(compiled.eval()(ids), model(ids))


def test_export_refuses_a_hook_on_the_compiled_object():
    x = torch.randn(2, 3, 6, 6)
    compiled = calibrated(sequential(), x)
    with compiled.register_forward_hook(lambda _, __, y: y + 1), pytest.raises(TpuError, match="hook <lambda> is on"):
        torch_tpu.export(compiled, x)
    assert torch.equal(torch_tpu.export(compiled, x)(x), compiled(x))


def test_a_shallow_copy_shares_the_calibration():
    x = torch.randn(2, 3, 6, 6)
    compiled = calibrated(sequential(), x)
    assert torch.equal(copy.copy(compiled)(x), compiled(x))


def test_threads_may_race_to_a_processs_first_compile():
    code = """
import torch
from concurrent.futures import ThreadPoolExecutor
from torch._dynamo import list_backends
list_backends()
print(len(list(ThreadPoolExecutor(4).map(lambda _: torch.compile(torch.nn.ReLU(), backend="tpu"), range(4)))))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "4\n"
