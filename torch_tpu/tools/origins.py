"""Finds which key of a calibration table holds each tensor of an imported model's file."""

from collections import Counter
from collections.abc import Container, Iterator

from torch import fx

from torch_tpu.backend.session import Session
from torch_tpu.fx_ir.graph import aten, inputs_of, layer_of, op_of, operand

_SAME_VALUES = (aten.reshape, aten.permute, aten.alias)


def origins(session: Session, keys: Container[str]) -> dict[str, str]:
    """From the file's names to those of `keys`. A tensor that is fused away has none. It is empty for other models."""
    names = session.names()
    layers: list[tuple[str, tuple[str, ...]]] = [
        (names.label(path), getattr(module, "_tpu_outputs", ())) for path, module in names.modules.items()
    ]
    uses = Counter(label for label, _ in layers)
    results = {label: outputs[0] for label, outputs in layers if len(outputs) == 1 and uses[label] == 1}
    graphs = session.traced_graphs() if results else []
    found = {layer_of(x).name: layer_of(x).key for graph in graphs[:1] for x in inputs_of(graph)}
    for graph in graphs:
        found |= {results[label]: key for label, key in _last_values(graph, keys) if label in results}
    return {name: key for name, key in found.items() if key in keys and "\0" not in name}


def _last_values(graph: fx.Graph, keys: Container[str]) -> Iterator[tuple[str, str]]:
    """Each layer's label, and the key of the value that it returns."""
    last = {_label(node): node for node in graph.nodes if node.op == "call_function"}
    for label, node in last.items():
        while layer_of(node).key not in keys and op_of(node) in _SAME_VALUES and _label(operand(node)) == label:
            node = operand(node)
        yield label, layer_of(node).key


def _label(node: fx.Node) -> str:
    return next(iter(layer_of(node).paths), "")
