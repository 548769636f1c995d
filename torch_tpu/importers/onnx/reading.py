"""Parses an ONNX file and its external data into a Graph, refusing whatever is damaged, cyclic or too large."""

import heapq
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from torch_tpu.importers.onnx.graph import Graph, Node, Port, derived_name
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike

MAX_FILE_BYTES = 2**31  # protobuf's own limit: larger models keep their weights in external data
MAX_NODES = 100_000
MAX_NESTING = 16
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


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
        self.opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
        if not model.graph.output or not self.opsets:
            raise self.damaged("it has no outputs or no opset, so it may be truncated")
        if self.opsets.get("", 0) > onnx.defs.onnx_opset_version():
            raise TpuError(
                f"{self.path} uses opset {self.opsets['']}, and the installed onnx knows only up to "
                f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export for an older opset."
            )
        self.context.ir_version, self.context.opset_imports = onnx.IR_VERSION, self.opsets
        functions = {(function.domain, function.name, function.overload): function for function in model.functions}
        if self.count_nodes(model.graph.node, functions, {}, 0) > MAX_NODES:
            raise TpuError(f"{self.path} is over the limit of {MAX_NODES:,} nodes. Split the model.")
        try:
            if functions:
                model = onnx.inliner.inline_local_functions(model)
            graph = self.graph(model.graph, None)
        except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
            raise self.damaged(str(error).strip().partition("\n")[0].rstrip(".")) from error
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
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self.external_data(tensor)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return np.array(onnx.numpy_helper.to_array(tensor))

    def external_data(self, tensor: onnx.TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = Path(os.path.realpath(self.path.parent / location))
        # A download cache links both the model and its data to one other folder.
        folders = (Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent)
        climbs = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
        if climbs or not any(file.is_relative_to(folder) for folder in folders):
            raise TpuError(
                f"{self.path}: the external data {location!r} of {tensor.name!r} is outside the model's folder. "
                "Save the model again with its data beside it."
            )
        most = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        try:
            if not file.is_file():
                raise TpuError(f"{self.path}: its external data {location!r} is missing. Copy it beside the model.")
            size, offset = file.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", min(most, size - offset)))
            if offset < 0 or not 0 <= length <= min(most, size - offset):
                raise self.damaged(f"its external data {location!r} is truncated, or does not match {tensor.name!r}")
            with open(file, "rb") as stream:
                stream.seek(offset)
                return stream.read(length)
        except OSError as error:
            raise TpuError(f"Cannot read the external data {file}: {error.strerror}. Check the file.") from error

    def in_running_order(self, nodes: list[Node]) -> Iterator[Node]:
        """Keeps the file's order wherever it is already right."""
        producer = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        waiting = [{producer[name] for name in node.reads() if name in producer} for node in nodes]
        users = defaultdict(list)
        for index, sources in enumerate(waiting):
            for source in sources:
                users[source].append(index)
        ready = [index for index, sources in enumerate(waiting) if not sources]
        while ready:
            index = heapq.heappop(ready)
            yield nodes[index]
            for user in users[index]:
                waiting[user].remove(index)
                if not waiting[user]:
                    heapq.heappush(ready, user)
        if stuck := [node.name for node, sources in zip(nodes, waiting, strict=True) if sources]:
            raise self.damaged(f"it is cyclic, at or before the node {stuck[0]!r}")


def _port(value: onnx.ValueInfoProto, names: dict[str, str]) -> Port:
    tensor, shape = value.type.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in tensor.shape.dim)
    kind = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
    return Port(names.get(value.name, value.name), tensor.elem_type, shape, kind)
