"""Ops that combine whole axes or rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_tpu.exporters.c.calls import Call, in_rows, last_two, walk
from torch_tpu.exporters.c.kernels.channelwise import channelwise_call, summing_fields
from torch_tpu.exporters.c.kernels.finish import End
from torch_tpu.exporters.c.kernels.layers import Layer, Tile, layer_of, row_layer
from torch_tpu.exporters.c.kernels.window import AXES, WindowAxis, as_window, batch_axis
from torch_tpu.ir import ops
from torch_tpu.ir.packing import PANEL, pack_parameters, parameter_layout

_HEADER = "tpu_reductions.h"


@layer_of.register
def _matmul(op: ops.MatMul) -> Layer:
    end = End(op)

    def calls(tile: Tile) -> list[Call]:
        out, a, b = tile.arrays
        rows = {"height": out.shape[-2], "width": out.shape[-1], "out": out.operand(out.strides[-2])}
        rows |= {"a": a.operand(*a.strides[-2:]), "b": b.operand(*b.strides[-2:][:: -1 if op.transposed else 1])}
        fields = {"rows": rows, "depth": op.depth, **summing_fields(op, end)}
        loops = walk(out.shape, tile.arrays, range(len(out.shape) - 2))
        return [Call(_HEADER, "matmul", fields, [out.pointer, a.pointer, b.pointer, tile.parameters], loops)]

    return Layer(calls, end.sections(PANEL).ravel())


@layer_of.register
def _reduce(op: ops.Reduce) -> Layer:
    end, last = End(op) if op.terms else None, len(op.output.shape) - 1
    is_pool = op.mode in ("sum", "max") and last not in op.axes

    def calls(tile: Tile) -> list[Call]:
        out, x = tile.arrays
        shrunk = walk(x.shape, [x], op.axes) or [[1, 0]]
        if is_pool and len(shrunk) <= len(AXES):
            axes = [WindowAxis(kernel=size, size=size, in_step=stride) for size, stride in shrunk]
            axes += [batch_axis(*axis) for axis in walk(out.shape, tile.arrays, range(last))]
            fields: Mapping[str, Any] = summing_fields(op, end) if end else {"least": op.output.type.qmin}
            return [channelwise_call(tile, *as_window(axes), fields)]
        rows, loops = in_rows(tile.arrays, bool(end and end.per_channel))
        sizes, strides = zip(*shrunk[::-1], strict=True)
        fields = {"rows": rows, "end": end.fields(PANEL) if end else {}, "mode": f"TPU_REDUCE_{op.mode.upper()}"}
        fields |= {"depth": math.prod(sizes), "rank": len(sizes), "sizes": sizes, "strides": strides}
        return [Call(_HEADER, "reduce", fields, [out.pointer, x.pointer, tile.parameters], loops)]

    return Layer(calls, end.sections(PANEL).ravel() if end else np.zeros(0, np.uint8))


@layer_of.register
def _sort(op: ops.Sort) -> Layer:
    return row_layer(op, _HEADER, "sort", {"length": op.inputs[0].shape[-1], "descending": op.descending})


@layer_of.register
def _resample(op: ops.Resample) -> Layer:
    fields = {"end": End(op).fields(PANEL) if op.terms else {}, "taps": op.depth}
    fields |= {"row_bytes": parameter_layout(op).block_bytes}

    def calls(tile: Tile) -> list[Call]:
        out, x = tile.arrays
        *others, lanes = walk(out.shape, tile.arrays, [i for i in range(len(out.shape)) if i != op.axis]) or [[1, 0, 0]]
        resampled = [out.shape[op.axis], out.strides[op.axis], x.strides[op.axis]]
        rows, loops = last_two(tile.arrays, [*others, resampled, lanes])
        own = {"rows": rows, "first": op.indices[tile.origin[op.axis] :][: out.shape[op.axis]].min(), **fields}
        return [Call(_HEADER, "resample", own, [out.pointer, x.pointer, tile.parameters], loops)]

    return Layer(calls, pack_parameters(op))


@layer_of.register
def _softmax(op: ops.Softmax) -> Layer:
    fields = {"multiplier": op.exp_multiplier, "rshift": op.exp_rshift, "limit": op.exp_limit}
    constants = {"exponent_bits": ops.EXP2_BITS, "term_bits": ops.SOFTMAX_BITS, "cubic": ops.EXP2_CUBIC}
    return row_layer(op, _HEADER, "softmax", fields | constants, inputs=2)


@layer_of.register
def _norm(op: ops.Norm) -> Layer:
    limit = op.limit if op.inputs[0].type.magnitude > op.limit else 0
    fields = {"eps": op.int_eps, "centre": op.centre, "limit": limit, "term_bits": ops.NORM_BITS}
    return row_layer(op, _HEADER, "norm", fields)
