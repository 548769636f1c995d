"""Max, average and adaptive pools."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.tensors import Shape
from torch_tpu.lowering.builder import Builder, Unsupported, Value, channels_last
from torch_tpu.lowering.rules.matrix import per_axis
from torch_tpu.lowering.rules.movement import resample
from torch_tpu.lowering.rules.reduction import reduce
from torch_tpu.lowering.rules.registry import rule


def _pool(
    b: Builder, x: Value, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, divisor: int = 0
) -> Value:
    """A max pool, or with a divisor an average."""
    epilogue = affine(1 / divisor) if divisor else None
    mode = "sum" if divisor else "max"
    op = ops.Pool(mode=mode, kernel=kernel, stride=stride, padding=padding, dilation=dilation, epilogue=epilogue)
    return b.emit(op, b.arrange(x, channels_last(x.rank, len(kernel))), shape=b.shape, kind=x.tensor.type)


def _windows(
    b: Builder, x: Value, axis: int, starts: np.ndarray, ends: np.ndarray, divisors: np.ndarray | None
) -> Value:
    """Pools one axis over windows that differ in length."""
    indices = starts[:, None] + np.arange((ends - starts).max())
    weights = None if divisors is None else (indices < ends[:, None]) / divisors[:, None]
    return resample(b, x, axis, np.minimum(indices, ends[:, None] - 1), weights)


def _needs_floats(x: Value) -> None:
    if not x.is_float:
        raise Unsupported("on integers is not supported")


def _register(spatial: int) -> None:
    @rule(getattr(aten, f"max_pool{spatial}d"), getattr(aten, f"max_pool{spatial}d_with_indices"))
    def max_pool(
        b: Builder,
        x: Value,
        *,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        ceil_mode: bool,  # counted in the output's shape
    ) -> Value:
        """Padding, dilation and ceil_mode; not the indices."""
        geometry = (per_axis(values, spatial) for values in (kernel_size, stride or kernel_size, padding, dilation))
        return _pool(b, x, *geometry)  # type: ignore[arg-type]

    @rule(getattr(aten, f"avg_pool{spatial}d"))
    def avg_pool(
        b: Builder,
        x: Value,
        *,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,  # counted in the output's shape
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Value:
        """Padding, ceil_mode, count_include_pad and divisor_override."""
        _needs_floats(x)
        kernel, strides, pads = (per_axis(values, spatial) for values in (kernel_size, stride or kernel_size, padding))
        windows = []
        for axis, size, step, pad in zip(range(x.rank - spatial, x.rank), kernel, strides, pads, strict=True):
            starts = np.arange(b.shape[axis]) * step - pad
            ends = np.minimum(starts + size, x.shape[axis] + pad)  # what hangs over the padding never counts
            inside = np.maximum(starts, 0), np.minimum(ends, x.shape[axis])
            windows.append((axis, *inside, ends - starts if count_include_pad else inside[1] - inside[0]))
        if divisor_override or all(len(set(window[3])) == 1 for window in windows):
            divisor = divisor_override or math.prod(int(window[3][0]) for window in windows)
            return _pool(b, x, kernel, strides, pads, (1,) * spatial, divisor)
        for window in windows:
            x = _windows(b, x, *window)
        return x

    def adaptive(b: Builder, x: Value, average: bool) -> Value:
        _needs_floats(x)
        axes = range(x.rank - spatial, x.rank)
        kernel = tuple(x.shape[axis] // b.shape[axis] for axis in axes)
        if all(b.shape[axis] == 1 for axis in axes):
            y = reduce(b, x, "sum" if average else "max", axes)
            return b.finish(y, 1 / math.prod(kernel)) if average else y
        if all(x.shape[axis] % b.shape[axis] == 0 for axis in axes):
            return _pool(b, x, kernel, kernel, (0,) * spatial, (1,) * spatial, math.prod(kernel) * average)
        for axis in axes:
            edges = np.arange(b.shape[axis] + 1) * x.shape[axis]
            starts, ends = edges[:-1] // b.shape[axis], -(-edges[1:] // b.shape[axis])
            x = _windows(b, x, axis, starts, ends, ends - starts if average else None)
        return x

    exported = [getattr(aten, f"_adaptive_avg_pool{spatial}d")] if spatial > 1 else []

    @rule(getattr(aten, f"adaptive_avg_pool{spatial}d"), *exported)
    def adaptive_avg_pool(b: Builder, x: Value, *, output_size: Sequence[int]) -> Value:
        """Any output size."""
        return adaptive(b, x, average=True)

    @rule(getattr(aten, f"adaptive_max_pool{spatial}d"))
    def adaptive_max_pool(b: Builder, x: Value, *, output_size: Sequence[int]) -> Value:
        """Any output size; not the indices."""
        return adaptive(b, x, average=False)


for _spatial in (1, 2, 3):
    _register(_spatial)
