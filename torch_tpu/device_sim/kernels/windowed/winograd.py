"""3 × 3 convolutions of bytes in a quarter of the multiplies, by Winograd's F(4 × 4, 3 × 3) in exact integers.

A *patch* of 4 × 4 outputs sees 6 × 6 inputs. Inputs and weights are each transformed to 36 planes, the planes are
multiplied pair by pair as matrices, and the products are transformed back. The inputs grow at most 100 times and the
weights 49, so both fit 16 bits. The method's fractions are left out until the end, which gives 576 times each sum,
modulo 2³². 576 is 9 × 64 and 9 has an inverse, so any sum of 26 bits is recovered exactly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import dot_pairs, spread_pair
from torch_tpu.device_sim.codegen.values import I16, I32, LANES, Value, Variable, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, finish_rows
from torch_tpu.device_sim.kernels.launch import CACHE_LINE, LOCAL, SLACK, Call, Launch, Lookahead, Prefetcher, even_step
from torch_tpu.device_sim.kernels.storage import load
from torch_tpu.device_sim.kernels.windowed.staging import STEP_BYTES, integer_steps
from torch_tpu.device_sim.kernels.windowed.windows import Channels, Geometry, Piece, WindowPlan, Windows, aligned
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv
from torch_tpu.ir.tensors import DType

_SIDE, _SEEN, _TAPS = 4, 6, 3
_OUTPUTS, _PLANES = _SIDE**2, _SEEN**2
_SUM_BITS = 26
_NINTH = pow(9, -1, 2**32)
_MOST_PATCHES = 48  # in a chunk
_FEWEST_SHARED_PATCHES = 12  # each thread transforms the weights for its own chunk
_CHUNK_BYTES = 300 * 1024  # of transformed inputs, which should stay in the second-level cache
_BLOCK_CHANNELS = 128  # whose weights are transformed together, and should stay there too
_PATCHES_FOR_WEIGHTS = 3  # transforming a panel's weights costs about as much as its products for so many patches


class Patches(NamedTuple):
    """A kernel to call; the tile's sizes; and places in scratch, with the bytes from each plane to the next."""

    finish: Word
    channels: Word
    zero_point: Word
    output_itemsize: Word
    stored: Word
    panel_stride: Word
    run_stride: Word
    height: Word
    width: Word
    weights: Word
    weight_pitch: Word
    inputs: Word
    input_pitch: Word
    products: Word
    product_pitch: Word
    targets: Word
    discard: Word


def suits(op: Conv, isa: Isa) -> bool:
    """A path that multiplies bytes has twice the rate of 16-bit products, which leaves too little to gain."""
    is_plain = (op.kernel, op.stride, op.dilation) == ((_TAPS, _TAPS), (1, 1), (1, 1))
    is_small = op.inputs[0].dtype is DType.U8 and op.weight.dtype in (DType.I4, DType.I8)
    channels = op.weight.shape[-1]
    return not isa.quads and is_plain and is_small and channels >= LANES and channels % 4 == 0 and _sums_fit(op)


def _sums_fit(op: Conv) -> bool:
    limit, x = 2 ** (_SUM_BITS - 1), op.inputs[0].type
    (bounds,) = op.term_bounds()
    assert op.weight.data is not None
    doubtful = op.weight.data[bounds >= limit].reshape(-1, op.depth)
    gains, losses = doubtful.clip(0).sum(1), -doubtful.clip(None, 0).sum(1)
    above, below = x.qmax - x.zero_point, x.zero_point - x.qmin
    return bool((np.maximum(gains * above + losses * below, gains * below + losses * above) < limit).all())


def pays(geometry: Geometry) -> bool:
    """Whether a tile fills its patches well enough."""
    return _PLANES * (_patched(geometry).pixels + _PATCHES_FOR_WEIGHTS) < _TAPS**2 * geometry.pixels


