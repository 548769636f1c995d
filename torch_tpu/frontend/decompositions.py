"""Spells ATen ops with the few that have lowering rules.

A decomposition takes the tracer, then the op's arguments in schema order. It may decline with NotImplemented.
Its docstring, if it has one, is its entry in the list of supported ops.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.frontend import recurrent
from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten

if TYPE_CHECKING:
    from torch_tpu.frontend.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: recurrent.lstm,
    aten.gru.input: recurrent.gru,
    aten.rnn_tanh.input: recurrent.rnn(torch.tanh),
    aten.rnn_relu.input: recurrent.rnn(torch.relu),
    aten.lstm_cell: recurrent.lstm_cell,
    aten.gru_cell: recurrent.gru_cell,
}


def decomposes(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def _take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index.to(x.device))


def _weighted(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


# Writes and checks


@decomposes(aten.copy_.default)
def _copy(t: "Tracer", x: Tensor, source: Tensor, _: bool) -> Tensor:
    source = source.to(x.dtype) if isinstance(source, Tensor) else torch.tensor(source, dtype=x.dtype)
    return t.write(x, source.expand(x.shape))


@decomposes(aten.fill_, aten.zero_)
def _fill(t: "Tracer", x: Tensor, value: Any = 0) -> Tensor:
    return _copy(t, x, value, False)


@decomposes(aten._assert_tensor_metadata)
def _static_check(t: "Tracer", *_: Any) -> None:
    return None


@decomposes(aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_, aten.alpha_dropout)
def _dropout(t: "Tracer", x: Tensor, p: float, train: bool) -> Tensor:
    """In eval mode."""
    if train and p > 0:
        t.refuse_training()
    return x


# Views and copies


@decomposes(aten.transpose.int, aten.t.default)
def _transpose(t: "Tracer", x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@decomposes(aten.permute.default)
def _permute(t: "Tracer", x: Tensor, dims: Sequence[int]) -> Tensor:
    return t.record(aten.permute.default, self=x, dims=[dim % x.ndim for dim in dims])


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(t: "Tracer", x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(t: "Tracer", x: Tensor, size: int, dim: int) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@decomposes(aten.unbind.int)
def _unbind(t: "Tracer", x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposes(aten.stack.default)
def _stack(t: "Tracer", tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@decomposes(aten.repeat.default)
def _repeat(t: "Tracer", x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(repeats) - x.ndim) + x.shape)
    for dim, count in enumerate(repeats):
        x = x if count == 1 else _take(x, dim, torch.arange(x.shape[dim] * count) % max(x.shape[dim], 1))
    return x.clone()


@decomposes(aten.flip.default)
def _flip(t: "Tracer", x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = _take(x, dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x.clone()


@decomposes(aten.roll.default)
def _roll(t: "Tracer", x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return _roll(t, x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _take(x, dim, (torch.arange(x.shape[dim]) - shift) % max(x.shape[dim], 1))
    return x


@decomposes(aten.pad.default)
def _pad(t: "Tracer", x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    """Constant, reflect, replicate and circular."""
    if mode == "constant":
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        size = x.shape[-1 - axis]
        if mode == "circular" and min(before, after) < 0:
            return NotImplemented
        at = torch.arange(-before, size + after)
        reflected = size - 1 - (size - 1 - at.abs()).abs()
        x = _take(x, -1 - axis, {"circular": at % size, "replicate": at.clamp(0, size - 1), "reflect": reflected}[mode])
    return x


for _mode, _stem in (("reflect", "reflection"), ("replicate", "replication")):
    for _spatial in (1, 2, 3):
        decomposes(getattr(aten, f"{_stem}_pad{_spatial}d").default)(functools.partial(_pad, mode=_mode, value=None))


@decomposes(aten.im2col.default)
def _im2col(
    t: "Tracer",
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """`nn.Unfold`."""
    x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis, size, gap, step in zip((x.ndim - 2, x.ndim - 1), kernel, dilation, stride, strict=True):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.flatten(-2).flatten(-3, -2).mT.flatten(-3, -2).clone(memory_format=torch.contiguous_format)


@decomposes(aten.copy.default)
def _functional_copy(t: "Tracer", x: Tensor, source: Tensor, _: bool) -> Tensor:
    return x.clone().copy_(source)


@decomposes(aten.slice_scatter.default)
def _slice_scatter(t: "Tracer", x: Tensor, source: Tensor, *where: Any) -> Tensor:
    aten.slice(x := x.clone(), *where).copy_(source)
    return x


@decomposes(aten.select_scatter.default)
def _select_scatter(t: "Tracer", x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    (x := x.clone()).select(dim, index).copy_(source)
    return x


@decomposes(aten.channel_shuffle.default)
def _channel_shuffle(t: "Tracer", x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


@decomposes(aten.pixel_shuffle.default)
def _pixel_shuffle(t: "Tracer", x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    x = x.reshape(math.prod(batch), channels // factor**2, factor, factor, height, width).permute(0, 4, 2, 5, 3, 1)
    return x.reshape(*batch, height * factor, width * factor, channels // factor**2).movedim(-1, -3).contiguous()


@decomposes(aten.pixel_unshuffle.default)
def _pixel_unshuffle(t: "Tracer", x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    x = x.reshape(math.prod(batch), channels, height, factor, width, factor).permute(0, 2, 4, 1, 3, 5)
    return x.reshape(*batch, height, width, channels * factor**2).movedim(-1, -3).contiguous()


@decomposes(aten.index.Tensor)
def _index(t: "Tracer", x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """With constant indices on neighbouring axes."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if t.is_constant(x, indices) or not x.numel():
        return NotImplemented
    if not t.is_constant(indices) or used != list(range(used[0], used[-1] + 1)):
        return NotImplemented
    first, given = used[0], [index for index in indices if index is not None]
    end = first + sum(index.ndim if index.dtype in (torch.bool, torch.uint8) else 1 for index in given)
    flat = torch.arange(math.prod(x.shape[first:end]), device=x.device).view(x.shape[first:end])[tuple(given)]
    return _take(x.flatten(first, end - 1), first, flat.flatten()).reshape(
        *x.shape[:first], *flat.shape, *x.shape[end:]
    )


