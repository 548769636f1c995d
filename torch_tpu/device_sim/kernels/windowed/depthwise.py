"""Depthwise convolutions by 8-bit weights, a whole register of inputs at a time.

A register holds one tap's inputs: several panels of one pixel, or fewer panels of more pixels. Taps' registers are
woven together, so that neighbouring bytes belong to one output. Weaving leaves the outputs in `woven_order`, so the
weights and the epilogue are put in that order too, and packing the results undoes it.
"""

from collections.abc import Sequence

from torch_tpu.device_sim.codegen.builder import WORD, Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.primitives import dot_byte_pairs, dot_pairs, dot_quads, unpacked, woven
from torch_tpu.device_sim.codegen.values import I8, I16, I32, LANES, Value, joined, vector
from torch_tpu.device_sim.kernels.epilogue import Finisher, Form
from torch_tpu.device_sim.kernels.storage import store_strided
from torch_tpu.device_sim.kernels.windowed.sliding import Slider, tap_weights
from torch_tpu.device_sim.kernels.windowed.windows import Piece
from torch_tpu.ir.tensors import DType

_TAPS = 4  # that are taken together
_FACTOR_BYTES = 4 * LANES
_MOST_NIBBLE_TAPS = 31  # each adds up to 128 × 8 to a 16-bit sum


def suits(isa: Isa, taps: int, dtype: DType) -> bool:
    if dtype is not DType.U8:
        return dtype is DType.I16 and isa.register_bits != 256 and isa.batch == 4
    return taps <= _MOST_NIBBLE_TAPS if isa.register_bits == 256 else isa.quads and isa.batch == 4


