"""Convolutions and matrix products: a register tile of some pixels by some panels, and the loops around it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import biased, dot_pairs, dot_quads, spread_pair
from torch_tpu.device_sim.codegen.values import F32, I32, I64, LANES, Value, Variable, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import BATCH, Ending, Epilogue, finish_panels, finish_rows
from torch_tpu.device_sim.kernels.launch import (
    LOCAL,
    SLACK,
    Call,
    Launch,
    Launcher,
    Lookahead,
    Prefetcher,
    even_step,
    local,
    merged_axes,
)
from torch_tpu.device_sim.kernels.storage import INT32_MAX
from torch_tpu.device_sim.kernels.windowed import staging, winograd
from torch_tpu.device_sim.kernels.windowed.staging import STEP_BYTES, Weights, element_bytes
from torch_tpu.device_sim.kernels.windowed.windows import (
    COPY_BYTES,
    Axis,
    Channels,
    Geometry,
    Piece,
    WindowPlan,
    Windows,
    aligned,
    window_geometry,
)
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv, MatMul
from torch_tpu.ir.packing import PANEL, panel_layout
from torch_tpu.ir.tensors import DType, TensorType

_CHUNK_PIXELS = 288
_CHUNK_BYTES = 320 * 1024  # of staged inputs, which should stay in the second-level cache
_FEWEST_CHUNK_PIXELS = 48
_BLOCK_PIXELS = 60  # that go through the epilogue together
_NEAR_BYTES = 40 * 1024  # of a register tile's weights, which stay in the first-level cache
_AHEAD_BYTES = 512
_THIN_ROWS = 2
_SHORTEST_FLUSH = 32  # products; if 32 bits hold fewer, 64-bit sums are quicker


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
    """

    mode: str
    flushes: bool  # 32-bit sums are added to 64-bit ones every `flush_bytes` of a pixel
    steps: int  # in one round of the inner loop
    far: bool = False  # the weights come from the second-level cache, and are prefetched
    thin: DType | None = None


