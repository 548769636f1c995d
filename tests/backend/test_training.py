"""One compiled object trains on the host, and calibrates and validates on the device."""

import copy
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_near, calibrated, small_cnn, tpu
from torch_tpu import TpuError

pytestmark = pytest.mark.filterwarnings("ignore:torch_tpu. the model is in train mode")
ROOT = Path(__file__).parents[2]


def with_dropout():
    return nn.Sequential(small_cnn(), nn.Dropout(0.3))


def train_step(run, model, x):
    torch.manual_seed(1)
    model.zero_grad()
    y = run(x)
    y.square().mean().backward()
    return y, [weight.grad for weight in model.parameters()], model.state_dict()


@pytest.mark.parametrize("make", [with_dropout, lambda: nn.Sequential(nn.Conv2d(3, 4, 3))])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_train_mode_gives_eagers_outputs_gradients_and_statistics_and_says_so_once(make, wrap):
    model, x = make().train(), torch.randn(4, 3, 6, 6)
    twin, compiled = copy.deepcopy(model), tpu(wrap(model), fallback="error")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_near(train_step(compiled, model, x), train_step(twin, twin, x), 0)
    assert sum("runs on the host" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("part", ["0.stem.1", "1"])
def test_one_layer_in_train_mode_behaves_as_in_eager(part):
    model, x = with_dropout().eval(), torch.randn(4, 3, 6, 6)
    compiled = calibrated(model, x)
    model.get_submodule(part).train()
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="train mode"):
        assert_near(train_step(compiled, model, x), train_step(twin, twin, x), 0)


def test_every_epoch_trains_calibrates_and_validates_with_one_object():
    model, x, labels = small_cnn(), torch.randn(16, 3, 6, 6), torch.randint(10, (16,))
    compiled, losses = tpu(model, fallback="error"), []
    optimiser = torch.optim.Adam(compiled.parameters(), 0.02)
    for _ in range(3):
        compiled.train()
        for _ in range(10):
            optimiser.zero_grad()
            F.cross_entropy(compiled(x), labels).backward()
            optimiser.step()
        compiled.eval()
        with warnings.catch_warnings(action="error", category=UserWarning):
            with torch_tpu.calibrate(compiled):
                compiled(x)
            y = compiled(x)
        assert_near(y, model(x), 0.03)
        assert not torch.allclose(y, model(x), atol=1e-4)
        losses.append(F.cross_entropy(y, labels).item())
    assert losses[-1] < losses[0]


def test_a_whole_training_step_may_be_compiled():
    model, x = small_cnn().train(), torch.randn(4, 3, 6, 6)
    twin = copy.deepcopy(model)

    def step(model, optimiser, x):
        optimiser.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimiser.step()
        return loss

    for net, run in ((model, tpu(step)), (twin, step)):
        optimiser = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            run(net, optimiser, x)
    assert_near(model.state_dict(), twin.state_dict(), 1e-6)


@pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_may_be_compiled_alone(foreach):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    twin = copy.deepcopy(model)
    for net, prepare in ((model, tpu), (twin, lambda step: step)):
        optimiser = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, foreach=foreach)
        step = prepare(optimiser.step)
        for _ in range(3):
            optimiser.zero_grad()
            net(x).square().mean().backward()
            step()
    assert_near(model.state_dict(), twin.state_dict(), 1e-6)


