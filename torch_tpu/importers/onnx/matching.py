"""What a fusion looks back through: the nodes before it, by what they produce."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from torch_tpu.importers.onnx.graph import Graph, Node, derived_name


class View:
    """The nodes so far, searchable by what they produce."""

    def __init__(self, graph: Graph) -> None:
        self.constants = dict(graph.constants)
        self.nodes: list[Node] = []
        self.position: dict[str, int] = {}
        self.aliases: dict[str, str] = {}
        self.users = Counter(name for node in graph.nodes for name in node.reads())
        self.users.update(port.name for port in graph.outputs)

    def add(self, node: Node) -> None:
        if node.op == "Identity":
            self.aliases[node.outputs[0]] = node.inputs[0]
            self.users[node.inputs[0]] += self.users[node.outputs[0]] - 1
        self.position.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.nodes[self.position[name]] if name and name in self.position else None
        return node if node is not None and node.op in ops and node.outputs[0] == name else None

    def only_for_us(self, name: str, *ops: str) -> Node | None:
        return self.made_by(name, *ops) if self.users[name] == 1 else None

    def number(self, name: str) -> float | None:
        value = self.constants.get(name)
        return float(value) if value is not None and value.ndim == 0 else None

    def axes(self, node: Node | None) -> list[int] | None:
        """The constant axes of a reduction that keeps them."""
        if node is None or not node.attributes.get("keepdims", 1):
            return None
        axes = self.constants[node.inputs[1]].tolist() if node.input(1) in self.constants else None
        return axes or node.attributes.get("axes") or None

    def transposed(self, name: str) -> str | None:
        """A constant matrix, quantised or not, with its axes swapped."""
        quantiser = self.made_by(name, ":FakeQuant")
        values = self.constants.get(quantiser.inputs[0] if quantiser else name)
        if values is None or values.ndim != 2 or values.dtype.kind in "iub":
            return None
        result, swapped = derived_name(name, "transposed"), derived_name(name, "transposed values")
        if quantiser is None and result not in self.constants:
            self.constants[result] = np.ascontiguousarray(values.T)
        elif quantiser is not None and result not in self.position:
            self.constants[swapped] = np.ascontiguousarray(values.T)
            attributes = quantiser.attributes | {"axis": 1 - quantiser.attributes["axis"] % 2}
            self.add(Node(":FakeQuant", quantiser.name, (swapped, *quantiser.inputs[1:]), (result,), attributes))
        return result


def either_way(node: Node | None) -> Iterator[tuple[str, str]]:
    if node is not None:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]
