"""Which nodes calibration observes, and along which axis it keeps statistics for each channel."""

from torch import fx

from torch_tpu.fx_ir.composites import Fused
from torch_tpu.fx_ir.graph import aten, is_f32, op_of, operand, shape_of

_SAME_VALUES = (aten.reshape, aten.permute, aten.expand, aten.alias)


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
