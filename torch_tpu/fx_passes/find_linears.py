"""Turns a matmul against a constant matrix into a linear layer, whose weights are quantised per channel."""

from torch import fx

from torch_tpu.fx_ir.graph import add_constant, arguments, aten, constant_of, is_f32, op_of, rewrite


def find_linears(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) is not aten.matmul or not is_f32(node):
            continue
        x, other = arguments(node).values()
        matrix = constant_of(other)
        if matrix is not None and matrix.ndim == 2:
            with graph.inserting_before(node):
                weight = add_constant(graph, matrix.T)
            if "steps" in other.meta:
                weight.meta["steps"] = other.meta["steps"].T
            rewrite(node, aten.linear.default, {"input": x, "weight": weight, "bias": None})
