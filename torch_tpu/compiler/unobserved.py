"""Serves a graph with tensors that calibration did not see, because a hook or a graph break came later."""

from collections.abc import Container, Iterable

from torch import fx

from torch_tpu.frontend.roles import has_weights
from torch_tpu.fx_ir.graph import MOVEMENT, ancestors, duplicate, inputs_of, is_f32, layer_of, op_of, outputs_of
from torch_tpu.fx_ir.observed import is_observed
from torch_tpu.ir.float_graph import Origin
from torch_tpu.quant.calibration.contents import Contents
from torch_tpu.quant.calibration.loops import find_entries


def _ranged(graph: fx.Graph, table: Contents) -> set[fx.Node]:
    nodes = [node for node in graph.nodes if node.meta.get("layer") and is_f32(node)]
    origins = {node: Origin(layer_of(node), None, op_of(node) not in MOVEMENT) for node in nodes}
    return {*find_entries(table, origins), *(node for node in nodes if layer_of(node).key in table.entries)}


def with_branches(traced: fx.Graph, table: Contents) -> fx.Graph:
    """The graph, in which each new reader of a fused layer's inner value gets a copy of the ops that compute it.

    That value has no range, so it cannot be stored. Its copy leaves from accumulators, and the layer stays fused.
    """
    if all(layer_of(y).key in table.entries for y in outputs_of(traced) if y.meta.get("layer") and is_f32(y)):
        return traced
    graph = duplicate(traced)
    ranged = _ranged(graph, table)
    known, copies = ancestors(ranged), dict[fx.Node, fx.Node]()

    def branch(node: fx.Node) -> fx.Node:
        if node.op != "call_function" or node in ranged or node not in known or not is_f32(node):
            return node
        if node not in copies:
            inputs = {x: branch(x) for x in node.all_input_nodes}
            if op_of(node) in MOVEMENT and all(x is copy for x, copy in inputs.items()):
                return node
            with graph.inserting_after(node):
                copies[node] = graph.node_copy(node, inputs.__getitem__)
        return copies[node]

    for reader in [node for node in graph.nodes if node not in known]:
        for x in reader.all_input_nodes:
            if x.meta.get("layer") and (copy := branch(x)) is not x:
                reader.replace_input_with(x, copy)
    return graph


def rangeless(graph: fx.Graph, returned: Iterable[int], table: Contents) -> list[fx.Node]:
    """The nodes that must compute in f32 for want of a range, where that costs the model's own layers nothing.

    They have no weights. Either nothing that is returned or calibrated depends on them, or they lead from an input that
    has no range to the first tensors that have.
    """
    ranged, outputs = _ranged(graph, table), outputs_of(graph)
    weighted = [node for node in graph.nodes if has_weights(node)]
    calibrated = ancestors(ranged)
    needed = ancestors([*ranged, *weighted, *(outputs[place] for place in returned)])
    unknown = {x for x in inputs_of(graph) if is_observed(x) and x not in ranged and "carried" not in x.meta}
    found = []
    for node in graph.nodes:
        if node.op != "call_function" or has_weights(node):
            continue
        follows = node in calibrated and not unknown.isdisjoint(node.all_input_nodes)
        if follows or (node not in needed and _is_new(node, ranged)):
            found.append(node)
        if follows and node not in ranged:
            unknown.add(node)
    return found


def _is_new(node: fx.Node, ranged: Container[fx.Node]) -> bool:
    reads_new = any(is_f32(x) and x.op != "get_attr" and x not in ranged for x in node.all_input_nodes)
    return reads_new or (is_f32(node) and op_of(node) not in MOVEMENT)
