"""Notes, on a traced graph, what becomes of its outputs: which are returned, and which are inputs of the next call."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import fx

from torch_tpu.fx_ir.graph import ancestors, aten, inputs_of, op_of, operand, outputs_of


class Carried(NamedTuple):
    """A placeholder's `meta["carried"]`: the graph's output at `place` is its value in the next call.

    If that is a scatter into it, `rows` has the axis, and the place of the output that holds the positions.
    """

    name: str
    place: int
    rows: tuple[int, int] | None = None


class Roles(NamedTuple):
    """Outputs, by place. The `exact` ones overwrite a tensor of the user's, and need no weights."""

    returned: frozenset[int]
    exact: frozenset[int] = frozenset()


def has_weights(node: fx.Node) -> bool:
    return node.op == "call_function" and ("weight" in node.kwargs or op_of(node) is aten.matmul)


def needs_weights(node: fx.Node) -> bool:
    return any(map(has_weights, ancestors([node])))


def place_of(graph: fx.Graph, node: fx.Node) -> int:
    """The node's place among the outputs, which it joins if it is not there."""
    if node not in (outputs := outputs_of(graph)):
        graph.output_node().args = (outputs := [*outputs, node],)
    return outputs.index(node)


def remembered(read: Collection[fx.Node], successors: Mapping[fx.Node, fx.Node]) -> list[fx.Node]:
    """The inputs whose values reach the `read` nodes in some later call. `successors` has each one's next value."""
    reached = ancestors(read)
    while more := [new for old, new in successors.items() if old in reached and new not in reached]:
        reached |= ancestors(more)
    return [old for old in successors if old in reached]


def scatter_into(old: fx.Node, new: fx.Node) -> tuple[int, fx.Node] | None:
    """The axis and the positions, if `new` is `old` with some slices replaced."""
    if op_of(new) is aten.index_copy and operand(new) is old:
        return new.kwargs["dim"] % len(old.meta["shape"]), new.kwargs["index"]  # type: ignore
    if op_of(new) is aten.index_put and operand(new) is old:
        given: Any = new.kwargs["indices"]
        indices = [(axis, index) for axis, index in enumerate(given) if index is not None]
        return indices[0] if len(indices) == 1 and indices[0][1].meta["dtype"].itemsize > 1 else None
    return None


def carried_inputs(graph: fx.Graph) -> dict[fx.Node, Carried]:
    return {node: node.meta["carried"] for node in inputs_of(graph) if "carried" in node.meta}
