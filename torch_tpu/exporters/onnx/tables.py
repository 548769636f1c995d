"""Lookup tables as ONNX nodes, which give the device's integers exactly."""

from dataclasses import replace

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.exporters.onnx.builder import Builder, Value, storage
from torch_tpu.ir import ops
from torch_tpu.ir.ops.tflite import Logistic
from torch_tpu.ir.tensors import DType


def lookup(b: Builder, op: ops.Lookup | Logistic) -> None:
    x, order = op.inputs[0], b.order_of(op.inputs[0])
    stored = b.cast(b.stored(x, order), np.int64)
    if isinstance(op, ops.Lookup) and op.spacing == "log":
        result = _by_octave(b, op, stored)
    else:
        count = 256 if x.dtype is DType.U8 else ops.TURN
        result = b.node("Gather", _written_out(op, count), stored if count == 256 else _modulo(b, stored, count))
    b.define(op.output, Value(result, order))


def _modulo(b: Builder, x: str, divisor: str | int) -> str:
    return b.node("Mod", x, divisor if isinstance(divisor, str) else np.int64(divisor))


def _written_out(op: ops.Op, count: int) -> np.ndarray:
    """The op's result for each value of its input's low bits."""
    every = np.arange(count).astype(op.inputs[0].dtype.numpy)
    return reference.run_op(replace(op, outputs=(replace(op.output, shape=(count,)),)), [every])[0]


def _by_octave(b: Builder, op: ops.Lookup, x: str) -> str:
    """Follows `ops.log_entry`, and then interpolates."""
    bits, zero, table = op.index_bits, np.int64(0), b.constant(op.table.astype(np.int64))

    def floored(dividend: str, divisor: str) -> str:
        return b.node("Div", b.node("Sub", dividend, _modulo(b, dividend, divisor)), divisor)

    negative = b.node("Less", x, zero)
    size = b.node("Unsqueeze", b.node("Where", negative, b.node("Sub", np.int64(-1), x), x), np.array([-1], np.int64))
    passed = b.cast(b.node("GreaterOrEqual", size, 1 << np.arange(bits + 1, 32)), np.int64)
    shift = b.node("ReduceSum", passed, np.array([-1], np.int64), keepdims=0)
    step = b.node("Gather", 1 << np.arange(32), shift)
    octaves = b.node("Mul", shift, b.node("Where", negative, np.int64(-1 << bits), np.int64(1 << bits)))
    first = np.int64(ops.log_entry(op.inputs[0].type.qmin, bits))
    entry = b.node("Sub", b.node("Add", floored(x, step), octaves), first)
    low, high = (b.node("Gather", table, at) for at in (entry, b.node("Add", entry, np.int64(1))))
    rise = b.node("Add", b.node("Mul", b.node("Sub", high, low), _modulo(b, x, step)), b.node("Div", step, np.int64(2)))
    return b.cast(b.node("Add", low, floored(rise, step)), storage(op.output))
