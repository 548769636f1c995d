"""The float graph: a functional FX graph of ATen ops with static shapes.

Every argument is a keyword, named by the op's schema. A constant is a `get_attr` node that holds its own value. Half
precision floats count as f32, and every tensor is on the CPU.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torch_tpu.ir.formats.text import name_text
from torch_tpu.ir.layer import Layer

aten = torch.ops.aten
Watcher = Callable[[fx.Node, Any], None]

# Ops whose output holds only elements of their first argument.
MOVEMENT = frozenset((aten.reshape, aten.permute, aten.slice, aten.select, aten.expand, aten.index_select, aten.alias))


def layer_of(node: fx.Node) -> Layer:
    return node.meta.get("layer") or Layer(node.name)


def shape_of(node: fx.Node) -> tuple[int, ...]:
    return node.meta["shape"]


def is_f32(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("dtype") == torch.float32


def constant_of(argument: Any) -> torch.Tensor | None:
    """The value of a constant node or a Python number."""
    if isinstance(argument, bool | int | float):
        return torch.tensor(argument, dtype=torch.float64)
    return argument.meta.get("value") if isinstance(argument, fx.Node) else None


def op_of(node: Any) -> Any:
    """The op of a call, without its overload."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def op_name(target: Any) -> str:
    return getattr(target, "overloadpacket", target).__name__


def operand(node: fx.Node) -> Any:
    """The first argument, which schemas call `self`, `input` or `x`."""
    return next(iter(node.kwargs.values()))


def arguments(node: fx.Node) -> dict[str, Any]:
    return dict(node.kwargs)


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs_of(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def add_constant(graph: fx.Graph, value: torch.Tensor, name: str = "constant") -> fx.Node:
    node = graph.create_node("get_attr", name, name="constant")
    node.meta.update(value=value, shape=tuple(value.shape), dtype=value.dtype)
    return node


def add_call(graph: fx.Graph, target: Any, kwargs: dict[str, Any], **meta: Any) -> fx.Node:
    """Tensors among the arguments become constants."""
    kwargs = {key: add_constant(graph, x) if isinstance(x, torch.Tensor) else x for key, x in kwargs.items()}
    return _new_call(graph, target, op_name(target), (), kwargs, meta)


def _new_call(graph: fx.Graph, target: Any, name: str, args: Any, kwargs: Any, meta: dict[str, Any]) -> fx.Node:
    node = graph.create_node("call_function", target, name=name)
    node._update_args_kwargs(args, kwargs)  # create_node would first search them for symbols, which is slow
    node.meta.update(meta)
    return node


def rewrite(node: fx.Node, target: Any, kwargs: dict[str, Any], layer: Layer | None = None) -> fx.Node:
    """Replaces `node` with another call that gives the same value."""
    with node.graph.inserting_before(node):
        new = add_call(node.graph, target, kwargs, **{**node.meta, "layer": layer or layer_of(node)})
    substitute(node, new)
    return new


def substitute(node: fx.Node, new: fx.Node) -> None:
    """Redirects the users of `node`, and erases it with every node that only it used."""
    node.replace_all_uses_with(new)
    _erase_unused([node])


def remove_dead(graph: fx.Graph) -> None:
    _erase_unused(graph.nodes)


def _erase_unused(nodes: Iterable[fx.Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not (node.users or node._erased or node.op in ("placeholder", "output") or is_random(node.target)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes themselves and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def extract(inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], outputs: Sequence[fx.Node]) -> fx.Graph:
    """A new graph that computes `nodes`, in their order, from `inputs` and constants."""
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node.op == "call_function":
                given = fx.node.map_arg(node.args, copy), fx.node.map_arg(node.kwargs, copy)
                copies[node] = _new_call(graph, node.target, node.name, *given, node.meta)
            else:
                copies[node] = graph.node_copy(node)
            if "body" in node.meta:
                copies[node].meta["body"] = body = duplicate(node.meta["body"])
                copies[node].update_kwarg("body", Body(body))  # type: ignore[arg-type]
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output([copy(node) for node in outputs])
    return graph


def duplicate(graph: fx.Graph) -> fx.Graph:
    return extract(inputs_of(graph), (n for n in graph.nodes if n.op == "call_function"), outputs_of(graph))


class Body:
    """A graph as the argument of a node."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def __repr__(self) -> str:
        return f"<body of {len(self.graph.nodes)} nodes>"


def with_bodies(graph: fx.Graph) -> list[fx.Graph]:
    return [graph, *(node.meta["body"] for node in graph.nodes if "body" in node.meta)]


def call(node: fx.Node, lookup: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lookup)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def run(graph: fx.Graph, inputs: Sequence[torch.Tensor], watch: Watcher | None = None) -> list[torch.Tensor]:
    """Runs the graph in eager PyTorch. A value is dropped after its last use."""
    values: dict[fx.Node, Any] = dict(zip(inputs_of(graph), inputs, strict=True))
    uses = {node: len(node.users) for node in graph.nodes}
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = node.meta["value"]
        elif node.op == "call_function":
            values[node] = call(node, values.__getitem__)
            for source in node.all_input_nodes:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
        if watch and node.op in ("placeholder", "call_function"):
            watch(node, values[node])
    return [values[node] for node in outputs_of(graph)]


def describe(graph: fx.Graph) -> str:
    """One line for each computed node, with its layer and shape."""
    lines = []
    for node in graph.nodes:
        if node.op != "get_attr":
            shape = list(node.meta["shape"]) if "shape" in node.meta and node.target is not operator.getitem else ""
            layer = layer_of(node)
            lines.append(f"{node.format_node()}  # {replace(layer, name=name_text(layer.name))} {shape}")
    return "\n".join(lines) + "\n"
