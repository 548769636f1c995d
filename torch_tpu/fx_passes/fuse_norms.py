"""Finds LayerNorm, RMSNorm and L2 normalisation that were spelt out, since squares and roots do not survive 8 bits."""

from typing import Any

from torch import fx

from torch_tpu.fx_ir.composites import Fused, normalise
from torch_tpu.fx_ir.graph import arguments, aten, constant_of, is_f32, op_of, operand, rewrite, shape_of

# F.normalize divides by max(norm, eps), which adding eps² to the sum of squares matches only for a negligible eps.
_NEGLIGIBLE_EPS = 1e-9


def fuse_norms(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node._erased or op_of(node) not in (aten.mul, aten.div) or not is_f32(node):
            continue
        if node.kwargs.get("rounding_mode"):
            continue
        first, second = list(arguments(node).values())[:2]
        if op_of(node) is aten.div:
            _fuse(node, first, second, 0.5)
        elif not _fuse(node, first, second, -0.5):
            _fuse(node, second, first, -0.5)


def _scalar(x: Any) -> float | None:
    value = constant_of(x)
    return float(value) if value is not None and value.numel() == 1 else None


def _power(node: Any) -> float | None:
    if op_of(node) is aten.pow:
        return _scalar(node.kwargs["exponent"])
    if op_of(node) is aten.mul and node.kwargs["self"] is node.kwargs["other"]:
        return 2
    return {aten.sqrt: 0.5, aten.rsqrt: -0.5}.get(op_of(node))


def _reduced_axis(node: Any) -> int | None:
    if op_of(node) not in (aten.mean, aten.sum) or not node.kwargs.get("keepdim") or len(node.kwargs["dim"] or ()) != 1:
        return None
    return node.kwargs["dim"][0] % max(len(shape_of(node)), 1)


def _uncentred(node: Any, axis: int) -> fx.Node | None:
    """y, if the node is y − mean(y)."""
    if op_of(node) is not aten.sub or node.kwargs["alpha"] != 1:
        return None
    y, mean = node.kwargs["self"], node.kwargs["other"]
    return y if op_of(mean) is aten.mean and _reduced_axis(mean) == axis and operand(mean) is y else None


def _fuse(node: fx.Node, x: Any, root: Any, power: float) -> bool:
    eps = 0.0
    while op_of(root) is aten.expand:
        root = operand(root)
    if power > 0 and op_of(root) in (aten.clamp_min, aten.clamp) and root.kwargs.get("max") is None:
        floor = _scalar(root.kwargs["min"])
        if floor is None or not 0 <= floor <= _NEGLIGIBLE_EPS:
            return False
        root, eps = operand(root), floor**2
    if _power(root) != power or not is_f32(x) or shape_of(x) != shape_of(node) or not shape_of(x):
        return False
    total = operand(root)
    if (
        op_of(total) is aten.add
        and total.kwargs["alpha"] == 1
        and (added := _scalar(total.kwargs["other"])) is not None
    ):
        total, eps = operand(total), eps + added
    axis = _reduced_axis(total)
    if axis is None or eps < 0 or _power(operand(total)) != 2:
        return False
    squared, centred = operand(operand(total)), _uncentred(x, axis)
    if squared is not x and (centred is None or _uncentred(squared, axis) is not centred):
        return False
    length = shape_of(x)[axis] if op_of(total) is aten.sum else 1
    kwargs = {"x": centred or x, "dim": axis, "centre": centred is not None, "eps": eps / length}
    factor = constant_of(length**-0.5).view(1)  # type: ignore[union-attr]
    rewrite(node, normalise if length == 1 else Fused(normalise, factor, 0 * factor), kwargs)
    return True
