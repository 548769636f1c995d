"""A user spells an op of their own in supported ones."""

import pytest
import torch
from torch import Tensor, nn

import torch_tpu
from tests.harness import Model, check, tpu, without_dynamo
from torch_tpu import TpuError
from torch_tpu.frontend.decompositions import DECOMPOSITIONS, register_decomposition


@torch.library.custom_op("tpu_tests::gate", mutates_args=())
def gate(x: Tensor, gain: float = 2.0, *, shift: float = 0.5) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(x.numpy() * gain).sigmoid() * x + shift, x.sum(-1)


gate.register_fake(lambda x, gain=2.0, *, shift=0.5: (torch.empty_like(x), x.new_empty(x.shape[:-1])))


def spelt(x, gain, *, shift):
    return (x * gain).sigmoid() * x + shift, x.sum(-1)


@pytest.fixture(autouse=True)
def _registrations_end_with_the_test():
    before = dict(DECOMPOSITIONS)
    yield
    DECOMPOSITIONS.clear()
    DECOMPOSITIONS.update(before)


def model():
    return Model(lambda m, x: gate(m.linear(x), shift=0.25), linear=nn.Linear(8, 8)).requires_grad_(False)


@pytest.mark.parametrize("op", [gate, torch.ops.tpu_tests.gate, torch.ops.tpu_tests.gate.default])
def test_a_custom_op_then_runs_on_the_device(op):
    assert register_decomposition(op)(spelt) is spelt
    check(model(), torch.randn(16, 8), compiler=tpu if op is gate else without_dynamo)


def test_an_aten_op_may_decline_or_call_itself():
    @register_decomposition(torch.ops.aten.cumprod.default)
    def short(x, dim, *, dtype):
        if x.shape[dim] != 2:
            return NotImplemented if x.shape[dim] == 3 else x.cumprod(dim)
        return torch.stack([x.select(dim, 0), x.select(dim, 0) * x.select(dim, 1)], dim)

    compiled = tpu(Model(lambda m, x: x.cumprod(1)))
    assert [len(torch_tpu.explain(compiled, torch.randn(4, n)).host_ops) for n in (2, 3, 4)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (lambda x, gain, shift: spelt(x, gain, shift=0.26), "differs"),
        (lambda x, gain, shift: (spelt(x, gain, shift=shift)[0], x.sum(-1, keepdim=True)), "shape"),
        (lambda x, gain, shift: spelt(x.double(), gain, shift=shift), "dtype"),
        (lambda x, gain, shift: x, "1 results"),
        (lambda x, gain, shift: (spelt(x, gain, shift=shift), x.zero_())[0], "changes an argument"),
    ],
)
def test_a_wrong_decomposition_is_refused(wrong, fault):
    register_decomposition(gate)(wrong)
    with pytest.raises(TpuError, match=rf"of tpu_tests.gate.default is wrong.*{fault}"):
        without_dynamo(model())(torch.randn(4, 8))


@pytest.mark.parametrize("op", [torch.sin, "aten::sin", torch.ops.aten.add_.Tensor, torch.ops.aten.rand_like.default])
def test_only_a_plain_op_can_be_registered(op):
    with pytest.raises(TpuError, match=r"takes an op|could not be checked"):
        register_decomposition(op)
