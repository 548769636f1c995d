"""Each ONNX op gives the standard's node cases, and ONNX Runtime's results over a sweep of its attributes."""

import contextlib
import itertools

import numpy as np
import onnx
import pytest
import torch

from tests.importers import onnx_node_cases
from tests.importers.onnx_models import node, run_runtime, save, traced
from tests.importers.onnx_node_cases import PAGE, as_array, cases_by_op, load_case, outcome, run_case
from torch_tpu import TpuError
from torch_tpu.importers.onnx import from_onnx
from torch_tpu.importers.onnx.support import supported_ops


@pytest.mark.parametrize("op", supported_ops())
def test_node_cases(op, tmp_path):
    """A case that is not refused must be right, also when its operands are constants, as they are in real files."""
    passed, _, _ = outcome(op)
    passed_as_constants = sum(
        not run_case(case, tmp_path, constant_operands=True) for case in cases_by_op().get(op, [])
    )
    assert passed_as_constants >= passed


def test_function_bodies(tmp_path):
    """The standard's own spellings of larger ops lean hard on shape arithmetic, and tempt the fusions."""
    passed = 0
    for case in cases_by_op()["expanded"]:
        inputs = [value for value in case.data_sets[0][0] if isinstance(value, np.ndarray | onnx.TensorProto)]
        # These bodies are less exact than the ops whose outputs the cases record.
        if case.atol > 0 and not any(as_array(value).dtype == np.float16 for value in inputs):
            passed += not run_case(case, tmp_path, constant_operands=True)
    assert passed > 300


def test_no_op_makes_a_tensor_on_another_device_than_its_inputs(tmp_path):
    sized_by_values = {"Compress", "NonZero", "Unique", "NonMaxSuppression", "If", "Loop", "Range", "MelWeightMatrix"}
    sized_by_values |= {"ConstantOfShape", "expanded"}
    for op, cases in cases_by_op().items():
        for case in cases[:3] if op not in sized_by_values else ():
            with contextlib.suppress(TpuError):
                module, inputs, expected = load_case(case, tmp_path, constant_operands=True)
                results = module.to("meta")(*(x.to("meta") for x in inputs))
                results = [results] if isinstance(results, torch.Tensor) else results
                assert [(y.is_meta, y.shape) for y in results] == [(True, y.shape) for y in expected], case.name
    module, inputs, _ = load_case(cases_by_op()["OneHot"][0], tmp_path, constant_operands=True)
    assert traced(module.to("meta"))[0](inputs[0].to("meta")).is_meta


def test_page_is_current():
    if f"(onnx {onnx.__version__})" not in PAGE.read_text():
        pytest.skip("the page counts the cases of another release of onnx")
    assert PAGE.read_text() == onnx_node_cases.page(), "run python -m tests.importers.onnx_node_cases"


def test_page_lists_every_op():
    rows = [line.split("|")[1].strip() for line in PAGE.read_text().splitlines() if line.startswith("| ")]
    assert rows[1:] == supported_ops()


