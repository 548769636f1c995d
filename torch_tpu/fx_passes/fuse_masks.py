"""Turns the masks before a softmax into booleans, so that their huge values never set a scale.

A row with no entry left comes out as zeros, as it does from scaled_dot_product_attention.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.composites import softmax
from torch_tpu.fx_ir.fake_quant import FAKE_QUANT, real_range
from torch_tpu.fx_ir.graph import (
    MOVEMENT,
    add_call,
    add_constant,
    arguments,
    aten,
    constant_of,
    is_f32,
    layer_of,
    op_of,
    operand,
    rewrite,
    shape_of,
)
from torch_tpu.fx_passes.affine import as_affine

MASKED = -5e3  # anything added below this removes an entry

# What a float mask comes to: which entries stay, and what is added to those. None stands for all, and for nothing.
Parts = tuple[fx.Node | None, fx.Node | None]


def fuse_masks(graph: fx.Graph) -> None:
    known: dict[fx.Node, Parts | None] = {}
    for node in list(graph.nodes):
        if op_of(node) is softmax and is_f32(node):
            if op_of(quantiser := operand(node)) is FAKE_QUANT:
                with graph.inserting_before(quantiser):
                    _Splitter(quantiser, known).saturate()
                continue
            with graph.inserting_before(node):
                args = _Splitter(node, known).unmasked()
            if args["x"] is not node.kwargs["x"]:
                rewrite(node, softmax, args)


class _Splitter:
    def __init__(self, node: fx.Node, known: dict[fx.Node, Parts | None]) -> None:
        self.node, self.known, self.count = node, known, 0

    def emit(self, target: Any, shape: Any, dtype: torch.dtype, /, **kwargs: Any) -> fx.Node:
        self.count += 1
        layer = layer_of(self.node)
        suffix = f".mask_{self.count}"
        layer = replace(layer, name=layer.name + suffix, key=layer.key + suffix)
        return add_call(self.node.graph, target, kwargs, shape=tuple(shape), dtype=dtype, layer=layer)

    def both(self, target: Any, dtype: torch.dtype, a: fx.Node | None, b: fx.Node | None) -> fx.Node | None:
        if a is None or b is None:
            return a or b
        extra = {"alpha": 1} if dtype == torch.float32 else {}
        return self.emit(target, torch.broadcast_shapes(shape_of(a), shape_of(b)), dtype, self=a, other=b, **extra)

    def unmasked(self) -> dict[str, Any]:
        args = arguments(self.node)
        x, keep, bias = args["x"], args["keep"], None
        while (peeled := self._peel(x)) is not None:
            x, (more, added) = peeled
            if op_of(keep) is aten.ne and keep.kwargs["other"] == -torch.inf and self.known.get(operand(keep)):
                keep = None  # attention's guard against −inf, which the mask's own boolean covers
            keep = self.both(aten.logical_and.default, torch.bool, keep, more)
            bias = self.both(aten.add.Tensor, torch.float32, bias, added)
        return {**args, "x": self.both(aten.add.Tensor, torch.float32, x, bias), "keep": keep}

    def saturate(self) -> None:
        """A trained quantiser between the mask and the softmax gives masked scores its least value."""
        node, bounds = self.node, real_range(self.node)
        if bounds is None or bounds[0] < MASKED / 2 or node.kwargs["scale"].meta["value"].numel() > 1:  # type: ignore[union-attr]
            return
        if (peeled := self._peel(operand(node))) and (keep := peeled[1][0]):
            scores = self.both(aten.add.Tensor, torch.float32, peeled[0], peeled[1][1])
            rounded = self.emit(node.target, shape_of(node), torch.float32, **{**arguments(node), "x": scores})
            rewrite(node, aten.where.self, {"condition": keep, "self": rounded, "other": torch.tensor(bounds[0])})

    def _peel(self, node: fx.Node) -> tuple[fx.Node, Parts] | None:
        """The scores and the mask that a node combines."""
        args = arguments(node)
        if op_of(node) is aten.add and args["alpha"] == 1:
            for scores, mask in ((args["self"], args["other"]), (args["other"], args["self"])):
                if is_f32(scores) and shape_of(scores) == shape_of(node) and (parts := self.split(mask)):
                    return scores, parts
        if op_of(node) is aten.where:
            for scores, fill in ((args["self"], args["other"]), (args["other"], args["self"])):
                value = constant_of(fill)
                if (
                    value is not None
                    and (value < MASKED).all()
                    and is_f32(scores)
                    and shape_of(scores) == shape_of(node)
                ):
                    return scores, (self._condition(args["condition"], scores is args["self"]), None)
        if op_of(node) is aten.reshape and (peeled := self._peel(inner := operand(node))):
            scores, (keep, bias) = peeled
            return self._reshaped(scores, inner, node), (
                keep and self._reshaped(keep, inner, node),
                bias and self._reshaped(bias, inner, node),
            )
        return None

    def _expanded(self, x: fx.Node, shape: tuple[int, ...]) -> fx.Node:
        return x if shape_of(x) == shape else self.emit(aten.expand.default, shape, x.meta["dtype"], self=x, size=shape)

    def _reshaped(self, x: fx.Node, inner: fx.Node, like: fx.Node) -> fx.Node:
        x = self._expanded(x, shape_of(inner))
        return self.emit(aten.reshape.default, shape_of(like), x.meta["dtype"], self=x, shape=shape_of(like))

    def _condition(self, condition: fx.Node, wanted: bool) -> fx.Node:
        return (
            condition
            if wanted
            else self.emit(aten.logical_not.default, shape_of(condition), torch.bool, self=condition)
        )

    def split(self, mask: Any) -> Parts | None:
        if not is_f32(mask):
            return None
        if mask not in self.known:
            self.known[mask] = self._split(mask)
        return self.known[mask]

    def _split(self, mask: fx.Node) -> Parts | None:
        graph, args, shape = mask.graph, arguments(mask), shape_of(mask)
        if (value := constant_of(mask)) is not None:
            keep = ~(value < MASKED)
            bias = torch.where(keep, value, 0.0)
            if keep.all() and bias.any():
                return None
            return None if keep.all() else add_constant(graph, keep), add_constant(graph, bias) if bias.any() else None
        if mask.op == "placeholder":
            # Nothing is known of an input, so it is split as it arrives, before anything is quantised.
            kept = self.emit(aten.ge.Scalar, shape, torch.bool, self=mask, other=MASKED)
            rest = self.emit(aten.where.self, shape, torch.float32, condition=kept, self=mask, other=torch.zeros(()))
            kept.meta["exact"] = rest.meta["exact"] = True
            mask.meta["mask"] = True
            return kept, rest
        if op_of(mask) in MOVEMENT and (parts := self.split(source := operand(mask))):
            keep_, bias_ = (
                part
                and self.emit(
                    mask.target, shape, part.meta["dtype"], **{**args, "self": self._expanded(part, shape_of(source))}
                )
                for part in parts
            )
            return keep_, bias_
        if op_of(mask) is aten.add and args["alpha"] == 1:
            first, second = self.split(args["self"]), self.split(args["other"])
            if first and second:
                keep_ = self.both(aten.logical_and.default, torch.bool, first[0], second[0])
                return keep_, self.both(aten.add.Tensor, torch.float32, first[1], second[1])
        if op_of(mask) is aten.where:
            for rest_, fill in ((args["self"], args["other"]), (args["other"], args["self"])):
                if (value := constant_of(fill)) is not None and (value < MASKED).all():
                    keep_ = self._condition(args["condition"], rest_ is args["self"])
                    if parts := self.split(rest_):
                        return self.both(aten.logical_and.default, torch.bool, keep_, parts[0]), parts[1]
                    return keep_, rest_
        return self._scaled_flags(mask)

    def _scaled_flags(self, mask: fx.Node) -> Parts | None:
        """(1 − flags) × a huge negative number, and the like: an affine map that takes 0 and 1 to 0 and masked."""
        flags, scale, shift = mask, 1.0, 0.0
        while (affine := as_affine(flags)) and len(affine.scale) == 1:
            flags, scale, shift = affine.x, scale * affine.scale.item(), shift + scale * affine.shift.item()
        if op_of(mask) is aten.mul and flags is mask and (value := constant_of(mask.kwargs["other"])) is not None:
            flags, scale = operand(mask), float(value) if value.numel() == 1 else 0.0  # integer flags
        if max(shift, scale + shift) != 0 or min(shift, scale + shift) >= MASKED:
            return None
        if op_of(flags) is aten._to_copy:
            flags = operand(flags)
        target = aten.gt.Scalar if scale > 0 else aten.lt.Scalar
        return self.emit(target, shape_of(flags), torch.bool, self=flags, other=0.5), None
