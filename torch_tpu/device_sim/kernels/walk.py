"""Cuts strided operands into blocks of rows and columns, and walks the blocks a vector at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.values import LANES, Type, Value
from torch_tpu.device_sim.kernels import storage
from torch_tpu.device_sim.kernels.epilogue import Ending, Finisher, Form
from torch_tpu.device_sim.kernels.launch import Call, Strided, axes_record, merged_axes
from torch_tpu.ir.tensors import DType

BLOCK_ELEMENTS = 4096
NO_ENDING = Ending(0, 0, 0, 0, 0, 0, 0)


class Grid(NamedTuple):
    blocks: Word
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
) -> list[int]:
    """What `Walk` reads, which ends a record. The last `fixed` axes stay the columns and rows; the others merge."""
    free, strides = len(shape) - fixed, [operand.strides for operand in operands]
    axes = merged_axes(shape[:free], [steps[:free] for steps in strides])
    axes += ([shape[axis], *(steps[axis] for steps in strides)] for axis in range(free, len(shape)))
    *outer, rows, columns = [[1] + [0] * len(operands)] * (2 - len(axes)) + axes
    if not fixed and columns[0] < min(rows[0], LANES // 2):
        rows, columns = columns, rows
    widest = max(elements // min(rows[0], LANES) // LANES, 1) * LANES
    block_columns = columns[0] if whole_rows else min(columns[0], widest if fixed else max(widest, elements // 4))
    block_rows = block_rows_for(block_columns, elements)
    blocks = math.prod(axis[0] for axis in outer) * -(-rows[0] // block_rows) * -(-columns[0] // block_columns)
    record = list(Grid(blocks, rows[0], columns[0], block_rows, block_columns))
    for index, operand in enumerate(operands, 1):
        record += Plane(operand.region, operand.offset, rows[index], columns[index])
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
        self.planes = [call.take(Plane) for _ in strides]
        for index, stride in enumerate(strides):
            if stride is not None:
                self.planes[index] = self.planes[index]._replace(column_stride=k.constant(stride))

    def blocks(self) -> Iterator[Block]:
        """This part's blocks."""
        grid, call = self.grid, self._call
        across = (grid.columns + grid.block_columns - 1) // grid.block_columns
        down = (grid.rows + grid.block_rows - 1) // grid.block_rows
        origins = [call.resolve(plane.region, plane.offset) for plane in self.planes]
        for index in self.k.range(*call.share(grid.blocks)):
            row, column = index // across % down * grid.block_rows, index % across * grid.block_columns
            last_row, last_column = (
                (row + grid.block_rows).min(grid.rows),
                (column + grid.block_columns).min(grid.columns),
            )
            yield Block(call.offsets(index // across // down, origins), row, last_row, column, last_column)

    def rows(self, block: Block) -> Iterator[Value]:
        return self.k.range(block.first_row, block.last_row)

    def along(self, block: Block, row: Value) -> Iterator[Spot]:
        for column in self.k.range(block.first_column, block.last_column, LANES):
            yield Spot(self, block, row, column, (block.last_column - column).min(LANES))

    def spots(self, block: Block) -> Iterator[Spot]:
        for row in self.rows(block):
            yield from self.along(block, row)

    def finish(
        self, block: Block, form: Form, per_channel: bool, ending: Ending, terms: Callable[[Spot], Sequence[Value]]
    ) -> None:
        """Stores the epilogue of each spot's terms, in the order that loads each epilogue section once."""
        first = self._call.resolve(ending.region, ending.offset)
        if not per_channel:
            finisher = Finisher(self.k, form, ending, first)
            for spot in self.spots(block):
                spot.store(finisher(*terms(spot)))
            return
        for top in self.along(block, block.first_row):
            finisher = Finisher(self.k, form, ending, first + top.column // LANES * ending.step)
            for row in self.rows(block):
                spot = top._replace(row=row)
                spot.store(finisher(*terms(spot)))
