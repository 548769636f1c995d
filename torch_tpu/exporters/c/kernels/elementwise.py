"""Ops in which each output depends on one position of the inputs, and conversions."""

import numpy as np

from torch_tpu.exporters.c.calls import Array, Call, Table, float_bits, in_rows
from torch_tpu.exporters.c.kernels.layers import Layer, Tile, layer_of, row_layer
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import TensorType

_HEADER = "tpu_elementwise.h"


@layer_of.register
def _arithmetic(op: ops.WeightedSum | ops.Mul) -> Layer:
    return row_layer(op, _HEADER, "arithmetic", {}, inputs=2)


@layer_of.register
def _div(op: ops.Div) -> Layer:
    return row_layer(op, _HEADER, "div", {"lshift": op.lshift})


@layer_of.register
def _pairwise(op: ops.Pairwise) -> Layer:
    return row_layer(op, _HEADER, "pairwise", {"function": f"TPU_PAIR_{op.function.upper()}"})


@layer_of.register
def _select(op: ops.Select) -> Layer:
    return row_layer(op, _HEADER, "select", {})


@layer_of.register
def _lookup(op: ops.Lookup) -> Layer:
    middle = -ops.log_entry(op.inputs[0].type.qmin, op.index_bits) if op.spacing == "log" else 0
    fields = {"spacing": f"TPU_SPACING_{op.spacing.upper()}", "bits": op.index_bits, "middle": middle}
    return row_layer(op, _HEADER, "lookup", fields)


@layer_of.register
def _convert(op: ops.Convert) -> Layer:
    kind = (op.output if op.inputs[0].dtype.is_float else op.inputs[0]).type

    def calls(tile: Tile) -> list[Call]:
        return [conversion(tile.out, tile.inputs[0], kind, channel=tile.origin[-1])]

    return Layer(calls, np.zeros(0, np.uint8))


def conversion(out: Array, x: Array, kind: TensorType, *, channel: int = 0, checked: bool = False) -> Call:
    """`kind` is the type of the side that is quantised, and `channel` the first of its channels in the arrays."""
    scaled = out.dtype.is_float != x.dtype.is_float
    scales, several = float_bits(kind.scale), scaled and kind.per_channel
    rows, loops = in_rows([out, x], several)
    fields = {"rows": rows, "low": kind.qmin, "high": kind.qmax, "checked": checked}
    fields |= {"scales": Table.of(scales[channel:][: out.shape[-1]])} if several else {"scale": scales[0] * scaled}
    return Call(_HEADER, "convert", fields, [out.pointer, x.pointer], loops, fails=checked)
