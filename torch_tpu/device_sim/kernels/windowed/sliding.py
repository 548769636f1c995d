"""What the kernels of depthwise convolutions and pools share: their record, and their walk over panels."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.values import LANES, Type, Value
from torch_tpu.device_sim.kernels.epilogue import Ending
from torch_tpu.device_sim.kernels.launch import Call
from torch_tpu.device_sim.kernels.storage import load
from torch_tpu.device_sim.kernels.windowed.staging import nibbles
from torch_tpu.device_sim.kernels.windowed.windows import Piece, Windows
from torch_tpu.ir.packing import PANEL
from torch_tpu.ir.tensors import DType


class Summation(NamedTuple):
    finish: Word
    output_itemsize: Word
    zero_point: Word
    weights: Word  # their place in a panel
    staged_weights: Word  # their place in scratch


class Slider:
    def __init__(self, k: Builder, dtype: DType) -> None:
        self.k, self.dtype, self._call = k, dtype, Call(k)
        self.summation, self.ending_record = self._call.take(Summation), self._call.address
        self.ending, self.windows = self._call.take(Ending), Windows(k, self._call)
        self.staged_weights = self._call.scratch + self.summation.staged_weights

    def pieces(self) -> Iterator[Piece]:
        """This part's pieces, each with its table filled."""
        for piece in self.windows.pieces():
            self.windows.fill_table(piece, piece.source, [axis.source_stride for axis in self.windows.axes])
            yield piece

    def lanes(self, panel: Value) -> Value:
        return (self.windows.channels.last - panel * PANEL).min(PANEL)

    def section(self, panel: Value) -> Value:
        """The address of a panel's parameters."""
        return self._call.resolve(self.ending.region, self.ending.offset) + panel * self.ending.step


def tap_weights(k: Builder, source: Value, tap: Value, dtype: DType, element: Type) -> Value:
    if dtype is DType.I4:
        return nibbles(k, source + tap * (LANES // 2), LANES).to(element)
    return load(k, source + tap * (LANES * dtype.itemsize), dtype, element)
