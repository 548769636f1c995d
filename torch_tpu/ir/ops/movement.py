"""Ops that change no value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.ops.base import Op, Rules, same_storage
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class Movement(Op):
    """Changes no value, so DMA does it, or an alias."""

    copies = True

    def rules(self) -> Rules:
        yield same_storage(*self.inputs, self.output)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Movement, kind="reshape"):
    """The same elements in the same order. A tile follows only the leading axes that keep their size."""

    @property
    def whole_axes(self) -> tuple[int, ...]:
        pairs = list(zip(self.inputs[0].shape, self.output.shape, strict=False))
        kept = next((axis for axis, (a, b) in enumerate(pairs) if a != b), len(pairs))
        return tuple(range(kept, len(self.output.shape)))

    def reach(self, index: int) -> tuple[Reach, ...]:
        kept = len(self.output.shape) - len(self.whole_axes)
        return tuple(Reach(axis) if axis < kept else WHOLE for axis in range(len(self.inputs[0].shape)))

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].size == self.output.size, "the size is kept"


@dataclass(frozen=True, eq=False, kw_only=True)
class Strided(Movement, kind="strided"):
    """Permutes, slices and repeats: output axis j walks input axis order[j] from starts[j] by steps[j] ≥ 0."""

    order: tuple[int, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def reach(self, index: int) -> tuple[Reach, ...]:
        axes = map(self.order.index, range(len(self.order)))
        return tuple(Reach(axis, self.steps[axis], self.starts[axis]) for axis in axes)

    def rules(self) -> Rules:
        yield from super().rules()
        x, out = self.inputs[0].shape, self.output.shape
        yield sorted(self.order) == list(range(len(x))), "order is a permutation"
        yield len(self.starts) == len(self.steps) == len(out) == len(x), "each axis has a start and a step"
        for axis, start, step, size in zip(self.order, self.starts, self.steps, out, strict=True):
            yield 0 <= step < 2**31 and 0 <= start <= start + step * (size - 1) < x[axis], "it stays inside the input"

    def channel_start(self, index: int) -> int | None:
        stays = (self.order[-1], self.starts[-1], self.steps[-1]) == (len(self.order) - 1, 0, 1)
        return super().channel_start(index) if stays else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Movement, kind="concat"):
    """Joins its inputs along `axis`. Constant padding is a concat with constants."""

    axis: int
    arity = (1, 65536)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each input starts on the axis, and then where the last one ends."""
        return (0, *np.cumsum([x.shape[self.axis] for x in self.inputs]).tolist())

    def reach(self, index: int) -> tuple[Reach, ...]:
        return tuple(Reach(i, start=-self.offsets[index] * (i == self.axis)) for i in range(len(self.output.shape)))

    def rules(self) -> Rules:
        yield from super().rules()
        out, axis = self.output.shape, self.axis
        yield 0 <= axis < len(out) and all(len(x.shape) == len(out) for x in self.inputs), "ranks agree"
        others = {(x.shape[:axis], x.shape[axis + 1 :]) for x in (*self.inputs, self.output)}
        yield len(others) == 1 and self.offsets[-1] == out[axis], "the parts fill the output"

    def channel_start(self, index: int) -> int | None:
        return self.offsets[index] if self.axis == len(self.output.shape) - 1 else 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Movement, kind="gather"):
    """Rows of a [rows, width] table, picked by I32 indices of any shape. An index out of range is an error."""

    arity = (2, 2)

    def reach(self, index: int) -> tuple[Reach, ...]:
        last = len(self.output.shape) - 1
        return tuple(map(Reach, range(last))) if index else (WHOLE, Reach(last))

    def rules(self) -> Rules:
        table, indices = self.inputs
        yield same_storage(table, self.output)
        yield len(table.shape) == 2 and indices.dtype is DType.I32, "the table is a matrix, and indices are I32"
        yield self.output.shape == (*indices.shape, table.shape[1]), "there is a row for each index"

    def index_error(self) -> TpuError:
        return TpuError(f"{self.name}: an index is outside the table's {self.inputs[0].shape[0]} rows. Check the ids.")

    def channel_start(self, index: int) -> int | None:
        return None
