"""Bad options, files and arguments, and input past a limit, get a TpuError with the cause and the remedy."""

import pytest
import torch
from torch import nn

import torch_tpu
from tests.harness import Model, calibrated, small_cnn, tpu
from torch_tpu import Target, TpuError
from torch_tpu.backend import dynamo_graph
from torch_tpu.frontend import tracer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "int8"}, "Unknown option: 'precison'. Did you mean 'precision'"),
        ({"precision": "in8"}, "Did you mean 'int8'"),
        ({"precision": "fp16"}, "Did you mean 'f16'"),
        ({"precision": torch.int8}, "Choose from 'auto'"),
        ({"scheme": "symetric"}, "Did you mean 'symmetric'"),
        ({"fallback": False}, "Choose from 'warn', 'error'"),
        ({"engine": "devise"}, "Did you mean 'device'"),
        ({"target": "egde"}, "Did you mean 'edge'"),
        ({"target": 7}, "no target"),
        ({"target": "missing.toml"}, "missing.toml"),
        ({"overrides": ["head"]}, "Pass a dict"),
        ({"overrides": {"head": "half"}}, "Unknown precision for 'head'"),
        ({"overrides": {1: "f32"}}, "Pass a dict"),
        ({"calibration": 3}, "Pass a CalibrationTable"),
        ({"calibration": "missing.json"}, "missing.json"),
        ({"equalise": "yes"}, "True or False"),
        ({"dump_dir": True}, "folder's path"),
        ({7: "x"}, "Unknown option: 7"),
        (["precision"], "Pass a dict"),
    ],
)
def test_a_bad_option_is_an_error_at_once(options, message):
    with pytest.raises(TpuError, match=message):
        torch.compile(nn.ReLU(), backend="tpu", options=options)


def test_inductors_modes_are_an_error():
    with pytest.raises(TpuError, match="inductor"):
        torch.compile(nn.ReLU(), backend="tpu", mode="max-autotune")


def test_options_are_read_once_and_left_alone():
    options, x = {"precision": "bf16", "overrides": {"head": "f32"}}, torch.randn(1, 3, 4, 4)
    compiled = torch.compile(small_cnn(), backend="tpu", options=options)
    assert options == {"precision": "bf16", "overrides": {"head": "f32"}}
    options["overrides"]["head"] = options["precision"] = "f16"
    assert set(torch_tpu.explain(compiled, x).precisions.values()) == {"bf16", "f32"}


@pytest.mark.parametrize("tool", [torch_tpu.calibrate, torch_tpu.explain, torch_tpu.compare, torch_tpu.export])
@pytest.mark.parametrize("given", [nn.ReLU, lambda: torch.compile(nn.ReLU(), backend="eager"), lambda: None, str])
def test_tools_need_what_torch_compile_returned(tool, given):
    with pytest.raises(TpuError, match=r"torch\.compile\(model, backend='tpu'\)"):
        tool(given())


def test_an_unknown_method_is_an_error():
    with pytest.raises(TpuError, match="Did you mean 'minmax'"):
        torch_tpu.calibrate(tpu(nn.ReLU()), method="min-max")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("files"), torch.randn(2, 3, 6, 6)
    with torch_tpu.calibrate(compiled := tpu(small_cnn())) as table:
        compiled(x)
    table.save(folder / "table")
    torch_tpu.export(compiled, x).save(folder / "program")
    return folder


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]])
@pytest.mark.parametrize("kind", ["table", "program"])
def test_a_damaged_file_is_named(kind, damage, files, tmp_path):
    (tmp_path / "damaged").write_bytes(damage((files / kind).read_bytes()))
    with pytest.raises(TpuError, match="damaged"):
        torch_tpu.load(tmp_path / "damaged") if kind == "program" else tpu(nn.ReLU(), calibration=tmp_path / "damaged")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.zeros(1, 3, 6, 6),), r"shape \[1, 3, 6, 6\].*compiled for \[2, 3, 6, 6\]"),
        ((torch.zeros(2, 3, 6, 6, dtype=torch.int64),), "is int64, but the program takes float32"),
        ((), "."),
        (("x",), "."),
    ],
)
def test_a_loaded_program_refuses_other_inputs(inputs, message, files):
    with pytest.raises(TpuError, match=message):
        torch_tpu.load(files / "program")(*inputs)


def test_a_target_too_small_for_a_layer_names_the_layer_and_the_size():
    x = torch.randn(1, 3, 6, 6)
    with pytest.raises(TpuError, match=r"^(stem\.0|block\.0|head) .*needs \d+ bytes"):
        calibrated(small_cnn(), x, target=Target.preset("tiny").with_local_memory(32))(x)


@pytest.mark.parametrize(
    "make", [lambda: torch.randn(2, 4, device="meta"), lambda: torch.randn(2, 4).to_sparse()], ids=["meta", "sparse"]
)
def test_a_tensor_without_dense_values_is_refused(make):
    with pytest.raises(TpuError, match="cannot run on the device"):
        tpu(Model(lambda m, x: x * 2), fallback="error")(make())


def test_a_weight_that_is_not_finite_is_named():
    model, x = small_cnn(), torch.randn(2, 3, 6, 6)
    compiled = calibrated(model, x)
    model.head.weight.data[0, 0] = torch.inf
    with pytest.raises(TpuError, match=r"^head .*not finite"), pytest.warns(UserWarning, match="weights have changed"):
        compiled(x)


# Nothing here could be allocated, so passing shows that the refusal comes before any work.
@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.ReLU(), (2**20, 2**20), "An input has 1,099,511,627,776 elements"),
        (nn.Sequential(nn.Upsample(scale_factor=2**20)), (1, 1, 2, 2), "^0 has 4,398,046,511,104 elements"),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_tensor_past_the_limit_is_refused(model, shape, message, dynamic):
    with pytest.raises(TpuError, match=f"{message}, and the limit is 2,147,483,647"):
        torch.compile(model.eval(), backend="tpu", dynamic=dynamic)(torch.zeros(()).expand(shape))


def test_a_tensor_past_the_limit_is_refused_after_smaller_ones_of_other_sizes():
    compiled = tpu(Model(lambda m, x: x[:, None] * x))
    for size in (2, 3):
        compiled(torch.randn(size))
    with pytest.raises(TpuError, match="1,099,511,627,776 elements"):
        compiled(torch.zeros(2**20))


@pytest.mark.parametrize(
    ("module", "model"), [(dynamo_graph, nn.Sequential(*[nn.Tanh()] * 30)), (tracer, Model(lambda m, x: x.unbind()))]
)
def test_a_graph_past_the_limit_is_refused(module, model, monkeypatch):
    monkeypatch.setattr(module, "MAX_OPS", 20)
    with pytest.raises(TpuError, match=r"ops.*limit.*Compile it in parts"):
        tpu(model.eval())(torch.randn(50))


def test_a_model_with_too_many_modules_is_refused_before_it_is_traced():
    model = nn.Tanh()
    for _ in range(40):
        model = nn.Sequential(model, model)
    with pytest.raises(TpuError, match="over 100,000 modules"):
        tpu(model)


def test_a_tensor_with_too_many_axes_is_refused_by_the_device():
    with pytest.raises(TpuError, match="9 axes"):
        tpu(nn.Tanh().eval(), fallback="error")(torch.randn([1] * 9))
