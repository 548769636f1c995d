"""Spells one node with several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.graph import add_call, add_constant, aten, layer_of, shape_of, substitute


class Spelling:
    """Adds nodes just before `node`, named after it by their roles. A role must be the same at every input shape."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self._added: set[fx.Node] = set()

    def add(
        self, target: Any, role: str, sizes: Sequence[int], kind: torch.dtype | None = None, /, **kwargs: Any
    ) -> fx.Node:
        """A call whose result has these sizes, and by default the dtype of `node`."""
        layer = layer_of(self.node)
        named = replace(layer, name=f"{layer.name}.{role}", key=f"{layer.key}.{role}")
        meta = {"shape": tuple(sizes), "dtype": kind or self.node.meta["dtype"], "layer": named}
        with self.node.graph.inserting_before(self.node):
            self._added.add(new := add_call(self.node.graph, target, kwargs, **meta))
        return new

    def constant(self, value: torch.Tensor) -> fx.Node:
        with self.node.graph.inserting_before(self.node):
            return add_constant(self.node.graph, value)

    def reshape(self, x: fx.Node, shape: Sequence[int]) -> fx.Node:
        if shape_of(x) == tuple(shape):
            return x
        return self.add(aten.reshape.default, "view", shape, x.meta["dtype"], self=x, shape=list(shape))

    def finish(self, result: fx.Node) -> None:
        """Replaces the node. If `result` is new it takes the node's layer, so calibration knows it by the same key."""
        if result in self._added:
            result.meta["layer"] = layer_of(self.node)
        substitute(self.node, result)
