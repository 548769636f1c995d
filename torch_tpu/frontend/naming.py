"""Gives each traced op a layer name for people, and a key that is the same at every shape and in every process."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from torch_tpu.fx_ir.graph import MOVEMENT, inputs_of, layer_of, op_of
from torch_tpu.ir.layer import Layer


class Place(NamedTuple):
    """Where in the user's model the tracer is. A `leaf` module has no modules inside it."""

    path: str = ""
    leaf: bool = False
    source: str = ""
    site: str = ""


_MOVEMENT_NAMES = {op.__name__ for op in MOVEMENT}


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
