"""Convolutions, pools and resampling."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import (
    Array,
    compute,
    product,
)
from torch_tpu.ir import ops


def _taps(op: ops.Windowed, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each position in the kernel, with the input that it sees at every output."""
    first = x.ndim - 1 - len(op.kernel)
    for tap in itertools.product(*map(range, op.kernel)):
        seen = x
        for i, axis in enumerate(range(first, x.ndim - 1)):
            at = np.arange(op.output.shape[axis]) * op.stride[i] + tap[i] * op.dilation[i] - op.padding[i]
            seen = seen.take(at, axis, mode="clip")
            seen[(slice(None),) * axis + ((at < 0) | (at >= x.shape[axis]),)] = fill
        yield tap, seen


@compute.register
def _conv(op: ops.Conv, x: Array) -> Array:
    assert op.weight.data is not None
    total = np.zeros(op.output.shape, x.dtype)
    for tap, seen in _taps(op, x, 0):
        weight = np.moveaxis(op.weight.data, 0, -2)[tap]
        if op.depthwise:
            total += seen * weight[:, 0].astype(x.dtype)
            continue
        by_group = seen.reshape(-1, op.groups, weight.shape[1]).swapaxes(0, 1)
        columns = weight.reshape(op.groups, -1, weight.shape[1]).swapaxes(1, 2)
        total += product(op, by_group, columns).swapaxes(0, 1).reshape(total.shape)
    return total


@compute.register
def _pool(op: ops.Pool, x: Array) -> Array:
    fill = 0 if op.mode == "sum" else -math.inf if op.output.dtype.is_float else op.output.type.qmin
    result = np.full(op.output.shape, fill, x.dtype)
    for _, seen in _taps(op, x, fill):
        result = result + seen if op.mode == "sum" else np.maximum(result, seen)
    return result


@compute.register
def _resample(op: ops.Resample, x: Array) -> Array:
    taps = np.moveaxis(x, op.axis, -1)[..., op.indices]
    return np.moveaxis(taps.max(-1) if op.weights is None else (taps * op.weights).sum(-1), -1, op.axis)