@decomposes(aten.gather.default)
def _gather(t: "Tracer", x: Tensor, dim: int, index: Tensor, _: bool) -> Any:
    """With constant indices."""
    if t.is_constant(x) or not t.is_constant(index):
        return NotImplemented
    flat = torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index)
    return _take(x.flatten(), 0, flat.flatten()).view(index.shape)


@decomposes(aten.tril.default)
def _tril(t: "Tracer", x: Tensor, diagonal: int, op: Any = aten.tril.default) -> Any:
    if t.is_constant(x):
        return NotImplemented
    keep = op(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
    return torch.where(keep, x, x.new_zeros(()))


@decomposes(aten.triu.default)
def _triu(t: "Tracer", x: Tensor, diagonal: int) -> Any:
    return _tril(t, x, diagonal, aten.triu.default)


# Arithmetic


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(t: "Tracer", x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value), x)


@decomposes(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _mm(t: "Tracer", a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


@decomposes(aten.addmm.default, aten.baddbmm.default)
def _addmm(t: "Tracer", bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    if not a.is_floating_point():
        return NotImplemented
    product = torch.matmul(a, b) if alpha == 1 else torch.matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@decomposes(aten.linear.default)
def _linear(t: "Tracer", x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if t.is_constant(weight, bias) and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return NotImplemented
    return _weighted(torch.matmul(x, weight.t()), None, bias)


@decomposes(aten.addcmul.default)
def _addcmul(t: "Tracer", x: Tensor, a: Tensor, b: Tensor, value: float) -> Tensor:
    return torch.add(x, a * b, alpha=value)


@decomposes(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(t: "Tracer", start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start + (end - start) * weight


@decomposes(aten.glu.default)
def _glu(t: "Tracer", x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@decomposes(aten.prelu.default)
def _prelu(t: "Tracer", x: Tensor, weight: Tensor) -> Tensor:
    if weight.numel() == 1 and t.is_constant(weight):
        return functional.leaky_relu(x, weight.item())
    slope = weight.reshape(-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else weight.reshape(())
    return t.record(composites.prelu, x=x, slope=slope.to(x.dtype))


@decomposes(aten.rrelu.default)
def _rrelu(t: "Tracer", x: Tensor, lower: float, upper: float, training: bool, _: Any) -> Tensor:
    """In eval mode."""
    if training:
        t.refuse_training()
    return functional.leaky_relu(x, (lower + upper) / 2)


@decomposes(aten.clamp.Tensor, aten.clamp_min.Tensor)
def _clamp(t: "Tracer", x: Tensor, low: Tensor | None, high: Tensor | None = None) -> Tensor:
    if all(bound is None or (bound.ndim == 0 and t.is_constant(bound)) for bound in (low, high)):
        return x.clamp(None if low is None else low.item(), None if high is None else high.item())
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@decomposes(aten.clamp_max.Tensor)
def _clamp_max(t: "Tracer", x: Tensor, high: Tensor) -> Tensor:
    return _clamp(t, x, None, high)


def _ordered(x: Tensor) -> Tensor:
    """ATen's argmax takes no booleans, though its max does."""
    return x.int() if x.dtype == torch.bool else x


@decomposes(aten.max.default, aten.max.dim)
def _max(t: "Tracer", x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if dim is None else (x.amax(dim, keepdim), _ordered(x).argmax(dim, keepdim))


@decomposes(aten.min.default, aten.min.dim)
def _min(t: "Tracer", x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if dim is None else (x.amin(dim, keepdim), _ordered(x).argmin(dim, keepdim))


@decomposes(aten.var.correction)
def _var(t: "Tracer", x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    total = (x - x.mean(dim, keepdim=True)).pow(2).mean(dim, keepdim=keepdim)
    count = x.numel() // max(total.numel(), 1)
    freedom = count - (1 if correction is None else correction)
    return NotImplemented if freedom <= 0 else total if freedom == count else total * (count / freedom)


@decomposes(aten.std.correction)
def _std(t: "Tracer", x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Tensor:
    return torch.var(x, dim, correction=correction, keepdim=keepdim).sqrt()


@decomposes(aten.var_mean.correction)
def _var_mean(t: "Tracer", x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@decomposes(aten.std_mean.correction)
def _std_mean(t: "Tracer", x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    return _std(t, x, dim, correction, keepdim), x.mean(dim, keepdim)


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(t: "Tracer", x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """Orders 1, 2 and infinity."""
    if dtype not in (None, x.dtype) or order not in (1, 2, math.inf) or not x.is_floating_point():
        return NotImplemented
    if order == math.inf:
        return x.abs().amax(() if dim is None else dim, keepdim)
    return x.abs().sum(dim, keepdim) if order == 1 else x.pow(2).sum(dim, keepdim).sqrt()


# Normalisation and attention


@decomposes(aten.batch_norm.default)
def _batch_norm(
    t: "Tracer", x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float, *__: Any
) -> Any:
    """In eval mode. It folds into the layer before it where nothing else reads that, and stands alone otherwise."""
    if training and mean is not None:
        t.refuse_training()
    if training:
        rows = x.transpose(0, 1)
        normal = t.record(composites.normalise, x=rows.flatten(1), dim=1, centre=True, eps=eps)
        return _weighted(normal.view(rows.shape).transpose(0, 1), weight, bias, x.ndim - 2)
    if t.is_constant(weight, bias, mean, var):
        return NotImplemented
    return _weighted(
        _weighted(_weighted(x, None, -mean, x.ndim - 2), (var + eps).rsqrt(), None, x.ndim - 2),
        weight,
        bias,
        x.ndim - 2,
    )


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _exported_batch_norm(
    t: "Tracer", x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, _: float, eps: float
) -> Any:
    return functional.batch_norm(x, mean, var, weight, bias, eps=eps), x.new_zeros(0), x.new_zeros(0)


@decomposes(aten.layer_norm.default)
def _layer_norm(
    t: "Tracer", x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, _: Any = None, centre: bool = True
) -> Tensor:
    rows = x if len(shape) == 1 else x.flatten(-len(shape))
    normal = t.record(composites.normalise, x=rows, dim=rows.ndim - 1, centre=centre, eps=eps)
    return _weighted(normal if len(shape) == 1 else normal.reshape(x.shape), weight, bias).to(x.dtype)


@decomposes(aten.native_layer_norm.default)
def _exported_layer_norm(t: "Tracer", x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    spread = (x.var(axes, correction=0, keepdim=True) + eps).rsqrt()
    return _layer_norm(t, x, shape, weight, bias, eps), x.mean(axes, keepdim=True), spread


@decomposes(aten.rms_norm.default)
def _rms_norm(t: "Tracer", x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Tensor:
    return _layer_norm(t, x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centre=False)


@decomposes(aten.group_norm.default)
def _group_norm(t: "Tracer", x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: Any = None) -> Tensor:
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    normal = t.record(composites.normalise, x=rows, dim=2, centre=True, eps=eps)
    return _weighted(normal.view(x.shape), weight, bias, x.ndim - 2)


@decomposes(aten.native_group_norm.default)
def _exported_group_norm(t: "Tracer", x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return _group_norm(t, x, groups, weight, bias, eps), rows.mean(2), (rows.var(2, correction=0) + eps).rsqrt()


@decomposes(aten.instance_norm.default)
def _instance_norm(
    t: "Tracer", x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own: bool, _: float, eps: float, *__: Any
) -> Tensor:
    if own and mean is not None:
        t.refuse_training()
    return (
        _group_norm(t, x, x.shape[1], weight, bias, eps)
        if own
        else functional.batch_norm(x, mean, var, weight, bias, eps=eps)
    )


@decomposes(aten.softmax.int, aten._softmax.default)
def _softmax(t: "Tracer", x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x.to(dtype) if isinstance(dtype, torch.dtype) else x
    return t.record(composites.softmax, x=x, dim=dim % max(x.ndim, 1), keep=None)


@decomposes(aten._log_softmax.default)
def _log_softmax(t: "Tracer", x: Tensor, dim: int, _: bool) -> Tensor:
    if not x.numel():
        return x.clone()
    with t.scope("log_softmax"):
        shifted = x - x.amax(dim, keepdim=True)
        return shifted - shifted.exp().sum(dim, keepdim=True).log()


@decomposes(aten.scaled_dot_product_attention.default)
def _attention(
    t: "Tracer", q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    """Boolean and added masks, `is_causal`, `scale` and `enable_gqa`."""
    if dropout > 0:
        t.refuse_training()
    with t.scope("attention"):
        if grouped:
            k, v = (_take(x, -3, torch.arange(q.shape[-3]) // (q.shape[-3] // x.shape[-3])) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        keep, additive = mask, mask is not None and mask.dtype != torch.bool
        if additive:
            scores, keep = scores + mask, mask != -math.inf
        if causal:
            past = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
            keep = past if keep is None else keep & past
        weights = t.record(composites.softmax, x=scores, dim=scores.ndim - 1, keep=keep)
        return weights.to(v.dtype) @ v
