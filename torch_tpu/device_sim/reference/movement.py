"""Ops that change no value."""

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import Array, compute
from torch_tpu.ir import ops


@compute.register
def _reshape(op: ops.Reshape, x: Array) -> Array:
    return x.reshape(op.output.shape)


@compute.register
def _strided(op: ops.Strided, x: Array) -> Array:
    walks = zip(op.starts, op.steps, op.output.shape, strict=True)
    return x.transpose(op.order)[tuple(slice(a, a + step * (n - 1) + 1, step or 1) for a, step, n in walks)]


@compute.register
def _concat(op: ops.Concat, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


@compute.register
def _gather(op: ops.Gather, table: Array, indices: Array) -> Array:
    if indices.min() < 0 or indices.max() >= len(table):
        raise op.index_error()
    return table[indices]
