"""Folds constant padding into the convolution or pool that reads it, in a float graph or an integer one."""

import math
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.tensors import Tensor

_MOST_PADDING = 2**24 - 1  # that a window can have


def fold_pads(graph: Graph) -> Graph:
    """Every result stays as it is. A pad that nothing else reads is dropped."""
    pads = {op.output: op for op in graph.ops if isinstance(op, ops.Concat)}
    needed, kept = {port.tensor for port in graph.outputs}, []
    for op in reversed(graph.ops):
        if isinstance(op, Scan):
            op = replace(op, body=fold_pads(op.body))
        while isinstance(op, ops.Windowed) and op.inputs[0] in pads and (wider := _folded(op, pads[op.inputs[0]])):
            op = wider
        if op.output in needed or op.output not in pads:
            needed.update(op.inputs)
            kept.append(op)
    return replace(graph, ops=tuple(reversed(kept)))


def _folded(op: ops.Windowed, pad: ops.Concat) -> ops.Windowed | None:
    """Padding after the input needs no saying, since the output's shape sets how far the window slides."""
    axis = pad.axis - (len(pad.output.shape) - 1 - len(op.kernel))
    inner = [index for index, x in enumerate(pad.inputs) if not _is_padding(op, x)]
    if not 0 <= axis < len(op.kernel) or len(inner) != 1 or pad.inputs[inner[0]].type != pad.output.type:
        return None
    padding = list(op.padding)
    padding[axis] += pad.offsets[inner[0]]
    return (
        replace(op, inputs=(pad.inputs[inner[0]],), padding=tuple(padding)) if max(padding) <= _MOST_PADDING else None
    )


def _is_padding(op: ops.Windowed, x: Tensor) -> bool:
    """Whether x holds only what the op takes to lie beyond its input."""
    least = -math.inf if x.dtype.is_float else op.output.type.qmin
    return x.data is not None and bool(np.all(x.data == (x.type.zero_point if op.terms else least)))
