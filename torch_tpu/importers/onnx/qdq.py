"""Restates QuantizeLinear and DequantizeLinear as `fake_quant`, carrying quantised tensors as the floats they mean.

Each quantised value gets a float twin, and a node that makes its integers from the twin. Dequantising reads the twin,
so pruning drops that node unless the graph really computes on the integers or returns them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from onnx import helper

from torch_tpu.importers.onnx.graph import DTYPES, Node, Port, derived_name
from torch_tpu.ir.errors import TpuError

_MOVES_VALUES = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split", "Gather", "Expand"),
    *("Tile", "DepthToSpace", "SpaceToDepth", "MaxPool", "GlobalMaxPool"),
}


@dataclass(frozen=True, eq=False)
class _Grid:
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int
    qmin: int
    qmax: int
    storage: np.dtype

    def decodes_like(self, other: "_Grid") -> bool:
        return (
            np.array_equal(self.scale, other.scale)
            and self.scale.dtype == other.scale.dtype
            and np.array_equal(self.zero_point, other.zero_point)
            and (self.scale.ndim == 0 or self.axis == other.axis)
        )


@dataclass(frozen=True)
class _Twin:
    """`real` holds the quantised value as floats. Quantising `source` gives it too."""

    real: str
    source: str
    grid: _Grid


class QdqRewriter:
    def __init__(self, constants: dict[str, np.ndarray], inputs: Sequence[Port]) -> None:
        self.constants = constants
        self.twins: dict[str, _Twin] = {}
        self.declared = {
            x.name: helper.tensor_dtype_to_np_dtype(x.element_type) for x in inputs if x.element_type in DTYPES
        }

    def type_of(self, name: str) -> np.dtype | None:
        """The type of a value, where import can tell."""
        if name in self.twins:
            return self.twins[name].grid.storage
        return self.constants[name].dtype if name in self.constants else self.declared.get(name)

    def rewrite(self, node: Node) -> list[Node]:
        if node.op in ("QuantizeLinear", "DequantizeLinear"):
            if any(name and name not in self.constants for name in node.inputs[1:]):
                return [node]  # scales that are computed stay arithmetic
            return self.quantize(node) if node.op == "QuantizeLinear" else self.dequantize(node)
        twin = self.twins.get(node.input(0))
        if twin is None:
            return [node]
        if node.op in ("Shape", "Size"):
            return [replace(node, inputs=(twin.real,))]
        if node.op == "Cast" and helper.tensor_dtype_to_np_dtype(node.attributes["to"]) == twin.grid.storage:
            return [self.adopt(node, node.outputs[0], twin)]  # torch's exporter writes one after each QuantizeLinear
        if node.op == "Clip" and all(name in self.constants for name in node.inputs[1:] if name):
            return self.narrow(node, twin)
        return self.move(node, twin.grid)

    def grid(self, node: Node, storage: np.dtype) -> _Grid:
        scale = self.constants[node.inputs[1]]
        zero_point = self.constants[node.inputs[2]] if node.input(2) else np.zeros(scale.shape, storage)
        if storage.itemsize == 2 and scale.dtype.itemsize == 2:  # a 16-bit float cannot count 65,536 steps
            scale = scale.astype(np.float32)
        if not np.all(np.isfinite(scale) & ((scale > 0) | (node.inputs[0] in self.constants))):
            raise TpuError("a scale is zero, negative or not finite. Quantise the model again")
        if scale.ndim > 1 and scale.size > 1:
            raise TpuError("scales over several axes are not supported. Quantise per tensor or per channel")
        shape = () if scale.size == 1 else (-1,)
        scale, limits = scale.reshape(shape), ml_dtypes.iinfo(storage)
        offsets = np.broadcast_to(zero_point.astype(np.int64).reshape(shape), scale.shape).astype(scale.dtype)
        return _Grid(scale, offsets, node.attributes.get("axis", 1), int(limits.min), int(limits.max), storage)

    def apply(self, op: str, node: Node, source: str, target: str, grid: _Grid, **attributes: object) -> Node:
        scale, zero_point = derived_name(target, "scale"), derived_name(target, "zero point")
        self.constants.update({scale: grid.scale, zero_point: grid.zero_point})
        return Node(op, node.name, (source, scale, zero_point), (target,), {"axis": grid.axis, **attributes})

    def snap(self, node: Node, source: str, target: str, grid: _Grid) -> Node:
        return self.apply(":FakeQuant", node, source, target, grid, qmin=grid.qmin, qmax=grid.qmax)

    def adopt(self, node: Node, name: str, twin: _Twin) -> Node:
        """Records `twin`, and gives the node that makes the integers `name` from it."""
        self.twins[name] = twin
        storage = {"uint16": "int32", "int16": "int16", "uint8": "uint8"}.get(twin.grid.storage.name, "int8")
        grid = twin.grid
        return self.apply(":Integers", node, twin.real, name, grid, qmin=grid.qmin, qmax=grid.qmax, storage=storage)

    def quantize(self, node: Node) -> list[Node]:
        declared = helper.tensor_dtype_to_np_dtype(node.attributes.get("output_dtype") or helper.TensorProto.UINT8)
        grid = self.grid(node, self.constants[node.inputs[2]].dtype if node.input(2) else declared)
        source, target = node.inputs[0], node.outputs[0]
        if source not in self.constants:
            return self.quantized(node, source, grid)
        scale, zero_point = _against(self.constants[source], grid)
        quotients = self.constants[source] / np.where(scale == 0, np.ones_like(scale), scale)
        steps = np.rint(quotients).astype(np.float64) + zero_point.astype(np.float64)
        self.constants[target] = steps.clip(grid.qmin, grid.qmax).astype(np.int64).astype(grid.storage)
        return []

    def quantized(self, node: Node, source: str, grid: _Grid) -> list[Node]:
        real = derived_name(node.outputs[0], "real")
        return [self.snap(node, source, real, grid), self.adopt(node, node.outputs[0], _Twin(real, source, grid))]

    def dequantize(self, node: Node) -> list[Node]:
        storage = self.type_of(node.input(2)) if self.type_of(node.inputs[0]) is None else self.type_of(node.inputs[0])
        if storage is None:
            return [node]  # the integers' type shows only when the model runs
        grid, target = self.grid(node, storage), node.outputs[0]
        own = helper.np_dtype_to_tensor_dtype(self.constants[node.inputs[1]].dtype)
        to = node.attributes.get("output_dtype") or own
        if to == helper.np_dtype_to_tensor_dtype(grid.scale.dtype):
            return self.decoded(node, target, grid)
        uncast = derived_name(target, "uncast")
        return [*self.decoded(node, uncast, grid), Node("Cast", node.name, (uncast,), (target,), {"to": to})]

    def decoded(self, node: Node, target: str, grid: _Grid) -> list[Node]:
        source, real = node.inputs[0], derived_name(target, "real")
        if source in self.twins and self.twins[source].grid.decodes_like(grid):
            return [Node("Identity", node.name, (self.twins[source].real,), (target,))]
        nodes, is_snapped = [], grid.storage.itemsize <= 2  # a wider one is a bias
        if source in self.constants:
            scale, zero_point = _against(self.constants[source], grid)
            steps = self.constants[source].astype(np.float32) - zero_point.astype(np.float32)
            self.constants[real] = np.asarray((steps * scale.astype(np.float32)).astype(scale.dtype))
            mirrored = np.where(scale < 0, zero_point - steps, grid.qmin)
            is_snapped = is_snapped and bool(np.all((mirrored >= grid.qmin) & (mirrored <= grid.qmax)))
            grid = replace(grid, scale=_positive(grid.scale))
        else:
            nodes.append(self.apply(":Real", node, source, real, grid))
        return [
            *nodes,
            self.snap(node, real, target, grid) if is_snapped else Node("Identity", node.name, (real,), (target,)),
        ]

    def narrow(self, node: Node, twin: _Twin) -> list[Node]:
        """A Clip on the integers is how Brevitas writes fewer than eight bits."""
        grid = twin.grid
        low = self.constants[node.inputs[1]].item() if node.input(1) else grid.qmin
        high = self.constants[node.inputs[2]].item() if node.input(2) else grid.qmax
        if max(low, grid.qmin) >= min(high, grid.qmax):
            return [node]
        return self.quantized(node, twin.source, replace(grid, qmin=max(low, grid.qmin), qmax=min(high, grid.qmax)))

    def move(self, node: Node, grid: _Grid) -> list[Node]:
        """Runs a node that only picks and places values on the twins instead."""
        count = len(node.inputs) if node.op == "Concat" else 1
        twins = [self.twins[name] for name in node.inputs[:count] if name in self.twins]
        inputs = (*(twin.real for twin in twins), *node.inputs[count:])
        if node.op == "Pad" and node.attributes.get("mode", "constant") == "constant":
            filler = self.constants.get(node.inputs[2]) if node.input(2) else np.zeros(())
            moves = filler is not None and grid.scale.ndim == 0 and filler.item() == grid.zero_point
            moves = moves and grid.qmin <= grid.zero_point <= grid.qmax
            inputs = (*inputs[:2], "", *inputs[3:])
        elif node.op == "Resize":
            moves = node.attributes.get("mode", "nearest") == "nearest"
        else:
            moves = node.op in _MOVES_VALUES or node.op in ("Concat", "Pad")
        if not moves or grid.scale.ndim or len(twins) < count or not all(t.grid.decodes_like(grid) for t in twins):
            return [node]
        grid = replace(grid, qmin=min(t.grid.qmin for t in twins), qmax=max(t.grid.qmax for t in twins))
        outputs = node.outputs if node.op == "Split" else node.outputs[:1]
        reals = tuple(derived_name(name, "real") for name in outputs)
        integers = [self.adopt(node, name, _Twin(real, real, grid)) for name, real in zip(outputs, reals, strict=True)]
        return [replace(node, inputs=inputs, outputs=reals), *integers]


def _positive(scale: np.ndarray) -> np.ndarray:
    """A weight's channel with a scale of zero is all zeros, which any scale can hold."""
    return np.where(scale == 0, np.abs(scale).max() or 1, np.abs(scale)).astype(scale.dtype)


def _against(values: np.ndarray, grid: _Grid) -> tuple[np.ndarray, np.ndarray]:
    """The scale and zero point, shaped to broadcast against `values`."""
    if grid.scale.ndim == 0:
        return grid.scale, grid.zero_point
    shape = [1] * values.ndim
    shape[grid.axis] = values.shape[grid.axis]
    return grid.scale.reshape(shape), grid.zero_point.reshape(shape)
