"""Matrix products, reductions, softmax and norms."""

import math

import numpy as np

from torch_tpu.device_sim.reference.arithmetic import Array, compute, product
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine


@compute.register
def _matmul(op: ops.MatMul, a: Array, b: Array) -> Array:
    return product(op, a, b.swapaxes(-1, -2) if op.transposed else b)


@compute.register
def _reduce(op: ops.Reduce, x: Array) -> Array:
    merged = x.reshape(math.prod(x.shape[: op.axes[0]]), op.depth, -1)
    return getattr(np, op.mode)(merged, axis=1).reshape(op.output.shape)


@compute.register
def _sort(op: ops.Sort, x: Array) -> Array:
    ranks = np.unique(x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if op.descending else ranks, kind="stable")[..., : op.output.shape[-1]]


@compute.register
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


@compute.register
def _norm(op: ops.Norm, x: Array) -> Array:
    if isinstance(op.epilogue, Affine):
        x = x - x.mean(-1, keepdims=True) * op.centre
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + op.eps)
    shift = (np.abs(x).max(-1, keepdims=True) > op.limit << np.arange(31)).sum(-1, keepdims=True)
    x, eps = x + (1 << shift >> 1) >> shift, np.maximum(op.int_eps >> 2 * shift, 1)
    length, total = x.shape[-1], x.sum(-1, keepdims=True) * op.centre
    spread = length * (x * x).sum(-1, keepdims=True) - total * total + eps  # length² × variance
    headroom = np.vectorize(lambda d: (62 - int(d).bit_length()) // 2, [np.int64])(spread)
    root = np.vectorize(math.isqrt, [np.int64])(spread << 2 * headroom)  # in [2^30, 2^31)
    return (length * x - total) * ((1 << 60) // root) >> 60 - ops.NORM_BITS - headroom
