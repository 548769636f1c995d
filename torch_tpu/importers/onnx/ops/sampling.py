"""Ops that read or write an image at computed places, and the choice among a detector's boxes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.ops.movement import as_scalar, pad_axes
from torch_tpu.importers.onnx.registry import only, op

Sizes = list[int] | None
_MODES = {"linear": "bilinear", "bilinear": "bilinear", "nearest": "nearest", "cubic": "bicubic", "bicubic": "bicubic"}


@op("GridSample", limit=only(mode=tuple(_MODES), padding_mode=("zeros", "border", "reflection")))
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    real = x if x.is_floating_point() else x.float()
    return F.grid_sample(real, grid.to(real.dtype), _MODES[mode], padding_mode, bool(align_corners)).to(x.dtype)


@op("AffineGrid", lists=("size",))
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int = 0) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))


def _at_pixels(x: Tensor, rows: Tensor, columns: Tensor, padding_mode: str) -> Tensor:
    """Bilinear samples, at places given in pixels. Only doubles keep a place whole on its way through [−1, 1]."""
    rows, columns = rows.double(), columns.double()
    grid = torch.stack(torch.broadcast_tensors((2 * columns + 1) / x.shape[3], (2 * rows + 1) / x.shape[2]), -1) - 1
    return F.grid_sample(x.double(), grid, "bilinear", padding_mode, align_corners=False).to(x.dtype)


@op("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    offset_group: int = 1,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """Samples every tap of every window, and weighs them by a 1×1 convolution."""
    batch, _, height, width = offset.shape
    dilations, pads, strides = dilations or [1, 1], pads or [0] * 4, strides or [1, 1]
    shifts = offset.reshape(batch * offset_group, *weight.shape[2:], 2, height, width)
    rows, columns = (
        (torch.arange(weight.shape[2 + i])[:, None] * dilations[i] + torch.arange(size) * strides[i] - pads[i]).to(x)
        for i, size in enumerate((height, width))
    )
    rows, columns = shifts[:, :, :, 0] + rows[:, None, :, None], shifts[:, :, :, 1] + columns[:, None]
    parts = x.reshape(batch * offset_group, -1, *x.shape[2:])
    taps = _at_pixels(parts, rows.flatten(1, 3), columns.flatten(1, 3), "zeros")
    taps = taps if mask is None else taps * mask.reshape(batch * offset_group, 1, -1, width)
    return F.conv2d(taps.reshape(batch, -1, height, width), weight.flatten(1)[:, :, None, None], bias, groups=group)


# The standard's "max" takes the largest of the four weighted neighbours, which is no framework's op.
@op("RoiAlign", lists=("boxes", "images"), limit=only(mode=("avg",)))
def roi_align(
    x: Tensor,
    boxes: list[list[float]],
    images: list[int],
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    is_centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16

    def places(first: float, last: float, bins: int) -> Tensor:
        extent = (last - first) * spatial_scale if is_centred else max((last - first) * spatial_scale, 1.0)
        count = bins * max(sampling_ratio or math.ceil(extent / bins), 1)
        return first * spatial_scale - 0.5 * is_centred + (torch.arange(count).to(x) + 0.5) * (extent / count)

    pooled = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        rows, columns = places(top, bottom, output_height)[None, :, None], places(left, right, output_width)
        inside = (rows >= -1) & (rows <= x.shape[2]) & (columns >= -1) & (columns <= x.shape[3])
        samples = _at_pixels(x[image, None], rows, columns, "border") * inside
        pooled.append(F.adaptive_avg_pool2d(samples, (output_height, output_width)))
    return torch.cat(pooled)


@op("NonMaxSuppression", lists=("most", "overlap", "least"))
@torch.compiler.disable
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: Any = 0, overlap: Any = 0, least: Any = None, *, center_point_box: int = 0
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    areas, kept = (high - low).prod(-1), list[list[int]]()
    for image in range(scores.shape[0]):
        for kind, row in enumerate(scores[image]):
            left, limit = row.argsort(descending=True, stable=True), len(kept) + (as_scalar(most) or 0)
            left = left if least is None else left[row[left] > as_scalar(least)]
            while len(left) and len(kept) < limit:
                best, left = int(left[0]), left[1:]
                kept.append([image, kind, best])
                sides = high[image, left].minimum(high[image, best]) - low[image, left].maximum(low[image, best])
                shared = sides.clamp(min=0).prod(-1)
                left = left[~(shared / (areas[image, left] + areas[image, best] - shared) > (as_scalar(overlap) or 0))]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


@op("Col2Im", lists=("image", "block"))
def columns_to_image(
    x: Tensor, image: list[int], block: list[int], *, dilations: Sizes = None, pads: Sizes = None, strides: Sizes = None
) -> Tensor:
    rank = len(image)
    dilations, pads, strides = dilations or [1] * rank, pads or [0] * (2 * rank), strides or [1] * rank
    padded = [image[i] + pads[i] + pads[rank + i] for i in range(rank)]
    places = torch.arange(math.prod(padded), device=x.device).reshape(padded)
    for i in range(rank):
        places = places.unfold(i, (block[i] - 1) * dilations[i] + 1, strides[i])[..., :: dilations[i]]
    places, columns = (
        places.reshape(-1, math.prod(block)).T.flatten(),
        x.unflatten(1, (-1, math.prod(block))).flatten(2),
    )
    sums = x.new_zeros(*columns.shape[:2], math.prod(padded)).index_add(2, places, columns)
    return pad_axes(sums.unflatten(2, padded), [-n for n in pads[:rank]], [-n for n in pads[rank:]])


@op("MaxUnpool", lists=("shape",))
def max_unpool(
    x: Tensor,
    places: Tensor,
    shape: Sizes = None,
    *,
    kernel_shape: list[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """`places` count through the whole of a result of `shape`, as MaxPool gives them."""
    rank = len(kernel_shape)
    pads, strides = pads or [0] * (2 * rank), strides or [1] * rank
    sizes = [(x.shape[2 + i] - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[rank + i] for i in range(rank)]
    shape = shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, places.flatten(), x.flatten()).reshape(shape)
