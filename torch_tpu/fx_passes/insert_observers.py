"""Puts an observer after every float tensor whose range lowering may need."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torch_tpu.fx_ir.graph import add_call, layer_of, with_bodies
from torch_tpu.fx_ir.observed import channel_axis, is_observed
from torch_tpu.ir.layer import Layer

# Takes the tensor's layer, its value, the axis of its channels if a weight multiplies them, and whether it is an input.
Record = Callable[[Layer, torch.Tensor, int | None, bool], None]


@dataclass(frozen=True, eq=False)
class Observe:
    record: Record
    layer: Layer
    axis: int | None
    is_input: bool

    @property
    def __name__(self) -> str:
        return "observe"

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        self.record(self.layer, x, self.axis, self.is_input)
        return x


def insert_observers(graph: fx.Graph, record: Record) -> None:
    for part in with_bodies(graph):
        for node in [node for node in part.nodes if is_observed(node)]:
            is_input = part is graph and node.op == "placeholder" and not node.meta.get("mask")
            observe = Observe(record, layer_of(node), channel_axis(node), is_input)
            with part.inserting_after(node):
                observer = add_call(part, observe, {"x": node}, **node.meta)
            node.replace_all_uses_with(observer, delete_user_cb=lambda user, observer=observer: user is not observer)  # type: ignore[misc]
