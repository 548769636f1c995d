"""Seeded inputs for a graph, for self-tests where the user gives none."""

from contextlib import suppress

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.ops import Gather, Scatter
from torch_tpu.ir.tensors import DType


def noise(graph: Graph, seed: int = 0) -> list[np.ndarray]:
    """An array for each of the graph's arguments. Quantised ones cover their range.

    Wide integers may be ids, so they stay below the smallest table's size. If positions that are computed from them
    still fall outside, as those of a mask or a length may, they are all ones, or else all zeros.
    """
    indexed = [op for op in graph.walk() if isinstance(op, Gather | Scatter)]
    rows = min((op.inputs[0].shape[op.axis if isinstance(op, Scatter) else 0] for op in indexed), default=16)
    given = {port.tensor for port in graph.arguments}
    if all(op.inputs[1] in given for op in indexed):
        return _drawn(graph, seed, (0, rows - 1))
    for ids in ((0, rows - 1), (1, 1)):
        with suppress(TpuError):
            reference.run(graph, graph.first_inputs(arrays := _drawn(graph, seed, ids)))
            return arrays
    return _drawn(graph, seed, (0, 0))


def _drawn(graph: Graph, seed: int, ids: tuple[int, int]) -> list[np.ndarray]:
    rng, arrays = np.random.default_rng(seed), []
    for port in graph.arguments:
        kind, shape = port.tensor.type, port.tensor.shape
        if kind.dtype.is_float:
            stored: np.ndarray = rng.standard_normal(shape)
        else:
            wanted = ids if kind.dtype in (DType.I32, DType.I64) else (kind.qmin, kind.qmax)
            low, high = np.clip(wanted, kind.qmin, kind.qmax)
            stored = rng.integers(low, high, shape, endpoint=True)
        arrays.append(reference.download(port, stored.astype(kind.dtype.numpy)))
    return arrays
