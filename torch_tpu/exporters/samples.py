"""Seeded inputs for a graph, for self-tests where the user gives none."""

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.ops import Gather, Scatter
from torch_tpu.ir.tensors import DType


def noise(graph: Graph, seed: int = 0) -> list[np.ndarray]:
    """Quantised inputs cover their range. Wide integers may be ids, so they stay below the smallest table's size.

    There is an array for each of the graph's arguments.
    """
    rng, arrays = np.random.default_rng(seed), []
    sizes = [op.inputs[0].shape[0] for op in graph.walk() if isinstance(op, Gather)]
    rows = min(sizes + [op.output.shape[op.axis] for op in graph.walk() if isinstance(op, Scatter)], default=16)
    for port in graph.arguments:
        kind, shape = port.tensor.type, port.tensor.shape
        if kind.dtype.is_float:
            stored: np.ndarray = rng.standard_normal(shape)
        else:
            low, high = (
                np.clip((0, rows - 1), kind.qmin, kind.qmax)
                if kind.dtype in (DType.I32, DType.I64)
                else (kind.qmin, kind.qmax)
            )
            stored = rng.integers(low, high, shape, endpoint=True)
        arrays.append(reference.download(port, stored.astype(kind.dtype.numpy)))
    return arrays
