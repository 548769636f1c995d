"""Folds the transpose before a flattening into the linear layer that follows it."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph


def fold_transposes(graph: Graph) -> Graph:
    """PyTorch flattens an image with its channels first. Reordering the weights' columns does the same for free."""
    readers = Counter([*(x for op in graph.ops for x in op.inputs), *(port.tensor for port in graph.outputs)])
    made = {op.outputs[-1]: op for op in graph.ops}
    for linear in graph.ops:
        if not isinstance(linear, ops.Conv) or linear.kernel or linear.groups > 1 or linear.weight.data is None:
            continue
        chain, x = [], linear.inputs[0]
        while readers[x] == 1 and _keeps_order(step := made.get(x)):
            assert step is not None
            chain.append(step)
            x = step.inputs[0]
        moved = made.get(x)
        if readers[x] > 1 or not chain or (columns := _columns(moved, linear.depth)) is None:
            continue
        assert moved is not None
        x = moved.inputs[0]
        del made[moved.output]
        for step in reversed(chain):  # all now work on the flat shape, and in the old order
            flat = replace(step.output, shape=linear.inputs[0].shape)
            if x.shape != flat.shape and not isinstance(step, ops.Reshape):
                flat = replace(flat, shape=x.shape)
            made[step.output], x = replace(step, inputs=(x,), outputs=(flat,)), flat
        weight = replace(linear.weight, data=np.ascontiguousarray(linear.weight.data[:, np.argsort(columns)]))
        made[linear.output] = replace(linear, inputs=(x,), weight=weight)
    return replace(graph, ops=tuple(made.values()))


def _keeps_order(op: ops.Op | None) -> bool:
    """Whether the op would do the same to its input's elements in any order."""
    if op is None or op.output.type.per_channel:
        return False
    is_uniform = isinstance(op, ops.WeightedSum) and op.terms == 1 and op.epilogue and op.epilogue.channels == 1
    return isinstance(op, ops.Reshape | ops.Lookup | ops.Logistic) or bool(is_uniform)


def _columns(op: ops.Op | None, width: int) -> np.ndarray | None:
    """If the op only reorders each row of `width` elements, and all alike: where in its row each element came from."""
    if not isinstance(op, ops.Strided) or op.inputs[0].size != op.output.size or 0 in op.steps:
        return None
    shape = op.inputs[0].shape
    rows = np.arange(math.prod(shape)).reshape(shape).transpose(op.order).reshape(-1, width)
    return rows[0] if (rows == rows[0] + width * np.arange(len(rows))[:, None]).all() else None
