"""The tilings that are worth costing for a group."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_tpu.ir.ops import Resample, Windowed
from torch_tpu.ir.packing import PANEL
from torch_tpu.ir.tensors import Shape
from torch_tpu.lowering.planning.tasks import Work
from torch_tpu.lowering.planning.tiles import Tiling

GROWTH = 1.2  # from one count of slices to the next
FINEST = 24  # slices of a group's largest op, for each time that it would fill local memory
LEAST_SLICE = 2**14  # bytes: an op that fits is cut no finer than this, just to overlap its transfers
WIDE_BLOCK = 64  # channels: the host's kernels are at their best on multiples of this


class Family(NamedTuple):
    """A set of tilings: rows and channels are each cut into at most `most` slices.

    `halos` adds those that keep overlapping rows, and `strips` those that also cut the axis after the rows.
    """

    shape: Shape
    smallest: Shape
    lanes: int
    most: int
    halos: bool = False
    strips: bool = False

    @staticmethod
    def of(works: Sequence[Work], lanes: int, capacity: int, most: int = 0) -> "Family":
        """For every group that ends with `works[-1]` and starts at one of `works`."""
        last, nbytes = works[-1], max(work.nbytes for work in works)
        wanted = max(FINEST * nbytes // capacity, min(nbytes // LEAST_SLICE, 16), 1)
        halos = any(_overlaps(work) for work in works) and wanted > 1
        strips = halos and any(_row_bytes(work) * 16 > capacity for work in works)
        shape, smallest = last.output.shape, tuple(last.smallest_tile())
        return Family(shape, smallest, lanes, most or 1 << (wanted - 1).bit_length(), halos, strips)

    def tilings(self) -> list[Tiling]:
        last = len(self.shape) - 1
        found, channel_tiles = [], self._channel_tiles()
        for rows, axis in self._row_tiles():
            others = tuple(other for other in range(last) if other != axis)
            sliding = (*others, axis) if axis is not None else others
            for channels in channel_tiles:
                tile = (*rows, channels)
                found.append(Tiling(tile, (last, *sliding)))
                if axis is not None and self.halos:
                    found.append(Tiling(tile, (last, *sliding), True))
                if axis is not None and channels < self.shape[-1]:
                    found.append(Tiling(tile, (*sliding, last)))
        return found

    def _row_tiles(self) -> Iterator[tuple[Shape, int | None]]:
        """Tiles of all axes but the channels, each with the axis to slide along. Axes before that one go one by one."""
        shape = self.shape[:-1]
        yield shape, None
        for axis, size in enumerate(shape):
            most = self.most // math.prod(shape[:axis])
            for rows in _sizes(size, most, 1, GROWTH):
                yield (*(1,) * axis, rows, *shape[axis + 1 :]), axis
            if self.strips and axis + 1 < len(shape):
                for width in _sizes(shape[axis + 1], most, 1, GROWTH**2):
                    for rows in _sizes(size, most * width // shape[axis + 1], 1, GROWTH**2):
                        yield (*(1,) * axis, rows, width, *shape[axis + 2 :]), axis

    def _channel_tiles(self) -> list[int]:
        size, block = self.shape[-1], self.smallest[-1]
        units = {math.lcm(block, unit) for unit in (PANEL, self.lanes, WIDE_BLOCK)}
        sizes = {tile for unit in units for tile in _sizes(size, self.most, unit, GROWTH**2)}
        if self.most >= size // block:
            sizes.update(tile for tile in (block, 2 * block, 4 * block, 8 * block) if tile < size)
        return [size, *sorted(sizes, reverse=True)]


def _sizes(size: int, most: int, unit: int, growth: float) -> list[int]:
    """Tile sizes below `size` that are multiples of `unit`, and cut it evenly into at most `most` slices."""
    units, sizes, count = -(-size // unit), [], 1
    while count < min(most, units):
        count = min(max(count + 1, int(count * growth)), most, units)
        sizes.append(-(-units // count) * unit)
    return list(dict.fromkeys(sizes))


def _overlaps(work: Work) -> bool:
    return isinstance(work.op, Resample) or (isinstance(work.op, Windowed) and max(work.op.kernel, default=1) > 1)


def _row_bytes(work: Work) -> int:
    """The bytes of one position on the first of two or more spatial axes."""
    op = work.op
    if not isinstance(op, Windowed) or len(op.kernel) < 2:
        return 0
    return max(math.prod(x.shape[-len(op.kernel) :]) * x.dtype.itemsize for x in (op.inputs[0], op.output))
