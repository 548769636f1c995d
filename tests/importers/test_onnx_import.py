"""Exported and quantised models import as whole torch ops, in one graph, and match ONNX Runtime."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

from tests.importers.onnx_models import SmallNet, calls, export, node, quantise, run_runtime, save, traced
from torch_tpu.importers.onnx import from_onnx
from torch_tpu.ir.errors import TpuError


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(32, 8)
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.gain, self.token = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(1, 1, 8))
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.norm(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))
        batch, length, _ = x.shape
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mask = torch.arange(length) > torch.arange(length)[:, None]
        scores = (q @ k.transpose(2, 3) / 2).masked_fill(mask, -1e4)
        x = F.gelu(self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, -1)))
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return F.normalize(F.gelu(x, approximate="tanh").mean(1)), F.silu(x[:, -1])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm, self.up = nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.Conv2d(8, 12, 1)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        y = F.pixel_shuffle(F.hardswish(self.up(F.mish(self.norm(self.down(x))))), 2)
        y = F.pad(y, (0, x.shape[3] % 4, 0, (4 - x.shape[2] % 4) % 4))
        return F.interpolate(y, x.shape[2:], mode="bilinear") + x, F.interpolate(y, scale_factor=2.0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), nn.GRU(8, 5, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0][:, -1:].squeeze(1)


def ids(batch, length):
    return torch.randint(20, (batch, length))


def image(batch, size):
    return torch.randn(batch, 3, size, size + 1)


def sequence(batch, length):
    return torch.randn(batch, length, 3)


ENCODER_OPS = {"layer_norm", "rms_norm", "gelu", "silu", "normalize", "softmax", "embedding", "linear"}
DECODER_OPS = {"group_norm", "mish", "hardswish", "pixel_shuffle", "interpolate"}


@pytest.mark.parametrize(
    ("make", "example", "dynamic", "options", "whole_ops"),
    [
        (Encoder, ids, (0, 1), {"opset": 11}, ENCODER_OPS),
        (Encoder, ids, (0, 1), {"dynamo": True, "opset": 18}, ENCODER_OPS),
        (Decoder, image, (0, 2, 3), {"opset": 13}, DECODER_OPS),
        (Decoder, image, (0, 2, 3), {"dynamo": True}, DECODER_OPS),
        (Recurrent, sequence, (0, 1), {"opset": 14}, {"lstm", "gru"}),
        (SmallNet, image, (0, 2, 3), {"opset": 17}, {"conv2d", "linear"}),
    ],
)
def test_exported_model_at_any_size(make, example, dynamic, options, whole_ops, tmp_path):
    torch.manual_seed(0)
    path = export(make(), (example(2, 10),), tmp_path / "model.onnx", dynamic=dynamic, **options)
    module = from_onnx(path)
    compiled, graphs = traced(module)
    for batch, size in ((2, 9), (3, 14), (5, 18)):
        x = example(batch, size)
        expected = run_runtime(path, x)
        torch.testing.assert_close(module(x), expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-5)
    assert len(graphs) <= (3 if make is Recurrent else 2)  # torch itself fixes a recurrence's length
    assert whole_ops <= set(calls(graphs[0]))
    assert not {"erf", "sqrt", "tanh", "item", "tolist"} & set(calls(graphs[0]))


def test_names_and_call_forms(tmp_path):
    nodes = [node("Sub", "input.1 class", "d", name="/block.0/<Sub>"), node("Relu", "d", "y")]
    module = from_onnx(save(tmp_path, nodes, {"input.1": ["n", 2], "class": [None, 2]}, ["y", "d", "k"], {"k": [1]}))
    assert (module.input_names, module.output_names) == (("input.1", "class"), ("y", "d", "k"))
    assert (module.input_shapes, module.input_dtypes) == ((("n", 2), (None, 2)), (torch.float32,) * 2)
    assert [layer._tpu_name for layer in module.nodes.children()] == ["/block.0/<Sub>", "y", "k"]
    assert not module.training
    a, b = torch.randn(3, 2), torch.randn(3, 2)
    module(a, b)[2].zero_()  # a constant that is returned is the caller's own
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(twin(**{"class": b, "input.1": a}), ((a - b).relu(), a - b, torch.tensor([1])))
    for args, kwargs, message in [
        ((a,), {}, "takes the inputs"),
        ((a, b), {"class": b}, "takes the inputs"),
        ((a,), {"klass": b}, "Did you mean 'class'"),
        ((a, b.numpy()), {}, "torch tensor"),
        ((a, b.long()), {}, "declares torch.float32"),
        ((a, b[:, :1]), {}, r"declares \[None, 2\]"),
    ]:
        with pytest.raises(TpuError, match=message):
            module(*args, **kwargs)


def test_sizes_are_scaled_in_float32(tmp_path):
    nodes = [node("Shape", "x", "s"), node("Cast", "s", "f", to=1), node("Mul", "f k", "m"), node("Floor", "m", "r")]
    nodes += [node("Cast", "r", "n", to=7), node("Neg", "s", "minus"), node("Div", "minus three", "z")]
    nodes += [node("ConstantOfShape", "n")]
    path = save(tmp_path, nodes, {"x": ["n"]}, ["y", "z"], {"k": 0.7, "three": 3})
    compiled, _ = traced(from_onnx(path))
    for count in (10, 20, 11):
        torch.testing.assert_close(compiled(torch.zeros(count)), run_runtime(path, torch.zeros(count)))


@pytest.mark.parametrize("condition", ["is_one", "always"])
def test_if_on_a_size_or_constant(condition, tmp_path):
    def branch(one):
        return helper.make_graph([one], "branch", [], [onnx.ValueInfoProto(name="z")])

    choice = node(
        "If", condition, then_branch=branch(node("Add", "x k", "z")), else_branch=branch(node("Neg", "x", "z"))
    )
    nodes = [node("Shape", "x", "s"), node("Equal", "s one", "is_one"), choice]
    path = save(tmp_path, nodes, {"x": ["n"]}, constants={"one": [1], "always": True, "k": 2.0})
    compiled, _ = traced(from_onnx(path))
    for x in (torch.randn(1), torch.randn(3)):
        torch.testing.assert_close(compiled(x), run_runtime(path, x))


def spelt_norm(mean_axes, variance_axes, power):
    return [
        node("ReduceMean", "x", "mean", axes=mean_axes),
        node("Sub", "x mean", "centred"),
        node("Pow", f"centred {power}", "square"),
        node("ReduceMean", "square", "variance", axes=variance_axes),
        node("Add", "small variance", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centred deviation", "unit"),
        node("Mul", "unit gain", "scaled"),
        node("Add", "scaled gain"),
    ]


def spelt_gelu(divisor):
    nodes = [node("Div", f"x {divisor}", "d"), node("Erf", "d", "e"), node("Add", "e one", "a")]
    return [*nodes, node("Mul", "x half", "h"), node("Mul", "h a")]


@pytest.mark.parametrize(
    ("nodes", "outputs", "gain_shape", "whole_op", "fires"),
    [
        (spelt_norm([-1], [-1], "two"), ["y"], [4], "layer_norm", True),
        (spelt_norm([1], [1], "two"), ["y"], [4, 1], "layer_norm", True),
        (spelt_norm([1], [1], "two"), ["y"], [4], "layer_norm", True),
        (spelt_norm([-1], [-1], "two"), ["y", "unit", "scaled", "mean"], [2, 1, 4], "layer_norm", True),
        (spelt_norm([1], [-1], "two"), ["y"], [4], "layer_norm", False),
        (spelt_norm([-1], [-1], "four"), ["y"], [4], "layer_norm", False),
        (spelt_gelu("root"), ["y", "e"], [], "gelu", True),
        (spelt_gelu("near_root"), ["y"], [], "gelu", False),
        ([node("MatMul", "x w", "m"), node("Add", "gain m")], ["y"], [4, 1], "linear", True),
        ([node("MatMul", "x w", "m"), node("Add", "gain m")], ["y", "m"], [1, 1, 1, 4], "linear", True),
    ],
)
def test_fusion_keeps_the_numbers(nodes, outputs, gain_shape, whole_op, fires, tmp_path):
    torch.manual_seed(0)
    constants = {"one": 1.0, "two": 2.0, "four": 4.0, "half": 0.5, "small": 0.1, "root": 2**0.5, "near_root": 1.414}
    constants |= {"gain": torch.randn(gain_shape), "w": torch.randn(4, 4)}
    path, x = save(tmp_path, nodes, {"x": [2, 4, 4]}, outputs, constants, opset=13), torch.randn(2, 4, 4)
    compiled, graphs = traced(from_onnx(path))
    torch.testing.assert_close(compiled(x), run_runtime(path, x))
    assert (whole_op in calls(graphs[0])) == fires


def spelt_attention(axis=-1):
    nodes = [node("Mul", "x first", "q"), node("Transpose", "x", "t", perm=[0, 2, 1]), node("Mul", "half t", "k")]
    nodes += [node("MatMul", "q k", "s"), node("Add", "mask s", "m"), node("Softmax", "m", "p", axis=axis)]
    return [*nodes, node("IsNaN", "p", "n"), node("Where", "n fill p", "w"), node("MatMul", "w x")]


@pytest.mark.parametrize(
    ("axis", "changes", "fires"),
    [
        (-1, {}, True),
        (-1, {"first": [[[0.3]]]}, False),
        (-1, {"first": [0.1, 0.2, 0.3, 0.4]}, False),
        (-1, {"fill": 0.25}, False),
        (-1, {"mask": np.zeros((3, 1, 4, 4))}, False),
        (1, {}, False),
    ],
)
def test_attention_is_recovered_only_where_it_is_the_same(axis, changes, fires, tmp_path):
    mask = np.triu(np.full((4, 4), -np.inf))  # the first row has no entry left
    constants = {"first": [0.7], "half": 0.5, "fill": 0.0, "mask": mask} | changes
    path, x = save(tmp_path, spelt_attention(axis), {"x": [2, 4, 4]}, constants=constants), torch.randn(2, 4, 4)
    compiled, graphs = traced(from_onnx(path))
    torch.testing.assert_close(compiled(x), run_runtime(path, x))
    assert ("scaled_dot_product_attention" in calls(graphs[0])) == fires


@pytest.mark.parametrize(
    ("scores", "fires"),
    [
        ([node("Where", "keep zero never", "mask"), node("Add", "s mask", "m")], True),
        ([node("Where", "keep zero huge", "mask"), node("Add", "mask s", "m")], True),
        ([node("Add", "s causal", "m")], True),
        ([node("Identity", "s", "m")], True),
        ([node("Add", "s empty_row", "m")], False),
        ([node("Where", "keep s never", "m")], False),
    ],
)
def test_guard_against_an_empty_row_needs_no_nan(scores, fires, tmp_path):
    x, keep, hidden = torch.randn(4, 4), torch.ones(4, 4).tril(-1).bool(), np.full((4, 4), -np.inf)
    constants = {
        "zero": 0.0,
        "never": -np.inf,
        "huge": -1e30,
        "causal": np.triu(hidden, 1),
        "empty_row": np.triu(hidden),
    }
    nodes = [node("MatMul", "x x", "s"), *scores, node("Softmax", "m", "p"), node("IsNaN", "p", "n")]
    path = save(tmp_path, [*nodes, node("Where", "n zero p")], {"x": [4, 4], "keep": keep.numpy()}, constants=constants)
    compiled, graphs = traced(from_onnx(path))
    torch.testing.assert_close(compiled(x, keep), run_runtime(path, x, keep))
    assert ("isnan" not in calls(graphs[0])) == fires


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": QuantType.QUInt8},
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}},
        {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4},
        {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    ],
)
def test_quantised_file_keeps_its_scales(options, tmp_path):
    torch.manual_seed(0)
    x = image(16, 8)
    path = quantise(export(SmallNet(), (x,), tmp_path / "model.onnx", opset=17), [x], **options)
    compiled, graphs = traced(from_onnx(path))
    found, expected = compiled(x), run_runtime(path, x)
    step = float(expected.unique().diff().min())
    assert (found - expected).abs().max() <= 1.01 * step
    assert (found != expected).float().mean() < 0.05
    assert "to_integers" not in calls(graphs[0])  # no integer tensor is ever made
    for layer in graphs[0].graph.nodes:
        if layer.target in (F.conv2d, F.linear):
            assert "fake_quant" in str(layer.args[1].target)


@pytest.mark.parametrize(
    ("middle", "carried"),
    [
        (node("Clip", "q low high", "r"), True),
        (node("Cast", "q", "r", to=onnx.TensorProto.INT8), True),
        (node("Concat", "q q", "r", axis=0), True),
        (node("Pad", "q pads zero", "r"), True),
        (node("Pad", "q pads", "r"), False),
        (node("Max", "q zero", "r"), False),
    ],
)
@pytest.mark.parametrize("final_scale", ["scale", "other"])
def test_ops_between_quantise_and_dequantise(middle, carried, final_scale, tmp_path):
    constants = {
        "scale": 0.25,
        "other": 0.3,
        "zero": np.int8(3),
        "low": np.int8(-8),
        "high": np.int8(7),
        "pads": [1, 2],
    }
    nodes = [node("QuantizeLinear", "x scale zero", "q"), middle, node("DequantizeLinear", f"r {final_scale} zero")]
    path, x = save(tmp_path, nodes, {"x": [80]}, constants=constants), torch.arange(-40, 40) / 8
    compiled, graphs = traced(from_onnx(path))
    assert torch.equal(compiled(x), run_runtime(path, x))
    assert ("to_integers" not in calls(graphs[0])) == (carried and final_scale == "scale")
