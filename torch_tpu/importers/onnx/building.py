"""Builds the torch module of a simplified graph: one Layer a node, called from straight-line code."""

import operator
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from torch_tpu.importers.onnx import sizes
from torch_tpu.importers.onnx.control import Loop, Scan
from torch_tpu.importers.onnx.graph import Graph, Node, to_tensor
from torch_tpu.importers.onnx.layers import Choice, Layer, OnnxModel
from torch_tpu.importers.onnx.registry import OPS
from torch_tpu.ir.errors import TpuError


@dataclass(frozen=True)
class Sizes:
    """Marks a value that is held as Python numbers. With `from_ranks`, no size of an input went into it."""

    dtype: torch.dtype
    from_ranks: bool


def build_model(graph: Graph) -> OnnxModel:
    return OnnxModel(_Builder(graph, {}).build([port.name for port in graph.inputs]), graph.inputs, graph.outputs)


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Turns a failure on a node's contents into an error that names the node."""
    try:
        yield
    except TpuError as error:
        raise TpuError(f"{node.name} ({node.op.lstrip(':')}): {str(error).rstrip('.')}.") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise TpuError(f"{node.name} ({node.op.lstrip(':')}) is not a valid node: {cause}. Export it again.") from error


def tensor_layer(node: Node, constants: dict[str, np.ndarray], held: dict[str, Sizes], used: set[str] | None) -> Layer:
    """The layer that runs `node` on tensors. It is called with those inputs that are not constants."""
    entry = OPS[node.op]
    slots: list[tuple[str, Any]] = []
    buffers = {}
    is_folded = all(name in constants for name in node.inputs if name)
    for index, name in enumerate(_without_trailing_gaps(node.inputs)):
        role = entry.input_name(index)
        if not name:
            slots.append(("literal", None))
        elif name in held:
            as_numbers = role in entry.lists or role in entry.numbers
            slots.append(("value", None) if as_numbers else ("sizes_as_tensor", held[name].dtype))
        elif name not in constants:
            slots.append(("tensor_as_list" if role in entry.lists else "value", None))
        elif role in entry.lists + entry.numbers or (
            role in entry.scalars and constants[name].ndim == 0 and not is_folded
        ):
            slots.append(("literal", to_tensor(constants[name]).tolist()))
        else:
            key = f"{role}_{index}" if role in buffers or hasattr(nn.Module, role) else role
            buffers[key] = to_tensor(constants[name])
            slots.append(("buffer", key))
    wanted = max(index + 1 for index, name in enumerate(node.outputs) if name and (used is None or name in used))
    first = node.input(0)
    dtype = held[first].dtype if first in held else to_tensor(constants[first]).dtype if first in constants else None
    context = {"op": node.op, "opset": node.opset, "declared": len(node.outputs), "wanted": wanted, "dtype": dtype}
    context["device"] = None
    attributes = _plain_attributes(node) | {k: v for k, v in context.items() if k in entry.signature.parameters}
    entry.signature.bind(*slots, **attributes)
    layer = Layer(node.name, entry.run, slots, attributes)
    layer._tpu_outputs = node.outputs
    for key, tensor in buffers.items():
        layer.register_buffer(key, tensor)
    return layer


