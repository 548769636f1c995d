"""What sliding-window kernels share: their geometry, their division into jobs, and their table of addresses.

A tile's output pixels are numbered in order and cut into chunks. For a chunk, the table has a row of addresses for each
tap, giving the input pixel that each output pixel sees there. Taps in the padding point to a row of padding at the
start of scratch, so the inner loops know nothing of strides, dilation or borders.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Word
from torch_tpu.device_sim.codegen.values import I8, I64, Value, vector
from torch_tpu.device_sim.kernels.launch import LOCAL, SLACK, Call, axes_record
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Windowed

AXES = 4
COPY_BYTES = 32
_FEWEST_SHARED_PIXELS = 12
_TABLE_LANES = 8
_MOST_TABLE_ENTRIES = 2**16


class Axis(NamedTuple):
    """Output p sees input p × stride + start + tap × dilation, which is padding outside [0, inputs)."""

    outputs: Word = 1
    inputs: Word = 1
    source_stride: Word = 0
    target_stride: Word = 0
    taps: Word = 1
    stride: Word = 1
    dilation: Word = 1
    start: Word = 0


class Geometry(NamedTuple):
    """`outer` axes repeat the whole problem: each is [size, source stride, target stride, weight stride]."""

    source: int
    target: int
    axes: Sequence[Axis]
    outer: Sequence[Sequence[int]]

    @property
    def pixels(self) -> int:
        return math.prod(axis.outputs for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)


class Channels(NamedTuple):
    """The tile's output channels, in sets of `width` that are each cut into `set_panels` panels of `lanes`."""

    first: Word
    last: Word
    width: Word
    set_panels: Word
    lanes: Word


class Jobs(NamedTuple):
    """A job is one panel for one chunk. Threads share the jobs of `problems` problems in order.

    Chunks are made more numerous, up to `most_chunks`, until each thread can have whole ones.
    """

    problems: Word
    chunks: Word
    most_chunks: Word
    pixels: Word
    first_panel: Word
    panels: Word
    source: Word
    target: Word
    taps: Word
    padding: Word  # eight bytes of it
    table: Word  # where the row of padding ends and the table starts, in scratch
    table_pitch: Word


def window_geometry(op: Windowed, command: Compute) -> Geometry:
    x, y, batch = command.inputs[0], command.output, len(command.origin) - 1 - len(op.kernel)
    source, axes = x.offset, []
    for index, (outputs, inputs) in enumerate(zip(y.shape[:-1], x.shape, strict=False)):
        axis = Axis(outputs, inputs, x.strides[index], y.strides[index])
        if index >= batch:
            taps, stride, gap, pad = (v[index - batch] for v in (op.kernel, op.stride, op.dilation, op.padding))
            start = command.origin[index] * stride - pad
            start -= min(max(start, 0), op.inputs[0].shape[index] - 1)
            if taps > 1 or start < 0 or start + (outputs - 1) * stride >= inputs:
                axes.append(Axis(*axis[:4], taps, stride, gap, start))
                continue
            source += start * axis.source_stride
            axis = Axis(outputs, outputs, axis.source_stride * stride, axis.target_stride)
        size = axes[-1].outputs if axes else 0
        if axes and axes[-1] == Axis(size, size, outputs * axis.source_stride, outputs * axis.target_stride):
            axes.pop()
            axis = Axis(size * outputs, size * outputs, axis.source_stride, axis.target_stride)
        if axis.outputs > 1:
            axes.append(axis)
    outer = [[axis.outputs, axis.source_stride, axis.target_stride, 0] for axis in axes[:-AXES]]
    return Geometry(source, y.offset, axes[-AXES:], outer)


