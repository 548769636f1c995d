"""The device's layout of an op's parameters: its weights, per-channel epilogue and tables. The same on every host.

All values are little-endian. Zeros fill unused lanes, and each section below up to a multiple of 16 bytes.

An *epilogue section* serves `lanes` channels:

- `Requant`: i64 offset[lanes], i32 multiplier[terms][lanes], i8 rshift[lanes];
- `Affine`: f32 shift[lanes], f32 scale[terms][lanes].

A `Conv` is a row of *panels*, each an epilogue section and then a weight section for `lanes` output channels. With a
channel's weights flattened to k = 0 … depth − 1, the weight section is [⌈depth / run⌉][lanes][run], so the weight of
(lane, k) is element (k // run × lanes + lane) × run + k % run. I4 elements are two to a byte, the even one in the low
half. `panel_layout` gives `lanes` and `run`. No panel holds two groups, except in a depthwise convolution.

Any other op with a per-channel epilogue has one epilogue section for each 16 channels; an epilogue that all channels
share is part of the instruction, and takes no bytes. A `Lookup` has its table. A `Resample` has a section for each
position: i32 indices[taps], counted from the start of the whole input, then weights[taps] if there are any.
"""

from typing import NamedTuple

import numpy as np

from torch_tpu.ir.epilogue import Epilogue, Requant
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.ops import Conv, Lookup, Op, Resample
from torch_tpu.ir.tensors import Box, DType, Span, Tensor

PANEL = 16
_ALIGNMENT = 16


class ParameterLayout(NamedTuple):
    """`blocks` blocks in a row. Each serves `block` positions of output axis `axis`, or the whole op if that is None.

    A tile starts at a multiple of `block` on that axis.
    """

    axis: int | None
    block: int
    block_bytes: int
    blocks: int

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    def span(self, tile: Box) -> Span:
        """The bytes that an output tile needs."""
        if self.axis is None:
            return 0, self.nbytes
        low, high = tile[self.axis]
        return low // self.block * self.block_bytes, -(-high // self.block) * self.block_bytes


class PanelLayout(NamedTuple):
    """The output channels form sets of `width`, and each set is cut into `panels` panels of `lanes` channels.

    Channel c is lane c % width % lanes of panel c // width × panels + c % width // lanes.
    """

    width: int
    panels: int
    lanes: int
    run: int
    epilogue_bytes: int
    weight_bytes: int

    @property
    def nbytes(self) -> int:
        """The size of one panel."""
        return self.epilogue_bytes + self.weight_bytes


def panel_layout(op: Conv) -> PanelLayout:
    width = op.output.shape[-1] // (1 if op.depthwise else op.groups)
    panels = -(-width // PANEL)
    lanes = PANEL if op.depthwise or (op.groups == 1 and panels > 1) else -(-width // panels)
    run = 1 if op.depthwise or op.weight.dtype.is_float else 4
    bits = 4 if op.weight.dtype is DType.I4 else 8 * op.weight.dtype.itemsize
    weight_bytes = _aligned(-(-op.depth // run) * run * lanes * bits // 8)
    return PanelLayout(width, panels, lanes, run, epilogue_bytes(op, lanes), weight_bytes)


def epilogue_bytes(op: Op, lanes: int = PANEL) -> int:
    return _aligned(lanes * (4 * op.terms + (9 if isinstance(op.epilogue, Requant) else 4)))


def parameter_layout(op: Op) -> ParameterLayout:
    last, channels = len(op.output.shape) - 1, op.output.shape[-1]
    if isinstance(op, Conv):
        panel = panel_layout(op)
        if panel.width == channels or panel.width % PANEL == 0:
            return ParameterLayout(last, PANEL, panel.nbytes, -(-channels // PANEL))
        return ParameterLayout(last, panel.width, panel.panels * panel.nbytes, op.groups)
    if isinstance(op, Lookup):
        return ParameterLayout(None, 1, _aligned(op.table.nbytes), 1)
    if isinstance(op, Resample):
        return ParameterLayout(op.axis, 1, _aligned(4 * op.depth * (1 + op.terms)), len(op.indices))
    if op.epilogue is not None and op.epilogue.channels > 1:
        return ParameterLayout(last, PANEL, epilogue_bytes(op), -(-channels // PANEL))
    return ParameterLayout(None, 1, 0, 0)


def pack_parameters(op: Op) -> np.ndarray:
    """The `parameter_layout(op).nbytes` bytes of an op's parameters."""
    if isinstance(op, Conv):
        return _pack_conv(op)
    if isinstance(op, Lookup):
        return sections(op.table[None]).ravel()
    if isinstance(op, Resample):
        return sections(op.indices, *([] if op.weights is None else [op.weights])).ravel()
    if op.epilogue is not None and op.epilogue.channels > 1:
        return pack_epilogue(op.epilogue, op.epilogue.channels, op.epilogue.channels, PANEL).ravel()
    return np.zeros(0, np.uint8)


def pack_epilogue(epilogue: Epilogue, channels: int, width: int, lanes: int) -> np.ndarray:
    """One row of bytes for each epilogue section."""
    if isinstance(epilogue, Requant):
        vectors = [epilogue.offset, *epilogue.multiplier, epilogue.rshift.astype(np.int8)]
    else:
        vectors = [epilogue.shift, *epilogue.scale]
    return sections(*(by_panel(np.broadcast_to(vector, channels), width, lanes) for vector in vectors))


def pack_constant(content: Op | Tensor) -> np.ndarray:
    """The bytes of one of an executable's constants."""
    if isinstance(content, Op):
        return pack_parameters(content)
    assert content.data is not None
    return np.ascontiguousarray(content.data).reshape(-1).view(np.uint8)


def constant_image(executable: Executable) -> np.ndarray:
    """The bytes of DDR below `constant_bytes`, with zeros between the constants."""
    image = np.zeros(executable.constant_bytes, np.uint8)
    for offset, nbytes, content in executable.constants:
        image[offset : offset + nbytes] = pack_constant(content)
    return image


def _pack_conv(op: Conv) -> np.ndarray:
    assert op.weight.data is not None and op.epilogue is not None
    panel, channels = panel_layout(op), op.output.shape[-1]
    weights = op.weight.data.reshape(channels, op.depth)
    if op.depth % panel.run:
        weights = np.pad(weights, ((0, 0), (0, -op.depth % panel.run)))
    runs = np.ascontiguousarray(weights).view(f"u{panel.run * weights.itemsize}")  # a run moves as one element
    packed = np.ascontiguousarray(by_panel(runs, panel.width, panel.lanes).swapaxes(1, 2))
    if op.weight.dtype is DType.I4:
        pairs = packed.reshape(len(packed), -1).view(np.uint16)
        packed = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)
    return sections(pack_epilogue(op.epilogue, channels, panel.width, panel.lanes), packed).ravel()


def by_panel(values: np.ndarray, width: int, lanes: int) -> np.ndarray:
    """From [channels, ...] to [panels, lanes, ...]."""
    sets = values.reshape(-1, width, *values.shape[1:])
    if width % lanes:
        sets = np.concatenate([sets, np.zeros((len(sets), -width % lanes, *values.shape[1:]), values.dtype)], 1)
    return sets.reshape(-1, lanes, *values.shape[1:])


def sections(*arrays: np.ndarray) -> np.ndarray:
    """Row i holds the bytes of entry i of each array, and then the filling."""
    rows = [np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in arrays]
    filling = -sum(row.shape[1] for row in rows) % _ALIGNMENT
    return np.concatenate([*rows, np.zeros((len(rows[0]), filling), np.uint8)], 1)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
