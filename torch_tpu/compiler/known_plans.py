"""Plans a graph once, however it was reached: a share of a large batch is also the program for a small one."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from torch_tpu.ir.executable import Executable
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan

_in_use: weakref.WeakValueDictionary[Hashable, Executable] = weakref.WeakValueDictionary()


def planned(graph: Graph, target: Target, objective: str) -> Executable:
    key = tuple(port.shape for port in graph.inputs), tuple(op.matrix for op in graph.ops), target, objective
    known = _in_use.get(key)
    if known is None or not _same(known.graph, graph):
        _in_use[key] = known = plan(graph, target, objective=objective)
    return known


def _same(a: Any, b: Any) -> bool:
    """Tensors have names of their own, so equal fields mean equal wiring."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if dataclasses.is_dataclass(a):
        return all(_same(getattr(a, field.name), getattr(b, field.name)) for field in dataclasses.fields(a))
    return bool(a == b)
