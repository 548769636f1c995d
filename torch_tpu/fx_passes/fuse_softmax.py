"""Finds a softmax that was spelt as exponentials over their sum, whose small terms 8 bits would round to nothing."""

import math
from typing import Any

from torch import fx

from torch_tpu.fx_ir.composites import softmax
from torch_tpu.fx_ir.graph import aten, constant_of, is_f32, op_of, operand, rewrite, shape_of


def fuse_softmax(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) is not aten.div or node.kwargs.get("rounding_mode") or op_of(operand(node)) is not aten.exp:
            continue
        powers = operand(node)
        x, axis = operand(powers), _row_axis(node.kwargs["other"], aten.sum, powers)
        if axis is None or not is_f32(x) or shape_of(x) != shape_of(node):
            continue
        if op_of(x) is aten.sub and _row_axis(x.kwargs["other"], aten.amax, operand(x)) == axis:
            x = operand(x)  # a row's own constant changes nothing
        rewrite(node, softmax, {"x": x, "dim": axis, "keep": None})


def _row_axis(node: Any, reduction: Any, x: Any) -> int | None:
    """The axis, if the node is that reduction of `x` along one, lined up with `x` again."""
    while op_of(node) is aten.expand:
        node = operand(node)
    lined_up = node
    while op_of(node) is aten.reshape or _is_idle_maximum(node):
        node = next(source for source in node.all_input_nodes if constant_of(source) is None)
    if op_of(node) is not reduction or operand(node) is not x or len(node.kwargs.get("dim") or ()) != 1:
        return None
    axis = node.kwargs["dim"][0] % max(len(shape_of(x)), 1)
    return axis if shape_of(lined_up) == (*shape_of(x)[:axis], 1, *shape_of(x)[axis + 1 :]) else None


def _is_idle_maximum(node: Any) -> bool:
    """JAX starts each maximum from −inf."""
    if op_of(node) is not aten.maximum:
        return False
    values = (constant_of(side) for side in node.kwargs.values())
    return any(value is not None and value.numel() == 1 and float(value) == -math.inf for value in values)
