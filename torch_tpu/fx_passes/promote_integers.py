"""Spells out the cast where float arithmetic reads an integer tensor, so that calibration sees its range.

Without it, all that is known of an int64 operand is its type, and a scale for that would round everything else to zero.
"""

from dataclasses import replace

import torch
from torch import fx

from torch_tpu.fx_ir.formulas import FORMULAS
from torch_tpu.fx_ir.graph import add_call, aten, is_f32, layer_of, op_of, shape_of

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_PROMOTING = {*FORMULAS, aten.cat, aten.sum, aten.cumsum, aten.mean, aten.clamp, aten.clamp_min, aten.clamp_max} - {
    aten._to_copy
}


def promote_integers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) not in _PROMOTING or not any(map(is_f32, (node, *_computed(node)))):
            continue
        layer = layer_of(node)
        for number, x in enumerate(_computed(node)):
            if x.meta.get("dtype") in _INTEGERS and x is not node.kwargs.get("condition"):
                named = replace(layer, name=f"{layer.name}.float", key=f"{layer.key}.float{number}")
                with graph.inserting_before(node):
                    meta = {"shape": shape_of(x), "dtype": torch.float32, "layer": named}
                    cast = add_call(graph, aten._to_copy.default, {"self": x, "dtype": torch.float32}, **meta)
                node.replace_input_with(x, cast)


def _computed(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if x.op != "get_attr"]
