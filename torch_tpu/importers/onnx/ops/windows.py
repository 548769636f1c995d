"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.graph import Node
from torch_tpu.importers.onnx.ops.movement import pad_axes
from torch_tpu.importers.onnx.registry import only, op

Sizes = list[int] | None
_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d
_AVERAGES = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d


def _refused_window(node: Node) -> str | None:
    if len(node.attributes.get("kernel_shape", ())) > 3:
        return "more than three spatial axes"
    given = node.attributes
    if given.get("ceil_mode") and given.get("count_include_pad") and max(given.get("dilations") or [1]) > 1:
        return "dilations, ceil_mode and count_include_pad together"  # onnx and ONNX Runtime disagree on the result
    return only(auto_pad=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))(node)


def _extents(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _halves(totals: list[int], auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padding(
    x: Tensor, extents: list[int], strides: list[int], auto_pad: str, pads: Sizes
) -> tuple[list[int], list[int]]:
    rank = len(extents)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return _halves([max(extents[i] - 1 - (x.shape[2 + i] - 1) % strides[i], 0) for i in range(rank)], auto_pad)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
    return pads[:rank], pads[rank:]


@op("Conv", limit=_refused_window)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    rank = weight.dim() - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    begins, ends = _padding(x, _extents(weight.shape[2:], dilations), strides, auto_pad, pads)
    if begins != ends:
        x, begins = pad_axes(x, begins, ends), [0] * rank
    return _CONVOLUTIONS[rank - 1](x, weight, bias, strides, begins, dilations, group)


@op("ConvTranspose", limit=_refused_window)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    rank = weight.dim() - 2
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    extents = _extents(weight.shape[2:], dilations)
    if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        wanted = output_shape[-rank:] if output_shape else [x.shape[2 + i] * strides[i] for i in range(rank)]
        totals = [strides[i] * (x.shape[2 + i] - 1) + extra[i] + extents[i] - wanted[i] for i in range(rank)]
        begins, _ = _halves([max(total, 0) for total in totals], auto_pad)
        ends = [totals[i] - begins[i] for i in range(rank)]
    else:
        begins, ends = _padding(x, extents, strides, auto_pad, pads)
    run = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
    surplus = [begins[i] - ends[i] + extra[i] for i in range(rank)]  # at the end, beyond what symmetric padding leaves
    if all(0 <= surplus[i] < strides[i] for i in range(rank)):
        return run(x, weight, bias, strides, begins, surplus, group, dilations)
    if any(
        extra[i] > ends[i] for i in range(rank)
    ):  # the output reaches past every window, and holds only the bias there
        x = pad_axes(x, [0] * rank, [max(-((ends[i] - extra[i]) // strides[i]), 0) for i in range(rank)])
        ends = [max(ends[i] - extra[i], (ends[i] - extra[i]) % strides[i]) + extra[i] for i in range(rank)]
    result = run(x, weight, bias, strides, 0, 0, group, dilations)
    for i in range(rank):
        result = result.narrow(2 + i, begins[i], result.shape[2 + i] - begins[i] - ends[i] + extra[i])
    return result


def _window_count(size: int, extent: int, stride: int, begin: int, end: int, ceil_mode: bool) -> int:
    count = (size + begin + end - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + begin else count


class _Pooling:
    """Where a pool's windows lie, and whether torch's symmetric padding can place them there."""

    def __init__(
        self, x: Tensor, kernel: list[int], strides: Sizes, dilations: Sizes, auto_pad: str, pads: Sizes, ceil_mode: int
    ) -> None:
        self.rank = len(kernel)
        self.sizes = list(x.shape[2:])
        self.kernel, self.strides, self.dilations = kernel, strides or [1] * self.rank, dilations or [1] * self.rank
        self.extents = _extents(kernel, self.dilations)
        self.begins, self.ends = _padding(x, self.extents, self.strides, auto_pad, pads)
        self.ceil_mode = bool(ceil_mode) and auto_pad == "NOTSET"

    def counts(self, ends: list[int], ceil_mode: bool) -> list[int]:
        return [
            _window_count(self.sizes[i], self.extents[i], self.strides[i], self.begins[i], ends[i], ceil_mode)
            for i in range(self.rank)
        ]

    def torch_ceil_mode(self) -> bool | None:
        if any(self.begins[i] > self.kernel[i] // 2 for i in range(self.rank)):
            return None
        if self.begins == self.ends:
            return self.ceil_mode
        for ceil_mode in (False, True):
            if self.counts(self.begins, ceil_mode) == self.counts(self.ends, self.ceil_mode):
                return ceil_mode
        return None

    def reach(self) -> list[int]:
        """How far the last window passes the input's end."""
        counts = self.counts(self.ends, self.ceil_mode)
        return [
            (counts[i] - 1) * self.strides[i] + self.extents[i] - self.begins[i] - self.sizes[i]
            for i in range(self.rank)
        ]

    def means(self, padded: Tensor) -> Tensor:
        """Each window's mean. torch's average pools have no dilation, so that one is a depthwise convolution."""
        if self.extents == self.kernel:
            return _AVERAGES[self.rank - 1](padded, self.kernel, self.strides)
        channels = padded.shape[1]
        weight = padded.new_full([channels, 1, *self.kernel], 1 / math.prod(self.kernel))
        return _CONVOLUTIONS[self.rank - 1](padded, weight, None, self.strides, 0, self.dilations, channels)


@op(":MaxPoolWithPlaces", max_outputs=2)
def max_pool_with_places(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Any:
    """The places count through the whole input, and with `storage_order` through each image by columns."""
    pool = _Pooling(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    run = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[pool.rank - 1]
    padded = pad_axes(x if x.is_floating_point() else x.float(), pool.begins, pool.reach(), value=-math.inf)
    values, places = run(padded, pool.kernel, pool.strides, 0, pool.dilations, return_indices=True)
    numbers = torch.arange(x.numel(), device=x.device).reshape(
        *x.shape[:2], *(pool.sizes[::-1] if storage_order else pool.sizes)
    )
    numbers = numbers.permute(0, 1, *range(x.dim() - 1, 1, -1)) if storage_order else numbers
    numbers = pad_axes(numbers, pool.begins, pool.reach()).flatten(2)
    return values.to(x.dtype), numbers.gather(2, places.flatten(2)).reshape(places.shape)


@op("MaxPool", limit=_refused_window)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    pool = _Pooling(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    run = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[pool.rank - 1]
    real = x if x.is_floating_point() else x.float()
    if (rounds_up := pool.torch_ceil_mode()) is not None:
        return run(real, pool.kernel, pool.strides, pool.begins, pool.dilations, rounds_up).to(x.dtype)
    if pool.extents == pool.kernel:  # a window that covers padding also covers the edge, and integers can hold that
        real = pad_axes(real, pool.begins, pool.reach(), "replicate")
    else:
        real = pad_axes(real, pool.begins, pool.reach(), value=-math.inf)
    return run(real, pool.kernel, pool.strides, 0, pool.dilations).to(x.dtype)


@op("AveragePool", limit=_refused_window)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    pool = _Pooling(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    rounds_up = pool.torch_ceil_mode() if pool.extents == pool.kernel else None
    fits = pool.rank < 3 or all(pool.sizes[i] >= pool.kernel[i] for i in range(3))  # torch's own limit in 3-D
    if rounds_up is not None and fits and (pool.begins == pool.ends or not count_include_pad):
        return _AVERAGES[pool.rank - 1](x, pool.kernel, pool.strides, pool.begins, rounds_up, bool(count_include_pad))
    reach, counted = pool.reach(), x.new_ones([1, 1, *pool.sizes])
    if count_include_pad:
        counted = pad_axes(counted, pool.begins, pool.ends, value=1.0)
        counted = pad_axes(counted, [0] * pool.rank, [reach[i] - pool.ends[i] for i in range(pool.rank)])
    else:
        counted = pad_axes(counted, pool.begins, reach)
    return pool.means(pad_axes(x, pool.begins, reach)) / pool.means(counted)


@op("LpPool", limit=_refused_window)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    pool = _Pooling(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    return (pool.means(pad_axes(x.abs().pow(p), pool.begins, pool.reach())) * math.prod(pool.kernel)).pow(1 / p)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return x.abs().pow(p).sum(list(range(2, x.dim())), keepdim=True).pow(1 / p)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)
