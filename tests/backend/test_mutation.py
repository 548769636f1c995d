"""Writes to inputs and buffers happen as in eager, and results share memory as eager's do."""

import copy

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, assert_near, calibrated, on_device, tpu

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")


def _slice(m, x, y):
    x[:, 1:3] = y[:, :2] * 2
    return m.linear(x)


def _view(m, x, y):
    x.T[0].mul_(3)
    return m.linear(x + y)


def _out(m, x, y):
    torch.add(x, y, out=y)
    return m.linear(y)


def _read_first(m, x, y):
    before = m.linear(x)
    x.zero_()
    return before + m.linear(y) + x


def _swap(m, x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return m.linear(x)


def _returns_view(m, x, y):
    return x.add_(y)[1:, ::2]


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("forward", [_slice, _view, _out, _read_first, _swap, _returns_view])
def test_inputs_change_exactly_as_in_eager(forward, precision):
    model, ours = Model(forward, linear=nn.Linear(4, 4)), (torch.randn(6, 4), torch.randn(6, 4))
    compiled = on_device(model, *ours, precision=precision)
    for _ in range(2):
        got, want = copy.deepcopy(ours), copy.deepcopy(ours)
        with torch.no_grad():
            assert_near(compiled(*got), model(*want), 0.05)
        assert_near(got, want, 1e-6)


def _written_then_read(m, x, y):
    x.add_(1)
    return x * y


@pytest.mark.parametrize("overlap", [lambda x: (x[:4], x[2:]), lambda x: (x[:4], x[:4].view(4))])
def test_overlapping_arguments_give_eagers_answer_even_on_a_cached_call(overlap):
    model = Model(_written_then_read)
    compiled = tpu(model)
    ours = torch.randn(6)
    compiled(*(x.clone() for x in overlap(ours)))
    theirs = ours.clone()
    with pytest.warns(UserWarning, match="shares memory"):
        assert_near([compiled(*overlap(ours)), ours], [model(*overlap(theirs)), theirs], 1e-6)


def test_one_tensor_passed_twice_is_written_to_on_the_device():
    compiled, x = tpu(Model(_written_then_read)), torch.randn(6)
    compiled(x.clone(), x.clone())
    expected = (x + 1) ** 2
    assert_near(compiled(x, x), expected, 1e-6)


def test_overlapping_arguments_on_the_first_call_leave_later_calls_right():
    model, base = Model(_written_then_read), torch.randn(6)
    compiled, expected = tpu(model), base.clone()
    with pytest.warns(UserWarning, match="shares memory"):
        assert_near([compiled(base[:4], base[2:]), base], [model(expected[:4], expected[2:]), expected], 1e-6)
    x, y = torch.randn(4), torch.randn(4)
    assert_near(compiled(x.clone(), y), model(x.clone(), y), 1e-6)


def test_a_view_of_an_input_is_a_view_of_it():
    x = torch.randn(2, 3, 4)
    view, _ = tpu(Model(lambda m, x: (x.permute(2, 0, 1)[1:], x.relu())))(x)
    view.zero_()
    assert not x[..., 1:].any()
    assert x[..., 0].all()


def test_results_that_share_memory_in_eager_share_it():
    model, x = (
        Model(lambda m, x: (y := m.linear(x), y[:, 1], y.T, y.clone()), linear=nn.Linear(4, 4)),
        torch.randn(3, 4),
    )
    with torch.no_grad():
        whole, column, turned, separate = on_device(model, x)(x)
    whole.zero_()
    assert not column.any()
    assert not turned.any()
    assert separate.all()


def test_a_result_belongs_to_its_caller():
    model = Model(lambda m, x: (m.linear(x), x.clone(), m.linear.bias * 2, torch.ones(3)), linear=nn.Linear(4, 4))
    compiled, x = tpu(model), torch.randn(3, 4)
    with torch.no_grad():
        first = compiled(x)
        kept = copy.deepcopy(first)
        for y in compiled(x):
            y.zero_()
        assert_near([first, compiled(x), model(x)], [kept] * 3, 1e-5)


def test_a_result_may_be_written_to_with_gradients_on():
    model, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)
    assert_near(tpu(model)(x).relu_(), model(x).relu(), 1e-5)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))
        self.last = torch.zeros(4)

    def forward(self, x):
        self.total += x.mean(0)
        self.calls += 1
        y, self.last = self.linear(x) + self.total + self.last, x[0] * 0.5
        return y


def test_a_model_with_state_advances_once_a_call():
    model = Running().eval()
    twin, compiled = copy.deepcopy(model), tpu(model, fallback="error")
    with torch.no_grad():
        for x in torch.randn(4, 3, 4):
            assert_near(compiled(x), twin(x), 1e-5)
    assert_near(model.state_dict(), twin.state_dict(), 1e-5)


@pytest.mark.parametrize("tool", [torch_tpu.explain, torch_tpu.compare, torch_tpu.export])
def test_tools_leave_the_arguments_alone(tool):
    x = torch.randn(3, 4)
    kept = x.clone()
    tool(calibrated(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).eval(), x), x)
    assert torch.equal(x, kept)


def test_compiling_changes_nothing_of_the_model():
    model = Model(lambda m, x: m.bn(m.conv(x)).relu(), conv=nn.Conv2d(3, 4, 3, bias=False), bn=nn.BatchNorm2d(4))
    kept, weights, x = copy.deepcopy(model.state_dict()), [*model.parameters()], torch.randn(2, 3, 6, 6)
    calibrated(model, x)(x)
    assert_near(model.state_dict(), kept, 0)
    assert all(now is before and now.requires_grad for now, before in zip(model.parameters(), weights, strict=True))


def test_random_numbers_are_eagers_and_fresh_on_each_call():
    model, x = Model(lambda m, x: (x + torch.randn_like(x)).relu() * torch.rand(4)), torch.randn(3, 4)
    compiled = tpu(model)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="randn_like"):
        got = [compiled(x), compiled(x)]
    torch.manual_seed(1)
    assert_near(got, [model(x), model(x)], 1e-5)
