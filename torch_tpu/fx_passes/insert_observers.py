"""Puts an observer after every float tensor whose range lowering may need."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torch_tpu.frontend.composites import Fused
from torch_tpu.frontend.graph import Layer, add_call, aten, is_f32, layer_of, op_of, operand, shape_of, with_bodies

# Takes the tensor's layer, its value, the axis of its channels if a weight multiplies them, and whether it is an input.
Record = Callable[[Layer, torch.Tensor, int | None, bool], None]
_SAME_VALUES = (aten.reshape, aten.permute, aten.expand, aten.alias)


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


def is_observed(node: fx.Node) -> bool:
    if not is_f32(node) or node.op == "get_attr" or not node.users:
        return False
    if node.meta.get("mask") and all(user.meta.get("exact") for user in node.users):
        return False
    return op_of(node) not in _SAME_VALUES or channel_axis(node) is not None


def observed_source(node: fx.Node) -> fx.Node:
    """The node whose observer sees this one's values."""
    while op_of(node) in _SAME_VALUES and not is_observed(node):
        node = operand(node)
    return node


def channel_axis(node: fx.Node) -> int | None:
    """The axis that the first convolution or linear layer to read this tensor sums over."""
    if "channel_axis" in node.meta:  # in a stage, which holds only some of the readers
        return node.meta["channel_axis"]
    for user in node.users:
        target = user.target.op if isinstance(user.target, Fused) else user.target
        if user.kwargs.get("input") is node and target in (aten.convolution.default, aten.linear.default):
            return 1 if target is aten.convolution.default else len(shape_of(node)) - 1
    # A slice that takes everything leaves such a view. At another shape it is a slice, whose channels are these.
    views = (user for user in node.users if op_of(user) is aten.reshape and shape_of(user) == shape_of(node))
    return next((axis for view in views if (axis := channel_axis(view)) is not None), None)
