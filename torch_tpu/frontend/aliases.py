"""Keeps the float graph functional when the traced code writes through views."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tpu.fx_ir.graph import add_call, aten, op_of, operand, shape_of


@dataclass(eq=False)
class Storage:
    """A tensor that owns memory: its current value, and how eager laid it out."""

    node: fx.Node
    strides: tuple[int, ...]
    offset: int
    position: int | None = None  # among the traced function's arguments
    writes: int = 0


class Alias(NamedTuple):
    """A storage seen through `views`, a chain of nodes that was current after `writes` writes to it."""

    storage: Storage
    views: tuple[fx.Node, ...] = ()
    writes: int = 0

    def refreshed(self) -> "Alias":
        if self.writes == self.storage.writes:
            return self
        views, node = [], self.storage.node
        for view in self.views:
            node = add_call(node.graph, view.target, {**view.kwargs, "self": node}, **view.meta)
            node.meta["constant"] = self.storage.node.meta["constant"]
            if layer := view.meta.get("layer"):  # its values are new, and so is its range
                node.meta["layer"] = replace(layer, key=f"{layer.key.partition('@')[0]}@{self.storage.writes}")
            views.append(node)
        return Alias(self.storage, tuple(views), self.storage.writes)

    @property
    def node(self) -> fx.Node:
        return self.views[-1] if self.views else self.storage.node

    def write(self, value: fx.Node, layer: Any) -> None:
        """Gives the storage the value that it has once `value` is written through this alias."""
        for view in reversed(self.refreshed().views):
            value = _scatter(view, value, layer)
        self.storage.node = value
        self.storage.writes += 1


def _scatter(view: fx.Node, value: fx.Node, layer: Any) -> fx.Node:
    """The parent of `view`, with `value` in the view's place."""
    parent, args = operand(view), dict(view.kwargs)
    shape = shape_of(parent)

    def emit(target: Any, out: Any, label: str, **kwargs: Any) -> fx.Node:
        meta = {
            "shape": tuple(out),
            "dtype": parent.meta["dtype"],
            "layer": layer(label),
            "written": label == "scatter",
        }
        node = add_call(view.graph, target, kwargs, **meta)
        node.meta["constant"] = all(source.meta.get("constant", True) for source in node.all_input_nodes)
        return node

    def reshape(node: fx.Node, out: Any) -> fx.Node:
        return emit(aten.reshape.default, out, "reshape", self=node, shape=list(out))

    if op_of(view) is aten.reshape:
        return reshape(value, shape)
    if op_of(view) is aten.permute:
        return emit(
            aten.permute.default, shape, "permute", self=value, dims=torch.tensor(args["dims"]).argsort().tolist()
        )
    if op_of(view) is aten.select or (op_of(view) is aten.slice and args["step"] == 1):
        dim: int = args["dim"] % len(shape)  # type: ignore[assignment,operator]
        whole = range(shape[dim])
        start = whole[args["index"]] if "index" in args else whole[args["start"] : args["end"]].start  # type: ignore
        end = start + (1 if "index" in args else shape_of(view)[dim])

        def sized(length: int) -> tuple[int, ...]:
            return (*shape[:dim], length, *shape[dim + 1 :])

        def part(low: int, high: int) -> fx.Node:
            return emit(
                aten.slice.Tensor, sized(high - low), "slice", self=parent, dim=dim, start=low, end=high, step=1
            )

        parts = [part(0, start), reshape(value, sized(end - start)), part(end, shape[dim])]
        return emit(aten.cat.default, shape, "scatter", tensors=[p for p in parts if shape_of(p)[dim]], dim=dim)
    size, count = math.prod(shape), math.prod(shape_of(view))
    sources = torch.arange(size)
    sources[view.target(**{**args, "self": sources.view(shape)}).flatten().clone()] = size + torch.arange(count)  # type: ignore
    both = emit(
        aten.cat.default, [size + count], "scatter", tensors=[reshape(parent, [size]), reshape(value, [count])], dim=0
    )
    return reshape(emit(aten.index_select.default, [size], "index_select", self=both, dim=0, index=sources), shape)
