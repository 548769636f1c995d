"""Turns a matmul against a constant matrix into a linear layer, whose weights are quantised per channel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.graph import arguments, aten, constant_of, is_f32, layer_of, op_of, shape_of, substitute
from torch_tpu.fx_ir.spelling import Spelling


def find_linears(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) is not aten.matmul or not is_f32(node):
            continue
        s, (left, right) = Spelling(node), arguments(node).values()
        if _is_matrix(right):
            substitute(node, _linear(s, left, right, shape_of(node), torch.t))
        elif _is_matrix(left) and len(shape_of(right)) > 1:  # a filter bank, say
            *batch, rows, columns = shape_of(node)
            y = _linear(s, _turned(s, right, "input"), left, (*batch, columns, rows), torch.detach)
            substitute(node, _turned(s, y, "output"))


def _is_matrix(node: fx.Node) -> bool:
    return constant_of(node) is not None and len(shape_of(node)) == 2


def _linear(s: Spelling, x: fx.Node, matrix: fx.Node, shape: tuple[int, ...], turn: Callable[..., Any]) -> fx.Node:
    weight = s.constant(turn(matrix.meta["value"]))
    if "steps" in matrix.meta:
        weight.meta["steps"] = turn(matrix.meta["steps"])
    linear = s.add(aten.linear.default, "linear", shape, input=x, weight=weight, bias=None)
    linear.meta["layer"] = layer_of(s.node)  # it holds the product's values, so it has the product's range
    return linear


def _turned(s: Spelling, x: fx.Node, role: str) -> fx.Node:
    *batch, rows, columns = shape_of(x)
    dims = [*range(len(batch)), len(batch) + 1, len(batch)]
    return s.add(aten.permute.default, role, (*batch, columns, rows), self=x, dims=dims)
