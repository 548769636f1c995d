"""Cuts strided operands into blocks of rows and columns, and walks the blocks a vector at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.values import LANES, Type, Value
from torch_tpu.device_sim.kernels import storage
from torch_tpu.device_sim.kernels.epilogue import BATCH, Ending, Finisher, Form
from torch_tpu.device_sim.kernels.launch import Call, Strided, axes_record, even_step, merged_axes
from torch_tpu.ir.tensors import DType

BLOCK_ELEMENTS = 4096
_LONG_ROW = 8  # grains for each line
NO_ENDING = Ending(0, 0, 0, 0, 0, 0, 0)


class Grid(NamedTuple):
    """`lines` counts the rows of all planes. Threads share the lines, or else the columns in whole `grain`s."""

    lines: Word
    grain: Word
    rows: Word
    columns: Word
    block_rows: Word
    block_columns: Word


class Plane(NamedTuple):
    region: Word
    offset: Word
    row_stride: Word
    column_stride: Word


def walk_record(
    shape: Sequence[int],
    operands: Sequence[Strided],
    *,
    fixed: int = 0,
    whole_rows: bool = False,
    elements: int = BLOCK_ELEMENTS,
    rows: int = LANES,
) -> list[int]:
    """What `Walk` reads, which ends a record. The last `fixed` axes stay the columns and rows; the others merge.

    A block has about `elements`, in at least `rows` rows if there are so many.
    """
    free, strides = len(shape) - fixed, [operand.strides for operand in operands]
    axes = merged_axes(shape[:free], [steps[:free] for steps in strides])
    axes += ([shape[axis], *(steps[axis] for steps in strides)] for axis in range(free, len(shape)))
    *outer, down, across = [[1] + [0] * len(operands)] * (2 - len(axes)) + axes
    if not fixed and across[0] < min(down[0], LANES // 2):
        down, across = across, down
    widest = max(elements // min(down[0], rows) // LANES, 1) * LANES
    widest -= widest % (BATCH * LANES) if widest > BATCH * LANES else 0
    block_columns = across[0] if whole_rows else min(across[0], widest if fixed else max(widest, elements // 4))
    lines, grain = math.prod(axis[0] for axis in outer) * down[0], across[0] if whole_rows else BATCH * LANES
    record = list(Grid(lines, grain, down[0], across[0], block_rows_for(block_columns, elements), block_columns))
    for index, operand in enumerate(operands, 1):
        record += Plane(operand.region, operand.offset, down[index], across[index])
    return record + axes_record(outer)


def column_strides(record: Sequence[int], operands: int) -> list[int]:
    """Each operand's, from a `walk_record`."""
    size = len(Plane._fields)
    return list(record[len(Grid._fields) + size - 1 :: size][:operands])


