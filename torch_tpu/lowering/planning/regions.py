"""Buffers, which have no address yet, and strided regions of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch_tpu.ir.ops import Strided
from torch_tpu.ir.target import MAX_MEMORIES, Target
from torch_tpu.ir.tensors import MAX_RANK, Shape, Tensor

ANYWHERE = MAX_MEMORIES


@dataclass(eq=False, slots=True)
class Buffer:
    """Bytes that are allocated as one. `deepest` is the innermost memory that may hold them."""

    name: str
    nbytes: int
    deepest: int = ANYWHERE


class Region(NamedTuple):
    """A `View` whose offset counts from the start of a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int
    step: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        return self.itemsize + sum(stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def fills_buffer(self) -> bool:
        return self.nbytes == self.buffer.nbytes and self.is_dense

    def suits_compute(self, x: Tensor) -> bool:
        """Whether compute could use x, if this is its home, where it lies, were it in local memory."""
        return self.shape == x.shape and not self.step and (x.shape[-1] == 1 or self.strides[-1] == self.itemsize)

    def is_same(self, other: "Region") -> bool:
        """For regions of one shape: whether each element lies at the same place in both."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return self[:2] == other[:2] and self.step == other.step and all(n == 1 or a == b for n, a, b in axes)

    def may_overlap(self, other: "Region") -> bool:
        """For regions of one buffer. They are surely apart if their addresses are, modulo any one period."""
        if self.step != other.step:
            return True
        for period in (self.buffer.nbytes, *filter(None, self.strides)):
            gap = (other.offset - self.offset) % period
            if self._extent_within(period) <= gap <= period - other._extent_within(period):
                return False
        return True

    def _extent_within(self, period: int) -> int:
        return self.itemsize + sum(
            stride % period * (n - 1) for n, stride in zip(self.shape, self.strides, strict=True)
        )

    def part(self, origin: Shape, shape: Shape) -> "Region":
        offset = self.offset + sum(map(int.__mul__, origin, self.strides))
        return Region(self.buffer, offset, shape, self.strides, self.itemsize, self.step)

    def strided(self, op: Strided) -> "Region":
        """The op's output, if this is its input."""
        strides = [self.strides[axis] for axis in op.order]
        offset = self.offset + sum(map(int.__mul__, op.starts, strides))
        steps = [step if size > 1 else 1 for step, size in zip(op.steps, op.output.shape, strict=True)]
        return self._replace(offset=offset, shape=op.output.shape, strides=tuple(map(int.__mul__, steps, strides)))

    def led_by(self, axis: int) -> "Region":
        """The same elements, with `axis` first."""
        axes = sorted(range(len(self.shape)), key=lambda other: other != axis)
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def unpermuted(self, order: tuple[int, ...]) -> "Region":
        """The input of a permutation, if this is its output."""
        axes = [order.index(axis) for axis in range(len(order))]
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def reshaped(self, shape: Shape) -> "Region | None":
        """The same elements in another shape, if strides can express that."""
        runs: list[list[int]] = []  # of elements a fixed stride apart, innermost first
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= size
            elif size > 1:
                runs.append([size, stride])
        strides, left, stride = [], 1, self.itemsize
        for size in shape[::-1]:
            if left == 1 and size > 1:
                left, stride = runs.pop(0)
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._replace(shape=shape, strides=tuple(strides[::-1]))

    def unfolded(self, shape: Shape) -> "Region | None":
        """As `reshaped`, but with several axes in place of the last, as the input of a pixel shuffle needs."""
        tails = (self.shape[axis:] for axis in reversed(range(len(self.shape))))
        tail = next((tail for tail in tails if math.prod(tail) == shape[-1]), None)
        return self.reshaped((*shape[:-1], *tail)) if tail and len(shape) + len(tail) <= MAX_RANK + 1 else None

    def stores(self, tile: "Region", origin: Shape) -> Iterator[tuple["Region", "Region"]]:
        """The copies that put a tile in its place. Only a narrow tile of an `unfolded` home needs several."""
        last = len(origin) - 1
        tail, low, high = self.shape[last:], origin[last], origin[last] + tile.shape[last]
        units = dense_strides(tail, 1)
        while low < high:
            index = tuple(low // unit % size for unit, size in zip(units, tail, strict=True))
            axis = next(axis for axis, unit in enumerate(units) if low % unit == 0 and low + unit <= high)
            count = min((high - low) // units[axis], tail[axis] - index[axis])
            shape, stride = (*tile.shape[:last], *(1,) * axis, count, *tail[axis + 1 :]), tile.strides[last]
            strides = (*tile.strides[:last], *(unit * stride for unit in units))
            source = Region(tile.buffer, tile.offset + (low - origin[last]) * stride, shape, strides, tile.itemsize)
            yield source, self.part((*origin[:last], *index), shape)
            low += count * units[axis]


def dense_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    strides = [itemsize]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])


def dense(buffer: Buffer, shape: Shape, itemsize: int, offset: int = 0) -> Region:
    return Region(buffer, offset, shape, dense_strides(shape, itemsize), itemsize)


def own_buffer(tensor: Tensor, deepest: int = ANYWHERE) -> Region:
    return dense(Buffer(tensor.name, tensor.nbytes, deepest), tensor.shape, tensor.dtype.itemsize)


class Room(NamedTuple):
    """What a target offers a group. Every tile passes through each inner memory, so the smallest sets `capacity`."""

    local: int
    capacity: int
    alignment: int

    @staticmethod
    def of(target: Target) -> "Room":
        return Room.sized(len(target.memories) - 1, min(memory.size for memory in target.memories[1:]))

    @staticmethod
    def sized(local: int, size: int) -> "Room":
        alignment = 64 if size >= 2**16 else 16  # whole cache lines of the host, unless bytes are scarce
        return Room(local, size // alignment * alignment, alignment)

    def aligned(self, nbytes: int) -> int:
        return -(-nbytes // self.alignment) * self.alignment
