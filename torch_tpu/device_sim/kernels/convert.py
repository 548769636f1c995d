"""Casts, quantises and dequantises: the `Convert` op, and the ports."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import F32, F64, I1, I8, I32, I64, LANES, Value, joined, mangled, vector
from torch_tpu.device_sim.kernels.launch import HOST, Call, Launch, Launcher, Strided, address_of, local, with_slack
from torch_tpu.device_sim.kernels.storage import encode, working_type
from torch_tpu.device_sim.kernels.walk import Block, Spot, Walk, walk_record
from torch_tpu.ir.graph import Port
from torch_tpu.ir.ops import Convert
from torch_tpu.ir.tensors import DType, Shape, TensorType

_PORT_STORAGE = {
    "bool": DType.BOOL,
    "uint8": DType.U8,
    "int8": DType.I8,
    "int16": DType.I16,
    "int32": DType.I32,
    "int64": DType.I64,
}
_PLANES = (2, 3, 4)  # the channels of a picture


class Range(NamedTuple):
    zero_point: Word
    qmin: Word
    qmax: Word


class Conversion:
    """Between two storages. `kind` describes the integers, if just one side has them."""

    def __init__(
        self, isa: Isa, source: DType, target: DType, kind: TensorType, incoming: bool = False, planes: int = 0
    ) -> None:
        self._code = kernel(convert, isa, source, target, incoming, planes)
        self._kind = kind
        with np.errstate(over="ignore"):
            self._scales = with_slack(np.asarray(kind.scale, np.float32))

    def launch(self, shape: Shape, source: Strided, target: Strided, first_channel: int = 0) -> Launch:
        kind, step = self._kind, 4 * self._kind.per_channel
        scales = Strided(HOST, address_of(self._scales) + step * first_channel, (*[0] * (len(shape) - 1), step))
        record = [*Range(kind.zero_point, kind.qmin, kind.qmax), *walk_record(shape, [source, scales, target])]
        return Launch(self._code, record, math.prod(shape), keep=self)


def convert_launcher(op: Convert, isa: Isa) -> Launcher:
    x, y = op.inputs[0], op.output
    conversion = Conversion(isa, x.dtype, y.dtype, y.type if x.dtype.is_float else x.type)
    return lambda command: conversion.launch(
        command.output.shape, local(command.inputs[0]), local(command.output), command.origin[-1]
    )


def port_conversion(port: Port, isa: Isa, incoming: bool) -> Conversion:
    storages = (DType.F32 if port.is_float else _PORT_STORAGE[port.dtype], port.tensor.dtype)
    source, target = storages if incoming else storages[::-1]
    channels = port.tensor.shape[-1]
    return Conversion(isa, source, target, port.tensor.type, incoming, channels * (incoming and channels in _PLANES))


def convert(k: Builder, source: DType, target: DType, incoming: bool, planes: int) -> None:
    """An `incoming` source is the user's: it has no slack, and NaN or an integer out of range is a fault.

    If `planes` is not 0, the target has that many channels, which the source may hold in planes.
    """
    call = Call(k)
    limits, walk, refused = call.take(Range), Walk(k, call, [None] * 3), k.variable(0, vector(I1))

    def converted(spot: Spot) -> Value:
        x = spot.load(0, source, working_type(source, source.itemsize > 2 or not target.is_float), exact=incoming)
        if target.is_float:
            return encode(
                x if source.is_float else (x - limits.zero_point).to(F32) * spot.load(1, DType.F32, F32), target
            )
        if incoming:
            faults = x.differs(x) if source.is_float else (x < limits.qmin) | (x > limits.qmax)
            refused.set(refused | faults & (k.lane_numbers(I32) < spot.lanes))
        if source.is_float:
            return encode(_quantise(k, x / spot.load(1, DType.F32, F32), limits, target), target)
        return x.differs(0).to(I8) if target is DType.BOOL else encode(x, target)

    for block in walk.blocks():
        rest = _interleave(walk, block, planes, target.itemsize, converted) if planes else block
        for spot in walk.spots(rest):
            spot.store(converted(spot))
    k.fault.set(k.any(refused))


def _interleave(walk: Walk, block: Block, planes: int, itemsize: int, converted: Callable[[Spot], Value]) -> Block:
    """If the block's rows are the target's channels, stores whole vectors of pixels. Returns what is left."""
    k, target, done = walk.k, walk.planes[-1], walk.k.variable(block.first_column)
    dense = target.row_stride.equals(itemsize) & target.column_stride.equals(planes * itemsize)
    with k.when(dense & (block.last_row - block.first_row).equals(planes)):
        for column in k.range(block.first_column, block.last_column - LANES + 1, LANES):
            spots = [Spot(walk, block, block.first_row + row, column, k.constant(LANES)) for row in range(planes)]
            rows = joined((list(map(converted, spots)) * 2)[:4])
            k.store(spots[0].address(-1), rows.pick(n % planes * LANES + n // planes for n in range(planes * LANES)))
            done.set(column + LANES)
    return block._replace(first_column=done.get())


def _quantise(k: Builder, steps: Value, limits: Range, target: DType) -> Value:
    steps = steps.equals(steps).select(steps, 0)
    if target.itemsize <= 2:
        inside = steps.clamp(limits.qmin - limits.zero_point, limits.qmax - limits.zero_point)
        rounder = 1.5 * 2**23  # floats this large are whole, so the sum rounds half to even
        return (inside + rounder).view(I32) - inside.like(rounder).view(I32) + limits.zero_point
    real = steps.intrinsic("rint").to(F64) + limits.zero_point
    whole = k.call(f"llvm.fptosi.sat.{mangled(vector(I64))}.{mangled(real.type)}", vector(I64), real)
    return whole.clamp(limits.qmin, limits.qmax)
