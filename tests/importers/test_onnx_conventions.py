"""Where ONNX Runtime's conventions, old opsets or control flow decide a result, it is ONNX Runtime's."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import torch_tpu
from tests.harness import assert_near, calibrated, kinds
from tests.importers.on_device import integer_program, on_device
from tests.importers.onnx_models import node, run_runtime, save, traced
from torch_tpu import TpuError, from_onnx

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def require_runtime_result(folder, nodes, x, constants=None, opset=19, atol=1e-5, outputs=None):
    path = save(folder, nodes, {"x": x}, outputs or nodes[-1].output, constants, opset)
    module = from_onnx(path)
    torch.testing.assert_close(module(torch.from_numpy(x)), run_runtime(path, x), rtol=0, atol=atol)
    return module


def graph(nodes, inputs, outputs):
    def port(text):
        name, _, kind = text.partition(":")
        return helper.make_tensor_value_info(name, getattr(onnx.TensorProto, kind or "FLOAT"), None)

    return helper.make_graph(nodes, "inner", [*map(port, inputs.split())], [*map(port, outputs.split())])


@pytest.mark.parametrize("mapping", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_picks_the_runtimes_pixels(mapping, rounding, tmp_path):
    one = node("Resize", "x _ _ to", coordinate_transformation_mode=mapping, nearest_mode=rounding)
    for new in (22, 23, 41, 46, 82):
        path = save(tmp_path, [one], {"x": [1, 1, "n"]}, constants={"to": [1, 1, new]})
        module = from_onnx(path)
        for old in (2, 6, 14, 22, 26, 46):
            x = torch.arange(float(old)).view(1, 1, -1)
            assert torch.equal(module(x), run_runtime(path, x)), (old, new)


def test_a_resize_that_torch_rounds_otherwise_is_right_on_the_device(tmp_path):
    one = node("Resize", "x _ _ to", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    x = np.arange(26, dtype=np.float32).reshape(1, 1, 1, 26)
    module = require_runtime_result(tmp_path, [one], x, {"to": [1, 1, 1, 22]})
    assert on_device(module)(torch.from_numpy(x))[0, 0, 0, 11] == 13


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("op", ["QLinearLeakyRelu", "QLinearSigmoid"])
@pytest.mark.parametrize("operand", ["x s z", "x s _", "t s _"])
def test_a_result_with_no_zero_point_has_its_operands_type(op, dtype, operand, tmp_path):
    x = RANDOM.integers(0, 256, (4, 9), np.uint8).view(dtype)
    one = node(op, f"{operand} fine _", domain="com.microsoft")
    require_runtime_result(
        tmp_path, [node("Transpose", "x", "t"), one], x, {"s": 0.03, "z": dtype(3), "fine": 0.017}, atol=1
    )


@pytest.mark.parametrize("opset", [11, 13])
def test_the_quantised_softmax_takes_the_last_axis(opset, tmp_path):
    one = node("QLinearSoftmax", "x s z fine z", domain="com.microsoft", opset=opset)
    x = RANDOM.integers(0, 256, (2, 3, 4), np.uint8)
    require_runtime_result(tmp_path, [one], x, {"s": 0.03, "fine": 1 / 256, "z": np.uint8(0)}, atol=1)


@pytest.mark.parametrize("zero", [np.uint16(32769), np.int16(-3001)])
def test_sixteen_bit_steps_with_a_half_scale(zero, tmp_path):
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z")]
    x = (noise(64) * 20).astype(np.float16)
    require_runtime_result(tmp_path, nodes, x, {"s": np.float16(0.001), "z": zero}, opset=21, atol=0)


@pytest.mark.parametrize("odd", [0.0, -0.01])
def test_a_weights_channel_with_a_zero_or_negative_scale(odd, tmp_path):
    constants = {"w": RANDOM.integers(-127, 128, (3, 8), np.int8), "ws": [0.01, odd, 0.02], "s": 0.05, "z": np.int8(0)}
    nodes = [node("QuantizeLinear", "x s z", "xq"), node("DequantizeLinear", "xq s z", "a")]
    nodes += [node("DequantizeLinear", "w ws", "b", axis=0), node("Gemm", "a b bias", "c", transB=1)]
    nodes += [node("QuantizeLinear", "c s z", "cq"), node("DequantizeLinear", "cq s z")]
    constants["bias"] = [0.0002, 1.0002, 2.0002]  # sums are multiples of 0.0005, so this keeps each off a tie
    module = require_runtime_result(tmp_path, nodes, x := noise(4, 8), constants)
    x = torch.from_numpy(x)
    torch.testing.assert_close(integer_program(on_device(module), x)(x), module(x), rtol=0, atol=0.051)


@pytest.mark.parametrize("lengths", [[5, 5, 5], [5, 2, 0]])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_sequence_lengths(op, gates, direction, lengths, tmp_path):
    sides = 1 + (direction == "bidirectional")
    constants = {"w": noise(sides, 4 * gates, 2), "r": noise(sides, 4 * gates, 4), "h": noise(sides, 3, 4)}
    one = node(op, "x w r _ n h", "y last", hidden_size=4, direction=direction)
    require_runtime_result(tmp_path, [one], noise(5, 3, 2), constants | {"n": np.int32(lengths)})


@pytest.mark.parametrize(
    ("opset", "one", "constants"),
    [
        (9, node("Clip", "x", min=0.0), {}),
        (9, node("Slice", "x", starts=[1], ends=[3], axes=[2]), {}),
        (9, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 1, 0], value=1.5), {}),
        (9, node("TopK", "x", "y at", k=2), {}),
        (7, node("Softmax", "x"), {}),
        (7, node("Upsample", "x", scales=[1.0, 1.0, 1.5, 2.0]), {}),
        (9, node("Upsample", "x by", mode="linear"), {"by": [1.0, 1.0, 2.0, 2.5]}),
        (10, node("Resize", "x by"), {"by": [1.0, 1.0, 0.7, 1.5]}),
        (10, node("Resize", "x by", mode="linear"), {"by": [1.0, 1.0, 0.5, 2.0]}),
        (7, node("BatchNormalization", "x a a a a", spatial=1), {"a": [1.0, 2.0]}),
        (9, node("Dropout", "x", ratio=0.3), {}),
        (11, node("Dropout", "x", ratio=0.3), {}),
    ],
)
def test_old_opsets(opset, one, constants, tmp_path):
    require_runtime_result(tmp_path, [one], noise(1, 2, 6, 5), constants, opset)


def test_an_if_on_a_constant_may_hide_an_unsupported_op(tmp_path):
    branches = {"then_branch": graph([node("Neg", "x", "a")], "", "a")}
    branches["else_branch"] = graph([node("Optional", "x", "o"), node("OptionalGetElement", "o", "b")], "", "b")
    nodes = [node("Less", "one two", "c"), node("If", "c", **branches)]
    require_runtime_result(tmp_path, nodes, noise(2), {"one": 1, "two": 2})
    with pytest.raises(TpuError, match="OptionalGetElement"):
        from_onnx(save(tmp_path, nodes, {"x": [2]}, constants={"one": 3, "two": 2}))


def test_an_if_on_a_shape_may_give_a_shape(tmp_path):
    branches = {"then_branch": graph([node("Shape", "x", "a")], "", "a:INT64")}
    branches["else_branch"] = graph([node("Identity", "flat", "b")], "", "b:INT64")
    nodes = [node("Size", "x", "n"), node("Less", "n ten", "c"), node("If", "c", "to", **branches)]
    nodes += [node("Reshape", "x to", "r"), node("Relu", "r")]
    path = save(tmp_path, nodes, {"x": ["n", 4]}, constants={"ten": 10, "flat": [1, -1]})
    compiled = on_device(from_onnx(path))
    for x in (torch.randn(2, 4), torch.randn(3, 4)):
        assert torch.equal(torch_tpu.export(compiled, x)(x), run_runtime(path, x))


@pytest.mark.parametrize("outer", ["k", "mean"])
def test_a_scan_is_one_program(outer, tmp_path):
    steps = [node("MatMul", "h w", "m"), node("Sum", f"m row {outer}", "s"), node("Tanh", "s", "new")]
    body = graph([*steps, node("Neg", "new", "out")], "h row", "new out")
    walks = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    nodes = [
        node("ReduceMean", "x", "mean", keepdims=0),
        node("Scan", "h0 x", "last y", body=body, num_scan_inputs=1, **walks),
    ]
    constants = {"w": noise(4, 4) / 3, "h0": noise(8, 4), "k": 0.1}
    module = require_runtime_result(tmp_path, nodes, x := noise(8, 5, 4), constants)
    x = torch.from_numpy(x)
    program = torch_tpu.export(calibrated(module, x, fallback="error"), x)
    assert_near(program(x)[1], module(x)[1], 0.05)
    assert ("scan" in kinds(program)) == (outer == "k")


def test_the_scan_that_we_write_reads_back(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(6, 4, 3)
    path = torch_tpu.export(calibrated(nn.GRU(3, 8).eval(), x), x).to_onnx(tmp_path / "gru.onnx")
    torch.testing.assert_close(from_onnx(path)(x), run_runtime(path, x), rtol=0, atol=0.02)


@pytest.mark.parametrize("stops", [False, True])
def test_loop(stops, tmp_path):
    steps = [node("Add", "v x", "new"), node("Cast", "i", "out", to=1)]
    steps.append(node("Less", "i one", "more") if stops else node("Identity", "c", "more"))
    body = graph(steps, "i:INT64 c:BOOL v", "more:BOOL new out")
    for port in body.input[:2]:
        port.type.tensor_type.shape.SetInParent()
    nodes, x = [node("Loop", "n yes x", "y counts", body=body)], noise(3)
    module = require_runtime_result(tmp_path, nodes, x, {"n": 4, "yes": True, "one": 1})
    if not stops:
        torch.testing.assert_close(traced(module)[0](torch.from_numpy(x))[0], torch.from_numpy(5 * x))


@pytest.mark.parametrize(
    ("one", "constants"),
    [
        (node("GridSample", "x g", padding_mode="border"), {"g": noise(2, 3, 3, 2)}),
        (node("DFT", "x", axis=2, inverse=1), {}),
        (node("Hardmax", "x", axis=1), {}),
        (node("MaxPool", "x", "y at", kernel_shape=[2, 2], pads=[1, 0, 0, 1], storage_order=1), {}),
        (node("Compress", "x c", axis=1), {"c": [True, False, True]}),
        (
            node("RoiAlign", "x r n", output_height=2, output_width=3, spatial_scale=0.5),
            {"r": [[-4.0, 1, 3, 12], [0, 0, 2.5, 7]], "n": [1, 0]},
        ),
        (
            node("DeformConv", "x w at _ m", group=2, offset_group=2, pads=[1, 1, 0, 0], strides=[2, 1]),
            {"w": noise(2, 2, 3, 2), "at": noise(2, 24, 2, 2), "m": noise(2, 12, 2, 2)},
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
@pytest.mark.filterwarnings("ignore:torch_tpu")
def test_other_ops_run_in_a_compiled_model(one, constants, tmp_path):
    module = require_runtime_result(tmp_path, [one], x := noise(2, 4, 5, 2), constants)
    torch.testing.assert_close(torch.compile(module, backend="tpu")(x := torch.from_numpy(x)), module(x))


def test_random_ops_draw_anew_at_each_call(tmp_path):
    nodes = [node("RandomNormal", "", "n", shape=[4000], mean=3.0, scale=2.0), node("Bernoulli", "x", "b", dtype=7)]
    nodes += [node("RandomUniformLike", "x", "u", low=-1.0, high=5.0), node("Multinomial", "l", "m", sample_size=4000)]
    module = from_onnx(save(tmp_path, nodes, {"x": [4000]}, "nbum", {"l": np.log([[0.1, 0.9]])}))
    torch.manual_seed(0)
    results, again = (module(torch.full([4000], 0.25)) for _ in range(2))
    assert [y.double().mean().item() for y in results] == pytest.approx([3, 0.25, 2, 0.9], rel=0.1)
    assert not any(map(torch.equal, results, again)) and results[1].dtype == torch.int64
