"""The specification: each op on whole tensors, in plain NumPy with wide integers. The kernels share none of it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.formula import FUNCTIONS, evaluate
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import Tensor, TensorType

Array = np.ndarray
Watcher = Callable[[Tensor, Array], None]


def run(graph: Graph, arrays: Sequence[Array], watch: Watcher | None = None) -> list[Array]:
    """From the user's arrays to the user's arrays. `watch` sees each tensor's stored values as they are computed."""
    stored = run_stored(graph, [upload(port, x) for port, x in zip(graph.inputs, arrays, strict=True)], watch)
    return [download(port, y) for port, y in zip(graph.outputs, stored, strict=True)]


def run_stored(graph: Graph, stored: Sequence[Array], watch: Watcher | None = None) -> list[Array]:
    """The same from stored values to stored values. A tensor is dropped after its last use."""
    values = {port.tensor: x for port, x in zip(graph.inputs, stored, strict=True)}
    last_use: dict[Tensor, ops.Op | None] = {x: op for op in graph.ops for x in op.inputs}
    last_use.update({port.tensor: None for port in graph.outputs})
    for tensor, x in values.items() if watch else ():
        watch(tensor, x)  # type: ignore[misc]
    for op in graph.ops:
        results = run_op(op, [values[x] if x.data is None else x.data for x in op.inputs])
        for tensor, y in zip(op.outputs, results, strict=True):
            values[tensor] = y
            if watch:
                watch(tensor, y)
        for tensor in op.inputs:
            if last_use[tensor] is op:
                values.pop(tensor, None)
    return [values[port.tensor] if port.tensor.data is None else port.tensor.data for port in graph.outputs]


def run_op(op: ops.Op, stored: Sequence[Array]) -> list[Array]:
    if isinstance(op, Scan):
        return _scan(op, stored)
    with np.errstate(all="ignore"):
        if op.epilogue is None:
            result = _compute(op, *stored)
        else:
            wide = [_centred(x, tensor.type) for x, tensor in zip(stored, op.inputs, strict=True)]
            result = _finish(op, wide if isinstance(op, ops.WeightedSum) else [_compute(op, *wide)])
        return [np.broadcast_to(result, op.output.shape).astype(op.output.dtype.numpy)]


def quantise(x: Array, kind: TensorType) -> Array:
    with np.errstate(all="ignore"):
        if kind.dtype.is_float:
            return x.astype(np.float32).astype(kind.dtype.numpy)
        steps = np.nan_to_num(np.rint(x.astype(np.float32) / np.asarray(kind.scale, np.float32)))
    return np.clip(steps.astype(np.float64) + kind.zero_point, kind.qmin, kind.qmax).astype(kind.dtype.numpy)


def dequantise(stored: Array, kind: TensorType) -> Array:
    return _centred(stored, kind).astype(np.float32) * np.asarray(kind.scale, np.float32)


def upload(port: Port, x: Array) -> Array:
    x, kind = x.reshape(port.shape or (1,)).transpose(port.order), port.tensor.type
    if port.is_float:
        if not kind.dtype.is_float and np.isnan(x).any():
            raise port.nan_error()
        return quantise(x, kind)
    if x.min() < kind.qmin or x.max() > kind.qmax:
        raise port.range_error()
    return x.astype(kind.dtype.numpy)


def download(port: Port, stored: Array) -> Array:
    y = dequantise(stored, port.tensor.type) if port.is_float else stored.astype(port.dtype)
    return y.transpose(np.argsort(port.order)).copy().reshape(port.shape)


def shift_round(total: Array, rshift: Array, rounding: str) -> Array:
    """total / 2^rshift, rounded to an integer."""
    if rounding == "double":
        first = np.minimum(rshift, 31)
        return shift_round(shift_round(total, first, "half_up"), rshift - first, "half_away")
    unit = np.int64(1) << rshift.astype(np.int64)
    floor = total >> rshift
    twice_rest = 2 * (total - floor * unit)
    tie_goes_up = True if rounding == "half_up" else total > 0 if rounding == "half_away" else floor % 2 == 1
    return floor + ((twice_rest > unit) | ((twice_rest == unit) & tie_goes_up))


def _centred(stored: Array, kind: TensorType) -> Array:
    return stored.astype(np.float64) if kind.dtype.is_float else stored.astype(np.int64) - kind.zero_point


def _finish(op: ops.Op, terms: list[Array]) -> Array:
    end, out = op.epilogue, op.output.type
    assert end is not None
    if isinstance(end, Affine):
        real = sum(term * scale for term, scale in zip(terms, end.scale, strict=True)) + end.shift
        return np.clip(real, *end.clamp).astype(np.float32)
    total = sum(term * factor for term, factor in zip(terms, end.multiplier, strict=True)) + end.offset
    if out.dtype.is_float:
        return np.clip(np.ldexp(total.astype(np.float32), -end.rshift), *np.array(end.clamp, np.float32))
    return np.clip(shift_round(total, end.rshift, end.rounding) + out.zero_point, int(end.clamp[0]), int(end.clamp[1]))


def _product(op: ops.Op, a: Array, b: Array) -> Array:
    """a @ b. Doubles hold integers below 2^53 exactly, and BLAS is far quicker than an integer matmul."""
    if a.dtype == np.int64 and np.max(op.term_bounds()[0]) >= 2**53:
        return a @ b.astype(np.int64)
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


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


@singledispatch
def _compute(op: ops.Op, *inputs: Array) -> Array:
    """An arithmetic op's term from its centred inputs, or any other op's output from its stored ones."""
    raise NotImplementedError(op.kind)


@_compute.register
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
        total += _product(op, by_group, columns).swapaxes(0, 1).reshape(total.shape)
    return total