def test_a_compiled_function_trains_through_a_graph_break():
    model, x = small_cnn().train(), torch.randn(4, 3, 6, 6)
    twin = copy.deepcopy(model)

    def forward(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.tanh()

    assert_near(train_step(tpu(forward), model, x), train_step(lambda x: twin(x).tanh(), twin, x), 0)


def test_a_frozen_backbone_runs_on_the_device_under_a_head_that_trains():
    backbone, head, x = small_cnn().requires_grad_(False), nn.Linear(10, 2), torch.randn(4, 3, 6, 6)
    features = calibrated(backbone, x)(x)
    head(features).sum().backward()
    assert_near(head.weight.grad, features.sum(0).expand(2, 10), 1e-6)


@pytest.mark.parametrize("source", ["weights", "input"])
@pytest.mark.parametrize("calibrating", [False, True])
def test_a_backward_pass_through_the_device_is_an_error(source, calibrating):
    model, x = small_cnn().requires_grad_(source == "weights"), torch.randn(2, 3, 6, 6, requires_grad=source == "input")
    compiled = tpu(model)
    with torch_tpu.calibrate(compiled):
        y = compiled(x)
    y = y if calibrating else compiled(x)
    with pytest.raises(TpuError, match=r"backward pass .* model\.train\(\)"):
        (y.sum() + x.sum()).backward()


def test_a_backward_pass_through_an_input_that_the_device_wrote_to_is_an_error():
    compiled, x = tpu(Model(lambda m, x: x.mul_(2))), torch.randn(3, requires_grad=True)
    with pytest.raises(TpuError, match="backward pass"):
        compiled(x * 1).sum().backward()


def test_only_the_results_that_need_gradients_in_eager_have_them():
    model = Model(lambda m, x: (y := m.linear(x), y.detach() * 2, x + 1, y.argmax(1)), linear=nn.Linear(4, 4))
    x = torch.randn(2, 4)
    assert [y.requires_grad for y in tpu(model)(x)] == [y.requires_grad for y in model(x)]
    with torch.no_grad():
        assert not any(y.requires_grad for y in tpu(model)(x))


def test_a_forward_under_no_grad_gives_plain_results_and_leaves_gradients_on():
    model, x = Model(torch.no_grad()(lambda m, x: m.linear(x)), linear=nn.Linear(4, 4)), torch.randn(2, 4)
    y = tpu(model, fallback="error")(x)
    assert_near(y, model(x), 1e-5)
    assert not y.requires_grad
    assert torch.is_grad_enabled()


def test_activation_checkpoints_and_custom_functions_run_on_the_device():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(context, gradient):
            return gradient

    def forward(m, x):
        return Swish.apply(torch.utils.checkpoint.checkpoint(m.linear, x, use_reentrant=False))

    model, x = Model(forward, linear=nn.Linear(4, 4)), torch.randn(8, 4)
    compiled = calibrated(model, x, fallback="error")
    assert_near(compiled(x), model(x), 0.03)
    with torch.no_grad():
        assert_near(compiled(x), model(x), 0.03)


def _saliency(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x)[0]


@pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")
@pytest.mark.parametrize(
    "derivative",
    [
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
        lambda model, x: torch.func.jacrev(model)(x),
        _saliency,
    ],
)
@pytest.mark.parametrize("inside", [True, False])
def test_a_derivative_in_or_of_a_compiled_call_is_right_or_an_error(derivative, inside):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), torch.randn(2, 4)
    try:
        got = tpu(derivative)(model, x) if inside else derivative(tpu(model), x)
    except TpuError as error:
        assert derivative is _saliency
        assert "computes no gradients" in str(error)
    else:
        assert_near(got, derivative(model, x), 1e-5)


@pytest.mark.parametrize("tool", [torch_tpu.explain, torch_tpu.compare, torch_tpu.export])
def test_tools_refuse_train_mode(tool):
    with pytest.raises(TpuError, match=r"train mode.*model\.eval\(\)"):
        tool(tpu(small_cnn().train()), torch.randn(2, 3, 6, 6))


def test_two_ranks_merge_to_the_table_of_one_process(tmp_path):
    commands = [[sys.executable, "-m", "tests.backend.ranks", str(rank), str(tmp_path)] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [rank.communicate(timeout=240)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert len({path.read_bytes() for path in tmp_path.glob("*.table")}) == 1
    assert len(list(tmp_path.glob("*.table"))) == 8


def _accuracies(printed):
    return [tuple(map(float, pair)) for pair in re.findall(r"epoch 3.*f32 (\S+)%.*int8 (\S+)%", printed)]


def test_the_training_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples/training.py"), run_name="__main__")
    ((eager, device),) = _accuracies(capsys.readouterr().out)
    assert eager > 90
    assert abs(device - eager) < 1


def test_the_torchrun_example_gives_every_rank_one_result():
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *rendezvous,
        "examples/distributed.py",
    )
    done = subprocess.run(command, cwd=ROOT, env=os.environ | loopback, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    first, second = _accuracies(done.stdout)
    assert first == second
    assert min(first) > 90


@pytest.mark.parametrize("precision", ["int8", "f32", "bf16"])
def test_a_program_keeps_its_weights_when_the_models_change_and_a_new_shape_sees_them(precision):
    model, ids = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8)).eval(), torch.arange(50)
    compiled = calibrated(model, ids, precision=precision)
    program, before = torch_tpu.export(compiled, ids), compiled(ids)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model[0].weight.copy_(model[0].weight.flip(0))
        model[1].weight.mul_(0.5)
        assert torch.equal(program(ids), before)
        assert_near(compiled(ids.view(5, 10)), model(ids.view(5, 10)), 0.05)
