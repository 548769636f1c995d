"""Runs a new batch size on a program that was built for another, where no op mixes samples."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_tpu.backend.dynamo_graph import Captured
from torch_tpu.compiler.pipeline import Compiled

_TAKE_SIZES = ("view", "reshape", "expand", "unflatten")
_FOLLOW_PLACE = ("roll", "tril", "triu")  # these may leave a small batch alone, and not a larger one


def batched_arguments(module: fx.GraphModule) -> frozenset[int]:
    """The arguments that are a symbolic batch size, or have it as their first axis, if it changes only first axes.

    Dynamo's guards have then shown that every batch size takes these same ops, with the same constants.
    """
    examples = {node: tree_leaves(node.meta.get("example_value")) for node in module.graph.nodes}
    firsts = {
        position: x.shape[0].node.expr
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        for x in examples[node]
        if isinstance(x, torch.Tensor) and x.ndim and isinstance(x.shape[0], torch.SymInt)
    }
    if len(symbols := set(firsts.values())) != 1 or not (batch := symbols.pop()).is_Symbol:
        return frozenset()

    def varies(size: Any) -> bool:
        return isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) and batch in size.node.expr.free_symbols

    def is_batched(x: Any) -> bool:
        in_front = isinstance(x, torch.Tensor) and x.ndim > 0 and varies(x.shape[0])
        return in_front and not (x.shape[0].node.expr / batch).has(batch) and not any(map(varies, x.shape[1:]))

    for node in module.graph.nodes:
        read = [x for source in node.all_input_nodes for x in examples[source]]
        made = [y for y in examples[node] if isinstance(y, torch.Tensor)]
        name = getattr(node.target, "__name__", node.target)
        if node.op == "output":
            holds = all(is_batched(y) and y.shape[0].node.expr == batch for y in read)
        elif any(map(is_batched, read)) or any(varies(size) for y in made for size in y.shape):
            holds = all(map(is_batched, made)) and name not in _FOLLOW_PLACE
        else:
            holds = True
        if not holds or node.op == "get_attr" or (made and any(map(varies, read)) and name not in _TAKE_SIZES):
            return frozenset()
    sizes = (n for n, node in enumerate(module.graph.find_nodes(op="placeholder")) if any(map(varies, examples[node])))
    return frozenset((*firsts, *sizes))


class AnyBatch(NamedTuple):
    """`compiled` takes any number of samples, and runs `size` at a time."""

    compiled: Compiled
    size: int

    @staticmethod
    def of(captured: Captured, compiled: Compiled, positions: Collection[int]) -> "AnyBatch | None":
        """None unless the result is sure to be the same, bit for bit, as from a program of its own."""
        trace, stages = captured.trace, compiled.device_stages
        plain = all(not y.view and (not y.strides or y.strides[0] == max(y.strides)) for y in trace.results)
        if len(compiled.steps) != 1 or not stages or compiled.constants or trace.mutated or not plain:
            return None
        step = compiled.steps[0]
        shares = stages[0].for_any_batch([trace.positions[number] in positions for number in step.inputs])
        return AnyBatch(replace(compiled, steps=[step._replace(run=shares)]), shares.size) if shares else None
