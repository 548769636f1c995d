"""The trained quantisers of Brevitas and ONNX models."""

import numpy as np
import torch

from torch_tpu.fx_ir.fake_quant import FAKE_QUANT, TO_INTEGERS
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.float_graph import Pin
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.lowering.builder import Builder, Known, Unsupported, Value, integer_type
from torch_tpu.lowering.rules.registry import rule

_FLOOR_MARGIN = 16  # bits below a step at which a value counts as reaching it, despite float error


@rule(FAKE_QUANT)
def fake_quant(b: Builder, x: Value, *, scale: Known, zero_point: Known, qmin: int, qmax: int, rounding: str) -> Value:
    """1 to 16 bits; one scale and zero point, or one for each channel."""
    if not isinstance(scale, Known) or not isinstance(zero_point, Known):
        raise Unsupported("with a scale computed from the input is not supported")
    x, (steps, zeros) = _along_channels(b, x, scale, zero_point)
    mode, _, truncated = rounding.partition(">>")
    nudge = 0.5 ** (int(truncated or _FLOOR_MARGIN) + 1) - 0.5 if mode in ("floor", "sign") else 0.0
    if mode == "sign":  # the floor's sign comes straight from the accumulator, however close to zero that is
        below = _pin(b, x, steps, 0, -1, 0, nudge)
        return _pin(b, _scaled(b, below, 2.0, steps), steps, 0, -1, 1)
    if len(zeros) > 1:  # a tensor's type has one zero point
        if mode == "half_even" and (zeros % 2).any() and qmax - qmin < 2**15 and _meets_ties(b, x, steps):
            x = _pin(b, x, steps, 0, qmin - int(zeros.max()), qmax - int(zeros.min()))  # ONNX rounds first
        offsets = zeros * steps
        return _scaled(b, _pin(b, _scaled(b, x, 1.0, offsets), steps, 0, qmin, qmax, nudge), 1.0, -offsets)
    zero = float(zeros[0])
    if zero % 1 == 0 and not (zero % 2 and mode == "shifted_half_even" and (truncated or _meets_ties(b, x, steps))):
        return _pin(b, x, steps, int(zero), qmin, qmax, nudge)
    # The device adds a whole zero point after rounding. An even one commutes with that; the rest goes in before.
    even = int(zero - zero % 2)
    result = _scaled(b, _pin(b, x, steps, even, qmin, qmax, nudge + zero % 2), 1.0, -(zero % 2) * steps)
    return result if zero % 1 else _pin(b, result, steps, int(zero), qmin, qmax)


@rule(TO_INTEGERS)
def to_integers(b: Builder, steps: Value, *, qmin: int, qmax: int, dtype: torch.dtype) -> Value:
    """The integer outputs of a quantised ONNX model."""
    kind = TensorType(DType.U8, 1.0, 0, qmin, qmax) if dtype == torch.uint8 else integer_type(qmin, qmax)
    return b.emit(Pin(type=kind), steps, kind=kind)


def _meets_ties(b: Builder, x: Value, steps: np.ndarray) -> bool:
    """Whether values half way between two steps are common, and not a matter of float error.

    They are with power-of-two scales, and where `x` only adds or averages values on a simple multiple of this grid.
    """
    source: Tensor = x.tensor
    ratios = steps
    for op in reversed(b.emitted):
        if source in op.outputs:
            if isinstance(op, Pin):
                ratios = steps / np.max(op.type.scale)
            if not isinstance(op, ops.Movement | ops.Pool | ops.Reduce | ops.Resample | ops.WeightedSum):
                break
            source = op.inputs[0]
    fractions = np.frexp(ratios)[0] * 256
    return bool((np.frexp(steps)[0] == 0.5).all() or np.abs(fractions - np.rint(fractions)).max() < 1e-4)


def _along_channels(b: Builder, x: Value, *constants: Known) -> tuple[Value, list[np.ndarray]]:
    """`x` with the axis that the constants vary along last, and each of them as a vector."""
    varies = [(known.data != known.data.flat[0]).any() for known in constants]
    axes = {
        axis
        for known, varied in zip(constants, varies, strict=True)
        for axis, size in enumerate(known.shape, x.rank - len(known.shape))
        if varied and size > 1
    }
    if len(axes) > 1:
        raise Unsupported("with scales along several axes is not supported")
    vectors = [known.data.ravel()[: None if varied else 1] for known, varied in zip(constants, varies, strict=True)]
    return b.last(x, axes.pop()) if axes else x, [vector.astype(np.float64) for vector in vectors]


def _scaled(b: Builder, x: Value, factor: float, shift: np.ndarray) -> Value:
    return b.emit(ops.WeightedSum(epilogue=affine(factor, shift=shift)), x)


def _pin(b: Builder, x: Value, steps: np.ndarray, zero: int, qmin: int, qmax: int, nudge: float = 0.0) -> Value:
    low, high = min(qmin, zero), max(qmax, zero)
    if high - low > 65535:
        raise Unsupported(f"with the range [{qmin}, {qmax}] is wider than 16 bits")
    dtype = DType.U8 if high - low <= 255 else DType.I16
    least, most = dtype.limits
    shift = 0 if least <= low and high <= most else least - low
    scale = float(steps[0]) if len(steps) == 1 else tuple(steps.tolist())
    return b.emit(Pin(type=TensorType(dtype, scale, zero + shift, qmin + shift, qmax + shift), nudge=nudge), x)
