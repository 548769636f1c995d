"""What lies at each DDR address: parameters, constants, inputs, outputs and activations."""

from typing import NamedTuple

import numpy as np

from torch_tpu.ir.commands import DDR
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.ops import Conv, Op
from torch_tpu.ir.tensors import Tensor


class Entry(NamedTuple):
    """A DDR range, whose role is "filter+bias", "parameters", "constant", "input", "output" or "activation".

    `strides`, in bytes, are given where the range holds `tensor` as it is, rather than packed or a tile at a time.
    `kept` says that it still does once a run has ended. A state is an input and an output at one address.
    """

    name: str
    role: str
    offset: int
    nbytes: int
    tensor: Tensor | None
    strides: tuple[int, ...]
    kept: bool
    layer: str


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(np.cumprod((tensor.dtype.itemsize, *tensor.shape[:0:-1])).tolist()[::-1])


def neuron_map(executable: Executable) -> list[Entry]:
    """Sorted by address. A filter and its biases and multipliers are interleaved, so they share one entry."""
    graph = executable.graph
    layers = {y: op.name for op in (*graph.walk(), *executable.ops) for y in op.outputs}
    entries = [_constant_entry(*constant) for constant in executable.constants]
    olds = {old for _, old, _ in graph.state_ports}
    for role, ports, addresses in (
        ("input", graph.inputs, executable.input_addresses),
        ("output", graph.outputs, executable.output_addresses),
    ):
        for port, address in zip(ports, addresses, strict=True):
            x, kept = port.tensor, role == "output" or (executable.keep_all and port not in olds)
            entries.append(Entry(x.name, role, address, x.nbytes, x, dense_strides(x), kept, layers.get(x, port.name)))
    listed = {(entry.name, entry.offset) for entry in entries}
    tensors = {x.name: x for x in layers}
    outermost = {y for op in graph.ops for y in op.outputs}
    for place in executable.placements:
        if place.memory == DDR and (place.name, place.offset) not in listed:
            y = tensors.get(place.name)
            kept = executable.keep_all and y in outermost and bool(place.strides)
            layer = layers[y] if y else place.name
            entries.append(Entry(place.name, "activation", place.offset, place.nbytes, y, place.strides, kept, layer))
    return sorted(entries, key=lambda entry: entry.offset)


def _constant_entry(offset: int, nbytes: int, content: Op | Tensor) -> Entry:
    if isinstance(content, Tensor):
        return Entry(content.name, "constant", offset, nbytes, content, dense_strides(content), True, content.name)
    if isinstance(content, Conv):
        return Entry(content.weight.name, "filter+bias", offset, nbytes, content.weight, (), True, content.name)
    return Entry(content.name, "parameters", offset, nbytes, None, (), True, content.name)
