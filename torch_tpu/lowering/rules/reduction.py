"""Sums, extremes, softmax and normalisation."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import affine
from torch_tpu.ir.tensors import BOOL, F32
from torch_tpu.lowering import integers
from torch_tpu.lowering.builder import Builder, Operand, Unsupported, Value, exact_sum, integer_type, natural
from torch_tpu.lowering.rules.registry import rule

_CUMSUM_TAPS = 32


def reduce(b: Builder, x: Value, mode: str, axes: Iterable[int]) -> Value:
    """Shrinks `axes` to size 1, with one op for each run of them that the tensor holds side by side."""
    held = sorted(x.order.index(axis) for axis in axes)
    for _, run in itertools.groupby(enumerate(held), key=lambda pair: pair[1] - pair[0]):
        places = tuple(place for _, place in run)
        shape = tuple(1 if x.order.index(axis) in places else size for axis, size in enumerate(x.shape))
        kind, count = x.tensor.type, math.prod(x.shape) // math.prod(shape)
        epilogue: Any = affine(1.0) if mode == "sum" else None
        if mode.startswith("arg"):
            kind = integer_type(0, count - 1)
        elif mode == "sum" and not x.is_float:
            kind = integer_type(kind.qmin * count, kind.qmax * count)
            epilogue = exact_sum([1], 0, kind)
        x = b.emit(ops.Reduce(mode=mode, axes=places, epilogue=epilogue), x, shape=shape, kind=kind)
    return x


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    return [axis % x.rank for axis in ([dim] if isinstance(dim, int) else dim or range(x.rank))]


@rule(aten.sum)
def sum_(b: Builder, x: Value, *, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    """Over any axes."""
    if x.is_float and not b.is_float:
        raise Unsupported(f"with dtype={dtype} is not supported")
    return b.reshape(reduce(b, b.value(b.floating(x)) if b.is_float else x, "sum", _axes(x, dim)), b.shape)


@rule(aten.cumsum)
def cumsum(b: Builder, x: Value, *, dim: int, dtype: Any = None) -> Value:
    """Along any axis."""
    if x.is_float and not b.is_float:
        raise Unsupported(f"with dtype={dtype} is not supported")
    x = b.value(b.floating(x)) if b.is_float else x
    held, place, (low, high) = x.tensor.shape, x.order.index(dim % x.rank), integers.interval(x)
    length, gap, sizes = held[place], 1, (math.prod(held[:place]), held[place], math.prod(held[place + 1 :]))
    y = b.arrange(b.reshape(Value(x.tensor, natural(x.rank), held), sizes), natural(3))
    # Each pool sums windows of the sums before it, which are `gap` long.
    while gap < length or gap == 1:
        taps = min(_CUMSUM_TAPS, -(-length // gap))
        count = min(gap * taps, length)
        kind = F32 if b.is_float else integer_type(min(low, 0) * count, max(high, 0) * count)
        end = affine(1.0) if b.is_float else exact_sum([1], 0, kind)
        geometry = {"kernel": (taps,), "stride": (1,), "dilation": (gap,), "padding": ((taps - 1) * gap,)}
        y = b.emit(ops.Pool(mode="sum", epilogue=end, **geometry), y, kind=kind)  # type: ignore[arg-type]
        gap *= _CUMSUM_TAPS
    return Value(b.arrange(b.reshape(y, held), natural(x.rank)).tensor, x.order, x.shape)


@rule(composites.power)
def power(b: Builder, x: Value) -> Value:
    """The squared magnitude of a complex number, rounded once."""
    return b.reshape(reduce(b, b.emit(ops.Mul(epilogue=affine(1.0)), x, x), "sum", [x.rank - 1]), b.shape)


@rule(aten.mean)
def mean(b: Builder, x: Value, *, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    """Over any axes."""
    return b.finish(sum_(b, x, dim=dim, dtype=dtype), math.prod(b.shape) / x.tensor.size)


def _extreme(op: Any, mode: str) -> None:
    @rule(op)
    def extreme(b: Builder, x: Value, *, dim: Any = None, keepdim: bool = False) -> Value:
        """Over any axes; `max` and `min` with their indices too."""
        if op in (aten.any, aten.all):
            if dim == []:
                raise Unsupported("over no axes is not supported")
            if x.tensor.type != BOOL:
                x = b.emit(ops.Pairwise(function="ne"), *b.broadcast(x, 0.0 if x.is_float else 0), kind=BOOL)
        if mode.startswith("arg") and dim is None:
            x = b.arrange(x, natural(x.rank))
        return b.reshape(reduce(b, x, mode, _axes(x, dim)), b.shape)


for _name, _mode in {"amax": "max", "amin": "min", "any": "max", "all": "min"}.items():
    _extreme(getattr(aten, _name), _mode)
for _name in ("argmax", "argmin"):
    _extreme(getattr(aten, _name), _name)


@rule(composites.softmax)
def softmax(b: Builder, x: Value, *, dim: int, keep: Operand | None) -> Value:
    """Along any axis. A mask before it, added or filled in, becomes a boolean."""
    inputs = b.broadcast(b.last(x, dim), *([] if keep is None else [keep]))
    if inputs[0].shape != b.shape:
        raise Unsupported("with a mask larger than the scores is not supported")
    return b.emit(ops.Softmax(epilogue=affine(1.0)), *inputs, kind=F32)


@rule(composites.normalise)
def normalise(b: Builder, x: Value, *, dim: int, centre: bool, eps: float) -> Value:
    """LayerNorm, RMSNorm, GroupNorm, InstanceNorm and L2 normalisation, however they are spelt, and of any length."""
    if eps < 0:
        raise Unsupported(f"with eps={eps} is not supported")
    return b.emit(ops.Norm(centre=centre, eps=eps, epilogue=affine(1.0)), b.last(x, dim))
