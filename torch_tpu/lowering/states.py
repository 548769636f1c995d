"""Pairs the last ports of a float graph as states and written arguments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Port, State
from torch_tpu.ir.layer import Layer
from torch_tpu.lowering.builder import Builder, Value, exact_sum


def with_states(source: FloatGraph, states: Sequence[State], writes: Sequence[int] = ()) -> FloatGraph:
    """`source` has its ports in the order that `Graph` gives for these states and writes."""
    graph = replace(source.graph, states=tuple(states), writes=tuple(writes))
    b = Builder(source.notes, Counter(tensor.name for tensor in source.notes.layers))
    olds = [replace(old, name=state.name) for state, old, _ in graph.state_ports]
    news = [_like(b, old, new) for old, (*_, new) in zip(olds, graph.state_ports, strict=True)]
    written = [
        replace(new, name=f"{graph.inputs[index].name}.next", dtype=graph.inputs[index].dtype)
        for index, new in zip(writes, graph.returned[len(graph.results) :], strict=True)
    ]
    inputs, outputs = (*graph.arguments, *olds), (*graph.results, *written, *news)
    return replace(source, graph=replace(graph, inputs=inputs, ops=(*graph.ops, *b.emitted), outputs=outputs))


def _like(b: Builder, old: Port, new: Port) -> Port:
    """The new value's port, in the old one's axis order. An integer takes the old one's type too, and saturates."""
    if new.shape != old.shape or new.is_float != old.is_float:
        raise TpuError(
            f"The state {old.name} is {old.dtype}{list(old.shape)} before a call and {new.dtype}{list(new.shape)} "
            "after it. A program holds a state at one shape and dtype: give it its final ones from the start."
        )
    b.start(b.notes.layers.get(new.tensor, Layer(old.name)), new.shape, new.is_float)
    value, kind = b.arrange(Value(new.tensor, new.order, new.shape), old.order), old.tensor.type
    if not value.is_float and value.tensor.type != kind:
        value = b.emit(ops.WeightedSum(epilogue=exact_sum([1], 0, kind)), value, kind=kind)
    return replace(old, name=f"{old.name}.next", tensor=value.tensor)
