"""Exports an op graph as an ONNX model in quantise/dequantise form."""

from typing import TYPE_CHECKING

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike, write_atomically
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import DType

if TYPE_CHECKING:
    import onnx

OPSET, IR_VERSION = 21, 10  # the first with 16-bit QDQ
MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def write_onnx(path: PathLike, graph: Graph) -> None:
    write_atomically(path, onnx_model(graph).SerializeToString(deterministic=True))


def onnx_model(graph: Graph) -> "onnx.ModelProto":
    """Its inputs and outputs have the ports' names, shapes and dtypes. A state is one of each."""
    try:
        from onnx import helper
    except ImportError as error:
        raise TpuError("ONNX export needs the onnx package. Install it with: pip install onnx") from error
    from torch_tpu.exporters.onnx.builder import Builder, Value, storage
    from torch_tpu.exporters.onnx.ops import add_ops, dequantised, quantised

    b = Builder()
    inputs, outputs = (
        [
            helper.make_tensor_value_info(b.unique(p.name), helper.np_dtype_to_tensor_dtype(_dtype(p)), p.shape)
            for p in ports
        ]
        for ports in (graph.inputs, graph.outputs)
    )
    for port, info in zip(graph.inputs, inputs, strict=True):
        b.layer, tensor, order = port.name, port.tensor, _user_order(port)
        x, held = (
            info.name if port.shape else b.reshape(info.name, (1,)),
            np.float32 if port.is_float else storage(tensor),
        )
        x = x if _dtype(port) == held else b.cast(x, held)
        b.define(tensor, Value(quantised(b, tensor, x, order) if port.is_float else x, order))
    add_ops(b, graph.ops)
    for port, info in zip(graph.outputs, outputs, strict=True):
        b.layer, order = port.name, _user_order(port)
        y = dequantised(b, port.tensor, order) if port.is_float else b.stored(port.tensor, order)
        y = y if _dtype(port) == (np.float32 if port.is_float else storage(port.tensor)) else b.cast(y, _dtype(port))
        b.node("Identity", y if port.shape else b.reshape(y, ()), output=info.name)
    if sum(len(initialiser.raw_data) for initialiser in b.initialisers) > MAX_BYTES:
        raise TpuError(
            "The program's constants are over the 2 GiB that one ONNX file holds. Export the model in parts."
        )
    body = helper.make_graph(b.nodes, "torch_tpu", inputs, outputs, b.initialisers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, producer_name="torch_tpu", opset_imports=opsets, ir_version=IR_VERSION)


def _dtype(port: Port) -> np.dtype:
    return np.dtype(DType.BF16.numpy if port.dtype == "bfloat16" else port.dtype)


def _user_order(port: Port) -> tuple[int, ...]:
    return tuple(map(port.order.index, range(len(port.order))))