class _Quads:
    """With 512-bit VNNI, each 32-bit lane sums four taps in one step."""

    element, is_woven, tap_bytes = I8, True, _FACTOR_BYTES

    def __init__(self, k: Builder) -> None:
        self.k, self.zeros = k, [k.constant(0, vector(I32))] * 4

    def factors(self, weights: Sequence[Value]) -> list[Value]:
        return woven(weights)

    def add(self, totals: Sequence[Value], inputs: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        return [dot_quads(self.k, *operands) for operands in zip(totals, woven(inputs), factors, strict=True)]

    def start(self, of_ones: Sequence[Value], zero_point: Value) -> list[Value]:
        """The totals to start from, given those of an input of ones."""
        return [total * -zero_point for total in of_ones]

    def sums(self, totals: Sequence[Value]) -> Sequence[Value]:
        return totals


class _Words(_Quads):
    """For 16-bit inputs, each 32-bit lane sums two taps in one step. The sums are put back in order at the end."""

    element, is_woven, tap_bytes = I16, False, 2 * _FACTOR_BYTES

    def factors(self, weights: Sequence[Value]) -> list[Value]:
        return [part.view(I32) for pair in _paired(weights) for part in pair.split(4)]

    def add(self, totals: Sequence[Value], inputs: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        sums = list(totals)
        for index, x in enumerate(self.factors(inputs)):
            sums[index % 4] = dot_pairs(self.k, sums[index % 4], x, factors[index])
        return sums

    def sums(self, totals: Sequence[Value]) -> Sequence[Value]:
        order = [channel // 8 * 4 + channel % 4 + channel // 4 % 2 * LANES for channel in range(2 * LANES)]
        return [half for low, high in (totals[::2], totals[1::2]) for half in low.pick(order, high).split(2)]


class _Nibbles:
    """Each weight is cut into 16 × high + low, both within ±8, so that AVX2's products of bytes cannot saturate.

    The two kinds of product are summed apart in 16 bits, about an input of 128, and joined at the end.
    """

    element, is_woven, tap_bytes = I8, True, _FACTOR_BYTES

    def __init__(self, k: Builder) -> None:
        self.k, self.zeros = k, [k.constant(0, vector(I16, 2 * LANES))] * 2
        self._rest = [k.constant(0, vector(I32))] * 2

    def factors(self, weights: Sequence[Value]) -> list[Value]:
        lows = [(weight + 8 & 15) - 8 for weight in weights]
        highs = [(weight >> 4) + (weight >> 3 & 1) for weight in weights]
        return [part for parts in zip(_paired(highs), _paired(lows), strict=True) for part in parts]

    def add(self, totals: Sequence[Value], inputs: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        high, low = totals
        for index, x in enumerate(_paired(inputs)):
            high += dot_byte_pairs(self.k, x, factors[2 * index].view(I8))
            low += dot_byte_pairs(self.k, x, factors[2 * index + 1].view(I8))
        return [high, low]

    def start(self, of_ones: Sequence[Value], zero_point: Value) -> list[Value]:
        self._rest = [total * (128 - zero_point) for total in self.sums(of_ones)]
        return [total * -128 for total in of_ones]

    def sums(self, totals: Sequence[Value]) -> Sequence[Value]:
        halves = zip(*(total.split(2) for total in totals), self._rest, strict=True)
        weights = self.k.constant(16 | 1 << 16, vector(I32))
        return [dot_pairs(self.k, rest, joined(unpacked(high, low)).view(I32), weights) for high, low, rest in halves]


_METHODS = {DType.U8: _Quads, DType.I16: _Words}


def _paired(rows: Sequence[Value]) -> list[Value]:
    """Each two rows, interleaved."""
    rows = [*rows, rows[0].like(0)]
    return [joined(unpacked(a, b)) for a, b in zip(rows[::2], rows[1::2], strict=False)]


def depthwise(k: Builder, dtype: DType, weight: DType, odd_taps: int, form: Form) -> None:
    """`odd_taps` are left over when the taps are taken in fours."""
    slider = Slider(k, dtype)
    for piece in slider.pieces():
        panel, whole = k.variable(piece.first_panel), piece.last_panel.min(slider.windows.channels.last // LANES)
        for span in (span for span in (4, 2, 1) if span <= k.isa.batch):
            for first in k.range(panel.get(), piece.last_panel if span == 1 else whole - span + 1, span):
                _panels(slider, piece, first, span, weight, odd_taps, form)
                panel.set(first + span)


def _panels(slider: Slider, piece: Piece, first: Value, span: int, weight: DType, odd_taps: int, form: Form) -> None:
    k, windows, height = slider.k, slider.windows, slider.k.isa.batch // span
    method = _Nibbles(k) if k.isa.register_bits == 256 else _METHODS[slider.dtype](k)
    element, size = method.element, slider.dtype.itemsize
    sections = [slider.section(first + index) for index in range(span)]
    staged, last = slider.staged_weights, piece.last_pixel - piece.first_pixel - 1
    of_ones = [k.variable(zero) for zero in method.zeros]

    def stage(tap: Value, count: int) -> None:
        def row(each: Value) -> Value:
            panels = [tap_weights(k, section + slider.summation.weights, each, weight, element) for section in sections]
            return joined(panels * height)

        rows = [row(tap + n) for n in range(count)]
        factors = method.factors(rows)
        for index, factor in enumerate(factors):
            k.store(staged + tap * method.tap_bytes + index * _FACTOR_BYTES, factor)
        for total, result in zip(of_ones, method.add(of_ones, [rows[0].like(1)] * count, factors), strict=True):
            total.set(result)

    def accumulate(totals: Sequence[Value], entries: Sequence[Value], tap: Value, count: int) -> list[Value]:
        def row(each: Value) -> Value:
            pixels = (k.load(entry + each * windows.jobs.table_pitch) + first * (LANES * size) for entry in entries)
            return joined([k.load(pixel, vector(element, span * LANES)) for pixel in pixels])

        start = staged + tap * method.tap_bytes
        factors = [k.load(start + offset, vector(I32)) for offset in range(0, _TAPS * method.tap_bytes, _FACTOR_BYTES)]
        return method.add(totals, [row(tap + n) for n in range(count)], factors)

    in_fours = windows.jobs.taps - odd_taps
    for tap in k.range(0, in_fours, _TAPS):
        stage(tap, _TAPS)
    if odd_taps:
        stage(in_fours, odd_taps)
    initial = method.start(of_ones, slider.summation.zero_point)
    finish, lanes = Finisher(k, form, slider.ending, sections * height, method.is_woven), slider.lanes(first)
    for top in k.nonempty_range(0, last + 1, height):
        rows = [(top + row).min(last) * WORD for row in range(height)]  # past the end, the last pixel is done again
        entries = [windows.table + row for row in rows]
        totals = [k.variable(x) for x in (accumulate(initial, entries, in_fours, odd_taps) if odd_taps else initial)]
        for tap in k.range(0, in_fours, _TAPS):
            for total, result in zip(totals, accumulate(totals, entries, tap, _TAPS), strict=True):
                total.set(result)
        results = finish(*([each] for each in method.sums([total.get() for total in totals]))).split(height)
        for row, result in zip(rows, results, strict=True):
            target = k.load(windows.targets + row) + first * (LANES * form.output.itemsize)
            store_strided(k, target, result, lanes) if span == 1 else k.store(target, result)
