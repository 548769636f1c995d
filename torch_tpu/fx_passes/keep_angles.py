"""Marks sinusoids of position ids. An angle grows with the position, so no calibrated range could hold it."""

from torch import fx

from torch_tpu.fx_ir.composites import Pointwise
from torch_tpu.fx_ir.graph import ancestors, is_f32


def keep_angles(graph: fx.Graph) -> None:
    from_ids: set[fx.Node] = set()  # floats computed from integers and constants, without weights
    after_sinusoid: set[fx.Node] = set()
    for node in graph.nodes:
        floats = [x for x in node.all_input_nodes if is_f32(x) and x.op != "get_attr"]
        if node.op == "call_function" and is_f32(node) and "weight" not in node.kwargs and from_ids.issuperset(floats):
            from_ids.add(node)
            if _is_sinusoid(node) or after_sinusoid.intersection(floats):
                after_sinusoid.add(node)
    for node in from_ids.intersection(ancestors(list(after_sinusoid))):
        node.meta["from_ids"] = True


def _is_sinusoid(node: fx.Node) -> bool:
    return isinstance(node.target, Pointwise) and any(step.function in ("sin", "cos") for step in node.target.steps)