def _patched(geometry: Geometry) -> Geometry:
    """The geometry of which each pixel is a patch."""
    last = (
        axis._replace(outputs=-(-axis.outputs // _SIDE), target_stride=_SIDE * axis.target_stride)
        for axis in geometry.axes[-2:]
    )
    return geometry._replace(axes=[*geometry.axes[:-2], *(axis._replace(taps=_SEEN, stride=_SIDE) for axis in last)])


class Winograd:
    """Launches the tiles of a convolution that it `suits`."""

    def __init__(self, op: Conv, isa: Isa, epilogue: Epilogue, run_stride: int) -> None:
        self._op, self._isa, self._epilogue, self._run_stride = op, isa, epilogue, run_stride

    @functools.cached_property
    def _kernels(self) -> tuple[int, int]:
        return kernel(winograd, self._isa, self._op.weight.dtype), kernel(finish_rows, self._isa, self._epilogue.form)

    def launch(self, command: Compute, geometry: Geometry, outputs: Channels, place: Sequence[int]) -> Launch:
        """`place` is the local address of the first panel's weights, and the bytes from one panel to the next."""
        op, (code, finish), channels = self._op, self._kernels, self._op.weight.shape[-1]
        zero_point, patched = op.inputs[0].type.zero_point, _patched(geometry)
        row_bytes = 2 * -(-channels // LANES) * LANES
        chunk = min(max(_CHUNK_BYTES // (_PLANES * row_bytes), self._isa.rows), _MOST_PATCHES)
        padding = np.broadcast_to(np.uint8(zero_point), op.inputs[0].shape[-1])
        plan = WindowPlan(patched, outputs, chunk, patched.pixels >= 2 * _FEWEST_SHARED_PATCHES, padding)
        # A spare line after each plane keeps the planes from falling in one set of the cache.
        sizes = (_BLOCK_CHANNELS // 2 * STEP_BYTES, plan.chunk * row_bytes, plan.chunk * STEP_BYTES)
        pitches = [aligned(size) | CACHE_LINE for size in sizes]
        planes, end = [], plan.scratch
        for pitch in pitches:
            planes += [end, pitch]
            end += _PLANES * pitch
        discard = end + plan.chunk * _OUTPUTS * WORD
        tile = (axis.outputs for axis in geometry.axes[-2:])
        itemsize = op.output.dtype.itemsize
        patches = Patches._make(
            (finish, channels, zero_point, itemsize, *place, self._run_stride, *tile, *planes, end, discard)
        )
        record = [*Lookahead(), *patches, *self._epilogue.record(command), *plan.record]
        products, scratch = (
            plan.vectors * _PLANES * channels // 2,
            discard + command.output.shape[-1] * itemsize + SLACK,
        )
        return Launch(code, record, 100 * plan.vectors + products, scratch, steps=-(-products // self._isa.rows))


def _inputs_to_planes(d: Sequence[Value]) -> list[Value]:
    a, b, c, e = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
    return [(d[0] - d[2] << 2) + c, a + b, a - b, c + (e << 1), c - (e << 1), d[5] - d[3] - (e << 2)]


def _weights_to_planes(g: Sequence[Value]) -> list[Value]:
    """The polynomial with these coefficients, at 0, ±1, ±2 and infinity."""
    near, far = g[0] + g[2], g[0] + (g[2] << 2)
    return [g[0], near + g[1], near - g[1], far + (g[1] << 1), far - (g[1] << 1), g[2]]


def _planes_to_outputs(m: Sequence[Value]) -> list[Value]:
    """24 times the outputs."""
    near, far, odd_near, odd_far = m[1] + m[2] << 2, m[3] + m[4], m[1] - m[2] << 2, m[3] - m[4]
    first, last = (m[0] << 1) + m[0] << 1, (m[5] << 1) + m[5]
    return [first - near + far, (odd_far << 1) - odd_near, (far << 2) - near, (odd_far + last << 3) - odd_near]


def winograd(k: Builder, weight: DType) -> None:
    _Patcher(k, weight).emit()


class _Patcher:
    def __init__(self, k: Builder, weight: DType) -> None:
        self.k, self.weight, self.call = k, weight, (call := Call(k))
        self.prefetcher, self.patches = Prefetcher(k, call), call.take(Patches)
        self.ending_record, self.ending, self.windows = call.address, call.take(Ending), Windows(k, call)
        self.row_bytes = (self.patches.channels + LANES - 1) // LANES * (2 * LANES)
        self.between = k.stack(_PLANES * STEP_BYTES)

    def emit(self) -> None:
        k, patches, windows = self.k, self.patches, self.windows
        for piece in windows.pieces():
            count = piece.last_pixel - piece.first_pixel
            windows.fill_table(piece, piece.source, [axis.source_stride for axis in windows.axes])
            for patch in k.range(count):
                self._transform_inputs(patch, piece.group * patches.channels)
                self._aim(piece, patch)
            for panel in k.range(piece.first_panel, piece.last_panel):
                first, lanes = windows.panel_channels(panel)
                for channel in k.nonempty_range(0, patches.channels, _BLOCK_CHANNELS):
                    depth = (patches.channels - channel).min(_BLOCK_CHANNELS)
                    self._transform_weights(panel, channel, depth)
                    self._multiply(count, channel, depth)
                for patch in k.range(count):
                    self._finish(patch, panel, first, lanes)

    def _both_ways(
        self,
        transform: Callable[[Sequence[Value]], list[Value]],
        sizes: tuple[int, int],
        read: Callable[[Value], Value],
        write: Callable[[Value, Value], None],
    ) -> None:
        """Transforms a square of vectors by columns and then by rows. `sizes` are its side and the result's."""
        k, (before, after) = self.k, sizes
        for column in k.nonempty_range(0, k.constant(before)):
            results = transform([read(column + row * before) for row in range(before)])
            for place, result in enumerate(results):
                k.store(self.between + (column + place * before) * STEP_BYTES, result)
        for row in k.nonempty_range(0, k.constant(after)):
            line = self.between + row * (before * STEP_BYTES)
            values = [k.load(line + column * STEP_BYTES, results[0].type) for column in range(before)]
            for place, result in enumerate(transform(values)):
                write(row * after + place, result)

    def _transform_inputs(self, patch: Value, first_channel: Value) -> None:
        k, patches, windows = self.k, self.patches, self.windows
        for channel in k.nonempty_range(0, patches.channels, LANES):
            start = self.call.scratch + patches.inputs + patch * self.row_bytes + 2 * channel

            def read(tap: Value, offset: Value = first_channel + channel) -> Value:
                pixel = k.load(windows.table + tap * windows.jobs.table_pitch + patch * WORD)
                return load(k, pixel + offset, DType.U8, I16)

            def write(plane: Value, x: Value, start: Value = start) -> None:
                k.store(start + plane * patches.input_pitch, x)

            self._both_ways(_inputs_to_planes, (_SEEN, _SEEN), read, write)
            centre = start + (_SEEN + 1) * patches.input_pitch  # the one plane that a constant reaches, 36 times over
            k.store(centre, k.load(centre, vector(I16)) - 36 * patches.zero_point)

    def _aim(self, piece: Piece, patch: Value) -> None:
        """Lists where each of a patch's outputs goes. Those past the tile's edges are discarded."""
        k, patches, (down, across) = self.k, self.patches, self.windows.axes[-2:]
        number, corner = piece.first_pixel + patch, k.load(self.windows.targets + patch * WORD)
        top, left = number // across.outputs % down.outputs * _SIDE, number % across.outputs * _SIDE
        columns = k.lane_numbers(corner.type, _SIDE)
        for row in k.range(_SIDE):
            inside = columns + left < (top + row < patches.height).select(patches.width, 0)
            targets = columns * (across.target_stride // _SIDE) + (corner + row * (down.target_stride // _SIDE))
            place = self.call.scratch + patches.targets + (patch * _OUTPUTS + row * _SIDE) * WORD
            k.store(place, inside.select(targets, self.call.scratch + patches.discard))

    def _transform_weights(self, panel: Value, first_channel: Value, depth: Value) -> None:
        k, patches = self.k, self.patches
        stored = self.call.resolve(LOCAL, patches.stored) + panel * patches.panel_stride
        tap_bytes = patches.channels // 4 * patches.run_stride

        def transform_step(run: Value, half: int) -> None:
            source = stored + (first_channel // 4 + run) * patches.run_stride
            target = self.call.scratch + patches.weights + (2 * run + half) * STEP_BYTES
            self._both_ways(
                _weights_to_planes,
                (_TAPS, _SEEN),
                lambda tap: integer_steps(k, source + tap * tap_bytes, self.weight, "pairs")[half].view(I16),
                lambda plane, x: k.store(target + plane * patches.weight_pitch, x),
            )

        for run in k.nonempty_range(0, depth // 4):
            transform_step(run, 0)
            transform_step(run, 1)

    def _multiply(self, count: Value, first_channel: Value, depth: Value) -> None:
        """Adds the products of some channels to those of the channels before."""
        k, patches, scratch, patch = self.k, self.patches, self.call.scratch, self.k.variable(0)
        keeps = -first_channel.differs(0).to(I32)
        with k.repeat(lambda: patch < count):
            height = even_step(count - patch, k.isa.rows)
            for case in k.cases(height - 1, k.isa.rows):
                for plane in k.nonempty_range(0, k.constant(_PLANES)):
                    weights = scratch + patches.weights + plane * patches.weight_pitch
                    inputs = scratch + patches.inputs + plane * patches.input_pitch + patch * self.row_bytes
                    products = scratch + patches.products + plane * patches.product_pitch + patch * STEP_BYTES
                    places = [products + row * STEP_BYTES for row in range(case + 1)]
                    totals = [k.variable(k.load(place, vector(I32)) & keeps) for place in places]
                    self._steps(totals, inputs + 2 * first_channel, weights, depth)
                    for place, total in zip(places, totals, strict=True):
                        k.store(place, total)
            patch.set(patch + height)

    def _steps(self, totals: Sequence[Variable], inputs: Value, weights: Value, depth: Value) -> None:
        k, pace = self.k, self.prefetcher.pace(2)
        for first in k.nonempty_range(0, 2 * depth, 8):
            self.prefetcher.advance(pace)
            for offset in (first, first + 4):
                column = k.load(weights + offset * LANES, vector(I32))
                for row, total in enumerate(totals):
                    total.set(dot_pairs(k, total, spread_pair(k, inputs + row * self.row_bytes + offset), column))

    def _finish(self, patch: Value, panel: Value, first_channel: Value, lanes: Value) -> None:
        k, patches, sums = self.k, self.patches, self.k.stack(_OUTPUTS * STEP_BYTES)
        products = self.call.scratch + patches.products + patch * STEP_BYTES

        def read(plane: Value) -> Value:
            return k.load(products + plane * patches.product_pitch, vector(I32))

        def write(output: Value, scaled: Value) -> None:
            k.store(sums + output * STEP_BYTES, scaled * _NINTH >> 32 - _SUM_BITS)

        self._both_ways(_planes_to_outputs, (_SEEN, _SIDE), read, write)
        targets = self.call.scratch + patches.targets + patch * (_OUTPUTS * WORD)
        section = self.call.resolve(self.ending.region, self.ending.offset) + panel * self.ending.step
        column = first_channel * patches.output_itemsize
        k.invoke(patches.finish, sums, targets, _OUTPUTS, column, lanes, section, self.ending_record)
