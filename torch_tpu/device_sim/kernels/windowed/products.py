"""The kernel of convolutions and matrix products: a register tile of pixels by panels, and the loops around it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Word
from torch_tpu.device_sim.codegen.primitives import biased, dot_pairs, dot_quads, spread_pair
from torch_tpu.device_sim.codegen.values import F32, I32, I64, LANES, Value, Variable, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import BATCH, Ending, Finisher, Form
from torch_tpu.device_sim.kernels.launch import (
    LOCAL,
    Call,
    Follower,
    Prefetcher,
    even_step,
)
from torch_tpu.device_sim.kernels.windowed import staging
from torch_tpu.device_sim.kernels.windowed.staging import STEP_BYTES, Weights, element_bytes
from torch_tpu.device_sim.kernels.windowed.windows import (
    COPY_BYTES,
    Piece,
    Windows,
)
from torch_tpu.ir.tensors import DType

THIN_ROWS = 2
EVEN_BLOCK_PIXELS = 48  # whole tiles, if they are finished in registers
_BLOCK_PIXELS = 60  # whose sums go through the epilogue together
_NARROW_ROWS = 8  # of such a tile with fewer panels: its results make whole batches, and a chunk has more pixels
_AHEAD_BYTES = 512


class Product(NamedTuple):
    """Kernels to call, each 0 if it is never needed, and then sizes in bytes and places in scratch."""

    stage_pixels: Word
    stage_weights: Word
    finish: Word
    finish_panels: Word
    channels: Word
    zero_point: Word
    group_stride: Word
    output_itemsize: Word
    weights: Word
    panel_stride: Word
    flush_bytes: Word
    staged_weights: Word
    staged_panel_bytes: Word
    columns: Word  # 0 unless each pixel's taps are first copied together, as suits few channels
    slab: Word


class Loop(NamedTuple):
    """What the product's machine code depends on.

    A `thin` product has so few pixels that staging its weights would not pay, and reads them in this storage.
    With a `form`, every panel is whole, and each tile's sums go through the epilogue while they are in registers.
    """

    mode: str
    flushes: bool  # 32-bit sums are added to 64-bit ones every `flush_bytes` of a pixel
    steps: int  # in one round of the inner loop
    far: bool = False  # the weights come from the second-level cache, and are prefetched
    thin: DType | None = None
    form: Form | None = None


def multiply(k: Builder, loop: Loop) -> None:
    _Multiplier(k, loop).emit()


class _Multiplier:
    def __init__(self, k: Builder, loop: Loop) -> None:
        mode, flushes = loop.mode, loop.flushes
        self.k, self.loop, self.mode, self.flushes, self.size = k, loop, mode, flushes, element_bytes(mode)
        self.call = call = Call(k)
        self.prefetcher = Prefetcher(k, call)
        self.follower_record, self.follower = call.address, call.take(Follower)
        self.product, self.weights_record = call.take(Product), call.address
        self.depth, self.ending_record = call.take(Weights).depth, call.address
        self.ending, self.windows = call.take(Ending), Windows(k, call)
        self.element = F32 if mode == "real" else I32
        self.accumulator = vector(I64 if mode == "wide" else self.element)
        self.sum_bytes = 8 * LANES if flushes else bits_of(self.accumulator) // 8
        self.rows, self.panels = (k.isa.rows // 3, 1) if mode == "wide" else (k.isa.rows, k.isa.panels)
        self.pitch = LANES  # a panel's bytes for each byte of a pixel
        if loop.thin:
            self.rows = min(self.rows, THIN_ROWS)
            self.pitch = LANES * loop.thin.itemsize // self.size // (2 if loop.thin is DType.I4 else 1)
        self.sums = k.stack(self.panels * _BLOCK_PIXELS * self.sum_bytes)
        gathers = self.product.columns.differs(0)
        self.taps = gathers.select(k.constant(1), self.windows.jobs.taps)
        self.tap_bytes = gathers.select(self.depth, self.product.channels) * self.size

    def emit(self) -> None:
        k = self.k
        for piece in self.windows.pieces():
            self._locate_inputs(piece)
            panel = k.variable(piece.first_panel)
            for width in (n for n in (4, 2, 1) if n <= self.panels):
                for first in k.range(panel.get(), piece.last_panel - width + 1, width):
                    self._panels(piece, first, width)
                    panel.set(first + width)

    def _locate_inputs(self, piece: Piece) -> None:
        """Stages the inputs if they need it, and fills the table."""
        k, product, axes = self.k, self.product, self.windows.axes
        source = piece.source + piece.group * product.group_stride
        start, strides = k.variable(source), [k.variable(axis.source_stride) for axis in axes]
        with k.when(product.stage_pixels.differs(0)):
            (low, high), pitch = self.windows.input_range(piece), product.channels * self.size
            start.set(self.call.scratch + product.slab - low * pitch)
            for pixel, count, position in self.windows.lines(low, high, [axis.inputs for axis in axes]):
                line = sum((p * axis.source_stride for p, axis in zip(position, axes, strict=True)), source)
                shape = count, axes[-1].source_stride, product.channels
                k.invoke(product.stage_pixels, start + pixel * pitch, line, *shape, product.zero_point)
            for stride, axis in zip(reversed(strides), reversed(axes), strict=True):
                stride.set(pitch)
                pitch = pitch * axis.inputs
        inputs = piece, start.get(), [stride.get() for stride in strides]
        with k.either(product.columns.differs(0)) as (gathered, in_place):
            with gathered:
                rows = self.call.scratch + product.columns, self.tap_bytes + COPY_BYTES
                self.windows.gather_taps(*inputs, product.channels * self.size, *rows)
            with in_place:
                self.windows.fill_table(*inputs)

    def _panels(self, piece: Piece, first: Value, width: int) -> None:
        """Computes `width` panels for all the piece's pixels."""
        k, product, windows = self.k, self.product, self.windows
        stored = self.call.resolve(LOCAL, product.weights) + piece.weight_offset + first * product.panel_stride
        staged, stages = self.call.scratch + product.staged_weights, product.stage_weights.differs(0)
        channels = [windows.panel_channels(first + index) for index in range(width)]
        with k.when(stages):
            for index, (_, count) in enumerate(channels):
                places = staged + index * product.staged_panel_bytes, stored + index * product.panel_stride
                k.invoke(product.stage_weights, *places, self.weights_record, count)
        base, stride = stages.select(staged, stored), stages.select(product.staged_panel_bytes, product.panel_stride)
        weights = [base + index * stride for index in range(width)]
        initial = self._initial_sums(weights)
        sections = self.call.resolve(self.ending.region, self.ending.offset) + first * self.ending.step
        pixels = piece.last_pixel - piece.first_pixel
        low, high = channels[0][0], channels[-1][0] + channels[-1][1]
        start, end = low * product.output_itemsize, high * product.output_itemsize - 1
        own = [sections + index * self.ending.step for index in range(width)]
        block, finish = k.variable(0), self.loop.form and Finisher(k, self.loop.form, self.ending, own)
        with k.repeat(lambda: block < pixels):
            if finish:
                count = (pixels - block < 2 * EVEN_BLOCK_PIXELS).select(pixels - block, EVEN_BLOCK_PIXELS)
                self._finished_block(block.get(), count, weights, initial, finish, start)
            else:
                count = even_step(pixels - block, _BLOCK_PIXELS)
                self._block(block.get(), count, weights, initial, end)
                self._finish(channels, sections, windows.targets + block * WORD, count)
            with k.when(self.follower.kernel.differs(0)):
                top, record = piece.first_pixel + block, self.follower_record + self.follower.offset
                k.invoke(self.follower.kernel, record, self.call.bases, top, top + count, low, high)
            block.set(block + count)

    def _block(
        self, first: Value, count: Value, weights: Sequence[Value], initial: Sequence[Value], end: Value
    ) -> None:
        """Leaves some pixels' sums on the stack. Their results will end at `end` bytes past their targets."""
        k = self.k
        tiles, row = (count + self.rows - 1) // self.rows, k.variable(0)
        shortest, taller = count // tiles, count % tiles
        for tile in k.range(tiles):
            height = shortest + (tile < taller)
            for case in k.cases(height - 1, self.rows):
                self._claim(first + row, case + 1, end)
                self._tile(first + row, case + 1, weights, initial, self.sums + row * self.sum_bytes)
            row.set(row + height)

    def _finished_block(
        self,
        first: Value,
        count: Value,
        weights: Sequence[Value],
        initial: Sequence[Value],
        finish: Finisher,
        start: Value,
    ) -> None:
        """Stores some pixels' results, at `start` bytes past their targets.

        Tiles of two heights cover most counts exactly. Otherwise the last one redoes a few pixels.
        """
        k, width, row = self.k, len(weights), self.k.variable(first)
        heights, together = (self.rows, self.rows - 1) if width == self.panels else (_NARROW_ROWS,), BATCH // width
        end = first + count
        shorter = (self.rows - count % self.rows) % self.rows * (self.rows - 1)  # the pixels of the shorter tiles
        for height in heights:
            for lowest in k.range(row.get(), end if height == heights[-1] else end - shorter, height):
                top, totals = lowest.min(end - height), [list(map(k.variable, initial)) for _ in range(height)]
                self._claim(top, height, start + width * LANES * self.product.output_itemsize - 1)
                for pixels, panels in self._taps(top, height, weights):
                    self._steps(totals, pixels, panels, k.constant(0), self.tap_bytes)
                for index in range(0, height, together):
                    results = finish(*([total.get()] for line in totals[index : index + together] for total in line))
                    for pixel, result in enumerate(results.split(together), index):
                        k.store(self._target(top + pixel) + start, result)
                row.set(lowest + height)

    def _target(self, pixel: Value) -> Value:
        return self.k.load(self.windows.targets + pixel * WORD)

    def _claim(self, top: Value, height: int, offset: Value) -> None:
        """Another core may hold the lines that a tile's results go to."""
        for row in range(height):
            self.k.prefetch(self._target(top + row) + offset, write=True)

    def _taps(self, top: Value, height: int, weights: Sequence[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
        """The addresses of a tile's pixels and panels, for each tap."""
        for tap in self.k.nonempty_range(0, self.taps):
            entries = self.windows.table + top * WORD + tap * self.windows.jobs.table_pitch
            pixels = [self.k.load(entries + row * WORD) for row in range(height)]
            yield pixels, [panel + tap * self.tap_bytes * self.pitch for panel in weights]

    def _finish(self, channels: Sequence[tuple[Value, Value]], sections: Value, targets: Value, rows: Value) -> None:
        """Turns a block's sums into outputs. `channels` has each panel's first, and how many it has."""
        k, product, pitch = self.k, self.product, _BLOCK_PIXELS * self.sum_bytes
        columns = [channel * product.output_itemsize for channel, _ in channels]
        with k.either(sum((lanes for _, lanes in channels), k.constant(0)).equals(BATCH * LANES)) as (together, apart):
            with together:
                k.invoke(
                    product.finish_panels, self.sums, targets, rows, columns[0], pitch, sections, self.ending_record
                )
            with apart:
                for index, (column, (_, lanes)) in enumerate(zip(columns, channels, strict=True)):
                    sums, section = self.sums + index * pitch, sections + index * self.ending.step
                    k.invoke(product.finish, sums, targets, rows, column, lanes, section, self.ending_record)

    def _initial_sums(self, weights: Sequence[Value]) -> list[Value]:
        """Zero, or for quads minus the biased zero point times each lane's weights."""
        k, totals = self.k, [self.k.variable(0, self.accumulator) for _ in weights]
        if self.mode == "quads":
            zero_points = biased(k, self.windows.jobs.padding.to(I32)).splat()
            is_zero = self.product.zero_point.equals(k.isa.quad_bias)
            for step in k.range(is_zero.select(k.constant(0), (self.depth + 3) // 4)):
                for total, panel in zip(totals, weights, strict=True):
                    total.set(dot_quads(k, total, zero_points, self._column(panel, 4 * step, 0)))
        return [0 - total for total in totals]

    def _tile(self, top: Value, height: int, weights: Sequence[Value], initial: Sequence[Value], sums: Value) -> None:
        k = self.k
        totals = [[k.variable(first) for first in initial] for _ in range(height)]
        places = [
            (total, sums + (index * _BLOCK_PIXELS + row) * self.sum_bytes)
            for row in range(height)
            for index, total in enumerate(totals[row])
        ]
        for _, address in places if self.flushes else ():
            k.store(address, k.constant(0, vector(I64)))
        for pixels, panels in self._taps(top, height, weights):
            if not self.flushes:
                self._steps(totals, pixels, panels, k.constant(0), self.tap_bytes)
                continue
            for start in k.nonempty_range(0, self.tap_bytes, self.product.flush_bytes):
                self._steps(totals, pixels, panels, start, (start + self.product.flush_bytes).min(self.tap_bytes))
                for total, address in places:
                    k.store(address, k.load(address, vector(I64)) + total)
                    total.set(0)
        for total, address in () if self.flushes else places:
            k.store(address, total)

    def _steps(
        self, totals: list[list[Variable]], pixels: list[Value], panels: list[Value], start: Value, stop: Value
    ) -> None:
        k, run = self.k, self.k.isa.run if self.mode == "quads" else 1
        pace, whole = self.prefetcher.pace(self.loop.steps), stop - (stop - start) % (4 * run)
        for first in k.range(start, whole, 4 * run) if run > 1 else ():
            self.prefetcher.advance(pace * run)
            runs = [biased(k, k.load(pixel + first, vector(I32, run))) for pixel in pixels]
            for step in range(run):
                self._products(totals, (x.pick([step] * LANES) for x in runs), panels, first + 4 * step, 0)
        for first in k.range(whole, stop, 4) if run > 1 else k.nonempty_range(start, stop, 4 * self.loop.steps):
            self.prefetcher.advance(pace)
            for step in range(self.loop.steps):
                spread = (self._spread(pixel + first + 4 * step) for pixel in pixels)
                self._products(totals, spread, panels, first, step)

    def _column(self, panel: Value, first: Value, step: int) -> Value:
        """A panel's weights for one step of the round that starts at byte `first` of a pixel."""
        k, address = self.k, panel + first * self.pitch
        if self.loop.thin:
            return staging.integer_steps(k, address, self.loop.thin, self.mode)[step].view(I32)
        if self.loop.far:
            k.prefetch(address + (step * STEP_BYTES + _AHEAD_BYTES), nearest=True)
        return k.load(address + step * STEP_BYTES, vector(self.element))

    def _spread(self, address: Value) -> Value:
        """A pixel's bytes for one step, in every lane."""
        if self.mode == "pairs":
            return spread_pair(self.k, address)
        x = self.k.load(address, self.element)
        return (biased(self.k, x) if self.mode == "quads" else x).splat()

    def _products(
        self, totals: list[list[Variable]], inputs: Iterable[Value], panels: list[Value], first: Value, step: int
    ) -> None:
        columns = [self._column(panel, first, step) for panel in panels]
        for x, row in zip(inputs, totals, strict=True):
            for total, column in zip(row, columns, strict=True):
                total.set(self._step(total, x, column))

    def _step(self, total: Value, x: Value, column: Value) -> Value:
        if self.mode == "real":
            return x.multiply_add(column, total)
        if self.mode == "wide":
            return total + x.to(I64) * column.to(I64)
        return (dot_quads if self.mode == "quads" else dot_pairs)(self.k, total, x, column)
