"""Depthwise convolutions and pools."""

import numpy as np

from torch_tpu.exporters.c.calls import Axis, Call, Fields, dtype_name
from torch_tpu.exporters.c.kernels.finish import End
from torch_tpu.exporters.c.kernels.layers import Layer, Tile, layer_of
from torch_tpu.exporters.c.kernels.window import window_fields, window_of
from torch_tpu.ir import ops
from torch_tpu.ir.packing import PANEL, by_panel, panel_layout, sections
from torch_tpu.ir.tensors import DType

_HEADER = "tpu_channelwise.h"


def depthwise_layer(op: ops.Conv) -> Layer:
    assert op.weight.data is not None
    end, taps = End(op), by_panel(op.weight.data.reshape(-1, op.depth), op.groups, PANEL).swapaxes(1, 2)
    if op.weight.dtype is DType.I4:
        taps = nibbles(taps[..., : PANEL // 2], taps[..., PANEL // 2 :])
    fields = {"weights": dtype_name(op.weight.dtype), "weight_bytes": panel_layout(op).weight_bytes}
    fields |= summing_fields(op, end)
    return Layer(lambda tile: [channelwise_call(tile, *window_of(op, tile), fields)], panels(taps, end.sections(PANEL)))


@layer_of.register
def _pool(op: ops.Pool) -> Layer:
    end = End(op) if op.terms else None
    fields = summing_fields(op, end) if end else {"least": op.output.type.qmin}
    parameters = end.sections(PANEL).ravel() if end else np.zeros(0, np.uint8)
    return Layer(lambda tile: [channelwise_call(tile, *window_of(op, tile), fields)], parameters)


def summing_fields(op: ops.Op, end: End) -> Fields:
    return {"end": end.fields(PANEL), "wide": sums_are_wide(op, op.term_bounds()[0])}


def channelwise_call(tile: Tile, window: Fields, loops: list[Axis], fields: Fields) -> Call:
    """A sum if the fields have an end, and otherwise a maximum."""
    fields = {**window_fields(window, tile.out, tile.inputs[0]), "channels": tile.out.shape[-1], **fields}
    pointers = [tile.out.pointer, tile.inputs[0].pointer]
    if "end" in fields:
        return Call(_HEADER, "channelwise", fields, [*pointers, tile.parameters], loops)
    return Call(_HEADER, "max_pool", fields, pointers, loops)


def sums_are_wide(op: ops.Op, bound: int | np.ndarray) -> bool:
    """Four-bit weights are multiplied in the high halves of bytes, where they count sixteen times."""
    halves = isinstance(op, ops.Conv) and op.weight.dtype is DType.I4
    return int(np.max(bound)) << 4 * halves >= 2**31


def nibbles(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low.view(np.uint8) & 0x0F | high.view(np.uint8) << 4


def panels(weights: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each panel's weights come first, so that a kernel which reads a little past them stays inside it."""
    return np.concatenate([sections(weights), ends], 1).ravel()