class _Builder:
    def __init__(self, graph: Graph, held: dict[str, Sizes]) -> None:
        self.graph = graph
        self.held = dict(held)
        self.used = graph.used_names()
        self.code = fx.Graph()
        self.root = nn.Module()
        self.values: dict[str, fx.Node] = {}

    def build(self, inputs: Sequence[str]) -> fx.GraphModule:
        self.add_nodes(inputs)
        return self.finish(set())

    def add_nodes(self, inputs: Sequence[str]) -> None:
        self.values = {name: self.code.placeholder(f"input_{index}") for index, name in enumerate(inputs)}
        for node in self.graph.nodes:
            if node.op == "If":
                self.add_choice(node)
            elif node.op in ("Scan", "Loop"):
                self.add_loop(node)
            else:
                with blaming(node):
                    self.add_node(node)

    def finish(self, as_numbers: Container[int]) -> fx.GraphModule:
        """The outputs are tensors, except at the positions `as_numbers`."""
        names = enumerate(port.name for port in self.graph.outputs)
        self.code.output(tuple(self.as_numbers(name) if i in as_numbers else self.as_tensor(name) for i, name in names))
        return fx.GraphModule(self.root, self.code)

    def add_node(self, node: Node) -> None:
        if result := self.sizes_result(node):
            layer = self.sizes_layer(node, result)
            self.held.update(dict.fromkeys(node.outputs, result))
        else:
            layer = tensor_layer(node, self.graph.constants, self.held, self.used)
        inputs = [self.values[name] for name in node.inputs if name and name not in self.graph.constants]
        self.record(node, self.call(node.name, layer, inputs), many=OPS[node.op].max_outputs != 1)

    def add_choice(self, node: Node) -> None:
        """A result that both branches have as sizes stays so, since a later Reshape may need it as numbers."""
        branches = {key: _Builder(branch, self.held) for key, branch in node.branches().items()}
        captured = sorted({name for branch in branches.values() for name in branch.graph.free_names()})
        for branch in branches.values():
            branch.add_nodes(captured)
        results = zip(*([b.sizes_of(port.name) for port in b.graph.outputs] for b in branches.values()), strict=True)
        held = {i: Sizes(a.dtype, a.from_ranks and b.from_ranks) for i, (a, b) in enumerate(results) if a and b}
        if node.inputs[0] not in self.held:
            held = {}
        self.held.update({node.outputs[index]: sizes for index, sizes in held.items()})
        choice = Choice(**{key: branch.finish(held) for key, branch in branches.items()})
        self.record(node, self.call(node.name, choice, [self.values[n] for n in (node.inputs[0], *captured)]), True)

    def add_loop(self, node: Node) -> None:
        graph, counts = node.attributes["body"], (len(node.inputs), len(node.outputs))
        captured = graph.free_names()
        body = _Builder(graph, self.held).build([*(port.name for port in graph.inputs), *captured])
        with blaming(node):
            if node.op == "Scan":
                module: nn.Module = Scan(node.name, body, *counts, node.attributes)
            else:
                may_stop = bool(node.inputs[1]) and not _stays_true(graph)
                if not may_stop and not node.inputs[0]:
                    raise ValueError("it never ends")
                module = Loop(node.name, body, *counts, may_stop)
        controls = 2 if node.op == "Loop" else 0  # its count and its condition
        given = [*map(self.as_numbers, node.inputs[:controls]), *map(self.as_tensor, node.inputs[controls:])]
        self.record(node, self.call(node.name, module, [*given, *(self.values[name] for name in captured)]), True)

    def call(self, name: str, module: nn.Module, inputs: Sequence[Any]) -> fx.Node:
        path = f"n{len(self.root._modules)}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[-48:]}"
        self.root.add_module(path, module)
        return self.code.call_module(path, tuple(inputs))

    def record(self, node: Node, result: fx.Node, many: bool) -> None:
        for index, name in enumerate(node.outputs):
            if name in self.used:
                self.values[name] = self.code.call_function(operator.getitem, (result, index)) if many else result

    def as_tensor(self, name: str) -> fx.Node:
        if name not in self.held and name not in self.graph.constants:
            return self.values[name]
        node = Node(":Copy", name.partition("\0")[0], (name,), (name,))
        with blaming(node):
            layer = tensor_layer(node, self.graph.constants, self.held, None)
        return self.call(node.name, layer, [self.values[name]] if name in self.held else [])

    def as_numbers(self, name: str) -> Any:
        """A constant as Python numbers, and any other value as it is held."""
        return self.graph.constants[name].tolist() if name in self.graph.constants else self.values.get(name)

    def sizes_of(self, name: str) -> Sizes | None:
        constant = self.graph.constants.get(name)
        if constant is not None and constant.dtype.kind != "f" and sizes.is_small(constant):
            return Sizes(to_tensor(constant).dtype, from_ranks=False)
        return self.held.get(name)

    def sizes_result(self, node: Node) -> Sizes | None:
        """How the node's result is held, if it is arithmetic on sizes."""
        if node.op in ("Shape", "Size"):
            return Sizes(torch.int64, from_ranks=node.inputs[0] in self.held)
        constants = self.graph.constants
        varying = [name for name in node.inputs if name and name not in constants]
        if node.op not in sizes.RULES or not varying or any(name not in self.held for name in varying):
            return None
        if not all(sizes.is_small(constants[name]) for name in node.inputs if name in constants):
            return None
        if node.op in sizes.GROWING and not self.has_small_result(node):
            return None
        dtypes = [self.held[n].dtype if n in self.held else to_tensor(constants[n]).dtype for n in node.inputs if n]
        dtype = sizes.result_type(node, dtypes)
        return None if dtype is None else Sizes(dtype, all(self.held[name].from_ranks for name in varying))

    def has_small_result(self, node: Node) -> bool:
        """Whether a node that makes a tensor of a given shape makes a shape vector, and not a mask or positions."""
        shape_inputs = node.inputs[1:] if node.op == "Expand" else node.inputs
        return all(
            self.held[name].from_ranks
            if name in self.held
            else abs(self.graph.constants[name]).prod() <= sizes.MAX_COUNT
            for name in shape_inputs
        )

    def sizes_layer(self, node: Node, result: Sizes) -> Layer:
        constants = self.graph.constants
        slots = [
            ("literal", constants[name].tolist() if name else None)
            if name in constants or not name
            else ("value", None)
            for name in _without_trailing_gaps(node.inputs)
        ]
        run, attributes = sizes.bound(node, _plain_attributes(node), result.dtype)
        return Layer(node.name, run, slots, attributes)


def _stays_true(body: Graph) -> bool:
    """Whether a Loop's body returns the condition that it was given, or a constant true."""
    name = body.outputs[0].name
    for node in reversed(body.nodes):
        name = node.inputs[0] if node.op == "Identity" and node.outputs[0] == name else name
    return name == body.inputs[1].name or (name in body.constants and bool(body.constants[name].all()))


def _without_trailing_gaps(names: tuple[str, ...]) -> tuple[str, ...]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]


def _plain_attributes(node: Node) -> dict[str, Any]:
    """A tensor attribute, which holds a single value, becomes (value, dtype)."""
    return {
        key: (to_tensor(value).item(), to_tensor(value).dtype) if isinstance(value, np.ndarray) else value
        for key, value in node.attributes.items()
    }
