"""Convolutions and linear layers."""

import itertools
from collections.abc import Iterator

import numpy as np

from torch_tpu.exporters.c.calls import Call, dtype_name
from torch_tpu.exporters.c.kernels.channelwise import depthwise_layer, nibbles, panels, sums_are_wide
from torch_tpu.exporters.c.kernels.finish import End
from torch_tpu.exporters.c.kernels.layers import Layer, Tile, layer_of
from torch_tpu.exporters.c.kernels.window import window_fields, window_of
from torch_tpu.ir import ops
from torch_tpu.ir.packing import by_panel, panel_layout
from torch_tpu.ir.tensors import DType

_RUN = 4  # a row of weights is filled up to a multiple of this many


@layer_of.register
def _conv(op: ops.Conv) -> Layer:
    if op.depthwise:
        return depthwise_layer(op)
    assert op.weight.data is not None
    x, panel, inputs = op.inputs[0], panel_layout(op), op.weight.shape[-1]
    weights = op.weight.data.reshape(-1, op.depth)
    middle, reach = (128, 128) if x.dtype is DType.U8 else (0, 2**15)  # of the staged inputs
    bound = np.abs(weights, dtype=np.int32).sum(1, dtype=np.int64) * reach
    end = End(op, [bound], weights.sum(1, dtype=np.int64) * (middle - x.type.zero_point))
    rows = np.pad(weights, ((0, 0), (0, -op.depth % _RUN)))
    rows = nibbles(rows[:, ::2], rows[:, 1::2]) if op.weight.dtype is DType.I4 else rows
    fields = {
        "end": end.fields(panel.lanes),
        "inputs": inputs,
        "weights": dtype_name(op.weight.dtype),
        "row_bytes": rows[0].nbytes,
        "weight_bytes": panel.weight_bytes,
        "wide": sums_are_wide(op, bound),
    }

    def calls(tile: Tile) -> Iterator[Call]:
        window, loops = window_of(op, tile)
        shared = {**window_fields(window, tile.out, tile.inputs[0]), **fields}
        pointers = [tile.out.pointer, tile.inputs[0].pointer, tile.parameters]
        for channels, alike in itertools.groupby(_group_widths(tile, panel.width)):
            steps = [channels * op.output.dtype.itemsize, inputs * x.dtype.itemsize]
            steps.append(-(-channels // panel.lanes) * panel.nbytes)
            groups = len(list(alike))
            yield Call("tpu_conv.h", "conv", {**shared, "channels": channels}, pointers, [*loops, [groups, *steps]])
            pointers = [pointer.moved(groups * step) for pointer, step in zip(pointers, steps, strict=True)]

    return Layer(calls, panels(by_panel(rows, panel.width, panel.lanes), end.sections(panel.lanes, panel.width)))


def _group_widths(tile: Tile, width: int) -> list[int]:
    """How many channels the tile has in each group that it meets."""
    low, high = tile.origin[-1], tile.origin[-1] + tile.out.shape[-1]
    return [min(start + width, high) - max(start, low) for start in range(low // width * width, high, width)]
