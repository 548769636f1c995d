"""Computes every node that depends on constants alone.

A constant that comes from a trained quantiser keeps the size of its steps in `meta["steps"]`, through views too, so
that lowering can recover its integers.
"""

import torch
from torch import fx

from torch_tpu.fx_ir.fake_quant import fake_quant
from torch_tpu.fx_ir.graph import MOVEMENT, add_constant, call, is_random, op_of, operand, substitute

FAKE_QUANT = fake_quant._opoverload.overloadpacket


def fold_constants(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op != "call_function" or is_random(node.target):
            continue
        if not all("value" in source.meta for source in node.all_input_nodes):
            continue
        node.meta["value"] = value = call(node, lambda source: source.meta["value"])
        if isinstance(value, torch.Tensor):
            with graph.inserting_before(node):
                folded = add_constant(graph, value.to(node.meta["dtype"]), "folded")
            if (steps := _steps(node, value)) is not None:
                folded.meta["steps"] = steps
            substitute(node, folded)


def _steps(node: fx.Node, value: torch.Tensor) -> torch.Tensor | None:
    if op_of(node) is FAKE_QUANT:
        return node.kwargs["scale"].meta["value"].expand(value.shape)  # type: ignore[union-attr]
    if op_of(node) in MOVEMENT and "steps" in (source := operand(node)).meta:
        return call(node, lambda argument: argument.meta["steps" if argument is source else "value"])
    return None
