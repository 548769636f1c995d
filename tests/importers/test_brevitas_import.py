"""A converted Brevitas model gives Brevitas's outputs, traces as one graph, and refuses what it cannot freeze."""

import copy
import subprocess
import sys

import brevitas.nn as qnn
import pytest
import torch
from brevitas import quant
from brevitas.core.quant import TernaryQuant
from brevitas.core.scaling import ConstScaling
from brevitas.quant.float_quant_ocp import Fp8e4m3OCPWeightPerTensorFloat
from brevitas.quant.mx_quant_ocp import MXInt8Weight
from brevitas.quant_tensor import IntQuantTensor
from brevitas_examples.common.generative.quantizers import Int8DynamicActPerTensorFloat
from torch import nn

from tests.importers.brevitas_models import IMAGE, MODELS, build, chain, conv, entry, settle, values
from torch_tpu.importers.brevitas import from_brevitas, is_brevitas, restore_outputs, suits
from torch_tpu.ir.errors import TpuError

pytestmark = pytest.mark.filterwarnings("ignore:Computing zero point")


def traced(module, graphs):
    torch._dynamo.reset()
    return torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)


@pytest.mark.parametrize("name", MODELS)
def test_copy_is_identical_to_brevitas(name):
    model, shape = build(name)
    converted = from_brevitas(model, torch.randn(2, *shape))
    x = 1.5 * torch.randn(33, *shape)
    torch.testing.assert_close(values(converted(x)), values(model(x)), rtol=0, atol=0)
    assert not is_brevitas(converted)


def test_any_batch_size_and_repeated_conversion_reuse_the_graph():
    model, shape = build("adaptive_pool")
    graphs = []
    call = traced(lambda module, x: module(x), graphs)
    for batch in range(2, 7):
        model[3].weight.data.mul_(1.1)
        x = torch.randn(batch, *shape)
        assert torch.equal(call(from_brevitas(model, x), x), model(x))
    assert len(graphs) <= 2


def test_model_is_untouched_and_trains_on():
    model, shape = build("conv_8_bits")
    x = torch.randn(4, *shape)
    model.train()(x).sum().backward()
    twin, original, random_state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    converted = from_brevitas(model, x)
    assert model.training and not converted.training
    assert torch.equal(x, original) and torch.equal(random_state, torch.get_rng_state())
    assert [name for name, _ in converted.named_children()] == [name for name, _ in model.named_children()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(x), twin(x)) and model(x).requires_grad


def test_outputs_get_their_fields_back():
    model, shape = build("rounding_pool")
    x = torch.randn(2, *shape)
    converted = from_brevitas(model, x)
    found, expected = restore_outputs(converted, converted(x)), model(x)
    assert torch.equal(found.value, expected.value) and torch.equal(found.scale, expected.scale)
    assert torch.equal(found.int(), expected.int())


def test_size_that_changes_a_scale_is_refused():
    model, shape = build("adaptive_pool")
    converted, larger = from_brevitas(model, torch.randn(2, *shape)), torch.randn(2, 4, 9, 9)
    assert suits(converted, torch.randn(5, *shape)) and not suits(converted, larger)
    with pytest.raises(TpuError, match=r"1\.trunc_quant.*another size"):
        converted(larger)
    assert suits(from_brevitas(build("conv_8_bits")[0], torch.randn(2, *shape)), larger)


def test_negative_scales_are_mirrored():
    model, shape = build("per_channel")
    scaling = model[1].weight_quant.tensor_quant.scaling_impl
    scaling.register_forward_hook(lambda _, args, scale: scale * torch.tensor([1, -1, 1, -1]).view(4, 1, 1, 1))
    x = torch.randn(4, *shape)
    converted = from_brevitas(model, x)
    assert (converted[1].weight_quant.scale() > 0).all()
    assert torch.equal(converted(x), model(x))


def test_stock_quant_cat_converts():
    model, shape = build("cat")
    x = torch.randn(3, *shape)
    expected = model(x)
    model.join.__class__ = qnn.QuantCat
    assert torch.equal(from_brevitas(model, x)(x), expected)


def test_copy_survives_deepcopy():
    model, shape = build("reads_fields")
    x = torch.randn(3, *shape)
    converted = from_brevitas(model, x)
    twin = copy.deepcopy(converted)
    converted.conv.weight.zero_()
    torch.testing.assert_close(values(twin(x)), values(model(x)), rtol=0, atol=0)


class PoolsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.pool = entry(), entry(), qnn.TruncAvgPool2d(2)

    def forward(self, x):
        return self.pool(self.first(x)).value + self.pool(self.second(3 * x)).value


class AsksForTheExactClass(nn.Module):
    def forward(self, x):
        return x.value * (2 if isinstance(x, IntQuantTensor) else 1)


class TakesTheTupleApart(nn.Module):
    def forward(self, x):
        return x[0]


class ScalesByItsInput(nn.Module):
    def forward(self, x, threshold):
        return x.abs().max() / threshold


class Halves(nn.Module):
    def forward(self, x, min_val, max_val):
        return x // 2


def undeclared_dynamic():
    model = chain()
    model[0].act_quant.fused_activation_quant_proxy.tensor_quant.scaling_impl = ScalesByItsInput()
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: chain(conv(weight_quant=Fp8e4m3OCPWeightPerTensorFloat)), r"1\.weight_quant \(Fp8e4m3OCP.*float form"),
        (lambda: chain(conv(weight_quant=MXInt8Weight, weight_group_size=2)), r"MXInt8Weight.*groupwise"),
        (lambda: chain(act_quant=Int8DynamicActPerTensorFloat), r"0\.act_quant \(Int8Dynamic.*dynamic"),
        (undeclared_dynamic, "scale changes"),
        (lambda: chain(float_to_int_impl_type="stochastic_round"), "stochastic"),
        (lambda: chain(float_to_int_impl_type="ceil"), "CeilSte"),
        (lambda: chain(bit_width=24), "24.0 bits"),
        (lambda: chain(quant_delay_steps=100), "not quantising yet"),
        (lambda: chain(act_quant=quant.ShiftedUint8ActPerTensorFloat, quantize_zero_point=False), "fractional"),
        (lambda: chain(tensor_quant=TernaryQuant(ConstScaling(1.0), 0.2)), "ternary threshold"),
        (lambda: chain(tensor_clamp_impl=Halves()), "not those of rounding"),
        (lambda: nn.Sequential(nn.Flatten(2), qnn.QuantLSTM(36, 2)), "recurrent"),
        (PoolsTwice, r"pool\.trunc_quant.*scale changes"),
        (lambda: chain(AsksForTheExactClass()), "no longer gives"),
        (lambda: chain(TakesTheTupleApart()), "uses a QuantTensor in a way"),
    ],
)
def test_refusals_name_the_quantiser(make, message):
    torch.manual_seed(0)
    model = settle(make(), IMAGE)
    with pytest.raises(TpuError, match=message):
        from_brevitas(model, torch.randn(2, *IMAGE))


def test_branch_that_the_example_missed_is_an_error():
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = qnn.QuantIdentity(), qnn.QuantIdentity()

        def forward(self, x, both=True):
            return self.second(self.first(x)) if both else self.first(x)

    x = torch.randn(2, *IMAGE)
    converted = from_brevitas(settle(Optional(), IMAGE), x, both=False)
    with pytest.raises(TpuError, match=r"second\.act_quant.*did not run"):
        converted(x)


def test_wrong_arguments():
    with pytest.raises(TpuError, match="no Brevitas quantiser"):
        from_brevitas(nn.ReLU(), torch.zeros(1))
    with pytest.raises(TpuError, match="example input"):
        from_brevitas(chain())
    with pytest.raises(TpuError, match="cannot be a model's input"):
        from_brevitas(chain(), entry()(torch.randn(3)))


def test_missing_extras_say_how_to_install():
    script = """
import sys, torch
from torch_tpu.frontend import brevitas_import, onnx_import
from torch_tpu.ir.errors import TpuError
assert not brevitas_import.is_brevitas(torch.nn.ReLU()) and not {"brevitas", "onnx"} & set(sys.modules)
sys.modules["brevitas"] = sys.modules["onnx"] = None
for call in (lambda: brevitas_import.from_brevitas(torch.nn.ReLU(), 1), lambda: onnx_import.from_onnx("a.onnx")):
    try:
        call()
    except TpuError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert 'pip install ".[brevitas]"' in printed and 'pip install ".[onnx]"' in printed
