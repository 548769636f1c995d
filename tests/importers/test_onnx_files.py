"""Damaged, oversized and unsupported ONNX files are refused with a TpuError that says why."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from tests.importers.onnx_models import node, save
from torch_tpu.importers.onnx import from_onnx
from torch_tpu.ir.errors import TpuError

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def product(folder):
    nodes = [node("MatMul", "x w", "m"), node("Reshape", "m shape", "r"), node("LeakyRelu", "r", alpha=0.5)]
    return save(folder, nodes, {"x": ["n", 2]}, constants={"w": WEIGHT, "shape": [0, -1]})


def with_external_weight(folder, **entries):
    folder.mkdir(exist_ok=True)
    model = onnx.load(product(folder))
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_all_unsupported_ops_are_in_one_error(tmp_path):
    nodes = [node("Optional", "x", "a", name="first"), node("Optional", "a", "b"), node("ImageDecoder", "b", "c")]
    nodes += [node("Mine", "c", "d", domain="my.ops"), node("BatchNormalization", "d d d d d", "e y f")]
    with pytest.raises(TpuError) as caught:
        from_onnx(save(tmp_path, [*nodes, node("StringSplit", "x", "unused too")], {"x": [2, 2]}, opset=20))
    for part in ("Optional: at 'first' and 1 more", "ImageDecoder", "my.ops.Mine", "with its optional outputs"):
        assert part in str(caught.value)
    assert "StringSplit" not in str(caught.value)


def test_every_truncation_is_refused(tmp_path):
    path = product(tmp_path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(TpuError, match="truncated"):
            from_onnx(path)


def test_flipped_bytes_never_escape_as_another_error(tmp_path):
    path, random, refused = product(tmp_path), np.random.default_rng(0), 0
    data = path.read_bytes()
    for _ in range(600):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.integers(256)
        path.write_bytes(changed)
        try:
            from_onnx(path)
        except TpuError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([node("Add", "x b", "a"), node("Relu", "a", "b"), node("Relu", "b")], {}, "cyclic"),
        ([node("Add", "x y")], {}, "cyclic"),
        ([node("Add", "x nothing")], {}, "nothing produces the value 'nothing'"),
        ([node("Relu", "x"), node("Neg", "x")], {}, "produced twice"),
        ([node("Add", "x")], {}, "input size 1"),
        ([node("Relu", "x", slope=2)], {}, "slope"),
        ([node("Pad", "x", paddings=[1, 1])], {"opset": 1}, "opset 1, and onnx.version_converter cannot"),
        ([node("Gelu", "x")], {"opset": 13}, "Gelu in opset 13"),
        ([node("Relu", "x")], {"opset": 999}, "opset 999"),
        ([node("DynamicQuantizeLinear", "x", "y s z")], {}, "Dynamic quantisation"),
        ([node("QuantizeLinear", "x s", name="q")], {"constants": {"s": 0.0}}, "q .*scale is zero"),
        ([node("ConstantOfShape", "s", name="vast")], {"constants": {"s": [2**20, 2**20]}}, "vast .*limit"),
        ([node("Range", "a b c")], {"constants": {"a": 0, "b": 2**40, "c": 1}}, "limit"),
        ([node("Add", "a b")], {"constants": {"a": np.ones((2**17, 1)), "b": np.ones(2**17)}}, "limit"),
        ([node("Reshape", "a s", name="bad")], {"constants": {"a": WEIGHT, "s": [5]}}, "bad .*not a valid node"),
    ],
)
def test_bad_graph(nodes, options, message, tmp_path):
    with pytest.raises(TpuError, match=message):
        from_onnx(save(tmp_path, nodes, {"x": [2]}, **options))


def test_nodes_out_of_order_are_sorted(tmp_path):
    module = from_onnx(save(tmp_path, [node("Neg", "a"), node("Relu", "x", "a")], {"x": [2]}))
    assert module(torch.tensor([-1.0, 2.0])).tolist() == [0, -2]


def test_wrong_path(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(TpuError, match="no such file"):
            from_onnx(path)
    with pytest.raises(TpuError, match="takes a file's path"):
        from_onnx(onnx.ModelProto())


def test_functions_are_inlined_within_limits(tmp_path):
    def function(name, callee, count):
        domain = "" if callee == "Neg" else "local"
        body = [node(callee, f"v{index}", f"v{index + 1}", domain=domain) for index in range(count)]
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, ["v0"], [f"v{count}"], body, opsets)

    def load(*functions):
        return from_onnx(save(tmp_path, [node("f0", "x", domain="local")], {"x": [1]}, functions=functions))

    assert load(function("f0", "f1", 3), function("f1", "Neg", 3))(torch.ones(1)) == -1
    with pytest.raises(TpuError, match="cyclic"):
        load(function("f0", "f1", 1), function("f1", "f0", 1))
    with pytest.raises(TpuError, match="limit of 100,000 nodes"):
        load(*(function(f"f{depth}", f"f{depth + 1}", 10) for depth in range(9)), function("f9", "Neg", 1))


def test_external_data(tmp_path):
    (tmp_path / "data.bin").write_bytes(b"skip" + WEIGHT.tobytes())
    assert (
        from_onnx(with_external_weight(tmp_path, location="data.bin", offset=4))(torch.eye(2)).tolist()
        == WEIGHT.tolist()
    )
    for entries, message in [
        ({"location": "absent.bin"}, "missing"),
        ({"location": "data.bin", "offset": 8, "length": 24}, "truncated"),
        ({"location": "data.bin", "offset": 8}, "not a valid"),
        ({"location": "data.bin", "offset": "four"}, "not a valid"),
        ({"location": "data.bin", "length": 2**50}, "does not match"),
    ]:
        with pytest.raises(TpuError, match=message):
            from_onnx(with_external_weight(tmp_path, **entries))


def test_external_data_outside_the_folder(tmp_path):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    outside.write_bytes(WEIGHT.tobytes())
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../outside.bin", outside, "link.bin", "up/outside.bin", "a/../../outside.bin"):
        with pytest.raises(TpuError, match="outside the model's folder"):
            from_onnx(with_external_weight(folder, location=location))


def test_external_data_in_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    model = with_external_weight(blobs, location="weights.bin")
    (blobs / "1234").write_bytes(WEIGHT.tobytes())
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(model)
    (snapshot / "weights.bin").symlink_to(blobs / "1234")
    assert from_onnx(snapshot / "model.onnx")(torch.eye(2)).tolist() == WEIGHT.tolist()
