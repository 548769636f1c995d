"""Takes each row's maximum off attention scores that come from trained quantisers, which changes no probability.

Softmax reads 16 bits. With no calibration those would have to span the product's worst case; after this pass they span
only the scores near enough to the maximum to count.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.composites import Fused, softmax
from torch_tpu.fx_ir.fake_quant import FAKE_QUANT, real_range
from torch_tpu.fx_ir.graph import MOVEMENT, add_call, aten, layer_of, op_of, operand, shape_of

REACH = 15.99  # a score this far below the maximum has a probability of 1e-7
NARROW_ENOUGH = 32  # scores that provably stay within this lose too little in 16 bits to be worth more ops


def centre_scores(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) is softmax and _worst_score(operand(node)) > NARROW_ENOUGH:
            with graph.inserting_before(node):
                node.update_kwarg("x", _centred(node))


def _centred(node: fx.Node) -> fx.Node:
    x, layer, shape = operand(node), layer_of(node), shape_of(node)
    dim, keep = node.kwargs["dim"], node.kwargs["keep"]
    row = tuple(1 if axis == dim % len(shape) else size for axis, size in enumerate(shape))  # type: ignore[operator]

    def emit(target: Any, role: str, sizes: tuple[int, ...], /, **kwargs: Any) -> fx.Node:
        named = replace(layer, name=f"{layer.name}.{role}", key=f"{layer.key}.{role}")
        return add_call(node.graph, target, kwargs, shape=sizes, dtype=torch.float32, layer=named)

    counted = x
    if keep is not None:
        least = emit(aten.amin.default, "least", row, self=x, dim=[dim], keepdim=True)
        counted = emit(aten.where.self, "kept", shape, condition=keep, self=x, other=least)
    most = emit(aten.amax.default, "most", row, self=counted, dim=[dim], keepdim=True)
    return emit(Fused(aten.sub.Tensor, clamp=(-REACH, 0.0)), "centred", shape, self=x, other=most, alpha=1)


def _worst_score(node: Any) -> float:
    """The largest that a product of two quantised tensors behind `node` can be, or 0 if there is none."""
    node = _before_movement(node)
    fused = node.target if isinstance(getattr(node, "target", None), Fused) else None
    op = getattr(fused.op, "overloadpacket", None) if fused else op_of(node)
    factor = float(fused.scale.abs().max()) if fused and fused.scale is not None else 1.0
    if op in (aten.add, aten.alias):
        return factor * max(map(_worst_score, node.all_input_nodes))
    if op is not aten.matmul:
        return 0.0
    sides = [_before_movement(node.kwargs[name]) for name in ("self", "other")]
    ranges = [real_range(side) if op_of(side) is FAKE_QUANT else None for side in sides]
    depth = shape_of(node.kwargs["self"])[-1]
    return factor * depth * math.prod(max(map(abs, bounds)) if bounds else 0.0 for bounds in ranges)


def _before_movement(node: Any) -> Any:
    while op_of(node) in MOVEMENT:
        node = operand(node)
    return node