class WindowPlan:
    """The record that `Windows` reads, and the scratch that it takes. Chunks have at most `chunk` pixels.

    With `by_pixels`, threads would rather share out the pixels than the panels.
    """

    def __init__(
        self, geometry: Geometry, channels: Channels, chunk: int, by_pixels: bool, padding: np.ndarray
    ) -> None:
        pixels, taps, problems = geometry.pixels, geometry.taps, math.prod(axis[0] for axis in geometry.outer)
        chunks = -(-pixels // max(min(chunk, _MOST_TABLE_ENTRIES // taps), 1))
        self.chunk = -(-pixels // chunks)
        first, last = (
            channel // channels.width * channels.set_panels + channel % channels.width // channels.lanes
            for channel in (channels.first, channels.last - 1)
        )
        word = int.from_bytes(padding[:1].tobytes() * (WORD // padding.itemsize), "little", signed=True)
        table, pitch = aligned(padding.nbytes + SLACK), WORD * (self.chunk + _TABLE_LANES)
        most_chunks = max(pixels // _FEWEST_SHARED_PIXELS, chunks) if by_pixels and problems == 1 else chunks
        counts = problems, chunks, most_chunks, pixels, first, last + 1 - first
        jobs = Jobs(*counts, geometry.source, geometry.target, taps, word, table, pitch)
        axes = [*[Axis()] * (AXES - len(geometry.axes)), *geometry.axes]
        self.record = [*channels, *jobs, *(word for axis in axes for word in axis), *axes_record(geometry.outer)]
        self.scratch = aligned(table + (taps + 1) * pitch)
        self.vectors = problems * pixels * jobs.panels


def aligned(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


def _copy_chunk(k: Builder, target: Value, source: Value) -> None:
    k.store(target, k.load(source, vector(I8, COPY_BYTES)))


class Piece(NamedTuple):
    """Some pixels, and some panels of one set, which is the `group`-th of the tile's."""

    source: Value
    target: Value
    weight_offset: Value
    first_pixel: Value
    last_pixel: Value
    group: Value
    first_panel: Value  # counted from the tile's first
    last_panel: Value


class Windows:
    def __init__(self, k: Builder, call: Call) -> None:
        self._k, self._call = k, call
        self.channels, self.jobs = call.take(Channels), call.take(Jobs)
        self.axes = [call.take(Axis) for _ in range(AXES)]
        self.padding, self.targets = call.scratch, call.scratch + self.jobs.table
        self.table = self.targets + self.jobs.table_pitch
        for offset in k.range(0, self.jobs.table, WORD * _TABLE_LANES):
            k.store(self.padding + offset, self.jobs.padding.splat(_TABLE_LANES))

    def pieces(self) -> Iterator[Piece]:
        """This part's jobs, in runs that share a table."""
        k, jobs, set_panels = self._k, self.jobs, self.channels.set_panels
        parts = self._call.parts
        chunks = ((jobs.chunks + parts - 1) // parts * parts).min(jobs.most_chunks)
        first, last = self._call.share(jobs.problems * chunks * jobs.panels)
        starts = [self._call.resolve(LOCAL, jobs.source), self._call.resolve(LOCAL, jobs.target), k.constant(0)]
        job = k.variable(first)
        with k.repeat(lambda: job < last):
            panel, chunk = job % jobs.panels, job // jobs.panels % chunks
            in_op = jobs.first_panel + panel
            count = (last - job).min(jobs.panels - panel).min(set_panels - in_op % set_panels)
            low, high = (n * jobs.pixels // chunks for n in (chunk, chunk + 1))
            source, target, weights = self._call.offsets(job // jobs.panels // chunks, starts)
            group = in_op // set_panels - jobs.first_panel // set_panels
            yield Piece(source, target, weights, low, high, group, panel, panel + count)
            job.set(job + count)

    def panel_channels(self, panel: Value) -> tuple[Value, Value]:
        """A panel's first channel within the tile, and how many channels it has there."""
        channels, in_op = self.channels, self.jobs.first_panel + panel
        in_set = in_op % channels.set_panels * channels.lanes
        first = in_op // channels.set_panels * channels.width + in_set
        return first - channels.first, channels.lanes.min(channels.width - in_set).min(channels.last - first)

    def input_range(self, piece: Piece) -> tuple[Value, Value]:
        """The numbers of the first input pixel that the piece sees, and of the one after the last."""
        low, high = self._k.variable(2**62), self._k.variable(0)
        for _, count, position in self.lines(piece.first_pixel, piece.last_pixel, [a.outputs for a in self.axes]):
            first = last = self._k.constant(0)
            for axis, start, end in zip(self.axes, position, [*position[:-1], position[-1] + count - 1], strict=True):
                reach = (axis.taps - 1) * axis.dilation
                first = first * axis.inputs + (start * axis.stride + axis.start).clamp(0, axis.inputs - 1)
                last = last * axis.inputs + (end * axis.stride + axis.start + reach).clamp(0, axis.inputs - 1)
            low.set(low.min(first))
            high.set(high.max(last + 1))
        return low.get(), high.get()

    def lines(self, first: Value, last: Value, sizes: Sequence[Value]) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Cuts a range of pixels into runs along the last axis: each one's first pixel, length and position."""
        pixel = self._k.variable(first)
        with self._k.repeat(lambda: pixel < last):
            rest, position = pixel.get(), []
            for size in reversed(sizes[1:]):
                position.append(rest % size)
                rest = rest // size
            count = (last - pixel).min(sizes[-1] - position[0])
            yield pixel.get(), count, [rest, *reversed(position)]
            pixel.set(pixel + count)

    def _targeted_lines(self, piece: Piece) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Fills the targets a line at a time, and yields each line's first pixel in the piece, length and position."""
        k, step, lanes = self._k, self.axes[-1].target_stride, self._k.lane_numbers(I64, _TABLE_LANES)
        for pixel, count, position in self.lines(piece.first_pixel, piece.last_pixel, [a.outputs for a in self.axes]):
            target = sum((p * axis.target_stride for p, axis in zip(position, self.axes, strict=True)), piece.target)
            for index in k.range(0, count, _TABLE_LANES):
                k.store(
                    self.targets + (pixel - piece.first_pixel + index) * WORD, lanes * step + (target + index * step)
                )
            yield pixel - piece.first_pixel, count, position

    def gather_taps(
        self, piece: Piece, source: Value, strides: Sequence[Value], tap_bytes: Value, rows: Value, pitch: Value
    ) -> None:
        """Copies each pixel's taps into one row, which becomes its only tap. Rows need COPY_BYTES to spare."""
        k, inner = self._k, self.axes[-1]
        adjacent = (inner.dilation * strides[-1]).equals(tap_bytes)
        for pixel, count, position in self._targeted_lines(piece):
            row, start = k.variable(rows + pixel * pitch), position[-1] * inner.stride + inner.start
            for index in k.range(count):
                k.store(self.table + (pixel + index) * WORD, row + index * pitch)
            # From `low` to `high`, a pixel's taps on the last axis are one run of bytes.
            low = (((-start).max(0) + inner.stride - 1) // inner.stride).min(count)
            room = inner.inputs - (inner.taps - 1) * inner.dilation - start
            high = ((room.max(0) + inner.stride - 1) // inner.stride).clamp(low, count)
            for address, inside in self._outer_taps(position, source, strides, k.constant(1).equals(1), 0):
                runs, limit = (inside & adjacent).select(high - low, 0), inside.select(inner.inputs, 0)
                here, step = address + (start + low * inner.stride) * strides[-1], inner.stride * strides[-1]
                for offset in k.nonempty_range(0, inner.taps * tap_bytes, COPY_BYTES):
                    for index in k.range(runs):
                        _copy_chunk(k, row + (low + index) * pitch + offset, here + index * step + offset)
                for other in k.range(count - runs):
                    index = (other < low).select(other, other + runs)
                    for tap in k.nonempty_range(0, inner.taps):
                        seen = start + index * inner.stride + tap * inner.dilation
                        there = ((seen >= 0) & (seen < limit)).select(address + seen * strides[-1], self.padding)
                        for offset in k.nonempty_range(0, tap_bytes, COPY_BYTES):
                            _copy_chunk(k, row + index * pitch + tap * tap_bytes + offset, there + offset)
                row.set(row + inner.taps * tap_bytes)

    def fill_table(self, piece: Piece, source: Value, strides: Sequence[Value]) -> None:
        """Fills the targets and the table, for an input at `source` with these strides."""
        k, inner, lanes = self._k, self.axes[-1], self._k.lane_numbers(I64, _TABLE_LANES)
        for pixel, count, position in self._targeted_lines(piece):
            row = k.variable(self.targets + pixel * WORD)
            steps, address_steps = lanes * inner.stride, lanes * (inner.stride * strides[-1])
            for address, inside in self._outer_taps(position, source, strides, k.constant(1).equals(1), 0):
                limit = inside.select(inner.inputs, 0)
                for tap in k.range(inner.taps):
                    row.set(row + self.jobs.table_pitch)
                    start = position[-1] * inner.stride + inner.start + tap * inner.dilation
                    seen, addresses = (
                        k.variable(steps + start),
                        k.variable(address_steps + (address + start * strides[-1])),
                    )
                    for index in k.range(0, count, _TABLE_LANES):
                        k.store(row + index * WORD, ((seen >= 0) & (seen < limit)).select(addresses, self.padding))
                        seen.set(seen + _TABLE_LANES * inner.stride)
                        addresses.set(addresses + _TABLE_LANES * inner.stride * strides[-1])

    def _outer_taps(
        self, position: Sequence[Value], address: Value, strides: Sequence[Value], inside: Value, depth: int
    ) -> Iterator[tuple[Value, Value]]:
        """For each tap on all axes but the last: the address of the input line, and whether there is one."""
        if depth == AXES - 1:
            yield address, inside
            return
        axis = self.axes[depth]
        for tap in self._k.range(axis.taps):
            seen = position[depth] * axis.stride + axis.start + tap * axis.dilation
            valid = inside & (seen >= 0) & (seen < axis.inputs)
            yield from self._outer_taps(position, address + seen * strides[depth], strides, valid, depth + 1)
