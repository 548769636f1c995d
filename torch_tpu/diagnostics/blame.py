"""Splits each layer's error into what it inherits and what it adds, and follows the added part to the outputs.

Both are done on the float graph. Given the device's values for its inputs, a float node computes the inherited error
alone, and the rest is the layer's own. Added to the node's true value, that shows its effect on the outputs.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from torch_tpu.diagnostics.similarity import similarity
from torch_tpu.fx_ir.graph import call, outputs_of

MAX_EFFECTS = 128  # layers followed to the outputs, each at the cost of about half a float run


class Split(NamedTuple):
    """Signal over error, in dB."""

    inherited_db: float
    added_db: float
    effect_db: float | None


def split_errors(
    graph: fx.Graph, truth: Mapping[fx.Node, Any], actual: Mapping[fx.Node, torch.Tensor], effects: bool
) -> dict[fx.Node, Split]:
    """`truth` has every node's float value, and `actual` the device's for some. Those that add most get an effect."""
    splits, perturbed = {}, {}
    for node, expected in _on_device_inputs(graph, truth, actual):
        exact, alone = truth[node], actual[node]
        if exact.is_floating_point():  # where any is not finite, the device's value stands
            alone = torch.where((shifted := exact + (alone - expected)).isfinite(), shifted, alone)
        else:
            alone = torch.where(alone == expected, exact, alone)
        splits[node] = Split(_sqnr_db(exact, expected), _sqnr_db(exact, alone), None)
        if effects:
            perturbed[node] = alone
    for node in sorted(perturbed, key=lambda node: splits[node].added_db)[:MAX_EFFECTS]:
        harmless = splits[node].added_db == math.inf
        effect = math.inf if harmless else _effect(graph, truth, node, perturbed.pop(node))
        splits[node] = splits[node]._replace(effect_db=effect)
    return splits


def _on_device_inputs(
    graph: fx.Graph, truth: Mapping[fx.Node, Any], actual: Mapping[fx.Node, torch.Tensor]
) -> Iterator[tuple[fx.Node, torch.Tensor]]:
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op != "output":
            expected = call(node, values.__getitem__) if node.op == "call_function" else truth[node]
            values[node] = actual.get(node, expected)
            if node in actual:
                yield node, expected


def _effect(graph: fx.Graph, truth: Mapping[fx.Node, Any], source: fx.Node, value: torch.Tensor) -> float:
    """The SQNR of the worst output, when `source` has this value and all else is float."""
    changed, outputs = {source: value}, outputs_of(graph)
    uses = {source: len(source.users)}
    for node in graph.nodes:
        read = [x for x in node.all_input_nodes if x in changed]
        if read and node.op == "call_function":
            changed[node], uses[node] = call(node, lambda x: changed.get(x, truth[x])), len(node.users)
            for x in read:
                uses[x] -= 1
                if not uses[x]:
                    del changed[x]
    return min((_sqnr_db(truth[y], changed[y]) for y in outputs if y in changed), default=math.inf)


def _sqnr_db(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return similarity("", expected.numpy(), actual.numpy()).sqnr_db


def error_power(decibels: float | None) -> float:
    """Error over signal. It is capped, so that sums and differences of it are finite."""
    return 0.0 if decibels is None else float(10 ** (-np.clip(decibels, -100, math.inf) / 10))
