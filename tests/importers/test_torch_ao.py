"""Models from `torch.ao` and calls of `torch.fake_quantize_*` run with their own scales."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

import torch_tpu
from tests.harness import Model, without_dynamo
from tests.importers.on_device import integer_program, on_device, require_within_a_step
from tests.importers.pytorch_models import Residual, Stubbed, converted, prepared_for_qat, trained
from torch_tpu import TpuError
from torch_tpu.importers.copies import plain_copy

pytestmark = pytest.mark.filterwarnings("error:torch_tpu", "ignore::DeprecationWarning", "ignore:.*reduce_range")


@pytest.fixture
def x():
    return torch.randn(16, 3, 8, 8)


def test_a_model_from_prepare_qat_keeps_its_scales_and_follows_training(x):
    model = prepared_for_qat(x)
    compiled = on_device(model)
    require_within_a_step(compiled(x), model(x))
    program = integer_program(compiled, x)
    scales = {float(m.scale) for m in model.modules() if isinstance(m, ao.FakeQuantize) and m.scale.numel() == 1}
    assert scales <= {x.type.scale for op in program.ops for x in (*op.inputs, op.output)}
    before = compiled(x)
    trained(model.train().apply(ao.enable_observer), x * 2).eval().apply(ao.disable_observer)
    assert not torch.equal(compiled(x), before)
    require_within_a_step(compiled(x), model(x))


def test_compiling_leaves_live_observers_alone(x):
    model = prepared_for_qat(x, "qnnpack", version=0)
    expected = model(x * 3)
    state = {name: value.clone() for name, value in model.apply(ao.enable_observer).state_dict().items()}
    assert torch.equal(plain_copy(model)(x * 3), expected)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_a_quantiser_that_has_seen_no_data_is_refused(x):
    model = Stubbed().train()
    model.qconfig = ao.get_default_qat_qconfig()
    with pytest.raises(TpuError, match=r"quant\.activation_post_process: this quantiser has seen no data"):
        on_device(ao.prepare_qat(model).eval())(x)


def test_a_converted_model_runs_whole_under_its_own_names_and_follows_a_new_scale(x):
    model = ao.convert(prepared_for_qat(x))
    compiled = on_device(model)
    require_within_a_step(compiled(x), model(x), share=0.1)
    integer_program(compiled, x)
    assert torch_tpu.explain(compiled, x).precisions.items() >= {("stem.0", "int8"), ("head", "int8")}
    model.head.scale *= 4
    require_within_a_step(compiled(x), model(x), share=0.1)


def test_a_model_from_convert_fx_runs_whole(x):
    prepared = quantize_fx.prepare_fx(Residual().eval(), ao.get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    model = quantize_fx.convert_fx(prepared)
    compiled = on_device(model)
    require_within_a_step(compiled(x), model(x), share=0.1)
    integer_program(compiled, x)


def layer(module):
    return {"function": lambda m, x: m.layer(x), "layer": module}


def joined(function):
    return {"function": lambda m, x: function(m.join, x), "join": FloatFunctional()}


CONVERTED = {
    "conv1d": {"function": lambda m, x: m.layer(x.flatten(2)), "layer": nn.Conv1d(4, 6, 3, 2, 1)},
    "conv3d": {"function": lambda m, x: m.layer(x[:, None]), "layer": nn.Conv3d(1, 2, 3, bias=False)},
    "reflect": layer(nn.Conv2d(4, 4, 3, padding=(1, 2), padding_mode="reflect")),
    "transposed": layer(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)),
    "batch_norm": layer(nn.BatchNorm2d(4)),
    "layer_norm": layer(nn.LayerNorm(6)),
    "group_norm": layer(nn.GroupNorm(2, 4)),
    "instance_norm": layer(nn.InstanceNorm2d(4, affine=True)),
    **{kind.__name__: layer(kind()) for kind in (nn.Hardswish, nn.ELU, nn.LeakyReLU, nn.ReLU6, nn.GELU)},
    **{kind.__name__: layer(kind()) for kind in (nn.Sigmoid, nn.Tanh, nn.Hardsigmoid, nn.Dropout)},
    "average": layer(nn.AvgPool2d(3)),
    "mean": {"function": lambda m, x: x[..., :5].mean(-1)},
    "nearest": layer(nn.Upsample(scale_factor=2)),
    "chunk": {"function": lambda m, x: torch.cat(x.chunk(2, dim=1)[::-1], 1).transpose(1, 2)},
    "mul": joined(lambda join, x: join.mul(x, x)),
    "matmul": joined(lambda join, x: join.matmul(x, x)),
    "cat": joined(lambda join, x: join.cat([x, x.sigmoid()], 1)),
    **{f"add {c}": joined(lambda join, x, c=c: join.add_scalar(x, c)) for c in (0.3, 9.0, -30.0)},
    **{f"mul {c}": joined(lambda join, x, c=c: join.mul_scalar(x, c).sigmoid()) for c in (0.3, -2.0)},
}


@pytest.mark.parametrize("name", CONVERTED)
def test_the_copy_of_a_converted_layer_rounds_as_pytorch_does(name):
    x = torch.randn(4, 4, 6, 6)
    model = converted(nn.Sequential(ao.QuantStub(), Model(**CONVERTED[name])), x)
    expected = model(x)
    steps = (plain_copy(model)(x) - expected.dequantize()) / expected.q_scale()
    assert steps.abs().max() < 1.01 and (steps.abs() > 0.01).float().mean() < 0.03


def test_a_converted_prelu_is_held_to_float_since_pytorchs_kernel_is_far_from_it():
    x, prelu = torch.randn(4, 4, 6, 6), nn.PReLU(4)
    model = converted(nn.Sequential(ao.QuantStub(), prelu), x)
    assert (plain_copy(model)(x) - prelu(x)).abs().max() < model[0].scale / 2 + model[1].scale


def test_a_quantised_embedding_keeps_its_rows():
    model = nn.Sequential(nn.Embedding(20, 8)).eval()
    model.qconfig = ao.float_qparams_weight_only_qconfig
    model, ids = ao.convert(ao.prepare(model)), torch.arange(20).view(2, 10)
    assert (on_device(model)(ids) - model(ids)).abs().max() < model(ids).abs().max() * 2**-14  # a 16-bit table


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.LSTM(4, 4)])
def test_dynamic_quantisation_is_refused(make):
    with pytest.raises(TpuError, match=r"0: dynamic quantisation .* Quantise statically"):
        on_device(ao.quantize_dynamic(nn.Sequential(make()).eval()))(torch.randn(2, 4))


def test_a_function_that_calls_a_quantised_model_is_told_what_to_do(x):
    model = converted(nn.Sequential(ao.QuantStub(), ao.DeQuantStub()), x)
    with pytest.warns(UserWarning) as caught:
        torch.compile(lambda x: model(x) + 1, backend="tpu")(x)
    assert any("`model` is a quantised model inside a compiled function" in str(each.message) for each in caught)


def test_fake_quantize_calls_are_quantisers():
    weight, scales, zeros = torch.randn(6, 20), torch.rand(6) * 0.1 + 0.3, torch.zeros(6, dtype=torch.int32)

    def forward(x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 121, 0, 255)
        y = F.linear(x, torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -8, 7))
        y = torch._fake_quantize_learnable_per_tensor_affine(y, torch.tensor([0.1]), torch.tensor([2.7]), -128, 127)
        return torch.fake_quantize_per_tensor_affine(y.relu(), torch.tensor(0.13), zeros[0], 0, 63)

    x, compiled = torch.randn(50, 20), without_dynamo(forward, fallback="error")
    require_within_a_step(compiled(x), forward(x))
    integer_program(compiled, x)
    assert torch_tpu.explain(compiled, x).precisions["linear"] == "w4a8"


def test_a_scale_from_the_input_is_refused():
    def forward(x):
        return torch.fake_quantize_per_tensor_affine(x, x.abs().amax() / 127, torch.tensor(0).int(), -128, 127)

    with pytest.raises(TpuError, match="dynamic quantisation"):
        without_dynamo(forward)(torch.randn(4))
