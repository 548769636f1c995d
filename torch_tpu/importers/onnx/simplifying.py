"""One sweep over a graph that evaluates constant nodes and restates quantised ones, followed by the fusions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from onnx import helper

from torch_tpu.importers.onnx import qlinear
from torch_tpu.importers.onnx.building import blaming, tensor_layer
from torch_tpu.importers.onnx.fusing import fuse
from torch_tpu.importers.onnx.graph import Graph, Node, Port, to_array
from torch_tpu.importers.onnx.ops.randomness import RANDOM_OPS
from torch_tpu.importers.onnx.qdq import QdqRewriter
from torch_tpu.importers.onnx.registry import OPS
from torch_tpu.importers.onnx.support import require_supported
from torch_tpu.ir.errors import TpuError

MAX_FOLDED_BYTES = 2**32  # over all the constants that import computes
_SIZED_BY_VALUES = {"ConstantOfShape", "Expand", "Tile", "Range", "Pad", "Resize", "OneHot", "AffineGrid", "Col2Im"}
_SIZED_BY_VALUES |= {"MaxUnpool", "DFT", "STFT", "MelWeightMatrix"}
_NEVER_FOLDED = {":FakeQuant", "SplitToSequence", "SequenceConstruct", "SequenceEmpty", *RANDOM_OPS}


def simplify(graph: Graph, path: str, outer: dict[str, np.ndarray] | None = None) -> Graph:
    """`path` names the file in errors, and `outer` holds the constants around a branch."""
    require_supported(graph, path)
    sweep = _Sweep((outer or {}) | graph.constants, graph.inputs, path)
    for node in graph.nodes:
        sweep.visit(node)
    return fuse(replace(graph, nodes=tuple(sweep.nodes), constants=sweep.constants).pruned()).pruned()


class _Sweep:
    def __init__(self, constants: dict[str, np.ndarray], inputs: Sequence[Port], path: str) -> None:
        self.constants, self.path = constants, path
        self.nodes: list[Node] = []
        self.qdq = QdqRewriter(constants, inputs)
        self.folded_bytes = 0

    def visit(self, node: Node) -> None:
        if node.op == "If" and node.inputs[0] in self.constants:
            self.inline(node, node.attributes["then_branch" if self.constants[node.inputs[0]].any() else "else_branch"])
        elif node.branches():
            inner = {key: simplify(branch, self.path, self.constants) for key, branch in node.branches().items()}
            self.nodes.append(replace(node, attributes=node.attributes | inner))
        else:
            self.restate(
                replace(node, op=":MaxPoolWithPlaces") if node.op == "MaxPool" and any(node.outputs[1:]) else node
            )

    def restate(self, node: Node) -> None:
        with blaming(node):
            for part in qlinear.expand(node):
                for restated in self.qdq.rewrite(self.with_known_type(part)):
                    is_constant = all(name in self.constants for name in restated.inputs if name)
                    if is_constant and restated.op not in _NEVER_FOLDED:
                        self.fold(restated)
                    else:
                        self.nodes.append(restated)

    def with_known_type(self, node: Node) -> Node:
        """A CastLike against a known type is a Cast, which folds, and which arithmetic on sizes can pass through."""
        if node.op != "CastLike" or (dtype := self.qdq.type_of(node.inputs[1])) is None:
            return node
        return replace(
            node, op="Cast", inputs=node.inputs[:1], attributes={"to": helper.np_dtype_to_tensor_dtype(dtype)}
        )

    def inline(self, node: Node, branch: Graph) -> None:
        require_supported(branch, self.path)
        self.constants.update(branch.constants)
        for inner in branch.nodes:
            self.visit(inner)
        for port, name in zip(branch.outputs, node.outputs, strict=True):
            self.visit(Node("Identity", node.name, (port.name,), (name,)))

    def fold(self, node: Node) -> None:
        if node.op == "Identity":
            self.constants[node.outputs[0]] = self.constants[node.inputs[0]]
            return
        most = OPS[node.op].max_outputs
        node = replace(node, outputs=node.outputs[:most])
        sizes = [max(self.constants[name].size, 1) for name in node.inputs if name]
        if node.op in _SIZED_BY_VALUES or max(math.prod(sizes), sum(sizes)) * 8 > MAX_FOLDED_BYTES:
            with torch.device("meta"):
                self.require_room(self.evaluate(node, "meta"))
        results = self.evaluate(node, "cpu")
        self.folded_bytes += self.require_room(results)
        self.constants.update((name, to_array(x)) for name, x in zip(node.outputs, results, strict=False) if name)

    def evaluate(self, node: Node, device: str) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=False):
            result = tensor_layer(node, self.constants, {}, None).to(device)()
        return [result] if OPS[node.op].max_outputs == 1 else list(result)

    def require_room(self, results: list[torch.Tensor]) -> int:
        needed = sum(result.numel() * result.element_size() for result in results)
        if self.folded_bytes + needed > MAX_FOLDED_BYTES:
            raise TpuError(
                f"the constants computed up to here pass the limit of {MAX_FOLDED_BYTES:,} bytes. Check its sizes"
            )
        return needed
