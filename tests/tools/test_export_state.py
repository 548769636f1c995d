"""What a model keeps between calls is a state of its program, or is refused by name."""

import collections
import copy
import warnings

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, assert_near, tpu
from torch_tpu import TpuError

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")


def stateful(forward, buffers=(), **attributes):
    def make():
        model = Model(forward, linear=nn.Linear(4, 4), **copy.deepcopy(attributes))
        for name in buffers:
            model.register_buffer(name, torch.zeros(1, 4))
        return model

    return make


def _rebound(m, x):
    m.h = (m.linear(m.h) + x).tanh()
    return m.h


def _written(m, x):
    m.h.mul_(0.5).add_(x)
    return m.linear(m.h)


def _written_and_returned(m, x):
    m.h.copy_(m.h * 0.5 + x)
    return m.h


def _from_none(m, x):
    m.h = (m.linear(x) if m.h is None else m.linear(x) + m.h * 0.5).tanh()
    return m.h * 2


def _lstm(m, x):
    m.state = m.cell(x, m.state)
    return m.linear(m.state[0])


def _delayed(m, x):
    y = m.linear(m.older) + m.old
    m.older, m.old = m.old, x
    return y


def _queue(m, x):
    y = m.linear(x + m.queue[0])
    m.queue.append(x.tanh())
    return y


def _window(m, x):
    frames = torch.cat([m.frames, x[..., None]], -1)
    m.frames = frames[..., 1:]
    return m.conv(frames)


def _ring(m, x):
    m.ring.index_copy_(0, m.position, m.linear(x))
    m.position.copy_(torch.where(m.position == 2, 0, m.position + 1))
    return m.ring.sum(0)


def _at_scalar(m, x):
    m.rows[:, m.position] = m.linear(x)
    m.position += 1
    return m.rows.sum(1)


def _bookkeeping(m, x):
    m.calls += 1
    m.total += x
    m.last = x * 2
    m.log.append(m.calls)
    if m.calls % 100 == 0:
        m.log.clear()
    return m.linear(x)


ZEROS = torch.zeros(1, 4)
MODELS = {
    "rebound buffer": (stateful(_rebound, ["h"]), {"h"}),
    "rebound attribute": (stateful(_rebound, h=torch.ones(1, 4) / 2), {"h"}),
    "written buffer": (stateful(_written, ["h"]), {"h"}),
    "written and returned": (stateful(_written_and_returned, ["h"]), {"h"}),
    "starts as None": (stateful(_from_none, h=None), {"h"}),
    "tuple from None": (stateful(_lstm, cell=nn.LSTMCell(4, 4), state=None), {"state.0", "state.1"}),
    "one tensor for two": (stateful(_lstm, cell=nn.LSTMCell(4, 4), state=(ZEROS, ZEROS)), {"state.0", "state.1"}),
    "delay line": (stateful(_delayed, ["old", "older"]), {"old", "older"}),
    "queue": (stateful(_queue, queue=collections.deque([ZEROS] * 2, maxlen=2)), {"queue.0", "queue.1"}),
    "causal window": (stateful(_window, conv=nn.Conv1d(4, 4, 3), frames=torch.zeros(1, 4, 2)), {"frames"}),
    "ring": (stateful(_ring, ring=torch.zeros(3, 4), position=torch.tensor([0])), {"ring", "position"}),
    "scalar position": (
        stateful(_at_scalar, rows=torch.zeros(1, 12, 4), position=torch.tensor(0)),
        {"rows", "position"},
    ),
    "bookkeeping": (stateful(_bookkeeping, ["total"], calls=0, last=None, log=[]), set()),
}


def _streamed(run, frames):
    with torch.no_grad():
        return [run(x.clone()).clone() for x in frames]


def _calibrated_twin(model, frames):
    """A compiled copy that is calibrated, and still at the model's first state."""
    with torch_tpu.calibrate(compiled := tpu(copy.deepcopy(model)), method="minmax") as table:
        _streamed(compiled, frames)
    return tpu(copy.deepcopy(model), calibration=table, fallback="error")


