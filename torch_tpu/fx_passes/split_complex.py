"""Cancels `view_as_real` against an earlier `view_as_complex`, so that the device sees only pairs of reals."""

from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.composites import as_complex, as_pairs, magnitude, power
from torch_tpu.fx_ir.graph import MOVEMENT, aten, constant_of, is_f32, op_of, operand, remove_dead, shape_of
from torch_tpu.fx_ir.spelling import Spelling


def split_complex(graph: fx.Graph) -> None:
    pairs: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if op_of(node) in (as_complex, aten.view_as_complex):
            pairs[node] = operand(node)
        elif op_of(node) in (as_pairs, aten.view_as_real) and operand(node) in pairs:
            node.replace_all_uses_with(pairs[operand(node)])
        elif op_of(node) is magnitude:
            _spell_magnitude(node)
        elif node.meta.get("dtype") == torch.complex64 and (moved := _on_pairs(node, pairs)):
            pairs[node] = moved
    remove_dead(graph)


def _on_pairs(node: fx.Node, pairs: dict[fx.Node, fx.Node]) -> fx.Node | None:
    """The same cast, conjugate, view or join, as pairs."""
    s, op, shape = Spelling(node), op_of(node), (*shape_of(node), 2)
    if op is aten._to_copy and is_f32(operand(node)):
        real = s.reshape(operand(node), (*shape[:-1], 1))
        return s.add(aten.constant_pad_nd.default, "pairs", shape, torch.float32, self=real, pad=[0, 1], value=0)
    if op is aten._conj and operand(node) in pairs:
        signs = torch.tensor([1.0, -1.0])
        return s.add(aten.mul.Tensor, "pairs", shape, torch.float32, self=pairs[operand(node)], other=signs)
    if op not in (*MOVEMENT, aten.cat) or not all(x in pairs for x in _values(node)):
        return None
    args: dict[str, Any] = dict(fx.node.map_arg(node.kwargs, lambda x: pairs.get(x, x)))  # type: ignore[arg-type]
    rank = len(shape_of(_values(node)[0]))
    if "dim" in args:
        args["dim"] %= rank
    last = {"shape": 2, "size": 2, "dims": rank}
    args |= {name: [*args[name], last[name]] for name in last.keys() & args.keys()}
    return s.add(node.target, "pairs", shape, torch.float32, **args)


def _values(node: fx.Node) -> list[fx.Node]:
    return list(operand(node)) if op_of(node) is aten.cat else [operand(node)]


def _spell_magnitude(node: fx.Node) -> None:
    """√(re² + im²). A reader that squares it again takes the sum itself."""
    s, shape = Spelling(node), shape_of(node)
    total = s.add(power, "power", shape, x=operand(node))
    for user in [user for user in node.users if _squares(user)]:
        Spelling(user).finish(total)
    if not node._erased:
        s.finish(s.add(aten.sqrt.default, "root", shape, self=total))


def _squares(node: fx.Node) -> bool:
    if op_of(node) is aten.mul:
        return node.kwargs["self"] is node.kwargs["other"]
    exponent = constant_of(node.kwargs["exponent"]) if op_of(node) is aten.pow else None
    return exponent is not None and exponent.ndim == 0 and float(exponent) == 2
