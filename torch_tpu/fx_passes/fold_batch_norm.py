"""Folds BatchNorm, and every other scale or shift by constants, into the op before it.

It goes into the weights of a convolution or linear layer that nothing else reads, unless those were trained as
integers. Otherwise it joins the op's epilogue, or stands alone.
"""

from dataclasses import replace

import torch
from torch import fx

from torch_tpu.fx_ir.composites import Fused
from torch_tpu.fx_ir.graph import arguments, aten, constant_of, layer_of, op_of, rewrite, shape_of
from torch_tpu.fx_passes.affine import Affine, as_affine, open_epilogue


def fold_batch_norm(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        affine = as_affine(node)
        if affine is None:
            continue
        producer, fused = affine.x, open_epilogue(affine.x)
        layer = layer_of(producer).followed_by(layer_of(node))
        if fused and (weights := _folded_weights(affine)):
            rewrite(node, producer.target, {**producer.kwargs, **weights}, layer)
        elif fused and (merged := _merged(fused, affine)):
            rewrite(node, merged, arguments(producer), layer)
        else:
            rewrite(node, Fused(aten.alias.default, affine.scale, affine.shift, affine.axis), {"self": producer})


def _folded_weights(affine: Affine) -> dict[str, torch.Tensor] | None:
    node, args = affine.x, arguments(affine.x)
    if op_of(node) not in (aten.convolution, aten.linear):
        return None
    axis = 1 if op_of(node) is aten.convolution else len(shape_of(node)) - 1
    weight, bias = constant_of(args["weight"]), torch.zeros(()) if args["bias"] is None else constant_of(args["bias"])
    if weight is None or bias is None or (len(affine.scale) > 1 and affine.axis != axis):
        return None
    scale = affine.scale.expand(shape_of(node)[axis])
    folded = {"bias": (bias * scale + affine.shift).float()}
    if (scale == 1).all():
        return folded
    if "steps" in args["weight"].meta:
        return None
    if args.get("transposed"):  # the weight is [inputs, outputs / groups, ...]
        scale = scale.view(args["groups"], -1).repeat_interleave(len(weight) // args["groups"], 0)
    return {**folded, "weight": weight * scale.float().reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))}


def _merged(fused: Fused, affine: Affine) -> Fused | None:
    if fused.clamps:
        return None
    if fused.op is aten.div.Tensor and len(affine.scale) > 1:
        return None  # lowering may have to store the quotient first, and only calibration can bound that
    if fused.scale is None or fused.shift is None:
        return replace(fused, scale=affine.scale, shift=affine.shift, axis=affine.axis)
    if min(len(fused.scale), len(affine.scale)) > 1 and fused.axis != affine.axis:
        return None
    scale, shift = fused.scale * affine.scale, fused.shift * affine.scale + affine.shift
    if not (scale.float().isfinite().all() and shift.float().isfinite().all()):
        return None
    return replace(fused, scale=scale, shift=shift, axis=affine.axis if len(affine.scale) > 1 else fused.axis)
