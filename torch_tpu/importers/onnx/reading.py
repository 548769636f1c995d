"""Parses an ONNX file and its external data into a Graph, refusing whatever is damaged, cyclic or too large."""

import copy
import graphlib
import heapq
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from torch_tpu.importers.onnx.graph import Graph, Node, Port, derived_name
from torch_tpu.importers.onnx.support import DYNAMIC_QUANTISATION, supported_ops
from torch_tpu.importers.onnx.upgrading import OLDEST_OPSET, upgraded
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike

MAX_FILE_BYTES = 2**31  # protobuf's own limit: larger models keep their weights in external data
MAX_NODES = 100_000
MAX_NESTING = 16
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_FAULTS = (
    *(ValueError, TypeError, LookupError, RuntimeError),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError),
)


def read_graph(path: PathLike) -> Graph:
    if not isinstance(path, str | os.PathLike):
        raise TpuError(f"from_onnx takes a file's path, not a {type(path).__name__}. Save the model with onnx.save.")
    return _Reader(Path(path)).read()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.context = onnx.checker.C.CheckerContext()
        self.opsets: dict[str, int] = {}
        self.scopes = itertools.count()

    def damaged(self, what: str) -> TpuError:
        return TpuError(f"{self.path} is not a valid ONNX model: {what}. Export or download it again.")

    def read(self) -> Graph:
        model = self.parse()
        self.use_opsets(model)
        functions = {(function.domain, function.name, function.overload): function for function in model.functions}
        if self.count_nodes(model.graph.node, functions, {}, 0) > MAX_NODES:
            raise TpuError(f"{self.path} is over the limit of {MAX_NODES:,} nodes. Split the model.")
        try:
            if functions:
                model = onnx.inliner.inline_local_functions(model)
            graph = self.whole_graph(model)  # onnx's converters are given only what has passed these checks
            restated = self.restated(model)
            if restated is not model:
                self.use_opsets(restated)
                graph = self.whole_graph(restated)
        except _FAULTS as error:
            raise self.damaged(_first_line(error)) from error
        return graph

    def use_opsets(self, model: onnx.ModelProto) -> None:
        self.opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
        if not model.graph.output or not self.opsets:
            raise self.damaged("it has no outputs or no opset, so it may be truncated")
        if self.opsets.get("", 0) > onnx.defs.onnx_opset_version():
            raise TpuError(
                f"{self.path} uses opset {self.opsets['']}, and the installed onnx knows only up to "
                f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export for an older opset."
            )
        self.context.ir_version, self.context.opset_imports = onnx.IR_VERSION, self.opsets

    def restated(self, model: onnx.ModelProto) -> onnx.ModelProto:
        opset = self.opsets.get("", 0)
        try:
            return upgraded(model, opset, {*supported_ops(), *DYNAMIC_QUANTISATION})
        except _FAULTS as error:
            if opset >= OLDEST_OPSET:
                return model  # the ops that have no body for this case are then listed as unsupported
            raise TpuError(
                f"{self.path} is in opset {opset}, and onnx.version_converter cannot upgrade it: {_first_line(error)}. "
                f"Export it for opset {OLDEST_OPSET} or later."
            ) from error

    def whole_graph(self, model: onnx.ModelProto) -> Graph:
        graph = self.graph(model.graph, None)
        if missing := graph.free_names():
            raise self.damaged(f"nothing produces the value {missing[0]!r}")
        return graph.pruned()

    def parse(self) -> onnx.ModelProto:
        try:
            if not self.path.is_file():
                raise TpuError(f"Cannot read the ONNX model {self.path}: there is no such file. Check the path.")
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise self.damaged("it is over the format's limit of 2 GiB")
            return onnx.ModelProto.FromString(self.path.read_bytes())
        except OSError as error:
            raise TpuError(f"Cannot read the ONNX model {self.path}: {error.strerror}. Check the path.") from error
        except DecodeError as error:
            raise self.damaged("it is truncated, or is another kind of file") from error

    def count_nodes(self, nodes: Any, functions: dict[Any, Any], counts: dict[Any, int], depth: int) -> int:
        """The number of nodes once functions are inlined, found without inlining them."""
        if depth > MAX_NESTING:
            raise self.damaged(f"its functions or branches are cyclic, or nest more than {MAX_NESTING} deep")
        total = len(nodes)
        for node in nodes if total <= MAX_NODES else ():
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in counts:
                    counts[key] = self.count_nodes(functions[key].node, functions, counts, depth + 1)
                total += counts[key]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    total += self.count_nodes(attribute.g.node, functions, counts, depth + 1)
        return total

    def graph(self, proto: onnx.GraphProto, outer: dict[str, str] | None) -> Graph:
        """`outer` gives the enclosing scopes' names. A branch's own are made unique, so that it can be inlined."""
        if proto.sparse_initializer:
            raise TpuError(f"{self.path}: sparse initializers are not supported. Export the model with dense weights.")
        stored = {tensor.name for tensor in proto.initializer}
        inputs = [value for value in proto.input if value.name not in stored]
        made = [*stored, *(value.name for value in inputs), *(name for n in proto.node for name in n.output if name)]
        if any(not isinstance(name, str) or "\0" in name for name in made):
            raise self.damaged("a value's name is not text")
        if len(set(made)) < len(made):
            twice = next(first for first, second in itertools.pairwise(sorted(made)) if first == second)
            raise self.damaged(f"the value {twice!r} is produced twice")
        scope = str(next(self.scopes))
        names = {} if outer is None else outer | {name: derived_name(name, scope) for name in made}
        constants = {names.get(tensor.name, tensor.name): self.array(tensor) for tensor in proto.initializer}
        nodes = []
        for node in (self.node(entry, names) for entry in proto.node):
            key, value = next(iter(node.attributes.items()), ("", None))
            if node.op == "Constant" and node.outputs and (key == "value" or key in _CONSTANT_TYPES):
                constants[node.outputs[0]] = np.asarray(value, _CONSTANT_TYPES.get(key))
            else:
                nodes.append(node)
        return Graph(
            tuple(_port(value, names) for value in inputs),
            tuple(_port(value, names) for value in proto.output),
            tuple(self.in_running_order(nodes)),
            constants,
        )

    def node(self, proto: onnx.NodeProto, names: dict[str, str]) -> Node:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        name = proto.name or next((output for output in proto.output if output), proto.op_type)
        if not all(isinstance(text, str) for text in (domain, name, proto.op_type, *proto.input)):
            raise self.damaged("a node's name is not text")
        attributes = {attribute.name: self.attribute(attribute, names) for attribute in proto.attribute}
        if "dtype" in attributes and not domain:  # ops know that keyword as their input's type
            attributes["to"] = attributes.pop("dtype")
        opset = self.opsets.get(domain, 0)
        holds_data = any(isinstance(value, Graph | np.ndarray) for value in attributes.values())
        is_standard = not proto.domain and onnx.defs.has(proto.op_type, opset)
        if is_standard and not holds_data and not onnx.defs.get_schema(proto.op_type, opset).deprecated:
            onnx.checker.check_node(proto, self.context)
        inputs, outputs = (tuple(names.get(value, value) for value in side) for side in (proto.input, proto.output))
        return Node(f"{domain}.{proto.op_type}" if domain else proto.op_type, name, inputs, outputs, attributes, opset)

    def attribute(self, proto: onnx.AttributeProto, names: dict[str, str]) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto):
            return self.array(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, names).pruned()
        if isinstance(value, list):
            return [item.decode() if isinstance(item, bytes) else item for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        if any(size < 0 for size in tensor.dims) or math.prod(tensor.dims) > 2**40:
            raise self.damaged(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
        is_external = onnx.external_data_helper.uses_external_data(tensor)
        return np.array(self.external_array(tensor) if is_external else onnx.numpy_helper.to_array(tensor))

    def external_array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """onnx follows no link, and a download cache links both the model and its data into one other folder."""
        location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        file, beside_target = Path(os.path.realpath(self.path.parent / location)), self.path.resolve().parent
        folder = beside_target if file.is_relative_to(beside_target) else self.path.parent.resolve()
        tensor = copy.copy(tensor)
        tensor.external_data.add(key="location", value=os.path.relpath(file, folder))
        try:
            return onnx.numpy_helper.to_array(tensor, str(folder))
        except (onnx.checker.ValidationError, OSError) as error:
            raise TpuError(
                f"{self.path}: its external data {location!r} is missing, or outside the model's folder. "
                f"Copy it beside the model. (onnx says: {error})"
            ) from error
        except ValueError as error:
            raise self.damaged(f"its external data {location!r} is truncated, or does not match its tensor") from error

    def in_running_order(self, nodes: list[Node]) -> Iterator[Node]:
        """Keeps the file's order wherever it is already right."""
        producer = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        sources = ([producer[name] for name in node.reads() if name in producer] for node in nodes)
        sorter, ready = graphlib.TopologicalSorter(dict(enumerate(sources))), list[int]()
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise self.damaged(f"it is cyclic at the node {nodes[error.args[1][0]].name!r}") from None
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            sorter.done(first := heapq.heappop(ready))
            yield nodes[first]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _port(value: onnx.ValueInfoProto, names: dict[str, str]) -> Port:
    tensor, shape = value.type.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in tensor.shape.dim)
    kind = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
    return Port(names.get(value.name, value.name), tensor.elem_type, shape, kind)
