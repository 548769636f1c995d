"""What the device cannot run goes to the host, and never in silence."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_near, calibrated, on_device, tpu
from torch_tpu import TpuError
from torch_tpu.compiler import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:torch_tpu. running on the host")


@torch.library.custom_op("tpu_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@torch.compiler.disable
def hidden(x):
    return x.sin()


def between_layers(op):
    return Model(lambda m, x: m.last(op(m.first(x))), first=nn.Linear(8, 8), last=nn.Linear(8, 4))


def said(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if "torch_tpu" in str(warning.message)]


HOST_OPS = {
    "cummax is not supported": lambda y: y.cummax(1).values,
    "logcumsumexp is not supported": lambda y: y.logcumsumexp(1),
    "halve is not supported": halve,
    "return_indices": lambda y: y + F.max_pool1d(y, 1, return_indices=True)[1],
    "atan2": lambda y: torch.atan2(y, y.exp()),
    "float64": lambda y: (y.double() * 2).float(),
}


@pytest.mark.parametrize("reason", HOST_OPS)
def test_an_op_runs_on_the_host_between_two_programs(reason):
    model, x = between_layers(HOST_OPS[reason]), torch.randn(16, 8)
    assert_near(tpu(model)(x), model(x), 1e-5)
    compiled = calibrated(model, x)
    assert_near(compiled(x), model(x), 0.05)
    coverage = torch_tpu.explain(compiled, x)
    assert (coverage.precisions["first"], coverage.precisions["last"], len(coverage.programs)) == ("int8", "int8", 2)
    assert any(reason in op.reason for op in coverage.host_ops)
    assert reason in str(coverage)


def test_a_view_that_crosses_a_host_op_keeps_its_calibration():
    def forward(m, x):
        turned = m.left(x).transpose(0, 1)
        return m.right(x).cummax(-1).values @ turned

    model, x = Model(forward, left=nn.Linear(4, 4), right=nn.Linear(4, 4)), torch.randn(5, 4)
    assert_near(calibrated(model, x)(x), model(x), 0.05)


def test_a_tensor_that_two_programs_read_along_different_axes():
    def forward(m, x):
        late = m.conv(x).logcumsumexp(1)
        return F.linear(x, m.linear.weight) + late, m.linear(x + late * 0).logcumsumexp(1) @ x.mT

    model, x = Model(forward, conv=nn.Conv1d(4, 4, 1), linear=nn.Linear(6, 6)), torch.randn(8, 4, 6)
    assert_near(calibrated(model, x)(x), model(x), 0.05)


def test_there_is_one_warning_for_all_host_ops_calls_and_shapes():
    compiled = tpu(between_layers(lambda y: y.logcumsumexp(1).cummax(1).values))
    (message,) = said(lambda: [compiled(torch.randn(batch, 8)) for batch in (2, 2, 3, 4)])
    assert re.search(r"logcumsumexp .*test_host_ops\.py:\d+.* cummax .*test_host_ops\.py:\d+", message)


def test_the_warning_points_at_the_users_call():
    with pytest.warns(UserWarning, match="logcumsumexp") as caught:
        tpu(between_layers(lambda y: y.logcumsumexp(1)))(torch.randn(2, 8))
    assert caught[0].filename == __file__


def test_a_strict_model_refuses_before_it_changes_anything():
    compiled, x = tpu(Model(lambda m, x: x.relu_().logcumsumexp(0)), fallback="error"), -torch.ones(3)
    for _ in range(2):
        with pytest.raises(
            TpuError, match=r'(?s)logcumsumexp is not supported \(test_host_ops\.py:\d+\).*fallback="warn"'
        ):
            compiled(x)
    assert (x == -1).all()
    assert [op.name for op in torch_tpu.explain(compiled, x).host_ops] == ["logcumsumexp"]


def _loop_with_break(y):
    for _ in range(2):
        y = y.sin()
        print(end="")
    return y


EAGER_CODE = {
    "disabled function": hidden,
    "break in a loop": _loop_with_break,
    "mask": lambda y: y + y[y > 0].mean(),
    "nonzero": lambda y: y + torch.nonzero(y > 0).float().mean() * 0,
    "cond": lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
    "as_strided": lambda y: y.as_strided((4, 8), (1, 4)),
}


@pytest.mark.parametrize("name", EAGER_CODE)
def test_code_that_is_no_static_graph_is_right_and_reported(name):
    model, x = between_layers(EAGER_CODE[name]), torch.randn(4, 8)
    compiled = tpu(model)
    assert len(said(lambda: assert_near([compiled(x), compiled(x)], [model(x)] * 2, 1e-5))) == 1
    assert torch_tpu.explain(compiled, x).host_ops
    with pytest.raises(TpuError, match="cannot run on the device"):
        tpu(model, fallback="error")(x)
    with pytest.raises(TpuError, match="one graph"):
        torch_tpu.export(compiled, x)


@pytest.mark.parametrize("end", [lambda y: y, torch.sum, lambda y: y.argmax(1), lambda y: y.sum().item()])
def test_a_model_that_dynamo_never_compiles_is_reported(end):
    model = Model(torch.compiler.disable(lambda m, x: end(m.linear(x))), linear=nn.Linear(4, 4))
    with pytest.raises(TpuError, match="runs in eager"):
        tpu(model, fallback="error")(torch.randn(2, 4))


def test_layers_that_dynamo_skips_before_its_first_graph_are_reported_and_the_next_model_is_whole():
    def make(op):
        return nn.Sequential(nn.Linear(8, 8), between_layers(op)).eval()

    x = torch.randn(2, 8)
    with pytest.raises(TpuError, match="runs in eager"):
        tpu(make(lambda y: print(end="") or y), fallback="error")(x)
    assert len(torch_tpu.explain(tpu(make(torch.relu), fallback="error"), x).programs) == 1


def test_a_stance_that_forces_eager_is_reported():
    compiled, x = tpu(nn.Linear(4, 4).eval()), torch.randn(2, 4)
    compiled(x)
    with torch.compiler.set_stance("force_eager"):
        assert len(said(lambda: compiled(x))) == 1


def test_a_model_that_only_passes_its_input_on_is_not_reported():
    x = torch.randn(3)
    assert tpu(nn.Identity().eval(), fallback="error")(x) is x


@pytest.mark.parametrize("stage", ["simplify", "lower", "quantise", "planned"])
def test_a_fault_in_the_compiler_is_never_turned_into_eager(stage, monkeypatch):
    monkeypatch.setattr(pipeline, stage, lambda *_, **__: 1 / 0)
    compiled = tpu(nn.Linear(4, 4).eval())
    for _ in range(2):
        with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(ZeroDivisionError):
            compiled(torch.randn(2, 4))


def _by_sign(m, x):
    return m.positive(x).sigmoid() if x.sum() > 0 else m.negative(x).tanh()


def _by_flag(m, x, flag):
    y = m.linear(x)
    if flag:
        return m.last(y.sigmoid())
    return m.last((y * 100).sigmoid() * 50)


def test_a_branch_on_values_is_calibrated_on_each_side_or_is_an_error():
    model, x = Model(_by_sign, positive=nn.Linear(4, 4), negative=nn.Linear(4, 4)), torch.rand(8, 4)
    compiled = calibrated(model, x)
    assert_near(compiled(x), model(x), 0.03)
    with pytest.raises(TpuError, match="calibration never reached"):
        compiled(-x)
    with torch_tpu.calibrate(compiled):
        compiled(x), compiled(-x)
    assert_near([compiled(x), compiled(-x)], [model(x), model(-x)], 0.03)


def test_a_branch_does_not_borrow_the_range_of_a_like_op_in_another():
    model, x = Model(_by_flag, linear=nn.Linear(4, 4), last=nn.Linear(4, 4)), torch.randn(8, 4)
    with pytest.raises(TpuError, match="calibration never reached"):
        calibrated(model, x, True)(x, False)


def test_boxes_and_scores_in_one_output_each_keep_their_accuracy():
    def forward(m, x):
        boxes, scores = m.head(m.stem(x).relu()).flatten(2).sigmoid().split([4, 3], 1)
        return torch.cat([boxes * 640, scores], 1).mT

    model, x = Model(forward, stem=nn.Conv2d(3, 8, 3), head=nn.Conv2d(8, 7, 1)), torch.randn(2, 3, 8, 8)
    assert_near(on_device(model, x, precision="auto")(x).split([4, 3], 2), model(x).split([4, 3], 2), 0.01)


def _detect(m, x):
    scores = m.head(m.stem(x).relu())
    return {"best": scores.flatten(1).cummax(1).values}


def test_export_refuses_a_host_op_by_name_and_cuts_before_it(tmp_path):
    model, x = Model(_detect, stem=nn.Conv2d(3, 4, 3), head=nn.Conv2d(4, 2, 1)), torch.randn(1, 3, 6, 6)
    compiled = calibrated(model, x)
    with pytest.raises(TpuError, match=r"(?s)cummax is not supported \(test_host_ops\.py:\d+\).*cut_at"):
        torch_tpu.export(compiled, x)
    torch_tpu.export(compiled, x, cut_at=["relu", "head"]).save(tmp_path / "cut.tpu")
    got = torch_tpu.load(tmp_path / "cut.tpu")(x)
    assert list(got) == ["relu", "head"]
    assert_near(got["head"], model.head(model.stem(x).relu()), 0.03)


def test_export_refuses_a_graph_break_with_its_line():
    compiled = tpu(between_layers(lambda y: print(end="") or y))
    with pytest.raises(TpuError, match=r"graph break: .*test_host_ops\.py:\d+"):
        torch_tpu.export(compiled, torch.randn(2, 8))