@pytest.mark.parametrize("name", MODELS)
def test_a_program_follows_eager_and_equals_compiled_calls(name):
    make, states = MODELS[name]
    model, frames = make(), torch.randn(3 if name == "bookkeeping" else 12, 1, 4)
    compiled = _calibrated_twin(model, frames)
    program = torch_tpu.export(compiled, frames[0])
    assert {state.name for state in program.states} == states
    results = _streamed(program, frames)
    assert_near(torch.stack(results), torch.stack(_streamed(model, frames)), 0.04)
    program.reset()
    assert_near(_streamed(program, frames), results, 0)
    assert_near(torch.stack(_streamed(compiled, frames)), torch.stack(results), 0.02 if "None" in name else 0)


def test_a_program_starts_from_the_state_at_its_export_and_tools_leave_that_alone():
    model, frames = MODELS["written buffer"][0](), torch.randn(8, 1, 4)
    compiled = _calibrated_twin(model, frames)
    _streamed(compiled, frames[:3])
    state = compiled.h.clone()
    assert all(output.cosine > 0.999 for output in torch_tpu.compare(compiled, frames[3]).outputs)
    torch_tpu.explain(compiled, frames[3])
    program = torch_tpu.export(compiled, frames[3])
    assert torch.equal(compiled.h, state)
    assert_near(_streamed(program, frames[3:]), _streamed(compiled, frames[3:]), 0)


def test_a_state_that_the_user_resets_between_calls_is_followed():
    model, frames = MODELS["ring"][0](), torch.randn(5, 1, 4)
    compiled = _calibrated_twin(model, frames)
    expected = _streamed(compiled, frames)
    compiled.ring.zero_(), compiled.position.zero_()
    assert_near(_streamed(compiled, frames), expected, 0)
    with torch.inference_mode():
        compiled.ring, compiled.position = torch.zeros(3, 4), torch.tensor([0])
        for _ in range(2):
            assert_near(_streamed(compiled, frames), expected, 0)
            compiled.ring.zero_(), compiled.position.zero_()


def _sum(m, x):
    m.h = m.h + x
    return m.h


def _sum_in_place(m, x):
    m.h += x
    return m.h * 1


@pytest.mark.parametrize("forward", [_sum, _sum_in_place])
def test_a_running_sum_outgrows_its_calibration(forward):
    frames = torch.rand(200, 1, 4)
    compiled = _calibrated_twin(stateful(forward, ["h"])(), frames[:20])
    program = torch_tpu.export(compiled, frames[0])
    for run in (program, compiled):
        assert_near(torch.stack(_streamed(run, frames)), frames.cumsum(0), 0.005)


def test_a_state_of_a_function_is_found_in_its_closure():
    h = torch.zeros(4)

    def step(x):
        nonlocal h
        h = h + x
        return h * 2

    program = torch_tpu.export(tpu(step), torch.ones(4))
    assert [program(torch.ones(4))[0].item() for _ in range(3)] == [2, 4, 6]
    assert not h.any()


def test_a_written_argument_is_written_by_the_program():
    def forward(m, x, cache):
        cache[:, -1] = m.linear(x)
        return cache.mean(1)

    model, x, cache = Model(forward, linear=nn.Linear(4, 4)), torch.randn(2, 4), torch.randn(2, 3, 4)
    with torch.no_grad():
        with torch_tpu.calibrate(compiled := tpu(model)):
            compiled(x, cache.clone())
        program, caches = torch_tpu.export(compiled, x, cache), [cache.clone() for _ in range(3)]
        results = [(run(x, own), own) for run, own in zip((program, compiled, model), caches, strict=True)]
    assert not program.states
    assert_near(results[0], results[1], 0)
    assert_near(results[0], results[2], 0.03)


def _counted(m, x):
    m.n += 1
    return x * m.n


def _rarely(m, x):
    m.n += 1
    return x * 2 if 1000 < m.n < 2000 else x + 1


def _history(m, x):
    m.history.append(x)
    return torch.stack(m.history).sum(0)


def _growing(m, x):
    m.history = torch.cat([m.history, x])
    return m.history.sum(0)


def _first_input(m, x):
    if m.first is None:
        m.first = x.clone()
    return x - m.first


def _average(m, x):
    m.mean = x * 1 if m.mean is None else m.mean * 0.9 + x * 0.1
    return m.mean


@pytest.mark.parametrize(
    ("forward", "name", "value"),
    [
        (_counted, "n", 0),
        (_rarely, "n", 0),
        (_history, "history", []),
        (_growing, "history", torch.zeros(1, 4)),
        (_first_input, "first", None),
        (_average, "mean", None),
    ],
)
def test_what_cannot_be_held_is_refused_by_name_and_left_as_it_was(forward, name, value):
    model = Model(forward, **{name: copy.deepcopy(value)})
    with pytest.raises(TpuError, match=rf"^{name} changes on each call|first call sets {name},"):
        torch_tpu.export(tpu(model), torch.randn(1, 4))
    assert repr(getattr(model, name)) == repr(value)


