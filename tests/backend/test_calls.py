"""Whatever can be passed to a model or returned from it can be passed to the compiled one and returned from it."""

import collections
import dataclasses
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, assert_near, calibrated, on_device, small_cnn, tpu
from torch_tpu import TpuError
from torch_tpu.backend import shape_cache
from torch_tpu.backend.session import session_of

pytestmark = pytest.mark.filterwarnings("error:torch_tpu")
both = pytest.mark.parametrize("precision", ["f32", "int8"])
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Detection:
    boxes: torch.Tensor
    count: int


def precisions(compiled, *args, **kwargs):
    return set(torch_tpu.explain(compiled, *args, **kwargs).precisions.values())


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def test_a_model_runs_in_float_then_in_int8_once_calibrated():
    model, x = small_cnn(), torch.randn(4, 3, 8, 8)
    compiled = torch.compile(model, backend="tpu")
    assert_near(compiled(x), model(x), 1e-5)
    assert precisions(compiled, x) == {"f32"}
    with torch_tpu.calibrate(compiled):
        assert_near(compiled(x), model(x), 1e-5)
    assert_near(compiled(x), model(x), 0.03)
    assert precisions(compiled, x) == {"int8"}


def test_keyword_and_nested_arguments_and_results():
    def forward(m, batch, *, gain=1.0, extra=None, label="none"):
        y = m.linear(batch["parts"][0] + batch["parts"][1]) * gain
        y = y if extra is None else y + extra
        return {"pair": Pair(y.amin(1), y.amax(1)), "found": Detection(y, len(y)), "rest": [None, label, (y > 0,)]}

    model = Model(forward, linear=nn.Linear(4, 4))
    batch, extra = {"parts": [torch.randn(3, 4), torch.randn(3, 4)]}, torch.randn(4)
    compiled = tpu(model, fallback="error")
    for kwargs in ({}, {"gain": 2.0}, {"gain": -3.0, "extra": extra, "label": "x"}, {"extra": extra, "gain": 2.0}):
        got, want = compiled(batch, **kwargs), model(batch, **kwargs)
        assert (type(got["pair"]), got["found"].count, got["rest"][:2]) == (Pair, 3, want["rest"][:2])
        assert_near(*([y["pair"], y["found"].boxes, y["rest"][2]] for y in (got, want)), 1e-5)


def test_calibration_holds_however_the_arguments_are_passed():
    model = Model(lambda m, a, b: m.left(a) + m.right(b), left=nn.Linear(4, 4), right=nn.Linear(4, 4))
    a, b = torch.randn(8, 4) * 50, torch.randn(8, 4)
    compiled = calibrated(model, a, b)
    assert torch.equal(compiled(b=b, a=a), compiled(a, b))


def test_one_tensor_may_be_passed_for_two_arguments_after_calibration():
    model = Model(lambda m, a, b: m.left(a) + m.right(b), left=nn.Linear(4, 4), right=nn.Linear(4, 4))
    a, b = torch.randn(64, 4), torch.randn(64, 4)
    assert_near(calibrated(model, a, b)(b / 2, b / 2), model(b / 2, b / 2), 0.05)
    half = a / 2
    assert_near(calibrated(model, a, b)(half, half), model(half, half), 0.05)
    assert_near(calibrated(model, a, a)(half, b / 2), model(half, b / 2), 0.05)


def test_numbers_that_change_between_calls_are_followed():
    model, x = Model(lambda m, x, n, gain: m.linear(x)[:n] * gain + n, linear=nn.Linear(4, 4)), torch.randn(6, 4)
    compiled = tpu(model, fallback="error")
    for n, gain in ((1, 0.5), (2, 0.25), (3, 0.25), (5, 7.0), (2, 0.5)):
        assert_near(compiled(x, n, gain), model(x, n, gain), 1e-5)


def test_an_attribute_that_changes_between_calls_is_followed():
    model, x = Model(lambda m, x: x * m.gain + m.offset), torch.randn(2, 4)
    compiled = tpu(model, fallback="error")
    for model.gain, model.offset in ((2.0, torch.ones(4)), (3.0, torch.zeros(4)), (3.0, torch.randn(4))):
        assert_near(compiled(x), model(x), 1e-5)


