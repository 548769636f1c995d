"""Each compiled model owns its state, follows its weights, and survives copies, threads, forks and interrupts."""

import copy
import gc
import io
import os
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import torch_tpu
from tests.harness import Model, assert_near, calibrated, on_device, small_cnn, tpu
from torch_tpu.backend import session, weight_changes
from torch_tpu.backend.session import session_of

pytestmark = pytest.mark.filterwarnings("ignore:torch_tpu. the weights have changed", "error:torch_tpu. running")


def _step(model, x, **settings):
    model(x).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.03, **settings).step()


def _ema(model, x):
    for weight in model.parameters():
        weight.data.mul_(0.5).add_(torch.randn_like(weight), alpha=0.05)


def _statistics(model, x):
    with torch.no_grad():
        for _ in range(8):
            model.train()(x * 2)
    model.eval()


def _through_numpy(model, x):
    model.head.weight.detach().numpy()[3] += 1


def _new_data(model, x):
    model.head.weight.data = -model.head.weight.data


def _new_parameter(model, x):
    model.head.weight = nn.Parameter(-model.head.weight.detach())


def _new_layer(model, x):
    model.head = nn.Linear(8, 10).eval()


CHANGES = {
    "optimiser": _step,
    "fused optimiser": lambda model, x: _step(model, x, fused=True),
    "load_state_dict": lambda model, x: model.load_state_dict({**model.state_dict(), "head.bias": torch.randn(10)}),
    "load with assign": lambda model, x: model.load_state_dict(
        {**model.state_dict(), "head.bias": torch.randn(10)}, assign=True
    ),
    "ema through data": _ema,
    "batch norm statistics": _statistics,
    "numpy": _through_numpy,
    "new data": _new_data,
    "new parameter": _new_parameter,
    "new layer": _new_layer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_follows_changed_weights(change):
    model, x = small_cnn(), torch.randn(4, 3, 6, 6)
    floating, integer = tpu(model), tpu(model)
    with torch_tpu.calibrate(integer) as table:
        integer(x)
    before = floating(x), integer(x)
    CHANGES[change](model, x)
    assert not torch.allclose(model(x), before[0], atol=1e-3)
    assert_near(floating(x), model(x), 1e-5)
    assert torch.equal(integer(x), tpu(model, calibration=table)(x))


class Editable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.offset = nn.Linear(4, 4), nn.ReLU(), torch.ones(4)
        self.gain, self.settings, self.repeats = 2.0, {"gain": 1}, [1]
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        gain = self.gain * self.settings["gain"] * len(self.repeats)
        return self.act(self.linear(x)) * gain + self.shift + self.offset


class Doubled(nn.Linear):
    def forward(self, x):
        return x * 2


EDITS = {
    "hook": lambda m: m.linear.register_forward_hook(lambda _, __, y: y + 1),
    "float": lambda m: setattr(m, "gain", 3.0),
    "dict": lambda m: m.settings.update(gain=2),
    "list": lambda m: m.repeats.append(1),
    "layer": lambda m: setattr(m, "act", nn.Tanh().eval()),
    "buffer": lambda m: setattr(m, "shift", torch.randn(4)),
    "shape of a buffer": lambda m: setattr(m.shift, "data", torch.randn(2, 4)),
    "tensor attribute": lambda m: setattr(m, "offset", torch.randn(1)),
    "no bias": lambda m: setattr(m.linear, "bias", None),
    "forward": lambda m: setattr(m.act, "forward", torch.sin),
    "class": lambda m: setattr(m.linear, "__class__", Doubled),
    "unfrozen": lambda m: m.requires_grad_(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_next_call_follows_an_edit_deep_in_a_live_model(edit):
    model, x = nn.Sequential(nn.Sequential(Editable())).requires_grad_(False).eval(), torch.randn(2, 4)
    compiled = tpu(model)
    for _ in range(3):  # Dynamo's guards take their short cuts once they have passed
        compiled(x)
    EDITS[edit](model[0][0])
    assert_near(compiled(x), model(x), 1e-5)
    assert compiled(x).requires_grad == model(x).requires_grad


def test_a_model_may_change_its_dtype_between_calls():
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    compiled = tpu(model)
    for dtype in (*[torch.float32] * 3, torch.bfloat16, torch.float32):
        x = torch.randn(2, 4, dtype=dtype)
        assert_near(compiled.to(dtype)(x), model(x), 0.02)


def test_changed_weights_warn_once_for_each_calibration():
    model, x = nn.Linear(4, 4).eval(), torch.randn(4, 4)
    compiled = tpu(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with torch_tpu.calibrate(compiled):
                compiled(x)
            for _ in range(3):
                compiled(x)
                model.weight.data.mul_(0.9)
    assert sum("weights have changed" in str(warning.message) for warning in caught) == 2


def test_a_large_weight_is_sampled_on_each_call_and_read_whole_by_the_tools(monkeypatch):
    monkeypatch.setattr(weight_changes, "WHOLE_BYTES", 0)
    model, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    compiled = tpu(model)
    compiled(x)
    model.weight.data.mul_(1.01)
    assert_near(compiled(x), model(x), 1e-5)
    model.weight.data[0, 1] = 9
    assert_near(torch_tpu.export(compiled, x)(x), model(x), 1e-5)
    assert_near(compiled(x), model(x), 1e-5)


def test_a_function_follows_the_tensors_that_it_closes_over():
    weight, x = torch.randn(4, 4), torch.randn(2, 4)
    compiled = tpu(lambda x: x @ weight)
    compiled(x)
    weight.mul_(2)
    assert_near(compiled(x), x @ weight, 1e-5)
    weight = torch.randn(4, 4)
    assert_near(compiled(x), x @ weight, 1e-5)


@pytest.mark.parametrize(
    "reparametrise", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
)
def test_weights_that_are_computed_from_parameters(reparametrise):
    model, x = nn.Sequential(reparametrise(nn.Conv1d(3, 4, 3))).eval(), torch.randn(2, 3, 6)
    compiled = on_device(model, x)
    assert_near(compiled(x), model(x), 0.03)
    for weight in model.parameters():
        weight.data.neg_()
    assert_near(compiled(x), model(x), 0.03)


def test_a_tensor_with_a_static_address_is_followed():
    weight, x = torch.randn(4, 4), torch.randn(2, 4)
    torch._dynamo.mark_static_address(weight, guard=True)
    compiled = tpu(lambda x: x @ weight, fallback="error")
    compiled(x)
    weight.mul_(2)
    assert_near(compiled(x), x @ weight, 1e-5)


def test_recurrent_weights_are_followed():
    model, x = nn.GRU(4, 4).eval(), torch.randn(3, 2, 4)
    compiled = tpu(model, fallback="error")
    compiled(x)
    model.weight_hh_l0.data.neg_()
    assert_near(compiled(x), model(x), 1e-5)


def test_one_model_may_be_compiled_with_several_options():
    model, x = small_cnn(), torch.randn(2, 3, 6, 6)
    compiled = {precision: on_device(model, x, precision=precision) for precision in ("f32", "bf16", "int8", "int16")}
    for precision, run in compiled.items():
        assert set(torch_tpu.explain(run, x).precisions.values()) == {precision}


def test_more_models_than_dynamos_limit_all_reach_the_device():
    for width in range(1, 13):
        model, x = nn.Sequential(nn.Linear(4, width)).eval(), torch.randn(2, 4)
        assert len(torch_tpu.explain(tpu(model), x).programs) == 1


def test_calibration_outlives_a_reset_of_dynamo():
    x = torch.randn(4, 3, 6, 6)
    compiled = calibrated(small_cnn(), x)
    expected = compiled(x)
    torch._dynamo.reset()
    assert torch.equal(compiled(x), expected)


def _pickled(compiled):
    torch.save(compiled, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickled])
def test_a_copy_keeps_its_options_and_has_its_own_weights_and_calibration(duplicate):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).eval(), torch.randn(8, 4)
    compiled = calibrated(model, x, overrides={"1": "f16"})
    expected, twin = compiled(x), duplicate(compiled)
    twin._orig_mod[0].weight.data.neg_()
    assert torch_tpu.explain(twin, x).precisions == {"0": "f32", "1": "f16"}
    with torch_tpu.calibrate(twin):
        twin(x * 9)
    assert_near(twin(x * 9), twin._orig_mod(x * 9), 0.03)
    assert torch.equal(compiled(x), expected)


def test_an_averaged_model_takes_the_table_of_the_one_that_it_follows():
    model, x = small_cnn(), torch.randn(4, 3, 6, 6)
    with torch_tpu.calibrate(compiled := tpu(model)) as table:
        compiled(x)
    assert torch.equal(tpu(AveragedModel(model).eval(), calibration=table)(x), compiled(x))


def test_threads_share_a_model_from_its_first_call_and_keep_models_apart():
    models, batches = [small_cnn(), small_cnn()], [torch.randn(size, 3, 6, 6) for size in (2, 3)]
    ours, alone = ([calibrated(model, batches[1]) for model in models] for _ in range(2))
    jobs = [(n % 2, batches[n // 2 % 2]) for n in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: ours[job[0]](job[1]), jobs))
    assert all(torch.equal(y, alone[which](x)) for y, (which, x) in zip(results, jobs, strict=True))


def test_a_call_runs_on_the_device_while_another_thread_is_in_dynamo():
    x, results = torch.randn(4, 3, 6, 6), []
    compiled = calibrated(small_cnn(), x)
    expected = compiled(x)

    def slow_backend(graph, _):
        thread = threading.Thread(target=lambda: results.append(compiled(x)))
        thread.start()
        thread.join()
        return graph.forward

    torch.compile(lambda x: x + 1, backend=slow_backend)(x)
    assert torch.equal(results[0], expected)


def test_threads_may_feed_one_calibration(tmp_path):
    model, batches = small_cnn(), torch.randn(8, 2, 3, 6, 6)
    for workers in (1, 4):
        with torch_tpu.calibrate(compiled := tpu(model)) as table, ThreadPoolExecutor(workers) as pool:
            list(pool.map(compiled, batches))
        table.save(tmp_path / str(workers))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "4").read_bytes()


def test_loader_workers_forked_after_the_kernels_ran_may_call_the_model():
    threads, x = torch.get_num_threads(), torch.randn(4, 8, 3, 32, 32)
    compiled = calibrated(small_cnn(32).requires_grad_(False), x[0])
    torch.set_num_threads(2)
    try:
        expected = [compiled(batch) for batch in x]
        loader = DataLoader(x, None, collate_fn=compiled, num_workers=2, multiprocessing_context="fork", timeout=100)
        assert_near(list(loader), expected, 0)
        assert torch.equal(compiled(x[0]), expected[0])
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("stage", ["fold", "compile_graph", "run_captured"])
def test_a_model_works_after_an_interrupt_at_any_stage(stage, monkeypatch, ctrl_c):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).eval(), torch.randn(4, 4)
    compiled, kept = calibrated(model, x, fidelity=None), x.clone()  # the check would leave it compiled
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session, stage, lambda *_: signal.raise_signal(signal.SIGINT))
        compiled(x)
    assert torch.equal(x, kept)
    assert torch.is_grad_enabled()
    assert torch.equal(compiled(x), calibrated(model, kept)(kept))


def test_ctrl_c_stops_a_run_of_calls_and_the_next_is_right(ctrl_c):
    x = torch.randn(8, 3, 32, 32)
    compiled = calibrated(small_cnn(32), x)
    expected = compiled(x)
    for delay in (0.002, 0.005, 0.011):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(100_000):
                compiled(x)
        assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize("make", [small_cnn, lambda: nn.Sequential(nn.Conv2d(3, 4, 1)).eval()])
def test_dropping_a_model_frees_its_weights_and_programs(make):
    model, x = make(), torch.randn(2, 3, 6, 6)
    compiled = calibrated(model, x)
    (program,) = torch_tpu.explain(compiled, x).programs
    owned = [weakref.ref(value) for value in (model, *model.parameters(), session_of(compiled), program, x)]
    del model, compiled, program, x
    gc.collect()
    assert [ref() for ref in owned] == [None] * len(owned)


def test_a_call_keeps_neither_its_arguments_nor_its_results():
    compiled, x = tpu(small_cnn()), torch.randn(2, 3, 6, 6)
    compiled(x)
    x = x.clone()
    seen = [weakref.ref(x), weakref.ref(compiled(x))]
    del x
    assert [ref() for ref in seen] == [None, None]


def test_programs_for_calls_that_do_not_come_again_are_dropped(monkeypatch):
    monkeypatch.setattr(session, "MAX_IDLE_SITES", 2)
    compiled, x = tpu(Model(lambda m, x, gain: x * gain)), torch.randn(3)
    for gain in range(6):
        assert_near(compiled(x, gain + 0.5), x * (gain + 0.5), 1e-6)
    assert len(session_of(compiled).sites) == 3