def require_runtime_result(folder, one, x, constants=None, opset=19, trace=False):
    path = save(folder, [one], {"x": x}, one.output, constants, opset)
    module = traced(from_onnx(path))[0] if trace else from_onnx(path)
    torch.testing.assert_close(
        module(torch.from_numpy(x)), run_runtime(path, x), rtol=1e-4, atol=1e-4, msg=lambda text: f"{one}\n{text}"
    )


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def window_sweep(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        rank = int(random.integers(1, 4))
        kernel = random.integers(1, 5, rank)
        attributes = {"kernel_shape": kernel.tolist(), "strides": random.integers(1, kernel + 1).tolist()}
        if random.random() < 0.3:
            attributes["auto_pad"] = str(random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        else:
            attributes["pads"] = random.integers(0, np.tile(kernel, 2)).tolist()
        yield random, noise(2, 4, *random.integers(7, 11, rank).tolist()), attributes


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pool_sweep(op, tmp_path):
    for index, (random, x, attributes) in enumerate(window_sweep(100)):
        attributes["ceil_mode"] = int("pads" in attributes and random.random() < 0.5)
        if op == "AveragePool":
            attributes["count_include_pad"] = int(random.integers(2))
        if "pads" in attributes and not (attributes["ceil_mode"] and attributes.get("count_include_pad")):
            attributes["dilations"] = random.integers(1, 3, x.ndim - 2).tolist()
        require_runtime_result(tmp_path, node(op, "x", **attributes), x - 5, trace=index < 3)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_conv_sweep(op, tmp_path):
    for index, (random, x, attributes) in enumerate(window_sweep(100)):
        if "pads" in attributes:
            attributes["dilations"] = random.integers(1, 3, x.ndim - 2).tolist()
            if op == "ConvTranspose":
                attributes["output_padding"] = random.integers(0, attributes["strides"]).tolist()
        constants = {"w": noise(4, 2, *attributes["kernel_shape"]), "b": noise(4)}
        require_runtime_result(tmp_path, node(op, "x w b", group=2, **attributes), x, constants, trace=index < 3)


def test_conv_transpose_with_output_padding_doubles_the_image(tmp_path):
    one = node("ConvTranspose", "x w", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    require_runtime_result(tmp_path, one, noise(1, 2, 28, 28), {"w": noise(2, 3, 3, 3)})
    assert from_onnx(tmp_path / "model.onnx")(torch.zeros(1, 2, 28, 28)).shape == (1, 3, 56, 56)


@pytest.mark.parametrize("mapping", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize_sweep(mapping, tmp_path):
    modes = [{"mode": "linear"}, {"mode": "cubic"}]
    modes += [{"nearest_mode": name} for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
    targets = [("x _ to", [1.0, 1.0, 2.0, 3.0]), ("x _ to", [1.0, 1.0, 1.25, 0.7]), ("x _ _ to", [1, 2, 13, 1])]
    for mode, (inputs, target) in itertools.product(modes, targets):
        one = node("Resize", inputs, coordinate_transformation_mode=mapping, **mode)
        require_runtime_result(
            tmp_path, one, noise(1, 2, 7, 10), {"to": target}, trace=mapping == "half_pixel" and "_ _" in inputs
        )


def test_slice_sweep(tmp_path):
    bounds = [-(2**62), -7, -5, -2, -1, 0, 2, 4, 5, 2**62]
    for start, end, step in itertools.product(bounds, bounds, [-2, -1, 2]):
        constants = {"start": [start], "end": [end], "axis": [-1], "step": [step]}
        require_runtime_result(tmp_path, node("Slice", "x start end axis step"), noise(2, 5), constants)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})],
)
def test_recurrent_with_distinct_gates(op, gates, attributes, direction, tmp_path):
    """The standard's cases give every gate the same weights, which would hide a wrong order."""
    sides, rows = 1 + (direction == "bidirectional"), 4 * gates
    constants = {"w": noise(sides, rows, 3), "r": noise(sides, rows, 4) / 2, "b": noise(sides, 2 * rows)}
    constants |= {"h": noise(sides, 2, 4), "c": -noise(sides, 2, 4)}
    inputs, outputs = ("x w r b _ h c", "y hn cn") if op == "LSTM" else ("x w r b _ h", "y hn")
    one = node(op, inputs, outputs, hidden_size=4, direction=direction, **attributes)
    require_runtime_result(tmp_path, one, noise(5, 2, 3), constants, trace=direction == "bidirectional")


@pytest.mark.parametrize(
    ("one", "constants"),
    [
        (node("GlobalLpPool", "x", p=2), {}),
        (node("ScatterND", "x at new"), {"at": [[1, -1], [0, 2]], "new": noise(2, 4)}),
        (node("ScatterND", "x at new", reduction="mul"), {"at": [[-1], [-1]], "new": noise(2, 3, 4)}),
        (node("ScatterElements", "x at new", axis=-1), {"at": [[[-1, 0]], [[2, 1]]], "new": noise(2, 1, 2)}),
    ],
)
def test_variants_that_the_standard_has_no_case_for(one, constants, tmp_path):
    require_runtime_result(tmp_path, one, noise(2, 3, 4), constants, trace=True)


def test_old_softmax_spans_the_trailing_axes(tmp_path):
    require_runtime_result(tmp_path, node("Softmax", "x", axis=1), noise(2, 3, 4), opset=11)


def test_sequences_inside_a_graph(tmp_path):
    nodes = [node("SplitToSequence", "x two", "parts", axis=1), node("SequenceAt", "parts last", "short")]
    nodes += [node("SequenceConstruct", "x short", "both"), node("ConcatFromSequence", "both", axis=1)]
    nodes += [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("ConcatFromSequence", "rows", "z", axis=1, new_axis=1),
    ]
    x = torch.randn(2, 5)
    path = save(tmp_path, nodes, {"x": [2, 5]}, ["y", "z"], {"two": 2, "last": -1})
    torch.testing.assert_close(traced(from_onnx(path))[0](x), run_runtime(path, x))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearSoftmax", "x s z fine zero", {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", "x s z fine zero", {"axis": 1, "opset": 11}),
        ("QLinearWhere", "mask x s z x other zero s z", {}),
    ],
)
def test_runtime_ops_that_its_quantiser_seldom_writes(op, inputs, attributes, tmp_path):
    constants = {"s": 0.03, "other": 0.011, "fine": 1 / 256, "z": np.uint8(100), "zero": np.uint8(0)}
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 4), np.uint8)
    one = node(op, inputs, domain="com.microsoft", **attributes)
    path = save(tmp_path, [one], {"x": x}, constants=constants | {"mask": x % 2 == 0})
    torch.testing.assert_close(from_onnx(path)(torch.from_numpy(x)), run_runtime(path, x), rtol=0, atol=1)
