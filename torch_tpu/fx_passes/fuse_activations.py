"""Merges ReLU, ReLU6 and other clamps into the op before them, where nothing else reads that op."""

import math
from dataclasses import replace

from torch import fx

from torch_tpu.fx_ir.composites import Fused
from torch_tpu.fx_ir.graph import arguments, aten, is_f32, layer_of, op_of, operand, rewrite
from torch_tpu.fx_passes.affine import open_epilogue

CLAMPS = frozenset((aten.relu, aten.hardtanh, aten.clamp, aten.clamp_min, aten.clamp_max))


def fuse_activations(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (bounds := clamp_bounds(node)) is None:
            continue
        producer = operand(node)
        if fused := open_epilogue(producer):
            low, high = (min(max(bound, bounds[0]), bounds[1]) for bound in fused.clamp)
            layer = layer_of(producer).followed_by(layer_of(node))
            rewrite(node, replace(fused, clamp=(low, high)), arguments(producer), layer)
        else:
            rewrite(node, Fused(aten.alias.default, clamp=bounds), {"self": producer})


def clamp_bounds(node: fx.Node) -> tuple[float, float] | None:
    if op_of(node) not in CLAMPS or not is_f32(node) or not is_f32(operand(node)):
        return None
    args = arguments(node)
    low = 0.0 if op_of(node) is aten.relu else args.get("min", args.get("min_val"))
    high = args.get("max", args.get("max_val"))
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return None if math.isnan(low) or math.isnan(high) else (min(low, high), high)
