"""An ONNX graph as plain data: nodes in running order, and constants as NumPy arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from onnx import TensorProto

from torch_tpu.ir.errors import TpuError

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}
_PLAIN_TYPES = {"float32", "float64", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"}


@dataclass(frozen=True)
class Node:
    """`op` carries its domain, as in "com.microsoft.QGemm". An input or output that is left out is ""."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 0

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def branches(self) -> dict[str, "Graph"]:
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}

    def reads(self) -> list[str]:
        """Its inputs, and the outer values that its branches use."""
        captured = [name for branch in self.branches().values() for name in branch.free_names()]
        return list(dict.fromkeys(name for name in (*self.inputs, *captured) if name))


@dataclass(frozen=True)
class Port:
    """A declared input or output. A size is a number, a symbol's name, or None; `shape` is None for any rank."""

    name: str
    element_type: int
    shape: tuple[int | str | None, ...] | None
    kind: str = "tensor"


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    constants: dict[str, np.ndarray]

    def used_names(self) -> set[str]:
        return {name for node in self.nodes for name in node.reads()} | {port.name for port in self.outputs}

    def free_names(self) -> list[str]:
        made = {name for node in self.nodes for name in node.outputs} | {port.name for port in self.inputs}
        return sorted(name for name in self.used_names() - made if name not in self.constants)

    def walk(self) -> Iterator["Graph"]:
        yield self
        for node in self.nodes:
            for branch in node.branches().values():
                yield from branch.walk()

    def pruned(self) -> "Graph":
        """Without the nodes and constants that no output depends on."""
        needed, kept = {port.name for port in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                unused = node.op == "MaxPool" and not needed.intersection(node.outputs[1:])
                kept.append(replace(node, outputs=node.outputs[:1]) if unused else node)
                needed.update(node.reads())
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return replace(self, nodes=tuple(reversed(kept)), constants=constants)


def derived_name(name: str, role: str) -> str:
    """A name for a value that the importer adds. The reader refuses NUL in names, so it clashes with none."""
    return f"{name}\0{role}"


def is_derived(name: str) -> bool:
    return "\0" in name


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"type {element_type}"  # type: ignore[arg-type]


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.name not in _PLAIN_TYPES:
        raise TpuError(f"{array.dtype.name} tensors are not supported. Export the model with float32 or int64 there")
    return torch.from_numpy(np.require(array, requirements=["C", "W", "A"]))


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.contiguous()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
