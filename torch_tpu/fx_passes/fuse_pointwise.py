"""Merges each run of nodes that is a non-linear function of one tensor, so that it becomes one lookup table.

That covers a lone sigmoid as well as hard swish spelt out as add, clamp and mul. A table interpolates, so for
integers a function with a jump is left to its own rules, unless its input is a trained byte.
"""

import math
from typing import Any, NamedTuple

from torch import fx

from torch_tpu.fx_ir.composites import Fused, Pointwise
from torch_tpu.fx_ir.fake_quant import FAKE_QUANT
from torch_tpu.fx_ir.formulas import FORMULAS, INPUT, LINEAR, STEPS, Expression, clamp, constant
from torch_tpu.fx_ir.graph import (
    MOVEMENT,
    arguments,
    aten,
    constant_of,
    extract,
    is_f32,
    layer_of,
    op_of,
    operand,
    rewrite,
    shape_of,
)
from torch_tpu.ir.formula import has_jump
from torch_tpu.ir.ops import MAX_FORMULA_STEPS


class _Run(NamedTuple):
    """How a node follows from `source`, through `nodes`."""

    source: fx.Node
    expression: Expression
    nodes: tuple[fx.Node, ...]
    curved: bool


def fuse_pointwise(graph: fx.Graph, for_integers: bool = False) -> None:
    longest: dict[fx.Node, _Run] = {}
    runs: dict[fx.Node, _Run] = {}
    for node in graph.nodes:
        found = _extend(node, longest) or _extend(node, {})
        if found:
            longest[node] = found
        if found and for_integers and _jumps(found):  # a later node may close the jump, as x × (x > 0) does
            found = next((run for run in (_extend(node, runs), _extend(node, {})) if run and not _jumps(run)), None)
        if found:
            runs[node] = found
    for node, (source, expression, nodes, curved) in reversed(runs.items()):
        if curved and is_f32(node) and not node._erased:
            layer = layer_of(nodes[0])
            for later in nodes[1:]:
                layer = layer.followed_by(layer_of(later))
            shared = any(user not in nodes for earlier in nodes[:-1] for user in earlier.users)
            target = Pointwise(extract([source], nodes, [node]), expression.steps())
            rewrite(node, target, {"x": source}, layer_of(node) if shared else layer)


def _jumps(run: _Run) -> bool:
    source = run.source
    while op_of(source) in MOVEMENT:
        source = operand(source)
    if op_of(source) is FAKE_QUANT and source.kwargs["qmax"] - source.kwargs["qmin"] < 256:  # type: ignore[operator]
        return False
    return any(op_of(node) in STEPS for node in run.nodes) and has_jump(run.expression.steps())


def _extend(node: fx.Node, runs: dict[fx.Node, _Run]) -> _Run | None:
    fused = node.target if isinstance(node.target, Fused) else None
    op = getattr(fused.op, "overloadpacket", None) if fused else op_of(node)
    if op not in FORMULAS or not (is_f32(node) or str(node.meta["dtype"]) == "torch.bool"):
        return None
    if fused and fused.scale is not None and len(fused.scale) > 1:
        return None
    tensors = [x for x in node.all_input_nodes if constant_of(x) is None]
    parts = {x: runs.get(x) or _Run(x, INPUT, (), False) for x in tensors}
    if len({part.source for part in parts.values()}) > 1:
        # One operand may be the source of the others while being a function of something earlier itself.
        sources = {part.source for part in parts.values()}
        parts = {x: _Run(x, INPUT, (), False) if x in sources else part for x, part in parts.items()}
    sources = {part.source for part in parts.values()}
    if len(sources) != 1 or not is_f32(source := sources.pop()) or shape_of(source) != shape_of(node):
        return None
    if any(value is not None and value.numel() != 1 for value in map(constant_of, node.all_input_nodes)):
        return None

    def term(x: Any) -> Any:
        return (
            x if not isinstance(x, fx.Node) else parts[x].expression if x in parts else constant(x.meta["value"].item())
        )

    expression = FORMULAS[op](*map(term, arguments(node).values()))
    if expression is None:
        return None
    if fused and fused.scale is not None and fused.shift is not None:
        expression = _scaled(expression, fused.scale.item()) + fused.shift.item()
    if fused and fused.clamps:
        expression = clamp(expression, *fused.clamp)
    if len(expression.steps()) > MAX_FORMULA_STEPS:
        return None
    nodes = tuple(dict.fromkeys(earlier for part in parts.values() for earlier in part.nodes))
    linear = op in LINEAR and (op is aten.alias or op is aten._to_copy or len(tensors) == 1) and not _squares(node, op)
    return _Run(source, expression, (*nodes, node), not linear or any(part.curved for part in parts.values()))


def _scaled(expression: Expression, scale: float) -> Expression:
    """x / 49 was folded to a product, which at x = 49 falls short of 1."""
    divides = 0 < abs(scale) < 1 and math.isclose(1 / scale, round(1 / scale), rel_tol=1e-15)
    return expression / round(1 / scale) if divides else expression * scale


def _squares(node: fx.Node, op: Any) -> bool:
    """Whether the node multiplies or divides by a tensor that is not constant on both sides."""
    first, second = (*arguments(node).values(), None)[:2]
    return (op is aten.mul and first is second) or (op is aten.div and constant_of(second) is None)
