"""Gives each traced op a layer name for people, and a key that is the same at every shape and in every process."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from torch_tpu.fx_ir.graph import MOVEMENT, aten, inputs_of, layer_of, op_of
from torch_tpu.ir.layer import Layer


class Place(NamedTuple):
    """Where in the user's model the tracer is. A `leaf` module has no modules inside it."""

    path: str = ""
    leaf: bool = False
    source: str = ""
    site: str = ""


_MOVEMENT_NAMES = {op.__name__ for op in MOVEMENT}
_JOINS = frozenset((aten.cat, aten.index_copy, aten.index_put))
_MAX_READERS = 6


class Namer:
    """`counts` holds how often each op has occurred in each module, in the earlier graphs of the same call too."""

    def __init__(self, counts: Counter[tuple[str, str]] | None = None) -> None:
        self.counts = Counter(counts)
        self.place = Place()
        self.scope = ""

    def _next(self, path: str, label: str) -> int:
        self.counts[path, label] += 1
        return self.counts[path, label] - 1

    def layer(self, op: str) -> Layer:
        path, leaf, source, site = self.place
        label = self.scope + op.strip("_")
        occurrence = self._next(path, label)
        key = f"{path}:{label}" + (f"#{occurrence}" if occurrence else "")
        name = ".".join(filter(None, (path, label))) + (f"_{occurrence}" if occurrence else "")
        if leaf and path and op not in _MOVEMENT_NAMES and not self._next(path, ""):
            name = path
        return Layer(name, key, (path, name), source, site)

    def part(self, layer: Layer, index: int) -> Layer:
        """The layer of one result of an op that has several."""
        return replace(layer, key=f"{layer.key}[{index}]", name=f"{layer.name}.{index}" if index else layer.name)

    def name_inputs(self, graph: fx.Graph) -> None:
        """Keys each input by the first op that computes with it, since argument names and order vary between calls."""
        for number, node in enumerate(inputs_of(graph)):
            reader = node
            while reader.users and (reader is node or op_of(reader) in MOVEMENT):
                reader = next(iter(reader.users))
            key = layer_of(reader).key
            node.meta["layer"] = Layer(f"input_{number}", f"{key}<input{self._next(key, '<input') or ''}")


def name_readers(graph: fx.Graph) -> None:
    """Tells each layer which ops read its value.

    A value has another key when the graph is cut elsewhere, or when it comes from a cache. Its readers keep theirs.
    Ops that only move values are no readers, since they come and go with shapes.
    """
    readers: dict[fx.Node, list[str]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if not (layer := node.meta.get("layer")):
            continue
        own, op = tuple(dict.fromkeys(readers[node]))[:_MAX_READERS], op_of(node)
        node.meta["layer"] = replace(layer, readers=own, borrows=node.op == "placeholder" or op in _JOINS)
        operands: list[fx.Node] = []
        fx.node.map_arg(node.kwargs, operands.append)
        for slot, x in enumerate(operands):
            direct = () if op in MOVEMENT else (f"{layer.key}<{slot} {layer.site}".rstrip(),)
            readers[x][:0] = (*direct, *own) if op in MOVEMENT or op in _JOINS else direct