class Head(nn.Module):
    """A detector's head, which makes its anchors again, outside any graph, when the input's shape changes."""

    def __init__(self):
        super().__init__()
        self.boxes = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
        self.stride, self.shape, self.anchors, self.strides = torch.tensor([8.0, 16.0]), None, torch.empty(0), None

    def forward(self, features):
        return self.decode([conv(x) for conv, x in zip(self.boxes, features, strict=True)])

    def decode(self, features):
        shape = features[0].shape
        distances = torch.cat([x.view(shape[0], 4, -1) for x in features], 2)
        if self.shape != shape:
            self.anchors, self.strides = (x.transpose(0, 1) for x in make_anchors(features, self.stride))
            self.shape = shape
        return to_boxes(distances.sigmoid(), self.anchors.unsqueeze(0)) * self.strides


def make_anchors(features, strides):
    points, sizes = [], []
    for x, stride in zip(features, strides, strict=True):
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]) + 0.5, torch.arange(x.shape[3]) + 0.5, indexing="ij")
        points.append(torch.stack((columns, rows), -1).view(-1, 2))
        sizes.append(torch.full((rows.numel(), 1), float(stride)))
    return torch.cat(points), torch.cat(sizes)


def to_boxes(distances, anchors):
    before, after = distances.chunk(2, 1)
    low, high = anchors - before, anchors + after
    return torch.cat([(low + high) / 2, high - low], 1)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_cache_that_depends_only_on_shapes_does_not_stop_an_export(batches):
    def forward(m, x):
        fine = m.stem(x).relu()
        return m.head([fine, m.down(fine).relu()])

    model = Model(forward, stem=nn.Conv2d(3, 4, 1), down=nn.Conv2d(4, 4, 2, 2), head=Head())
    twin, images = copy.deepcopy(model), torch.randn(3, 2, 3, 4, 4)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        with torch_tpu.calibrate(compiled := tpu(model)):
            for x in images[:batches]:
                compiled(x)
        x = images[0, :1]
        before_any_call = torch_tpu.export(compiled, x)
        assert_near(compiled(x), twin(x), 0.03)
        coverage = torch_tpu.explain(compiled, x)
        assert (len(coverage.programs), coverage.host_ops, coverage.graph_breaks) == (1, [], [])
        for program in (before_any_call, torch_tpu.export(compiled, x)):
            assert not program.states and not any(op.output.dtype.is_float for op in program.ops[:-1])
            assert torch.equal(program(x), compiled(x))
        assert_near(compiled(x), twin(x), 0.03)


def _remembered(m, x):
    if "bias" not in m.memo:
        m.memo["bias"] = m.table[[2, 0, 1, 0]] * 2
    return m.linear(x) + m.memo["bias"] * m.gains[1][0]


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("warm", [False, True])
def test_tensors_in_a_modules_dicts_and_lists_are_constants(batches, warm):
    gains = [None, (torch.rand(4) + 1,)]
    model = Model(_remembered, linear=nn.Linear(4, 4), table=nn.Parameter(torch.randn(3)), memo={}, gains=gains)
    twin, x = copy.deepcopy(model), torch.randn(16, 4)
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        warm and model(x)
        with torch_tpu.calibrate(compiled := tpu(model)):
            for _ in range(batches):
                compiled(x)
        assert_near(compiled(x), twin(x), 0.02)
        assert torch.equal(torch_tpu.export(compiled, x)(x), compiled(x))


@pytest.mark.parametrize("in_place", [False, True])
def test_an_item_that_the_caller_keeps_changing_is_followed(in_place):
    model = Model(lambda m, x: m.linear(x) + m.shifts[0], linear=nn.Linear(4, 4), shifts=[torch.zeros(4)])
    compiled, x = tpu(model), torch.randn(16, 4)

    def step():
        model.shifts[0] = model.shifts[0].uniform_(-1, 1) if in_place else torch.rand(4) * 2 - 1
        return compiled(x), model(x)

    with torch.no_grad():
        with torch_tpu.calibrate(compiled):
            for _ in range(20):
                step()
        for _ in range(5):
            assert_near(*step(), 0.05)
