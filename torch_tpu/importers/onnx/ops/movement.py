"""Ops that make tensors of a given shape, or rearrange one without computing on its values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.registry import only, op
from torch_tpu.ir.errors import TpuError


def as_list(value: Any) -> list[Any]:
    """Exporters sometimes give a scalar where the standard asks for a list of one."""
    return value if isinstance(value, list) else [value]


def as_scalar(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@op(":Copy")
def copy(x: Tensor) -> Tensor:
    return x.clone()


@op("Dropout", lists=("ratio", "training_mode"), max_outputs=2)
def dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, wanted: int) -> Any:
    if training_mode and ratio != 0:
        raise TpuError("Dropout in training mode is not supported. Export the model in eval mode.")
    return (x, torch.ones_like(x, dtype=torch.bool)) if wanted > 1 else (x,)


@op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@op("Size")
def size(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device=x.device)


@op("ConstantOfShape", lists=("shape",))
def constant_of_shape(
    shape: list[int], *, value: tuple[Any, torch.dtype] = (0.0, torch.float32), device: Any = None
) -> Tensor:
    return torch.full(as_list(shape), value[0], dtype=value[1], device=device)


@op("Range", numbers=("start", "limit", "delta"))
def arange(
    start: Any, limit: Any, delta: Any, *, stash_type: int = 1, dtype: torch.dtype | None, device: Any = None
) -> Tensor:
    bounds = [value.item() if isinstance(value, Tensor) else as_scalar(value) for value in (start, limit, delta)]
    if isinstance(start, Tensor):
        dtype = start.dtype
    if (bounds[1] - bounds[0]) * bounds[2] <= 0:
        return torch.zeros(0, dtype=dtype, device=device)
    return torch.arange(*bounds, dtype=dtype, device=device)


@op("Reshape", lists=("shape",))
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if not allowzero and n == 0 else n for axis, n in enumerate(as_list(shape))])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", lists=("axes",))
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(as_list(axes))


@op("Unsqueeze", lists=("axes",))
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.dim() + len(as_list(axes))
    for axis in sorted([axis + rank if axis < 0 else axis for axis in as_list(axes)]):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(range(x.dim()))[::-1] if perm is None else perm)


@op("Expand", lists=("shape",))
def expand(x: Tensor, shape: list[int]) -> Tensor:
    shape = [1] * (x.dim() - len(as_list(shape))) + as_list(shape)
    added = len(shape) - x.dim()
    return x.expand([-1 if axis >= added and count == 1 else count for axis, count in enumerate(shape)])


@op("Tile", lists=("repeats",))
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op("Split", lists=("split",), max_outputs=None)
def split(x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, declared: int) -> Any:
    if not split:
        step = (x.shape[axis] + declared - 1) // declared
        split = [step] * (declared - 1) + [x.shape[axis] - step * (declared - 1)]
    return x.split(split, axis)


@op("Slice", lists=("starts", "ends", "axes", "steps"))
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for index in range(len(starts)):
        start, end, axis, step = (
            starts[index],
            ends[index],
            axes[index] if axes else index,
            steps[index] if steps else 1,
        )
        if step < 0:  # counted from the other end, the same elements are a forward slice
            x, start, end, step = x.flip(axis), -1 - max(start, -x.shape[axis]), -1 - end, -step
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


def pad_axes(
    x: Tensor, begins: Sequence[int], ends: Sequence[int], mode: str = "constant", value: Any = None
) -> Tensor:
    """Pads the last `len(begins)` axes."""
    if not any(amount != 0 for amount in (*begins, *ends)):
        return x
    return F.pad(x, [amount for index in range(len(begins)) for amount in (begins[~index], ends[~index])], mode, value)


@op("Pad", lists=("pads", "value", "axes"), limit=only(mode=("constant", "reflect", "edge", "wrap")))
def pad(x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: str = "constant") -> Any:
    axes = list(range(x.dim())) if axes is None else axes
    begins, ends = [0] * x.dim(), [0] * x.dim()
    for index, axis in enumerate(axes):
        begins[axis], ends[axis] = pads[index], pads[len(axes) + index]
    crops = [min(amount, 0) for amount in begins], [min(amount, 0) for amount in ends]
    begins, ends = [max(amount, 0) for amount in begins], [max(amount, 0) for amount in ends]
    if mode == "constant":  # cropping comes last here, since it may reach into the other side's padding
        return pad_axes(pad_axes(x, begins, ends, mode, None if value == [] else as_scalar(value)), *crops)
    x = pad_axes(x, *crops)
    fits = all(max(begins[axis], ends[axis]) < x.shape[axis] for axis in range(x.dim()))
    if 3 <= x.dim() <= 5 and fits and begins[:2] == ends[:2] == [0, 0]:
        return pad_axes(x, begins[2:], ends[2:], {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])
    for axis, count in enumerate(x.shape):
        if begins[axis] or ends[axis]:
            x = x.index_select(axis, _padded_positions(count, begins[axis], ends[axis], mode).to(x.device))
    return x


def _padded_positions(count: int, begin: int, end: int, mode: str) -> Tensor:
    positions = torch.arange(-begin, count + end)
    if mode == "wrap":
        return positions % count
    if mode == "edge" or count == 1:
        return positions.clamp(0, count - 1)
    return count - 1 - (positions % (2 * count - 2) - (count - 1)).abs()


@op("DepthToSpace", limit=only(mode=("DCR", "CRD")))
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth", limit=only(mode=("DCR", "CRD")))
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@op("SplitToSequence", lists=("split",))
def split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None:
        return x.split(1, axis) if keepdims else x.unbind(axis)
    return x.split(split, axis)


@op("SequenceConstruct", "SequenceEmpty")
def sequence_construct(*parts: Tensor, to: int = 0) -> Any:
    return parts


@op("SequenceInsert", lists=("position",))
def sequence_insert(sequence: Sequence[Tensor], x: Tensor, position: Any = None) -> Any:
    index = len(sequence) if position is None else as_scalar(position)
    return *sequence[:index], x, *sequence[index:]


@op("SequenceErase", lists=("position",))
def sequence_erase(sequence: Sequence[Tensor], position: Any = -1) -> Any:
    return *sequence[: as_scalar(position)], *sequence[as_scalar(position) :][1:]


@op("SequenceLength")
def sequence_length(sequence: Sequence[Tensor], *, device: Any = None) -> Tensor:
    return torch.tensor(len(sequence), device=device)


@op("SequenceAt", lists=("position",))
def sequence_at(sequence: Sequence[Tensor], position: Any) -> Tensor:
    return sequence[as_scalar(position)]


@op("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)