def block_rows_for(columns: int, elements: int = BLOCK_ELEMENTS) -> int:
    return max(elements // max(columns, LANES), 1)


class Block(NamedTuple):
    """`starts` holds each operand's address at row 0 and column 0 of the plane that the block lies in."""

    starts: list[Value]
    first_row: Value
    last_row: Value
    first_column: Value
    last_column: Value


class Spot(NamedTuple):
    """Up to a vector of columns in one row."""

    walk: "Walk"
    block: Block
    row: Value
    column: Value
    lanes: Value

    def address(self, operand: int) -> Value:
        plane = self.walk.planes[operand]
        return self.block.starts[operand] + self.column * plane.column_stride + self.row * plane.row_stride

    def raw(self, operand: int, element: Type, exact: bool = False) -> Value:
        stride = self.walk.planes[operand].column_stride
        return storage.load_strided(self.walk.k, self.address(operand), stride, self.lanes, element, exact)

    def load(self, operand: int, dtype: DType, element: Type, exact: bool = False) -> Value:
        return storage.decode(self.raw(operand, storage.stored_type(dtype), exact), dtype, element)

    def store(self, raw: Value) -> None:
        """Writes to the last operand."""
        storage.store_strided(self.walk.k, self.address(-1), raw, self.lanes, self.walk.planes[-1].column_stride)


class Walk:
    """`strides` has each operand's column stride if that is known beforehand, which makes tighter code, or None."""

    def __init__(self, k: Builder, call: Call, strides: Sequence[int | None]) -> None:
        self.k, self._call, self.grid = k, call, call.take(Grid)
        self._dense_output = strides[-1] is not None
        self.planes = [call.take(Plane) for _ in strides]
        for index, stride in enumerate(strides):
            if stride is not None:
                self.planes[index] = self.planes[index]._replace(column_stride=k.constant(stride))

    def blocks(self) -> Iterator[Block]:
        """This part's blocks."""
        k, grid, call = self.k, self.grid, self._call
        grains = (grid.columns + grid.grain - 1) // grid.grain
        by_columns = grains > (grid.lines < call.parts).select(grid.lines, _LONG_ROW * grid.lines)
        first, last = call.share(by_columns.select(grains, grid.lines))
        left, right = by_columns.select(first * grid.grain, 0), by_columns.select(last, grains) * grid.grain
        line, end = k.variable(by_columns.select(k.constant(0), first)), by_columns.select(grid.lines, last)
        origins, right = [call.resolve(plane.region, plane.offset) for plane in self.planes], right.min(grid.columns)
        with k.repeat(lambda: line < end):
            top, starts = line % grid.rows, call.offsets(line // grid.rows, origins)
            height = even_step((end - line).min(grid.rows - top), grid.block_rows)
            for column in k.range(left, right, grid.block_columns):
                yield Block(starts, top, top + height, column, (column + grid.block_columns).min(right))
            line.set(line + height)

    def given_block(self) -> Block:
        """The one that a `Follower` is called for. Its record has one plane."""
        return Block([self._call.resolve(plane.region, plane.offset) for plane in self.planes], *self.k.arguments[2:6])

    def rows(self, block: Block) -> Iterator[Value]:
        return self.k.range(block.first_row, block.last_row)

    def along(self, block: Block, row: Value) -> Iterator[Spot]:
        for column in self.k.range(block.first_column, block.last_column, LANES):
            yield Spot(self, block, row, column, (block.last_column - column).min(LANES))

    def spots(self, block: Block) -> Iterator[Spot]:
        for row in self.rows(block):
            yield from self.along(block, row)

    def finish(
        self,
        block: Block,
        form: Form,
        per_channel: bool,
        ending: Ending,
        terms: Callable[[Spot], Sequence[Value]],
        zero_points: Sequence[Value] = (),
        woven_terms: Callable[[Spot], Sequence[Value]] | None = None,
    ) -> None:
        """Stores the epilogue of each spot's terms less `zero_points`, loading each epilogue section once.

        `woven_terms` takes a batch's first spot, and gives one term for each vector of it, in `woven_order`.
        """
        first = self._call.resolve(ending.region, ending.offset)

        def finisher(sections: Sequence[Value]) -> Callable[[list[Spot]], Value]:
            weave = woven_terms if sections[1:] else None
            finish = Finisher(self.k, form, ending, sections, woven=bool(weave))
            if zero_points:
                finish.centre(zero_points)
            return lambda spots: finish(*(([x] for x in weave(spots[0])) if weave else map(terms, spots)))

        if not per_channel:
            single = finisher([first])
            batch = finisher([first] * self.k.isa.batch) if woven_terms else single
            self.map(block, lambda spots: batch(spots) if spots[1:] else single(spots))
            return
        for tops in self._batches(block, block.first_row):
            compute = finisher([first + top.column // LANES * ending.step for top in tops])
            for row in self.rows(block):
                self._store([top._replace(row=row) for top in tops], compute)

    def map(self, block: Block, compute: Callable[[list[Spot]], Value]) -> None:
        """Stores what `compute` gives for one spot, or for a batch of them, joined."""
        for row in self.rows(block):
            for spots in self._batches(block, row):
                self._store(spots, compute)

    def _batches(self, block: Block, row: Value) -> Iterator[list[Spot]]:
        """A batch of whole neighbours at a time if the output is known to be dense, and then single spots."""
        k, done, batch = self.k, self.k.variable(block.first_column), self.k.isa.batch
        if self._dense_output and batch > 1:
            for column in k.range(done.get(), block.last_column - batch * LANES + 1, batch * LANES):
                yield [Spot(self, block, row, column + index * LANES, k.constant(LANES)) for index in range(batch)]
                done.set(column + batch * LANES)
        for spot in self.along(block._replace(first_column=done.get()), row):
            yield [spot]

    def _store(self, spots: list[Spot], compute: Callable[[list[Spot]], Value]) -> None:
        self.k.store(spots[0].address(-1), compute(spots)) if spots[1:] else spots[0].store(compute(spots))