def test_one_calibration_serves_a_short_batch_and_any_number_of_sizes(monkeypatch):
    monkeypatch.setattr(shape_cache, "MAX_VARIANTS", 4)
    model = small_cnn()
    compiled = calibrated(model, torch.randn(256, 3, 3, 3), fallback="error")
    for batch, size in (*((3, size) for size in range(4, 16)), (1, 8), (8, 12), (3, 4)):
        x = torch.randn(batch, 3, size, size + 1)
        assert_near(compiled(x), model(x), 0.05)
        assert not torch.allclose(compiled(x), model(x), atol=1e-5)
    assert max(len(place.variants) for place in session_of(compiled).sites.values()) <= 4


def test_a_sample_gives_the_same_integers_in_any_batch():
    x = torch.randn(5, 3, 8, 8)
    compiled = calibrated(small_cnn(), x)
    assert torch.equal(compiled(x), torch.cat([compiled(x[:1]), compiled(x[1:4]), compiled(x[4:])]))


@pytest.mark.parametrize("settings", [{"dynamic": True}, {"dynamic": False}, {"fullgraph": True}])
def test_the_other_arguments_of_torch_compile(settings):
    model = mlp()
    compiled = torch.compile(model, backend="tpu", **settings)
    with torch_tpu.calibrate(compiled):
        compiled(torch.randn(64, 8))
    for batch in (2, 3):
        assert_near(compiled(x := torch.randn(batch, 8) / 2), model(x), 0.05)
    assert precisions(compiled, x) == {"int8"}


class Pipeline:
    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.model(x)

    def predict(self, x):
        return self.model(x)


def _in_place(model):
    model.compile(backend="tpu")
    return model


def _forward_only(model):
    model.forward = torch.compile(model.forward, backend="tpu")
    return model


def _decorated(model):
    @torch.compile(backend="tpu")
    @torch.no_grad()
    def predict(x):
        return model(x)

    return predict


