"""Recovers scaled_dot_product_attention from the way that torch's exporters spell it.

They multiply the queries and the keys by the root of the scale, which would round both once more, and they clear a row
with no entry left by testing for NaN, which integers do not have.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torch_tpu.importers.onnx.graph import Node
from torch_tpu.importers.onnx.matching import View, either_way


def scaled_product(view: View, node: Node) -> Node | None:
    sides = [next(_scalings(view, name), None) for name in node.inputs]
    if sides[0] is None or sides[1] is None:
        return None
    (a, first), (b, second) = sides[0], sides[1]
    return replace(node, op=":ScaledMatMul", inputs=(a, b, first, second))


def _scalings(view: View, name: str) -> Iterator[tuple[str, str]]:
    """The tensor and the factor that `name` is made of. With symbolic sizes, the factor is the root of one."""
    for x, factor in either_way(view.only_for_us(name, "Mul")):
        is_number = factor in view.constants and view.constants[factor].size == 1
        if x not in view.constants and (is_number or view.made_by(factor, "Sqrt")):
            yield x, factor


def guarded_attention(view: View, node: Node) -> Node | None:
    for scores, mask in _guarded_scores(view, view.made_by(node.inputs[0], "Where")):
        if product := view.made_by(scores, ":ScaledMatMul"):
            return replace(node, op=":GuardedAttention", inputs=(*product.inputs, node.inputs[1], mask))
    return None


def guard_by_mask(view: View, node: Node) -> Node | None:
    """In a quantised file the attention stays in parts. The mask then says which weights the guard could clear."""
    found = list(_guarded_scores(view, node))
    if any(view.made_by(scores, ":ScaledMatMul") for scores, _ in found):
        return None
    _, zero, weights = node.inputs
    for scores, mask in found:
        choice = view.made_by(mask, "Where")
        if choice and _is_zero(view, choice.inputs[1]) and (fill := view.constants.get(choice.inputs[2])) is not None:
            if np.isneginf(fill).all():
                return replace(node, inputs=(choice.inputs[0], weights, zero))
            if np.isfinite(fill).all():
                return replace(node, op="Identity", inputs=(weights,))
        leaves_an_entry = mask in view.constants and np.isfinite(np.atleast_1d(view.constants[mask])).any(-1).all()
        if leaves_an_entry or (not mask and _is_product(view, scores)):
            return replace(node, op="Identity", inputs=(weights,))
    return None


def _guarded_scores(view: View, guard: Node | None) -> Iterator[tuple[str, str]]:
    """Each way to read Where(IsNaN(p), 0, p) as p = softmax(scores + mask). The last has no mask."""
    test = guard and view.made_by(guard.inputs[0], "IsNaN")
    if not guard or not test or test.inputs[0] != guard.inputs[2] or not _is_zero(view, guard.inputs[1]):
        return
    softmax = view.made_by(test.inputs[0], "Softmax")
    if softmax and softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) == -1:
        yield from either_way(view.made_by(softmax.inputs[0], "Add"))
        yield softmax.inputs[0], ""


def _is_product(view: View, name: str) -> bool:
    return view.made_by(name, "MatMul", ":FakeQuant") is not None


def _is_zero(view: View, name: str) -> bool:
    value = view.constants.get(name)
    return value is not None and value.size == 1 and value.ndim <= 2 and not value.any()
