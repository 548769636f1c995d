"""Recovers the whole ops that exporters spell out, since integers are accurate only on whole ops.

A rule looks back from one node and may give a replacement for it. The nodes before it stay for any other user.
"""

import heapq
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_tpu.importers.onnx.building import blaming
from torch_tpu.importers.onnx.fusing_attention import guard_by_mask, guarded_attention, scaled_product
from torch_tpu.importers.onnx.graph import Graph, Node
from torch_tpu.importers.onnx.matching import View, either_way
from torch_tpu.importers.onnx.registry import OPS

_ACTIVATIONS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("Swish", {}),
    ("Mish", {}),
    ("HardSwish", {}),
)
# With no Clip or comparison among these, a few of them cannot agree with an activation at the probes and nowhere else.
_SMOOTH = {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Softplus", "HardSigmoid"}
_MAX_ACTIVATION_NODES = 12
_PROBES = np.concatenate([np.linspace(-12, 12, 193), np.geomspace(12, 1e6, 24), -np.geomspace(12, 1e6, 24)])


def fuse(graph: Graph) -> Graph:
    view = View(graph)
    for node in graph.nodes:
        with blaming(node):
            node = replace(node, inputs=tuple(view.aliases.get(name, name) for name in node.inputs))
            view.add(next(filter(None, (rule(view, node) for rule in _RULES.get(node.op, ()))), node))
    return replace(graph, nodes=tuple(view.nodes), constants=view.constants)


def _linear(view: View, node: Node) -> Node | None:
    weight = view.transposed(node.inputs[1])
    return replace(node, op=":Linear", inputs=(node.inputs[0], weight)) if weight else None


def _gemm_weight(view: View, node: Node) -> Node | None:
    weight = None if node.attributes.get("transB") else view.transposed(node.inputs[1])
    if weight is None:
        return None
    return replace(node, inputs=(node.inputs[0], weight, *node.inputs[2:]), attributes=node.attributes | {"transB": 1})


def _transposed_weight(view: View, node: Node) -> Node | None:
    swapped = view.transposed(node.inputs[0]) if node.attributes.get("perm", [1, 0]) == [1, 0] else None
    return Node("Identity", node.name, (swapped,), node.outputs) if swapped else None


def _bias(view: View, node: Node) -> Node | None:
    for result, bias in either_way(node):
        layer = view.only_for_us(result, ":Linear", ":Normalise")
        if layer and not layer.input(2) and bias in view.constants:
            return replace(layer, inputs=(layer.inputs[0], layer.input(1), bias), outputs=node.outputs)
    return None


def _gain(view: View, node: Node) -> Node | None:
    for result, gain in either_way(node):
        layer = view.only_for_us(result, ":Normalise")
        if layer and len(layer.inputs) == 1 and gain in view.constants:
            return replace(layer, inputs=(layer.inputs[0], gain), outputs=node.outputs)
    return None


def _normalise(view: View, node: Node) -> Node | None:
    """x / sqrt(mean(x²) + epsilon) is an RMSNorm, and a LayerNorm if x has had its mean taken off."""
    quotients = [(node.inputs[0], node.inputs[1])] if node.op == "Div" else []
    for x, factor in either_way(node if node.op == "Mul" else None):
        inverse = view.made_by(factor, "Reciprocal", "Div")
        if inverse and (inverse.op == "Reciprocal" or view.number(inverse.inputs[0]) == 1):
            quotients.append((x, inverse.inputs[-1]))
    for x, divisor in quotients:
        root = view.made_by(divisor, "Sqrt")
        for variance, epsilon in either_way(root and view.made_by(root.inputs[0], "Add")):
            mean = view.made_by(variance, "ReduceMean")
            axes, small = view.axes(mean), view.number(epsilon)
            if mean and axes and small is not None and small >= 0 and _is_square(view, mean.inputs[0], x):
                source = _uncentred(view, x, axes)
                attributes = {"axes": axes, "epsilon": small, "centre": source is not None}
                return Node(":Normalise", node.name, (source or x,), node.outputs, attributes)
    return None


def _is_square(view: View, name: str, x: str) -> bool:
    square = view.made_by(name, "Pow", "Mul")
    if square is None or not _same_value(view, square.inputs[0], x):
        return False
    return view.number(square.inputs[1]) == 2 if square.op == "Pow" else _same_value(view, square.inputs[1], x)


def _same_value(view: View, a: str, b: str) -> bool:
    """Some exporters subtract the mean twice, once for the variance and once for the result."""
    first, second = view.made_by(a, "Sub"), view.made_by(b, "Sub")
    return a == b or (first is not None and second is not None and first.inputs == second.inputs)


def _uncentred(view: View, name: str, axes: list[int]) -> str | None:
    difference = view.made_by(name, "Sub")
    mean = difference and view.made_by(difference.inputs[1], "ReduceMean")
    if difference and mean and mean.inputs[0] == difference.inputs[0] and view.axes(mean) == axes:
        return mean.inputs[0]
    return None


def _is_shape_of(view: View, name: str, x: str) -> bool:
    shape = view.made_by(name, "Shape")
    return shape is not None and shape.inputs[0] == x and shape.attributes in ({}, {"start": 0})


def _unit_length(view: View, node: Node) -> Node | None:
    x, divisor = node.inputs
    shape = ""
    epsilon: float | None = 0.0
    if expand := view.made_by(divisor, "Expand"):
        divisor, shape = expand.inputs
    if (floor := view.made_by(divisor, "Clip")) and not floor.input(2):
        divisor, epsilon = floor.inputs[0], view.number(floor.input(1))
    norm = view.made_by(divisor, "ReduceL2")
    axes = view.axes(norm)
    if norm and norm.inputs[0] == x and axes and len(axes) == 1 and epsilon is not None:
        return Node(":UnitLength", node.name, (x, shape), node.outputs, {"axis": axes[0], "epsilon": epsilon})
    return None


def _activation(view: View, node: Node) -> Node | None:
    """Recognises an activation by its values, so that the order in which it was multiplied out does not matter."""
    region: list[Node] = []
    pending: list[tuple[int, str]] = []
    step: Node | None = node
    while step is not None and len(region) < _MAX_ACTIVATION_NODES:
        region.append(step)
        for name in step.inputs:
            entry = (-view.position.get(name, -1), name)
            if view.number(name) is None and entry not in pending:
                heapq.heappush(pending, entry)
        if len(pending) == 1 and any(len(part.inputs) == 1 for part in region):
            values = _probe(view, region, pending[0][1])
            for op, attributes in _ACTIVATIONS:
                whole = Node(op, node.name, (pending[0][1],), node.outputs, attributes)
                if torch.allclose(values, _probe(view, [whole], pending[0][1]), rtol=1e-6, atol=1e-6):
                    return whole
        step = view.made_by(heapq.heappop(pending)[1], *_SMOOTH) if pending else None
    return None


def _probe(view: View, region: list[Node], source: str) -> torch.Tensor:
    values = {source: torch.from_numpy(_PROBES)}
    for node in reversed(region):
        args = [values[n] if n in values else torch.tensor(view.number(n), dtype=torch.float64) for n in node.inputs]
        entry = OPS[node.op]
        context = {"op": node.op} if "op" in entry.signature.parameters else {}
        values[node.outputs[0]] = entry.run(*args, **node.attributes, **context)
    return values[region[0].outputs[0]]


def _group_norm(view: View, node: Node) -> Node | None:
    """Exporters write GroupNorm as an InstanceNormalization between two reshapes."""
    norm = view.made_by(node.inputs[0], "InstanceNormalization")
    grouped = norm and view.made_by(norm.inputs[0], "Reshape")
    if not norm or not grouped or grouped.attributes.get("allowzero"):
        return None
    gain, bias, layout = (view.constants.get(name) for name in (*norm.inputs[1:], grouped.inputs[1]))
    if gain is None or bias is None or layout is None or (gain != 1).any() or bias.any():
        return None
    x = grouped.inputs[0]
    if layout.tolist() != [0, gain.size, -1] or not _is_shape_of(view, node.inputs[1], x):
        return None
    attributes = {"groups": gain.size, "epsilon": norm.attributes.get("epsilon", 1e-5)}
    return Node(":Normalise", norm.name, (x,), node.outputs, attributes)


_RULES: dict[str, tuple[Callable[[View, Node], Node | None], ...]] = {
    "MatMul": (_linear, scaled_product, guarded_attention),
    "Where": (guard_by_mask,),
    "Gemm": (_gemm_weight,),
    "Transpose": (_transposed_weight,),
    "Add": (_bias,),
    "Mul": (_gain, _normalise, _activation),
    "Div": (_normalise, _unit_length, _activation),
    "Reshape": (_group_norm,),
}
