"""Exported ONNX, run by ONNX Runtime, against the reference executor."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import graphs
from tests.graph_maker import I16, U8, GraphMaker
from tests.planned import HOSTILE_NAMES, planned_cnn
from torch_tpu.device_sim import reference
from torch_tpu.exporters.onnx.qdq import onnx_model
from torch_tpu.exporters.samples import noise
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS, Requant
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import F32, INDEX, DType, TensorType
from torch_tpu.program import Program


def run_onnx(model, arrays):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {info.name: x for info, x in zip(model.graph.input, arrays, strict=True)})


def shuffled_port(tensor, rng):
    order = tuple(rng.permutation(len(tensor.shape)).tolist())
    shape = tuple(tensor.shape[order.index(axis)] for axis in range(len(order)))
    return Port(tensor.name, tensor, shape, order, "float32" if tensor.dtype.is_float else "int32")


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_each_op_is_within_one_step(seed, floats):
    """Ops run alone, since a random table would turn one step into any error, and in a random axis order."""
    graph, values, rng = graphs.random_graph(seed, floats), {}, np.random.default_rng(seed)
    arrays = graphs.random_inputs(graph, seed)
    whole = reference.run(graph, arrays, values.__setitem__)
    assert [y.shape for y in run_onnx(onnx_model(graph), arrays)] == [y.shape for y in whole]
    for op in graph.ops:
        if isinstance(op, Scan) and not floats:
            continue
        inputs = tuple(shuffled_port(x, rng) for x in dict.fromkeys(op.inputs) if x.data is None)
        alone = Graph(inputs, (op,), tuple(shuffled_port(y, rng) for y in op.outputs))
        given = [reference.download(port, values[port.tensor]) for port in inputs]
        for y, got, expected in zip(
            op.outputs, run_onnx(onnx_model(alone), given), reference.run(alone, given), strict=True
        ):
            relative = {DType.F32: 1e-4, DType.F16: 2e-3, DType.BF16: 2e-2}.get(y.dtype)
            allowed = relative * (1 + np.abs(expected).max()) if relative else int(op.epilogue is not None)
            np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=op.name)


def exact(maker, terms, kind, rshift, rounding="half_up"):
    end = Requant(
        np.ones((len(terms), 1), np.int32), np.int64([0]), np.int32([rshift]), rounding, (kind.qmin, kind.qmax)
    )
    return maker.emit(ops.WeightedSum, terms, maker.tensor(terms[0].shape, kind), epilogue=end)


def assert_exact(graph, arrays):
    for got, expected in zip(run_onnx(onnx_model(graph), arrays), reference.run(graph, arrays), strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_integer_scan(reverse):
    maker = GraphMaker(0)
    inner = maker.body()
    state = inner.unary(exact(inner, (inner.input((2, 8)), inner.input((2, 8))), U8, 1))
    results = maker.tensor((2, 8), U8), maker.tensor((9, 2, 8), U8)
    operands = maker.constant((2, 8)), maker.input((9, 2, 8))
    maker.emit(Scan, operands, *results, body=inner.finish([state, state]), carries=1, reverse=reverse)
    graph = maker.finish(results)
    assert_exact(graph, graphs.random_inputs(graph))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_common_ties_round_as_on_the_device(rounding):
    maker = GraphMaker(0)
    x = maker.input((64,), I16)
    graph = maker.finish([exact(maker, (x,), kind, 2, rounding) for kind in (U8, I16, INDEX)])
    assert_exact(graph, [np.arange(-32, 32, dtype=np.int32)])


def test_ports_with_channel_scales_narrow_ranges_and_no_axes():
    maker = GraphMaker(0)
    kinds = (TensorType(DType.U8, (0.5, 0.01, 0.1), 7, 0, 255), TensorType(DType.U8, 0.1, 7, 0, 15))
    for kind in kinds:
        maker.input((4, 3), kind, "float32")
    maker.input((1,), F32)
    ports = (*maker.inputs[:2], dataclasses.replace(maker.inputs[2], shape=()))
    graph = Graph(ports, (), ports)
    assert_exact(graph, [np.asarray(x) for x in graphs.random_inputs(graph)])


def test_a_resnet_is_plain_qdq_and_channels_first():
    graph = graphs.resnet(18, size=32, width=16, classes=10, batch=4)
    image = dataclasses.replace(graph.inputs[0], shape=(4, 3, 32, 32), order=(0, 2, 3, 1))
    graph = Graph((image,), graph.ops, graph.outputs)
    model, arrays = onnx_model(graph), noise(graph)
    made_by = {node.output[0]: node.op_type for node in model.graph.node}
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    assert len(convs) == 20 and all([made_by[x] for x in node.input] == ["DequantizeLinear"] * 3 for node in convs)
    assert "Transpose" not in made_by.values()
    (got,), (expected,) = run_onnx(model, arrays), reference.run(graph, arrays)
    assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


def test_the_file_keeps_the_ports_names(tmp_path):
    program = Program(planned_cnn(HOSTILE_NAMES))
    model = onnx.load(program.to_onnx(tmp_path / "net.onnx"))
    assert [info.name for info in (*model.graph.input, *model.graph.output)] == [HOSTILE_NAMES[0], HOSTILE_NAMES[3]]
    arrays = noise(program._executable.graph)
    np.testing.assert_allclose(run_onnx(model, arrays)[0], program(*arrays), atol=0.05)
