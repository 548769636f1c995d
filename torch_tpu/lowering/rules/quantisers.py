"""The trained quantisers of Brevitas and ONNX models."""

import numpy as np

from torch_tpu.fx_passes.fold_constants import FAKE_QUANT
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import BOOL, DType, TensorType
from torch_tpu.lowering.builder import Builder, Known, Unsupported, Value, affine
from torch_tpu.lowering.rules.registry import rule
from torch_tpu.quant.float_graph import Pin

_FLOOR_MARGIN = 16  # bits below a step at which a value counts as reaching it, despite float error


@rule(FAKE_QUANT)
def fake_quant(b: Builder, x: Value, *, scale: Known, zero_point: Known, qmin: int, qmax: int, rounding: str) -> Value:
    """1 to 16 bits; one scale or one for each channel; one zero point."""
    if not isinstance(scale, Known) or not isinstance(zero_point, Known):
        raise Unsupported("with a scale computed from the input is not supported")
    zero = float(zero_point.data.flat[0])
    if (zero_point.data != zero).any() or zero % 1:
        raise Unsupported("on activations needs one whole zero point for all channels")
    scales: float | tuple[float, ...] = float(scale.data.flat[0])
    if (scale.data != scales).any():
        axes = [axis for axis, size in enumerate(scale.shape, x.rank - len(scale.shape)) if size > 1]
        if len(axes) > 1:
            raise Unsupported("with scales along several axes is not supported")
        x, scales = b.last(x, axes[0]), tuple(scale.data.ravel().tolist())
    low, high = min(qmin, int(zero)), max(qmax, int(zero))
    if high - low > 65535:
        raise Unsupported(f"with the range [{qmin}, {qmax}] is wider than 16 bits")
    dtype = DType.U8 if high - low <= 255 else DType.I16
    least, most = dtype.limits
    shift = 0 if least <= low and high <= most else least - low
    mode, _, truncated = rounding.partition(">>")
    if mode == "sign":
        positive = b.emit(ops.Pairwise(function="le"), *b.broadcast(0.0, x), kind=BOOL)
        x = b.emit(
            ops.WeightedSum(epilogue=affine(2 * np.array(scales), shift=-np.array(scales))),
            b.value(b.floating(positive)),
        )
    nudge = 0.5 ** (int(truncated or _FLOOR_MARGIN) + 1) - 0.5 if mode == "floor" else 0.0
    return b.emit(Pin(type=TensorType(dtype, scales, int(zero) + shift, qmin + shift, qmax + shift), nudge=nudge), x)
