"""Runs a graph, one op at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import Array, centred, compute, dequantise, finish, quantise
from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph, Port, Scan, State
from torch_tpu.ir.tensors import Tensor

Watcher = Callable[[Tensor, Array], None]


def run(graph: Graph, arrays: Sequence[Array], watch: Watcher | None = None) -> list[Array]:
    """From the user's arrays to the user's arrays. `watch` sees each tensor's stored values as they are computed."""
    stored = run_stored(graph, [upload(port, x) for port, x in zip(graph.inputs, arrays, strict=True)], watch)
    return [download(port, y) for port, y in zip(graph.outputs, stored, strict=True)]


def run_stored(graph: Graph, stored: Sequence[Array], watch: Watcher | None = None) -> list[Array]:
    """The same from stored values to stored values. A tensor is dropped after its last use."""
    values = {port.tensor: x for port, x in zip(graph.inputs, stored, strict=True)}
    last_use: dict[Tensor, ops.Op | None] = {x: op for op in graph.ops for x in op.inputs}
    last_use.update({port.tensor: None for port in graph.outputs})
    for tensor, x in values.items() if watch else ():
        watch(tensor, x)  # type: ignore[misc]
    for op in graph.ops:
        results = run_op(op, [values[x] if x.data is None else x.data for x in op.inputs])
        for tensor, y in zip(op.outputs, results, strict=True):
            values[tensor] = y
            if watch:
                watch(tensor, y)
        for tensor in op.inputs:
            if last_use[tensor] is op:
                values.pop(tensor, None)
    return [values[port.tensor] if port.tensor.data is None else port.tensor.data for port in graph.outputs]


def run_op(op: ops.Op, stored: Sequence[Array]) -> list[Array]:
    if isinstance(op, Scan):
        return _scan(op, stored)
    with np.errstate(all="ignore"):
        if op.epilogue is None:
            result = compute(op, *stored)
        else:
            wide = [centred(x, tensor.type) for x, tensor in zip(stored, op.inputs, strict=True)]
            result = finish(op, wide if isinstance(op, ops.WeightedSum) else [compute(op, *wide)])
        return [np.broadcast_to(result, op.output.shape).astype(op.output.dtype.numpy)]


def upload(port: Port, x: Array) -> Array:
    x, kind = x.reshape(port.shape or (1,)).transpose(port.order), port.tensor.type
    if port.is_float:
        if not kind.dtype.is_float and np.isnan(x).any():
            raise port.nan_error()
        return quantise(x, kind)
    if x.min() < kind.qmin or x.max() > kind.qmax:
        raise port.range_error()
    return x.astype(kind.dtype.numpy)


def initial_stored(state: State, port: Port) -> Array:
    """A state's stored values before the first run. They broadcast to its tensor's shape."""
    if state.initial.size > 1:
        return upload(port, state.initial)
    return quantise(state.initial, port.tensor.type) if port.is_float else state.initial.astype(port.tensor.dtype.numpy)


def download(port: Port, stored: Array) -> Array:
    y = dequantise(stored, port.tensor.type) if port.is_float else stored.astype(port.dtype)
    return y.transpose(np.argsort(port.order)).copy().reshape(port.shape)


def _scan(op: Scan, stored: Sequence[Array]) -> list[Array]:
    states, rows = list(stored[: op.carries]), {}
    for step in range(op.steps)[:: -1 if op.reverse else 1]:
        results = run_stored(op.body, [*states, *(x[step] for x in stored[op.carries :])])
        states, rows[step] = results[: op.carries], results[op.carries :]
    return [*states, *map(np.stack, zip(*(rows[step] for step in range(op.steps)), strict=True))]
