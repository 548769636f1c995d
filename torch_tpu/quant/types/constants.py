"""The types of constants: operands, embedding tables and weights."""

import math

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.precisions import storages
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.scales import WIDE_STEPS, carried_type, magnitude_of
from torch_tpu.quant.types import refusals
from torch_tpu.quant.types.constraints import NARROW, Constraints
from torch_tpu.quant.types.grids import Grids
from torch_tpu.quant.weights.integers import STORAGE, Recipe

_LEAST_STEPS = 32  # that a constant's usual value needs


def constant_type(grids: Grids, op: ops.Op, x: Tensor, other: TensorType | None, result: TensorType) -> TensorType:
    """Of an operand of an integer op, whose computed operand and result have these types."""
    constraints, adds = grids.constraints, op.reads is ops.Reads.SUMS
    beside_wide = other is not None and other.dtype is DType.I32
    if adds and op.output in grids.ranges.carried and grids.limits.float_edges:
        return carried_type(magnitude_of(*grids.covered(x, 1.0)))
    if op.reads is ops.Reads.PRODUCTS:
        return grids.plain(x) if constraints.weight_bits(op) > 8 or grids.is_fine(op) else grids.narrow(x)
    if other and beside_wide and op.reads is ops.Reads.CURVES and result.dtype is DType.I32 and not result.per_channel:
        return _exact_factor(op, grids.ranges.magnitude(x), other, result)
    kind = grids.fine(x) if grids.is_fine(op) else grids.plain(x)
    may_be_wide = grids.limits.generous and op.reads_wide and (adds or not beside_wide)
    if may_be_wide and (op.output in constraints.wide or _usual_steps(x, kind) < _LEAST_STEPS):
        kind = grids.wide(x)
    if adds and _usual_steps(x, kind) < 1 and _buries(grids, op, kind):
        raise refusals.dwarfed(grids.ranges, op, x)
    return kind


def _usual_steps(x: Tensor, kind: TensorType) -> float:
    """Of the smaller values that are not zero. If the rest are one sentinel, these may be any share of the whole."""
    assert x.data is not None
    sizes = np.abs(x.data.ravel()[:: x.size // 2**16 | 1])
    sizes = sizes[(sizes > 0) & (sizes < sizes.max())]
    return float(np.median(sizes) / np.max(kind.scale)) if sizes.size else math.inf


def _buries(grids: Grids, op: ops.Op, kind: TensorType) -> bool:
    """Whether a step of the constant is coarser than 8 bits of what it is added to."""
    return any(np.max(kind.scale) * 2**8 > grids.ranges.magnitude(x) for x in op.inputs if x.data is None)


def _exact_factor(op: ops.Op, magnitude: float, other: TensorType, result: TensorType) -> TensorType:
    """Two wide factors leave their multiplier a few bits, so the constant's scale makes it a power of two."""
    assert isinstance(op.epilogue, Affine)
    unit = np.max(result.scale) / np.max(other.scale) / (float(np.abs(op.epilogue.scale).max()) or 1.0)
    steps = min(WIDE_STEPS, 2**58 // other.magnitude)
    scale = float(unit * 2.0 ** math.ceil(math.log2(max(magnitude, 1e-30) / steps / unit)))
    return TensorType(DType.I32, scale, 0, -steps, steps)


def table_type(grids: Grids, op: ops.Op, table: Tensor) -> TensorType:
    """An embedding covers all of its rows, not only those that calibration happened to read."""
    steps, y = grids.source.notes.weight_steps.get(table), op.output
    if steps is not None and len(steps) == 1:
        count, fine = grids.ranges.magnitude(table) / steps[0], DType.I16 in grids.limits.storages
        if count < (32767.5 if fine else 128.5):
            return (
                TensorType(DType.I16, float(steps[0]), 0, -32767, 32767)
                if fine
                else TensorType(DType.U8, float(steps[0]), 128, 0, 255)
            )
    narrow = grids.needs[y] <= NARROW and not grids.is_fine(op) and not grids.ranges.bits[y]
    return grids.narrow(table) if narrow else grids.fine(table)


def weight_recipe(constraints: Constraints, op: ops.Op) -> Recipe:
    source, policy, precision = constraints.source, constraints.policy, constraints.of[op].precision
    if precision.is_float:
        return Recipe(precision.weights)
    if (steps := source.notes.weight_steps.get(op.matrix)) is not None:  # type: ignore[arg-type]
        return Recipe(DType.I4 if DType.I4 in storages(policy.target.precisions) else DType.I8, steps=steps)
    channels, bits = constraints.ranges.channels(op.inputs[0]), constraints.weight_bits(op)
    dyadic = policy.scheme == "power_of_two"
    if bits > 8:
        return Recipe(STORAGE[bits], dyadic)
    refined = policy.calibration.refinements.get(source.layer(op.output).key) if policy.calibration else None
    return Recipe(STORAGE[bits], dyadic, channels.mean if channels and op.sees_input else None, refined)