SPELLINGS = {
    "closure": lambda model: tpu(lambda x: model(x)),
    "decorator": _decorated,
    "partial": lambda model: tpu(functools.partial(lambda m, x: m(x), model)),
    "callable object": lambda model: tpu(Pipeline(model)),
    "method": lambda model: tpu(Pipeline(model).predict),
    "module.compile": _in_place,
    "forward": _forward_only,
    "compiled twice": lambda model: tpu(tpu(model)),
    "exported": lambda model: tpu(torch.export.export(model, (torch.randn(16, 8),)).module()),
    "exported and decomposed": lambda model: tpu(
        torch.export.export(model, (torch.randn(16, 8),)).run_decompositions().module()
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_compile_calibrates_and_runs_in_int8(spelling):
    model, x = mlp(), torch.randn(16, 8)
    expected = model(x)
    compiled = SPELLINGS[spelling](model)
    assert_near(compiled(x), expected, 1e-5)
    with torch_tpu.calibrate(compiled):
        compiled(x)
    assert_near(compiled(x), expected, 0.03)
    assert precisions(compiled, x) == {"int8"}
    assert not torch.allclose(compiled(x), expected, atol=1e-5)
    assert torch.equal(torch_tpu.export(compiled, x)(x), compiled(x))


def test_an_exported_cnn_keeps_its_layer_names_and_takes_any_batch():
    model, x = small_cnn(), torch.randn(4, 3, 8, 8)
    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(nn.Sequential(model), (x,), dynamic_shapes=sizes).module()
    compiled = calibrated(exported, x, fallback="error", overrides={"0.head": "f32"})
    assert_near(compiled(x[:3]), model(x[:3]), 0.03)
    assert torch_tpu.explain(compiled, x).precisions["0.head"] == "f32"


def test_a_function_of_tensors_alone():
    def attend(q, k):
        return torch.softmax(q @ k.mT, -1) @ k

    inputs = torch.randn(2, 5, 4), torch.randn(2, 5, 4)
    assert_near(on_device(attend, *inputs)(*inputs), attend(*inputs), 0.05)


def test_a_function_may_be_passed_different_models():
    models, x = [mlp(), mlp()], torch.randn(4, 8)
    compiled = tpu(lambda model, x: model(x), fallback="error")
    for model in models * 2:
        assert_near(compiled(model, x), model(x), 1e-5)


def test_a_function_may_be_passed_its_weights():
    compiled, x = tpu(F.conv2d), torch.randn(1, 2, 5, 5)
    with warnings.catch_warnings(action="ignore"):
        for weight in (torch.randn(3, 2, 3, 3), torch.randn(3, 2, 3, 3), nn.Parameter(torch.randn(3, 2, 3, 3))):
            assert_near(compiled(x, weight), F.conv2d(x, weight), 1e-5)


def _with_breaks(m, x):
    x = m.first(x).relu()
    print(end="")
    x = m.shared(x) * 30
    torch._dynamo.graph_break()
    return m.shared(x)


def test_graph_breaks_and_a_layer_used_on_both_sides_of_one():
    model, x = Model(_with_breaks, first=nn.Linear(8, 8), shared=nn.Linear(8, 8)), torch.randn(32, 8)
    compiled = on_device(model, x)
    assert_near(compiled(x), model(x), 0.03)
    coverage = torch_tpu.explain(compiled, x)
    assert (len(coverage.programs), len(coverage.graph_breaks), coverage.host_ops) == (3, 2, [])


class Breaking(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.before, self.after, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), gain

    def forward(self, x):
        x = self.before(x)
        torch._dynamo.graph_break()
        return self.after(x) * self.gain


def test_blocks_that_share_their_graphs_keep_their_own_weights_and_ranges():
    model, x = nn.Sequential(Breaking(20), Breaking(20), Breaking(20)).eval(), torch.randn(32, 8)
    compiled = on_device(model, x, overrides={"1.after": "f32"})
    assert_near(compiled(x), model(x), 0.05)
    found = torch_tpu.explain(compiled, x).precisions
    assert found == {f"{n}.{name}": "int8" for n in range(3) for name in ("before", "after")} | {"1.after": "f32"}


def test_hooks_run_on_every_call():
    model, x, seen = mlp(), torch.randn(4, 8), []
    model[1].register_forward_hook(lambda _, __, y: seen.append(y))
    model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    compiled = tpu(model, fallback="error")
    results = [run(x) for run in (compiled, compiled, model)]
    assert_near([results[:2], seen[:2]], [results[2:] * 2, seen[2:] * 2], 1e-5)


def test_a_hook_that_is_added_after_the_first_call_runs():
    model, x = mlp(), torch.randn(4, 8)
    compiled = tpu(model)
    compiled(x)
    handle = model[0].register_forward_hook(lambda _, __, y: -y)
    assert_near(compiled(x), model(x), 1e-5)
    handle.remove()
    assert_near(compiled(x), model(x), 1e-5)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_eagers_dtypes(dtype, precision):
    model, x = small_cnn(), torch.randn(2, 3, 8, 8)
    compiled = on_device(model, x, precision=precision)
    with torch.autocast("cpu", dtype):
        assert_near(compiled(x), model(x), 0.05)
    assert_near(compiled(x), model(x), 0.05)


def test_calibrating_under_autocast_serves_calls_without_it():
    model, x = small_cnn(), torch.randn(2, 3, 8, 8)
    with torch.autocast("cpu"):
        compiled = on_device(model, x)
    assert_near(compiled(x), model(x), 0.05)


def test_autocast_inside_the_model():
    def forward(m, x):
        with torch.autocast("cpu"):
            y = m.layers(x)
        return y, m.layers(x)

    model, x = Model(forward, layers=mlp()), torch.randn(4, 8)
    assert_near(tpu(model, fallback="error")(x), model(x), 0.03)
    assert not torch.is_autocast_enabled("cpu")


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_keeps_its_dtype(dtype, precision):
    model, x = small_cnn().to(dtype), torch.randn(2, 3, 8, 8, dtype=dtype)
    assert_near(on_device(model, x, precision=precision)(x), model(x), 0.05)
    assert {weight.dtype for weight in model.parameters()} == {dtype}


def test_a_double_model_runs_on_the_host_and_says_so():
    model, x = mlp().double(), torch.randn(4, 8, dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        assert torch.equal(tpu(model)(x), model(x))


@both
def test_integer_and_boolean_inputs_stay_exact(precision):
    def forward(m, pixels, ids, keep):
        return m.conv(pixels.float() / 255), torch.where(keep, ids + 1, ids), ~keep

    inputs = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8), torch.randint(2**28, (9,)), torch.rand(9) > 0.5
    model = Model(forward, conv=nn.Conv2d(3, 2, 1))
    got, want = on_device(model, *inputs, precision=precision)(*inputs), model(*inputs)
    assert_near(got[0], want[0], 0.02)
    assert_near(got[1:], want[1:], 0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y, n: y + n,
        lambda y, n: y * (n / 4).tanh(),
        lambda y, n: torch.cat([y, n]),
        lambda y, n: torch.maximum(y, n) + n.sum(0, dtype=torch.float32) / 8,
        lambda y, n: torch.where(n > 2, y, n).sigmoid(),
    ],
)
def test_integers_in_float_arithmetic_are_calibrated_like_any_other_tensor(mix):
    model = Model(lambda m, x, n: m.last(mix(m.first(x), n)), first=nn.Linear(4, 4), last=nn.Linear(4, 4))
    inputs = torch.randn(8, 4), torch.randint(-2, 6, (8, 4))
    assert_near(on_device(model, *inputs)(*inputs), model(*inputs), 0.03)


def test_an_integer_too_large_for_the_device_is_an_error():
    with pytest.raises(TpuError, match="input_0"):
        tpu(Model(lambda m, ids: ids + 1))(torch.tensor([1, 2**40]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_grad_mode_gives_the_same_integers(mode):
    x = torch.randn(4, 8)
    compiled = calibrated(mlp(), x)
    expected = compiled(x)
    with mode():
        assert torch.equal(compiled(x.clone()), expected)
        with torch_tpu.calibrate(compiled, method="minmax"):
            compiled(x.clone())
    assert torch.equal(compiled(x), expected)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = mlp(), torch.randn(4, 8)
        assert_near(calibrated(model, x)(x), model(x), 0.03)


def test_a_lazy_module():
    model, x = nn.Sequential(nn.LazyLinear(4), nn.ReLU()).eval(), torch.randn(3, 5)
    assert_near(tpu(model)(x), model(x), 1e-5)


def test_results_have_eagers_strides():
    model = Model(lambda m, x: (y := m.conv(x), y.permute(0, 2, 3, 1) * 2, y.mean(1).mT), conv=nn.Conv2d(3, 4, 1))
    compiled = tpu(model)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(2, 3, 5, 6).contiguous(memory_format=layout)
        assert [y.stride() for y in compiled(x)] == [y.stride() for y in model(x)]


def test_a_view_after_a_graph_break_sees_the_layout_that_eager_gives():
    def forward(m, x):
        y = m.conv(x)
        torch._dynamo.graph_break()
        return y.permute(0, 2, 3, 1).view(-1, 4).relu()

    model = Model(forward, conv=nn.Conv2d(3, 4, 1))
    x = torch.randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    assert_near(tpu(model)(x), model(x), 1e-5)


def test_the_models_own_errors_come_through():
    model, x = mlp(), torch.randn(4, 8)
    compiled = tpu(model)
    with pytest.raises(RuntimeError, match=r"same reduction dim|cannot be multiplied"):
        compiled(torch.randn(4, 9))
    assert_near(compiled(x), model(x), 1e-5)


def test_an_index_outside_an_embedding_is_an_error_on_any_call():
    compiled = tpu(nn.Embedding(5, 3).eval())
    with pytest.raises((IndexError, TpuError)):
        compiled(torch.tensor([5]))
    compiled(torch.tensor([4]))
    for wrong in (5, -1):
        with pytest.raises(TpuError, match="index"):
            compiled(torch.tensor([wrong]))


def test_nan_passes_through_float_and_is_an_error_in_integers():
    model, x = mlp(), torch.randn(4, 8)
    flawed = x.index_fill(0, torch.tensor(1), torch.nan)
    assert_near(tpu(model)(flawed), model(flawed), 1e-5)
    with pytest.raises(TpuError, match="NaN"):
        calibrated(model, x)(flawed)


def test_one_compiled_model_may_call_another():
    inner, x = mlp(), torch.randn(16, 8)
    compiled_inner = calibrated(inner, x)
    outer = Model(lambda m, x: m.inner(x).relu(), inner=compiled_inner)
    assert_near(tpu(outer)(x), inner(x).relu(), 1e-5)
    assert precisions(compiled_inner, x) == {"int8"}


def test_other_backends_and_the_global_config_are_left_alone():
    config, model, x = torch._dynamo.config, mlp(), torch.randn(4, 8)
    before = config.get_config_copy()
    for width in range(1, 11):
        tpu(nn.Sequential(*[nn.Tanh()] * width).eval(), fallback="error")(x)
    graphs = []
    other = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert torch.equal(other(x), model(x))
    assert len(graphs) == 1
    assert config.get_config_copy() == before
    assert torch.backends.mha.get_fastpath_enabled()
    assert not hasattr(torch, "tpu")
