"""A call of one of the C kernels, as data: the description of its layer, its pointers, and the loops around it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.device_sim.kernels.launch import merged_axes
from torch_tpu.ir.tensors import DType, Shape

Fields = Mapping[str, Any]  # of a C struct: numbers, names of constants, `Table`s, tuples and further `Fields`
Axis = list[int]  # a size, and then each pointer's stride; those left out are 0


class Table(NamedTuple):
    """A constant array that a description points to."""

    c_type: str
    values: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(array: np.ndarray) -> "Table":
        return Table(f"{array.dtype.name}_t", tuple(array.ravel().tolist()), array.itemsize)


class Pointer(NamedTuple):
    """`offset` bytes from `base`, and `step` more in each turn of a scan."""

    base: str | Table
    offset: int = 0
    step: int = 0

    def moved(self, nbytes: int) -> "Pointer":
        return self._replace(offset=self.offset + nbytes)


class Array(NamedTuple):
    """A strided tensor. An axis of size 1 has stride 0, which is all that broadcasting needs."""

    pointer: Pointer
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    zero_point: int = 0

    def operand(self, row: int = 0, lane: int | None = None) -> Fields:
        """As a `tpu_operand`. Its lanes are side by side unless `lane` says otherwise."""
        lane = self.dtype.itemsize if lane is None else lane
        return {"dtype": dtype_name(self.dtype), "row": row, "lane": lane, "zero_point": self.zero_point}


class Call(NamedTuple):
    """`tpu_<kernel>(&layer, *pointers)` from `header`. It writes through the first pointer, and reads the others.

    If it `fails`, it returns a status. `command` is a last argument, by which the port tells copies apart.
    """

    header: str
    kernel: str
    fields: Fields
    pointers: Sequence[Pointer]
    loops: Sequence[Axis] = ()
    fails: bool = False
    command: int | None = None


def dtype_name(dtype: DType) -> str:
    return f"TPU_{dtype.name}"


def float_bits(floats: object) -> np.ndarray:
    return np.ravel(np.asarray(floats, np.float32)).view(np.int32)


def walk(shape: Sequence[int], arrays: Sequence[Array], axes: Sequence[int]) -> list[Axis]:
    """The fewest axes that cover these of `shape`."""
    return merged_axes([shape[i] for i in axes], [[array.strides[i] for i in axes] for array in arrays])


def in_rows(arrays: Sequence[Array], keeps_channels: bool) -> tuple[Fields, list[Axis]]:
    """The `tpu_rows` of an output and its inputs, and the loops over the rest.

    With `keeps_channels`, the lanes are exactly the last axis.
    """
    shape = arrays[0].shape
    axes = walk(shape, arrays, range(len(shape) - keeps_channels))
    if keeps_channels:
        axes.append([shape[-1], *(array.strides[-1] for array in arrays)])
    return last_two(arrays, axes)


def last_two(arrays: Sequence[Array], axes: Sequence[Axis]) -> tuple[Fields, list[Axis]]:
    """The `tpu_rows` of the last two axes, and the others."""
    *loops, rows, lanes = [[1] + [0] * len(arrays)] * (2 - len(axes)) + list(axes)
    operands = zip(("out", "a", "b", "c"), arrays, rows[1:], lanes[1:], strict=False)
    return {"height": rows[0], "width": lanes[0], **{name: x.operand(*steps) for name, x, *steps in operands}}, loops
