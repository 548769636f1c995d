"""Spells resizing and irregular pools, which lowering gives as one `Resample` for each axis."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.tensors import DType, Shape, Tensor, TensorType
from torch_tpu.ir.tflite import resampling
from torch_tpu.ir.tflite.grids import origin
from torch_tpu.ir.tflite.resampling import Sampling, Taps, Window
from torch_tpu.quant.tflite.emitter import Emitter, Weights, is_plain, widest

# TFLite steps through a resize with 10 fraction bits, and the error adds up along the axis. Past this share of a pixel,
# a matrix of 8-bit weights is closer.
_MOST_DRIFT = 1 / 32
_MOST_STRIDE = 16  # of TOSA's resize


def gathered(e: Emitter, x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """The greatest of the inputs in each row of `indices`."""
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    nearest = (resampling.nearest_indices(x.shape[axis], len(indices), way) for way in resampling.SAMPLINGS)
    is_resize = any(np.array_equal(indices[:, 0], each) for each in nearest)
    result = None
    for column in indices.T:
        op = ops.Resample(axis=axis, indices=np.ascontiguousarray(column[:, None], np.int32))
        taken = e.moved("RESIZE_NEAREST_NEIGHBOR" if is_resize else "STRIDED_SLICE", op, [x], shape)
        result = taken if result is None else e.extremum("max", result, taken, x.type)
    assert result is not None
    return result


def one_operator(x: Tensor, resamples: Sequence[ops.Resample]) -> tuple[str, Taps, Taps] | None:
    """The operator that does what one `Resample`, or one of an image's height and one of its width, do."""
    down, across = _ways(resamples[0]) if resamples[1:] else resampling.weighings(1, 1, 1), _ways(resamples[-1])
    for (first, rows), (second, columns) in itertools.product(down, across):
        fits = isinstance(first, Window) or x.dtype is DType.U8  # TOSA's 16-bit resize has no exact rescale
        if (
            fits
            and resampling.one_operator(first, second)
            and resampling.divides_exactly(rows.total * columns.total, x.type)
        ):
            return "AVERAGE_POOL_2D" if isinstance(first, Window) else "RESIZE_BILINEAR", rows, columns
    return None


def weighed(e: Emitter, x: Tensor, resamples: Sequence[ops.Resample], wish: TensorType) -> Tensor:
    last, end = resamples[-1], resamples[-1].epilogue
    assert isinstance(end, Affine)
    x = e.widened(x, widest(x.type, wish))
    found = one_operator(x, resamples)
    if found is None:
        for op in resamples:
            x = _by_matrix(e, x, op, wish if op is last else x.type)
        return x
    operator, down, across = found
    e.need(operator)
    if not resamples[1:]:
        x = e.reshaped(x, _as_rows(x.shape, last.axis))
    y = e.tensor(operator.lower(), (x.shape[0], len(down.indices), len(across.indices), x.shape[3]), x.type)
    mean = resampling.divided(down.total * across.total, x.type, x.type, origin(x.type), x.dtype.limits)
    for step in resampling.weighted_mean(x, y, down, across, mean):
        e.put(step)
    y = e.reshaped(y, last.output.shape)
    return y if is_plain(end) and np.isinf(end.clamp).all() else e.affine(y, end, wish)


def _as_rows(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), 1, shape[axis], math.prod(shape[axis + 1 :])


def _ways(op: ops.Resample) -> list[tuple[Sampling | Window, Taps]]:
    size, wanted = op.inputs[0].shape[op.axis], _matrix(op)

    def is_close(way: Sampling | Window, taps: Taps) -> bool:
        error = np.abs(_dense(size, taps.indices, taps.weights / taps.total) - wanted).max()
        return error < 1e-6 if isinstance(way, Window) else error < _MOST_DRIFT and size < _MOST_STRIDE * len(wanted)

    return [pair for pair in resampling.weighings(size, *op.indices.shape) if is_close(*pair)]


def _matrix(op: ops.Resample) -> np.ndarray:
    assert op.weights is not None
    return _dense(op.inputs[0].shape[op.axis], op.indices, op.weights)


def _dense(size: int, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    matrix = np.zeros((len(indices), size), np.float32)
    np.add.at(matrix, (np.arange(len(indices))[:, None], indices), weights)
    return matrix


def _by_matrix(e: Emitter, x: Tensor, op: ops.Resample, wish: TensorType) -> Tensor:
    """A linear layer along the axis. Each row's scale keeps its sum, so that a flat input stays flat."""
    end = op.epilogue
    assert isinstance(end, Affine)
    matrix = _matrix(op).astype(np.float64) * end.scale[0]
    steps = np.maximum(np.abs(matrix).max(1), 1e-30) / 127
    integers = np.rint(matrix / steps[:, None])
    sums = integers.sum(1)
    steps = np.where(np.abs(sums) > 64, matrix.sum(1) / np.where(sums == 0, 1, sums), steps)
    order = (*(axis for axis in range(len(x.shape)) if axis != op.axis), op.axis)
    rows, weights = e.transposed(x, order), Weights(integers, steps, np.full(len(steps), float(end.shift[0])))
    y = e.conv(ops.Conv(weight=x), rows, weights, (*rows.shape[:-1], len(steps)), wish, end.clamp)
    return e.transposed(y, tuple(np.argsort(order).tolist()))