@_compute.register
def _pool(op: ops.Pool, x: Array) -> Array:
    fill = 0 if op.mode == "sum" else -math.inf if op.output.dtype.is_float else op.output.type.qmin
    result = np.full(op.output.shape, fill, x.dtype)
    for _, seen in _taps(op, x, fill):
        result = result + seen if op.mode == "sum" else np.maximum(result, seen)
    return result


@_compute.register
def _matmul(op: ops.MatMul, a: Array, b: Array) -> Array:
    return _product(op, a, b.swapaxes(-1, -2) if op.transposed else b)


@_compute.register
def _reduce(op: ops.Reduce, x: Array) -> Array:
    merged = x.reshape(math.prod(x.shape[: op.axes[0]]), op.depth, -1)
    return getattr(np, op.mode)(merged, axis=1).reshape(op.output.shape)


@_compute.register
def _resample(op: ops.Resample, x: Array) -> Array:
    taps = np.moveaxis(x, op.axis, -1)[..., op.indices]
    return np.moveaxis(taps.max(-1) if op.weights is None else (taps * op.weights).sum(-1), -1, op.axis)


@_compute.register
def _mul(op: ops.Mul, a: Array, b: Array) -> Array:
    return a * b


@_compute.register
def _div(op: ops.Div, a: Array, b: Array) -> Array:
    if isinstance(op.epilogue, Affine):
        return a / b
    return np.sign(a) * np.where(b < 0, -1, 1) * ((np.abs(a) << op.lshift) // np.maximum(np.abs(b), 1))


@_compute.register
def _pairwise(op: ops.Pairwise, a: Array, b: Array) -> Array:
    if op.function not in ("max", "min"):
        a, b = _centred(a, op.inputs[0].type), _centred(b, op.inputs[1].type)
    return FUNCTIONS[op.function](a, b)


@_compute.register
def _select(op: ops.Select, condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition != 0, a, b)


@_compute.register
def _formula(op: ops.Formula, x: Array) -> Array:
    return evaluate(op.steps, x.astype(np.float32))


@_compute.register
def _lookup(op: ops.Lookup, x: Array) -> Array:
    if x.dtype == np.uint8:
        return op.table[x]
    table, step = op.table.astype(np.int64), 65536 // (len(op.table) - 1)
    entry, rest = np.divmod(x.astype(np.int64) + 32768, step)
    return table[entry] + ((table[entry + 1] - table[entry]) * rest + step // 2) // step


@_compute.register
def _softmax(op: ops.Softmax, x: Array, mask: Array | None = None) -> Array:
    keep = np.broadcast_to(True if mask is None else mask != 0, x.shape)
    if isinstance(op.epilogue, Affine):
        powers = np.where(keep, np.exp(x - np.where(keep, x, -math.inf).max(-1, keepdims=True)), 0)
        return np.where(keep, powers / powers.sum(-1, keepdims=True), 0)
    below = np.clip(np.where(keep, x, -(2**20)).max(-1, keepdims=True) - x, 0, op.exp_limit)
    bits, (a, b, c) = ops.EXP2_BITS, ops.EXP2_CUBIC
    whole, f = np.divmod(below * op.exp_multiplier >> op.exp_rshift, 1 << bits)
    fraction = (1 << bits) - (f * (a - (f * (b - (f * c >> bits)) >> bits)) >> bits)
    powers = keep * (fraction << ops.SOFTMAX_BITS - bits >> np.minimum(whole, 31))
    reciprocal = (1 << ops.SOFTMAX_BITS + 30) // np.maximum(powers.sum(-1, keepdims=True), 1)
    return powers * reciprocal >> 30


@_compute.register
def _norm(op: ops.Norm, x: Array) -> Array:
    length, total = x.shape[-1], x.sum(-1, keepdims=True) * op.centre
    if isinstance(op.epilogue, Affine):
        x = x - total / length
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + op.eps)
    spread = length * (x * x).sum(-1, keepdims=True) - total * total + op.int_eps  # length² × variance
    headroom = np.vectorize(lambda d: (62 - int(d).bit_length()) // 2, [np.int64])(spread)
    root = np.vectorize(math.isqrt, [np.int64])(spread << 2 * headroom)  # in [2^30, 2^31)
    return (length * x - total) * ((1 << 60) // root) >> 60 - ops.NORM_BITS - headroom


@_compute.register
def _convert(op: ops.Convert, x: Array) -> Array:
    return quantise(dequantise(x, op.inputs[0].type), op.output.type)


@_compute.register
def _reshape(op: ops.Reshape, x: Array) -> Array:
    return x.reshape(op.output.shape)


@_compute.register
def _strided(op: ops.Strided, x: Array) -> Array:
    walks = zip(op.starts, op.steps, op.output.shape, strict=True)
    return x.transpose(op.order)[tuple(slice(a, a + step * (n - 1) + 1, step or 1) for a, step, n in walks)]


@_compute.register
def _concat(op: ops.Concat, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


@_compute.register
def _gather(op: ops.Gather, table: Array, indices: Array) -> Array:
    if indices.min() < 0 or indices.max() >= len(table):
        raise op.index_error()
    return table[indices]


def _scan(op: Scan, stored: Sequence[Array]) -> list[Array]:
    states, rows = list(stored[: op.carries]), {}
    for step in range(op.steps)[:: -1 if op.reverse else 1]:
        results = run_stored(op.body, [*states, *(x[step] for x in stored[op.carries :])])
        states, rows[step] = results[: op.carries], results[op.carries :]
    return [*states, *map(np.stack, zip(*(rows[step] for step in range(op.steps)), strict=True))]