class _Setup:
    """What all of an op's tiles share."""

    def __init__(self, op: Conv | MatMul, isa: Isa, weight: TensorType, channels: int) -> None:
        x = op.inputs[0].type
        self.op, self.isa, self.channels, self.epilogue = op, isa, channels, Epilogue(op)
        self.flush = INT32_MAX // max(x.magnitude * weight.magnitude, 1) // 4 * 4 if self.epilogue.form.wide else 0
        self.mode = _mode(x, weight, isa, self.epilogue.form.wide, self.flush)
        if self.mode == "wide":
            self.epilogue, self.flush = Epilogue(op, wide=True), 0
        self.size = element_bytes(self.mode)
        self.gathers = op.depth > channels and (channels % 4 > 0 or channels < LANES)
        ready = x.dtype.itemsize == self.size and (self.mode == "quads" or x.zero_point == 0)
        self.stage_pixels = 0 if ready and not self.gathers else kernel(staging.stage_pixels, isa, x.dtype, self.mode)
        self.finish = kernel(finish_rows, isa, self.epilogue.form)
        batches = isa.panels == BATCH and op.output.shape[-1] >= BATCH * LANES
        self.finish_panels = kernel(finish_panels, isa, self.epilogue.form) if batches else 0
        even = self.mode == "quads" and isa.run == 1 and not (op.depth if self.gathers else channels) % 8
        far = isa.register_bits == 512 and op.depth * self.size * LANES * isa.panels > _NEAR_BYTES
        self.loop = Loop(self.mode, self.flush > 0, 2 if even or self.mode == "pairs" else 1, far)
        padding = np.array(x.zero_point if self.mode == "quads" else 0, f"u{self.size}")
        self.padding = np.broadcast_to(padding, channels)
        self._last_weights: tuple[int, int] | None = None

    def launch(
        self,
        command: Compute,
        geometry: Geometry,
        outputs: Channels,
        stager: int,
        weights: Weights,
        place: Sequence[int],
        thin: DType | None = None,
    ) -> Launch:
        """`place` is the local address of the first panel's weights, and the bytes from one panel to the next."""
        op, x, size = self.op, self.op.inputs[0], self.size
        per_pixel = op.depth if self.gathers else self.channels * math.prod(axis.stride for axis in geometry.axes)
        chunk = min(max(_CHUNK_BYTES // (per_pixel * size), _FEWEST_CHUNK_PIXELS), _CHUNK_PIXELS)
        plan = WindowPlan(geometry, outputs, chunk, self._by_pixels(command, geometry.pixels), self.padding)
        panel_bytes = -(-op.depth // LANES) * LANES * LANES * size
        columns = plan.scratch + panel_bytes * self.isa.panels
        slab = columns + aligned(self.gathers * plan.chunk * (op.depth * size + COPY_BYTES) + SLACK)
        slab_bytes = math.prod(axis.inputs for axis in geometry.axes) * self.channels * size if self.stage_pixels else 0
        product = Product(
            stage_pixels=self.stage_pixels,
            stage_weights=stager,
            finish=self.finish,
            finish_panels=self.finish_panels,
            channels=self.channels,
            zero_point=x.type.zero_point,
            group_stride=self.channels * x.dtype.itemsize,
            output_itemsize=op.output.dtype.itemsize,
            weights=place[0],
            panel_stride=place[1],
            flush_bytes=self.flush * size,
            staged_weights=plan.scratch,
            staged_panel_bytes=panel_bytes,
            columns=columns * self.gathers,
            slab=slab,
        )
        record = [*Lookahead(), *product, *weights, *self.epilogue.record(command), *plan.record]
        products = plan.vectors * -(-op.depth * size // 4)
        steps = -(-products // (self.isa.rows * self.isa.panels))
        loop = self.loop._replace(steps=size, far=False, thin=thin) if thin else self.loop
        work, scratch = 4 * plan.vectors + (4 * products if thin else products // 2), slab + slab_bytes + SLACK
        return Launch(kernel(multiply, self.isa, loop), record, work, scratch, steps=steps)

    def _by_pixels(self, command: Compute, pixels: int) -> bool:
        """Whether less would cross between the cores' caches if each thread took pixels, rather than panels.

        The threads shared the copying of new weights, so those lie in different caches. Old ones lie in all.
        Pixels are shared too where a thread's panels would not fill a register tile.
        """
        weights, previous = (command.parameters, command.origin[-1]), self._last_weights
        self._last_weights, outputs = weights, command.output.shape[-1]
        old = weights == previous and isinstance(self.op, Conv)
        return (
            old or outputs < 2 * self.isa.panels * LANES or pixels * (self.channels + outputs) > self.op.depth * outputs
        )


def _mode(x: TensorType, weight: TensorType, isa: Isa, wide: bool, flush: int) -> str:
    if x.dtype.is_float:
        return "real"
    if isa.quads and not wide and x.dtype is DType.U8 and weight.dtype in (DType.I4, DType.I8):
        return "quads"
    fit = all(kind.qmin - kind.zero_point >= -(2**15) and kind.qmax - kind.zero_point < 2**15 for kind in (x, weight))
    return "pairs" if fit and (not wide or flush >= _SHORTEST_FLUSH) else "wide"


def conv_launcher(op: Conv, isa: Isa) -> Launcher:
    setup, panel, dtype = _Setup(op, isa, op.weight.type, op.weight.shape[-1]), panel_layout(op), op.weight.dtype
    ready = panel.lanes == LANES and (dtype, setup.mode) in ((DType.I8, "quads"), (DType.F32, "real"))
    stager = 0 if ready else kernel(staging.stage_panel, isa, dtype, setup.mode)
    weights = Weights(op.depth, panel.lanes * panel.run * dtype.itemsize // (2 if dtype is DType.I4 else 1), 0)
    patches = winograd.Winograd(op, isa, setup.epilogue, weights.stride) if winograd.suits(op, isa) else None

    def launch(command: Compute) -> Launch:
        first = command.origin[-1]
        outputs = Channels(first, first + command.output.shape[-1], panel.width, panel.panels, panel.lanes)
        place = command.parameters + panel.epilogue_bytes, panel.nbytes
        geometry = window_geometry(op, command)
        if patches and winograd.pays(geometry):
            return patches.launch(command, geometry, outputs, place)
        if geometry.pixels <= _THIN_ROWS and panel.lanes == LANES and not dtype.is_float:
            return setup.launch(command, geometry, outputs, 0, weights, place, thin=dtype)
        return setup.launch(command, geometry, outputs, stager, weights, place)

    return launch


def matmul_launcher(op: MatMul, isa: Isa) -> Launcher:
    kind = op.inputs[1].type
    setup = _Setup(op, isa, kind, op.depth)
    stager = kernel(staging.stage_rows if op.transposed else staging.stage_columns, isa, kind.dtype, setup.mode)

    def launch(command: Compute) -> Launch:
        (a, b), y = map(local, command.inputs), local(command.output)
        *batch, rows, columns = command.output.shape
        outer = merged_axes(batch, [side.strides[:-2] for side in (a, y, b)])
        geometry = Geometry(a.offset, y.offset, [Axis(rows, rows, a.strides[-2], y.strides[-2])], outer)
        outputs = Channels(0, columns, columns, -(-columns // PANEL), PANEL)
        place = b.offset, PANEL * (b.strides[-2] if op.transposed else kind.dtype.itemsize)
        return setup.launch(
            command, geometry, outputs, stager, Weights(op.depth, b.strides[-2], kind.zero_point), place
        )

    return launch


def multiply(k: Builder, loop: Loop) -> None:
    _Multiplier(k, loop).emit()


class _Multiplier:
    def __init__(self, k: Builder, loop: Loop) -> None:
        mode, flushes = loop.mode, loop.flushes
        self.k, self.loop, self.mode, self.flushes, self.size = k, loop, mode, flushes, element_bytes(mode)
        self.call = call = Call(k)
        self.prefetcher = Prefetcher(k, call)
        self.product, self.weights_record = call.take(Product), call.address
        self.depth, self.ending_record = call.take(Weights).depth, call.address
        self.ending, self.windows = call.take(Ending), Windows(k, call)
        self.element = F32 if mode == "real" else I32
        self.accumulator = vector(I64 if mode == "wide" else self.element)
        self.sum_bytes = 8 * LANES if flushes else bits_of(self.accumulator) // 8
        self.rows, self.panels = (k.isa.rows // 3, 1) if mode == "wide" else (k.isa.rows, k.isa.panels)
        self.pitch = LANES  # a panel's bytes for each byte of a pixel
        if loop.thin:
            self.rows = min(self.rows, _THIN_ROWS)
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
        start, stride = stages.select(staged, stored), stages.select(product.staged_panel_bytes, product.panel_stride)
        weights = [start + index * stride for index in range(width)]
        initial = self._initial_sums(weights)
        sections = self.call.resolve(self.ending.region, self.ending.offset) + first * self.ending.step
        pixels = piece.last_pixel - piece.first_pixel
        block, end = k.variable(0), (channels[-1][0] + channels[-1][1]) * product.output_itemsize - 1
        with k.repeat(lambda: block < pixels):
            count = even_step(pixels - block, _BLOCK_PIXELS)
            tiles, row = (count + self.rows - 1) // self.rows, k.variable(0)
            shortest, taller = count // tiles, count % tiles
            for tile in k.range(tiles):
                table, sums = windows.table + (block + row) * WORD, self.sums + row * self.sum_bytes
                height = shortest + (tile < taller)
                for case in k.cases(height - 1, self.rows):
                    for index in range(case + 1):  # another core may hold the lines that the results go to
                        k.prefetch(k.load(windows.targets + (block + row + index) * WORD) + end, write=True)
                    self._tile(case + 1, table, weights, initial, sums)
                row.set(row + height)
            self._finish(channels, sections, windows.targets + block * WORD, count)
            block.set(block + count)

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

    def _tile(self, height: int, table: Value, weights: Sequence[Value], initial: Sequence[Value], sums: Value) -> None:
        k = self.k
        totals = [[k.variable(first) for first in initial] for _ in range(height)]
        places = [
            (total, sums + (index * _BLOCK_PIXELS + row) * self.sum_bytes)
            for row in range(height)
            for index, total in enumerate(totals[row])
        ]
        for _, address in places if self.flushes else ():
            k.store(address, k.constant(0, vector(I64)))
        for tap in k.nonempty_range(0, self.taps):
            pixels = [k.load(table + tap * self.windows.jobs.table_pitch + row * WORD) for row in range(height)]
            panels = [panel + tap * self.tap_bytes * self.pitch for panel in weights]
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
