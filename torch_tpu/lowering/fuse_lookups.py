"""Turns a read of a short constant list into a `Lookup`, which stays in local memory where a `Gather` cannot.

If the index follows from one byte, as in `table[(x * 16).round().clamp(0, 128).long()]`, the table takes in its ops.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.tensors import DType, Tensor
from torch_tpu.lowering.lower import live

RunOp = Callable[[ops.Op, Sequence[np.ndarray]], list[np.ndarray]]
_MOST_ENTRIES = 1025
_REACH = 8  # ops between the byte and the index


class _FromByte(NamedTuple):
    """A tensor's stored value for each of a byte's."""

    byte: Tensor
    values: np.ndarray


def fuse_lookups(graph: Graph, run_op: RunOp) -> Graph:
    """`run_op` is the reference's."""
    producers = {op.output: op for op in graph.ops}
    fused = [step for op in graph.ops for step in _as_lookup(op, producers, run_op) or [op]]
    return graph if len(fused) == len(graph.ops) else replace(graph, ops=live(fused, graph.outputs))


def _as_lookup(op: ops.Op, producers: Mapping[Tensor, ops.Op], run_op: RunOp) -> list[ops.Op]:
    if not isinstance(op, ops.Gather):
        return []
    (table, index), kind = op.inputs, op.output.type
    if table.data is None or table.shape[1] > 1 or kind.dtype not in (DType.U8, DType.I16, DType.I32):
        return []
    entries, last = table.data[:, 0], table.shape[0] - 1
    if (
        found := _from_byte(index, producers, run_op, _REACH)
    ) and 0 <= found.values.min() <= found.values.max() <= last:
        lookup = ops.Lookup(inputs=(found.byte,), table=entries[found.values])
    elif 0 <= index.type.qmin <= index.type.qmax <= min(last, _MOST_ENTRIES - 1):
        bits = index.type.qmax.bit_length()
        points = np.minimum(ops.table_points(index.type, "log", bits), last)
        lookup = ops.Lookup(inputs=(index,), table=entries[points], spacing="log", mantissa_bits=bits)
    else:
        return []
    y = Tensor(f"{op.output.name}.lookup", index.shape, replace(kind, scale=float(np.max(kind.scale))))
    shaped = ops.Reshape(name=op.name, source=op.source, inputs=(y,), outputs=op.outputs)
    return [replace(lookup, name=y.name, source=op.source, outputs=(y,)), shaped]


def _from_byte(x: Tensor, producers: Mapping[Tensor, ops.Op], run_op: RunOp, reach: int) -> _FromByte | None:
    if x.dtype is DType.U8 and x.data is None:
        return _FromByte(x, np.arange(256).clip(x.type.qmin, x.type.qmax).astype(np.uint8))
    op = producers.get(x)
    if not reach or not isinstance(op, ops.WeightedSum | ops.Lookup) or (op.epilogue and op.epilogue.channels > 1):
        return None
    parts = [part for each in op.inputs if (part := _from_byte(each, producers, run_op, reach - 1))]
    if len(parts) < len(op.inputs) or len({part.byte for part in parts}) > 1:
        return None
    (values,) = run_op(replace(op, outputs=(replace(x, shape=(256,)),)), [part.values for part in parts])
    return _FromByte(parts[0].byte, values)
