"""Each operator on real values, in the file's layout.

A function takes the operator's options, with its output's `shape` among them, and then its operands. Constant
integers, such as axes and paddings, come as lists. A leading 1 in `shape` stands for any batch size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu.importers.tflite.graph import Unsupported
from torch_tpu.ir.tflite.grids import ACTIVATIONS
from torch_tpu.ir.tflite.resampling import Sampling, nearest_indices, same_padding

Options = dict[str, Any]
REAL: dict[str, Callable[..., Any]] = {}
SAME, TANH = 0, 4  # in the schema's Padding and ActivationFunctionType
MAX_WINDOW = 4096  # along one axis
_BOUNDS = tuple(ACTIVATIONS.values())


def real(*kinds: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REAL.update(dict.fromkeys(kinds, function))
        return function

    return register


def bounds_of(o: Options) -> tuple[float, float]:
    """Of the fused activation."""
    number = o.get("fusedActivationFunction", 0)
    if not 0 <= number < len(_BOUNDS):
        raise Unsupported("with a fused activation outside the ReLU family")
    return _BOUNDS[number]


def _activated(o: Options, x: Tensor) -> Tensor:
    low, high = bounds_of(o)
    if high < math.inf:
        return functional.hardtanh(x, low, high)
    return x.relu() if low == 0 else x


# Windows


def geometry(o: Options, sizes: Sequence[int], kernel: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The stride, the dilation, and the padding before and after, each for the height and the width."""
    stride, dilation = (o["strideH"], o["strideW"]), (o.get("dilationHFactor", 1), o.get("dilationWFactor", 1))
    before, after = [], []
    for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True):
        extent = (taps - 1) * gap + 1
        if min(taps, step, gap) < 1 or max(extent, step) > MAX_WINDOW:
            raise ValueError(f"a window's size and stride must be 1 to {MAX_WINDOW}")
        count, first = same_padding(size, extent, step) if o["padding"] == SAME else (0, 0)
        before.append(first)
        after.append(max((count - 1) * step + extent - size - first, 0) if count else 0)
    return stride, dilation, tuple(before), tuple(after)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _convolved(o: Options, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    stride, dilation, before, after = geometry(o, x.shape[1:3], weight.shape[2:])
    groups, x = x.shape[3] // weight.shape[1], _channels_first(x)
    if before != after:
        x, before = functional.pad(x, (before[1], after[1], before[0], after[0])), (0, 0)
    return _channels_last(_activated(o, functional.conv2d(x, weight, bias, stride, before, dilation, groups)))


@real("CONV_2D")
def conv(o: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _convolved(o, x, _channels_first(weight), bias)


@real("DEPTHWISE_CONV_2D")
def depthwise(o: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _convolved(o, x, weight.permute(3, 0, 1, 2), bias)


@real("TRANSPOSE_CONV")
def transposed_conv(o: Options, _shape: None, weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    (_, height, width, _), kernel = o["shape"], weight.shape[1:3]
    stride, _, (top, left), _ = geometry(o, (height, width), kernel)
    spare = (stride[0] - 1, stride[1] - 1)  # lets the output run past the last window
    y = functional.conv_transpose2d(_channels_first(x), weight.permute(3, 0, 1, 2), bias, stride, 0, spare)
    return _channels_last(_activated(o, y)[:, :, top : top + height, left : left + width])


@real("MAX_POOL_2D")
def max_pool(o: Options, x: Tensor) -> Tensor:
    kernel = o["filterHeight"], o["filterWidth"]
    stride, _, before, after = geometry(o, x.shape[1:3], kernel)
    x, padding = _channels_first(x), before
    if before != after:  # repeating the edge changes no maximum
        x, padding = functional.pad(x, (0, after[1] - before[1], 0, after[0] - before[0]), "replicate"), before
    return _channels_last(_activated(o, functional.max_pool2d(x, kernel, stride, padding)))


@real("AVERAGE_POOL_2D")
def average_pool(o: Options, x: Tensor) -> Tensor:
    kernel = o["filterHeight"], o["filterWidth"]
    stride, _, before, after = geometry(o, x.shape[1:3], kernel)
    x = _channels_first(x)
    if before == after:
        return _channels_last(_activated(o, functional.avg_pool2d(x, kernel, stride, before, count_include_pad=False)))
    padding = before[1], after[1], before[0], after[0]
    sums, counts = (
        functional.avg_pool2d(functional.pad(part, padding), kernel, stride)
        for part in (x, x.new_ones(x[:1, :1].shape))
    )
    return _channels_last(_activated(o, sums / counts))


@real("RESIZE_NEAREST_NEIGHBOR")
def nearest(o: Options, x: Tensor, _: None) -> Tensor:
    for axis, indices in enumerate(o["indices"], 1):
        x = x.index_select(axis, torch.tensor(indices, device=x.device))
    return x


@real("RESIZE_BILINEAR")
def bilinear(o: Options, x: Tensor, _: None) -> Tensor:
    sampling = sampling_of(o)
    if any(sampling):
        aligned = sampling.align_corners
        return _channels_last(functional.interpolate(_channels_first(x), o["shape"][1:3], None, "bilinear", aligned))
    for axis in (1, 2):
        size, count = x.shape[axis], o["shape"][axis]
        positions = torch.arange(count, device=x.device) * (size / count)
        lower, part = positions.long(), positions.frac().reshape(-1, *[1] * (3 - axis))
        x = x.index_select(axis, lower) * (1 - part) + x.index_select(axis, (lower + 1).clamp(max=size - 1)) * part
    return x


def sampling_of(o: Options) -> Sampling:
    return Sampling(o.get("alignCorners", False), o.get("halfPixelCenters", False))


def nearest_options(o: Options, shape: Sequence[int]) -> Options:
    """With the input that each row and column repeats."""
    return o | {"indices": [nearest_indices(shape[i], o["shape"][i], sampling_of(o)).tolist() for i in (1, 2)]}


# Matrices


@real("FULLY_CONNECTED")
def fully_connected(o: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if o.get("weightsFormat"):
        raise Unsupported("with shuffled weights")
    return reshape(o, _activated(o, functional.linear(x.reshape(-1, weight.shape[1]), weight, bias)))


@real("BATCH_MATMUL")
def matmul(o: Options, a: Tensor, b: Tensor) -> Tensor:
    return (a.transpose(-1, -2) if o.get("adjX") else a) @ (b.transpose(-1, -2) if o.get("adjY") else b)


@real("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(o: Options, x: Tensor, *given: Any) -> Tensor:
    """Each call starts from a state of zeros."""
    weights, recurrent, biases = given[:4], given[4:8], given[11:15]
    extras = [part is not None for part in (*given[8:11], *given[15:17], *given[19:])]
    if any(extras) or weights[0] is None or o["fusedActivationFunction"] != TANH:
        raise Unsupported("with peepholes, a projection, layer norms, coupled gates, or no tanh")
    time = 0 if o["timeMajor"] else 1
    hidden = cell = x.new_zeros(x.shape[1 - time], weights[0].shape[0])
    inputs, outputs = [functional.linear(x, w, bias).unbind(time) for w, bias in zip(weights, biases, strict=True)], []
    for step in zip(*inputs, strict=True):
        i, f, g, out = (part + functional.linear(hidden, w) for part, w in zip(step, recurrent, strict=True))
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        cell = cell.clamp(-o["cellClip"], o["cellClip"]) if o["cellClip"] > 0 else cell
        hidden = out.sigmoid() * cell.tanh()
        outputs.append(hidden)
        if x.is_meta:  # one step shows every shape
            return torch.stack(outputs * x.shape[time], time)
    return torch.stack(outputs, time)


# Elementwise


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "DIV": torch.div,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "ABS": torch.abs,
    "NEG": torch.neg,
    "EXP": torch.exp,
    "LOG": torch.log,
    "SQRT": torch.sqrt,
    "RSQRT": torch.rsqrt,
    "SQUARE": torch.square,
    "SIN": torch.sin,
    "COS": torch.cos,
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "RELU": torch.relu,
    "RELU6": functional.relu6,
    "RELU_N1_TO_1": functional.hardtanh,
    "HARD_SWISH": functional.hardswish,
    "ELU": functional.elu,
}


@real(*_PLAIN)
def plain(o: Options, *operands: Tensor) -> Tensor:
    return _activated(o, _PLAIN[o["kind"]](*operands))


@real("QUANTIZE", "DEQUANTIZE")
def identity(o: Options, x: Tensor) -> Tensor:
    return x


@real("SQUARED_DIFFERENCE")
def squared_difference(o: Options, a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square()


@real("RELU_0_TO_1")
def unit_clamp(o: Options, x: Tensor) -> Tensor:
    return x.clamp(0, 1)


@real("LEAKY_RELU")
def leaky_relu(o: Options, x: Tensor) -> Tensor:
    return functional.leaky_relu(x, o["alpha"])


@real("PRELU")
def prelu(o: Options, x: Tensor, alpha: Tensor) -> Tensor:
    return x.relu() + alpha * x.clamp(max=0)


@real("GELU")
def gelu(o: Options, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh" if o.get("approximate") else "none")


# Whole axes


@real("SOFTMAX")
def softmax(o: Options, x: Tensor) -> Tensor:
    return (x if o["beta"] == 1 else x * o["beta"]).softmax(-1)


@real("LOG_SOFTMAX")
def log_softmax(o: Options, x: Tensor) -> Tensor:
    return x.log_softmax(-1)


@real("L2_NORMALIZATION")
def l2_normalise(o: Options, x: Tensor) -> Tensor:
    return _activated(o, functional.normalize(x, dim=-1, eps=1e-6))


_REDUCERS: dict[str, Any] = {"MEAN": torch.mean, "SUM": torch.sum, "REDUCE_MAX": torch.amax, "REDUCE_MIN": torch.amin}


def distinct_axes(axes: int | list[int], rank: int) -> list[int]:
    return sorted({range(rank)[axis] for axis in ([axes] if isinstance(axes, int) else axes)})


@real(*_REDUCERS)
def reduce(o: Options, x: Tensor, axes: int | list[int]) -> Tensor:
    return _REDUCERS[o["kind"]](x, distinct_axes(axes, x.dim()), o.get("keepDims", False))


@real("ARG_MAX", "ARG_MIN")
def arg_extreme(o: Options, x: Tensor, axis: int | list[int]) -> Tensor:
    (only,) = distinct_axes(axis, x.dim())
    found = x.argmax(only) if o["kind"] == "ARG_MAX" else x.argmin(only)
    return found.int() if o["dtype"] == "int32" else found


# Movement


@real("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def reshape(o: Options, x: Tensor, _: Any = None) -> Tensor:
    return x.reshape(-1, *o["shape"][1:]) if o["shape"] else x.reshape(())


@real("TRANSPOSE")
def transpose(o: Options, x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order)


@real("CONCATENATION")
def concatenate(o: Options, *parts: Tensor) -> Tensor:
    return _activated(o, torch.cat(parts, o.get("axis", 0)))


@real("PACK")
def pack(o: Options, *parts: Tensor) -> Tensor:
    return torch.stack(parts, o["axis"])


@real("UNPACK")
def unpack(o: Options, x: Tensor) -> Sequence[Tensor]:
    return [x.select(o["axis"], index) for index in range(o["outputs"])]


@real("SPLIT")
def split(o: Options, axis: int | list[int], x: Tensor) -> Sequence[Tensor]:
    return x.chunk(o["outputs"], *distinct_axes(axis, x.dim()))


@real("SPLIT_V")
def split_sizes(o: Options, x: Tensor, sizes: list[int], axis: int | list[int]) -> Sequence[Tensor]:
    (only,) = distinct_axes(axis, x.dim())
    return x.split([x.shape[only] - sum(sizes) - 1 if size == -1 else size for size in sizes], only)


@real("PAD", "PADV2")
def pad(o: Options, x: Tensor, paddings: list[list[int]], _: Tensor | None = None) -> Tensor:
    return functional.pad(x, [count for pair in reversed(paddings) for count in pair], value=o.get("fill", 0.0))


@real("MIRROR_PAD")
def mirror_pad(o: Options, x: Tensor, paddings: list[list[int]]) -> Tensor:
    skip = 1 - o.get("mode", 0)  # REFLECT leaves the edge out, and SYMMETRIC repeats it
    for axis, (before, after) in enumerate(paddings):
        if before or after:
            first = x.narrow(axis, skip, before).flip(axis)
            x = torch.cat([first, x, x.narrow(axis, x.shape[axis] - skip - after, after).flip(axis)], axis)
    return x


@real("SLICE")
def slice_(o: Options, x: Tensor, begin: list[int], sizes: list[int]) -> Tensor:
    for axis, (start, size) in enumerate(zip(begin, sizes, strict=True)):
        if (start, size) != (0, o["input_shape"][axis]):
            x = x.narrow(axis, start, x.shape[axis] - start if size == -1 else size)
    return x


@real("STRIDED_SLICE")
def strided_slice(o: Options, x: Tensor, begin: list[int], end: list[int], steps: list[int]) -> Tensor:
    if o.get("ellipsisMask") or o.get("newAxisMask") or o.get("offset"):
        raise Unsupported("with an ellipsis, a new axis or an offset")
    for axis in reversed(range(len(begin))):
        start = None if o.get("beginMask", 0) >> axis & 1 else begin[axis]
        stop = None if o.get("endMask", 0) >> axis & 1 else end[axis]
        first, last, step = slice(start, stop, steps[axis]).indices(o["input_shape"][axis])
        if o.get("shrinkAxisMask", 0) >> axis & 1:
            x = x.select(axis, first)
        elif step < 0:
            x = x.index_select(axis, torch.arange(first, last, step, device=x.device))
        elif (first, last, step) != (0, o["input_shape"][axis], 1):
            x = x[(slice(None),) * axis + (slice(first, last, step),)]
    return x


@real("REVERSE_V2")
def reverse(o: Options, x: Tensor, axes: list[int]) -> Tensor:
    return x.flip(distinct_axes(axes, x.dim()))


@real("TILE")
def tile(o: Options, x: Tensor, counts: list[int]) -> Tensor:
    return x.repeat(counts)


@real("GATHER")
def gather(o: Options, x: Tensor, indices: Any) -> Tensor:
    if o.get("batchDims"):
        raise Unsupported("with batch axes")
    axis, indices = range(x.dim())[o.get("axis", 0)], torch.as_tensor(indices, device=x.device)
    return x.index_select(axis, indices.flatten()).reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


@real("DEPTH_TO_SPACE")
def depth_to_space(o: Options, x: Tensor) -> Tensor:
    block, (_, height, width, _) = o["blockSize"], x.shape
    return reshape(o, x.reshape(-1, height, width, block, o["shape"][3] * block).transpose(2, 3))


@real("SPACE_TO_DEPTH")
def space_to_depth(o: Options, x: Tensor) -> Tensor:
    block, (_, height, width, _) = o["blockSize"], o["shape"]
    return reshape(o, x.reshape(-1, height, block, width, x.shape[3] * block).transpose(2, 3))


@real("SPACE_TO_BATCH_ND")
def space_to_batch(o: Options, x: Tensor, blocks: list[int], paddings: list[list[int]]) -> Tensor:
    """This and its inverse surround a convolution that TensorFlow dilated."""
    x = pad(o, x, [[0, 0], *paddings, [0, 0]])
    for axis in reversed(range(1, len(blocks) + 1)):
        x = x.unflatten(axis, (-1, blocks[axis - 1])).movedim(axis + 1, 0).flatten(0, 1)
    return x


@real("BATCH_TO_SPACE_ND")
def batch_to_space(o: Options, x: Tensor, blocks: list[int], crops: list[list[int]]) -> Tensor:
    for axis, (block, (before, after)) in enumerate(zip(blocks, crops, strict=True), 1):
        x = x.unflatten(0, (block, -1)).movedim(0, axis + 1).flatten(axis, axis + 1)
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
