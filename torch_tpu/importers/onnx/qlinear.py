"""Rewrites each QLinear op, ONNX Runtime's own included, as dequantise, float op, quantise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_tpu.importers.onnx.graph import Node, derived_name

_WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")
_NEWEST = 21  # the opset that the float ops are read in


class _Expansion:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.nodes: list[Node] = []

    def add(self, op: str, *inputs: str, output: str = "", opset: int = _NEWEST, **attributes: Any) -> str:
        output = output or derived_name(self.node.outputs[0], f"part {len(self.nodes)}")
        self.nodes.append(Node(op, self.node.name, inputs, (output,), attributes, opset))
        return output

    def real(self, first: int, axis: int = 1) -> str:
        """Dequantises the (values, scale, zero point) that start at input `first`."""
        return self.add("DequantizeLinear", *(self.node.input(first + offset) for offset in range(3)), axis=axis)

    def bias(self, index: int, axis: int) -> str:
        if not self.node.input(index):
            return ""
        scale = self.add("Mul", self.node.inputs[1], self.node.inputs[4])
        return self.add("DequantizeLinear", self.node.inputs[index], scale, axis=axis)

    def finish(self, result: str, index: int, like: int = 0) -> None:
        """Quantises by the scale at input `index` and the zero point after it, or leaves floats if there is none.

        With no zero point, the result has the type of the operand at `like`.
        """
        scale, zero_point = self.node.input(index), self.node.input(index + 1)
        if not scale:
            self.add("Identity", result, output=self.node.outputs[0])
            return
        typed = self.node.input(like + 2) or self.node.inputs[like]
        zero_point = zero_point or self.add("CastLike", self.add("Sub", scale, scale), typed)
        self.add("QuantizeLinear", result, scale, zero_point, output=self.node.outputs[0])

    def attributes(self) -> dict[str, Any]:
        return {key: value for key, value in self.node.attributes.items() if key != "channels_last"}


def _conv(e: _Expansion) -> None:
    e.finish(e.add("Conv", e.real(0), e.real(3, axis=0), e.bias(8, axis=0), **e.attributes()), 6)


def _matmul(e: _Expansion) -> None:
    e.finish(e.add("MatMul", e.real(0, axis=-2), e.real(3, axis=-1)), 6)


def _gemm(e: _Expansion) -> None:
    weight = e.real(3, axis=0 if e.node.attributes.get("transB") else 1)
    beta = e.node.attributes.get("alpha", 1.0)  # the bias is added to the accumulator, before alpha
    e.finish(e.add("Gemm", e.real(0), weight, e.bias(6, axis=-1), beta=beta, **e.attributes()), 7)


def _binary(e: _Expansion) -> None:
    e.finish(e.add(e.node.op.rpartition("QLinear")[2], e.real(0), e.real(3)), 6)


def _unary(e: _Expansion) -> None:
    e.finish(e.add(e.node.op.rpartition("QLinear")[2], e.real(0), **e.attributes()), 3)


def _softmax(e: _Expansion) -> None:
    attributes: dict[str, Any] = {"axis": -1} | e.attributes()
    e.finish(e.add("Softmax", e.real(0), **attributes), 3)


def _concat(e: _Expansion) -> None:
    e.finish(
        e.add("Concat", *[e.real(first) for first in range(2, len(e.node.inputs), 3)], **e.attributes()), 0, like=2
    )


def _where(e: _Expansion) -> None:
    e.finish(e.add("Where", e.node.inputs[0], e.real(1), e.real(4)), 7, like=1)


EXPANSIONS: dict[str, tuple[Callable[[_Expansion], None] | None, tuple[str, ...]]] = {
    "QLinearConv": (_conv, (*_WINDOW, "dilations", "group")),
    "QLinearMatMul": (_matmul, ()),
    "com.microsoft.QGemm": (_gemm, ("alpha", "transA", "transB")),
    "com.microsoft.QLinearAdd": (_binary, ()),
    "com.microsoft.QLinearMul": (_binary, ()),
    "com.microsoft.QLinearSigmoid": (_unary, ()),
    "com.microsoft.QLinearLeakyRelu": (_unary, ("alpha",)),
    "com.microsoft.QLinearSoftmax": (_softmax, ("axis", "opset")),
    "com.microsoft.QLinearGlobalAveragePool": (_unary, ()),
    "com.microsoft.QLinearAveragePool": (_unary, (*_WINDOW, "ceil_mode", "count_include_pad")),
    "com.microsoft.QLinearConcat": (_concat, ("axis",)),
    "com.microsoft.QLinearWhere": (_where, ()),
    "com.microsoft.QuantizeLinear": (None, ("axis",)),
    "com.microsoft.DequantizeLinear": (None, ("axis",)),
}


def refused_variant(node: Node) -> str | None:
    for key, value in node.attributes.items():
        if key not in EXPANSIONS[node.op][1] and (key, value) != ("channels_last", 0):
            return f"with {key}={value}"
    return None


def expand(node: Node) -> list[Node]:
    if node.op not in EXPANSIONS:
        return [node]
    rule, _ = EXPANSIONS[node.op]
    if rule is None:
        return [replace(node, op=node.op.rpartition(".")[2], opset=_NEWEST)]
    expansion = _Expansion(node)
    rule(expansion)
    return expansion.nodes
