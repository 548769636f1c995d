"""Cuts a float graph into stages: programs for the device, and between them the nodes that only the host can run."""

import operator
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from torch_tpu.fx_ir.graph import extract, inputs_of, is_random, layer_of, outputs_of
from torch_tpu.fx_ir.observed import channel_axis, observed_source

_COMPUTED = ("placeholder", "call_function")


class Stage(NamedTuple):
    """`graph` computes `outputs` from `inputs`, which are nodes of the whole graph."""

    graph: fx.Graph
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    on_host: bool


def partition(graph: fx.Graph, refused: Container[fx.Node]) -> list[Stage]:
    """Each node joins the earliest stage of its kind that it can. Host stages have even numbers."""
    numbers = dict.fromkeys(inputs_of(graph), 0)
    members: dict[int, list[fx.Node]] = {}
    last_random = 0
    for node in graph.nodes:
        if node.op == "call_function":
            number = max((numbers.get(source, 0) for source in node.all_input_nodes), default=0)
            if node.target is not operator.getitem:
                number += number % 2 == (node in refused)
            if is_random(node.target):  # random numbers are drawn in eager's order
                number = last_random = max(number, last_random)
            numbers[node] = number
            members.setdefault(number, []).append(node)
    stages, results = [], set(outputs_of(graph))
    for number, nodes in sorted(members.items()):
        inside = set(nodes)
        sources = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        inputs = [x for x in sources if x.op != "get_attr"]
        outputs = [node for node in nodes if node in results or not inside.issuperset(node.users)]
        stages.append(Stage(_stage_graph(inputs, nodes, outputs), inputs, outputs, number % 2 == 0))
    return stages


def _stage_graph(inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    """The nodes as a graph whose tensors find the entries that calibration made in the whole one."""
    graph = extract(inputs, nodes, outputs)
    for node, copy in zip((*inputs, *nodes), (n for n in graph.nodes if n.op in _COMPUTED), strict=True):
        copy.meta["channel_axis"] = channel_axis(node)
    for node, copy in zip(inputs, inputs_of(graph), strict=True):
        observed = layer_of(observed_source(node))
        copy.meta["layer"] = replace(layer_of(node), key=observed.key, site=observed.site)
    return graph
