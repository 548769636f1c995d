"""Products, quotients, choices, tables and conversions."""

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import Array, centred, compute, dequantise, quantise
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.formula import FUNCTIONS, evaluate


@compute.register
def _mul(op: ops.Mul, a: Array, b: Array) -> Array:
    return a * b


@compute.register
def _div(op: ops.Div, a: Array, b: Array) -> Array:
    if isinstance(op.epilogue, Affine):
        return a / b
    return np.sign(a) * np.where(b < 0, -1, 1) * ((np.abs(a) << op.lshift) // np.maximum(np.abs(b), 1))


@compute.register
def _pairwise(op: ops.Pairwise, a: Array, b: Array) -> Array:
    if op.function not in ("max", "min"):
        a, b = centred(a, op.inputs[0].type), centred(b, op.inputs[1].type)
    return FUNCTIONS[op.function](a, b)


@compute.register
def _select(op: ops.Select, condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition != 0, a, b)


@compute.register
def _formula(op: ops.Formula, x: Array) -> Array:
    return evaluate(op.steps, x.astype(np.float32))


@compute.register
def _lookup(op: ops.Lookup, x: Array) -> Array:
    if x.dtype == np.uint8:
        return op.table[x]
    table, points = op.table.astype(np.int64), ops.table_points(op.inputs[0].type, op.spacing, op.index_bits)
    at = x.astype(np.int64) % ops.TURN if op.spacing == "turn" else x.astype(np.int64)
    steps = np.diff(points)
    entry = np.searchsorted(points, at, side="right") - 1 if op.spacing == "log" else (at - points[0]) // steps[0]
    rest, step = at - points[entry], steps[entry]
    return table[entry] + ((table[entry + 1] - table[entry]) * rest + step // 2) // step


@compute.register
def _convert(op: ops.Convert, x: Array) -> Array:
    return quantise(dequantise(x, op.inputs[0].type), op.output.type)
