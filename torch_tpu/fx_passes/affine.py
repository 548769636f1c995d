"""Recognises nodes that scale and shift one tensor by constants."""

from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import arguments, aten, constant_of, is_f32, op_of, operand, shape_of

# Ops that lower to one with an epilogue, which scales, shifts and clamps for free.
HAS_EPILOGUE = frozenset(
    (
        *(aten.convolution, aten.linear, aten.matmul, aten.add, aten.sub, aten.rsub, aten.mul, aten.div),
        *(aten.mean, aten.sum, aten.avg_pool2d, aten.avg_pool3d, aten.alias, composites.normalise),
        composites.power,
    )
)


class Affine(NamedTuple):
    """x × scale + shift. Both are f64 vectors along `axis`, or of one element."""

    x: fx.Node
    scale: torch.Tensor
    shift: torch.Tensor
    axis: int


def as_affine(node: Any) -> Affine | None:
    if not is_f32(node) or (terms := _terms(node)) is None:
        return None
    x, scale, shift = terms
    if not is_f32(x) or shape_of(x) != shape_of(node):
        return None
    scale, shift = torch.broadcast_tensors(torch.as_tensor(scale).double(), torch.as_tensor(shift).double())
    axes = [axis for axis, size in enumerate(scale.shape, len(shape_of(node)) - scale.ndim) if size > 1]
    if len(axes) > 1 or not (scale.float().isfinite().all() and shift.float().isfinite().all()):
        return None
    return Affine(x, scale.flatten(), shift.flatten(), axes[0] if axes else 0)


def _terms(node: fx.Node) -> tuple[Any, Any, Any] | None:
    op = op_of(node)
    if op is aten.batch_norm:
        return _batch_norm_terms(node)
    if op is aten.neg:
        return operand(node), -1.0, 0.0
    if op not in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div) or node.kwargs.get("rounding_mode"):
        return None
    args = arguments(node)
    first, second = (args["other"], args["self"]) if op is aten.rsub else (args["self"], args["other"])
    left, right = constant_of(first), constant_of(second)
    factor = args.get("alpha", 1) * (1 if op is aten.add else -1)
    if right is not None:
        right = right.double()
        return (
            (first, right, 0.0)
            if op is aten.mul
            else (first, 1 / right, 0.0)
            if op is aten.div
            else (first, 1.0, factor * right)
        )
    if left is not None and op is not aten.div:
        return (second, left, 0.0) if op is aten.mul else (second, factor, left)
    return None


def _batch_norm_terms(node: fx.Node) -> tuple[Any, Any, Any] | None:
    args = arguments(node)
    weight, bias, mean, var = (constant_of(args[name]) for name in ("weight", "bias", "running_mean", "running_var"))
    if mean is None or var is None or args["training"]:
        return None
    scale = (var.double() + args["eps"]).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1,) + (1,) * (len(shape_of(node)) - 2)
    return args["input"], scale.view(shape), shift.view(shape)


def open_epilogue(node: fx.Node) -> composites.Fused | None:
    """The node's op as a `Fused`, if its one user may be merged into its epilogue."""
    if len(node.users) != 1 or not is_f32(node):
        return None
    if isinstance(node.target, composites.Fused):
        return node.target
    return composites.Fused(node.target) if op_of(node) in HAS_EPILOGUE else None
