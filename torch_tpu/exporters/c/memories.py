"""Where an executable's addresses lie in the C: among the constants, the states, or one of the memories."""

import bisect
from collections.abc import Iterator

from torch_tpu.device_sim.memories import extent
from torch_tpu.exporters.c.calls import Array, Pointer
from torch_tpu.ir.commands import DDR, Repeat, View
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.formats.text import size_text
from torch_tpu.ir.neuron_map import dense_strides
from torch_tpu.ir.tensors import DType, Tensor

MAX_MEMORY_BYTES = 2**31 - 1
WORD = 8  # bytes: every array is made of these
_BY_SIZE = {dtype.itemsize: dtype for dtype in (DType.U8, DType.I16, DType.I32, DType.I64)}


def whole_words(nbytes: int) -> int:
    """C has no empty array."""
    return max(-(-nbytes // WORD), 1) * WORD


class Memories:
    """States have an array of their own, so that the arena holds nothing between calls."""

    def __init__(self, e: Executable) -> None:
        if max(e.memory_bytes) > MAX_MEMORY_BYTES:
            raise TpuError(
                f"The program needs {size_text(max(e.memory_bytes))} of one memory, over C export's limit of 2 GiB. "
                "Export a smaller batch."
            )
        self._constant_bytes, self.state_bytes = e.constant_bytes, 0
        self._states: list[tuple[int, int, int]] = []  # the start and end in DDR, and the start among the states
        for address, port in sorted(_ports(e)[len(e.graph.arguments) : len(e.graph.inputs)], key=lambda pair: pair[0]):
            self._states.append((address, address + port.nbytes, self.state_bytes))
            self.state_bytes += whole_words(port.nbytes)
        spans = [span for span in _ddr_spans(e) if span[1] > e.constant_bytes and not self._state_at(span[0])]
        if any(low < e.constant_bytes for low, _ in spans):
            raise TpuError("A command reads both constants and the arena. Compile the program again.")
        self._arena_start = min((low for low, _ in spans), default=e.memory_bytes[DDR]) // WORD * WORD
        sizes = (e.memory_bytes[DDR] - self._arena_start, *e.memory_bytes[1:])
        self.sizes = tuple((memory.name, whole_words(n)) for memory, n in zip(e.target.memories, sizes, strict=True))

    def pointer(self, memory: int, offset: int, step: int = 0) -> Pointer:
        if memory != DDR:
            return Pointer(f"memory[{memory}]", offset, step)
        if offset < self._constant_bytes:
            return Pointer("CONSTANTS", offset, step)
        if state := self._state_at(offset):
            return Pointer("STATES", offset - state[0] + state[2], step)
        return Pointer("memory[0]", offset - self._arena_start, step)

    def array(self, view: View, tensor: Tensor | None = None) -> Array:
        """Of the tensor's values, or with no tensor of plain words."""
        strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True))
        kind = (tensor.dtype, tensor.type.zero_point) if tensor else (_BY_SIZE[view.itemsize], 0)
        return Array(self.pointer(view.memory, view.offset, view.step), view.shape, strides, *kind)

    def dense(self, address: int, tensor: Tensor) -> Array:
        return self.array(View(DDR, address, tensor.shape, dense_strides(tensor), tensor.dtype.itemsize), tensor)

    def _state_at(self, address: int) -> tuple[int, int, int] | None:
        index = bisect.bisect_right(self._states, address, key=lambda state: state[0]) - 1
        return self._states[index] if index >= 0 and address < self._states[index][1] else None


def _ports(e: Executable) -> list[tuple[int, Tensor]]:
    tensors = (port.tensor for port in (*e.graph.inputs, *e.graph.outputs))
    return list(zip((*e.input_addresses, *e.output_addresses), tensors, strict=True))


def _ddr_spans(e: Executable) -> Iterator[tuple[int, int]]:
    yield from ((address, address + tensor.nbytes) for address, tensor in _ports(e))
    rounds = 1
    for command in e.commands:
        rounds = command.rounds if isinstance(command, Repeat) else rounds
        yield from (extent(view, rounds) for view in views_of(command) if view.memory == DDR)
