"""Depthwise convolutions of bytes, for a path that multiplies four bytes by four in one step.

A register holds 64 inputs of one tap: four panels of one pixel, or fewer panels of more pixels. Four taps' registers
are woven so that each 32-bit lane has one input's four taps. Weaving leaves the lanes in _ORDER, so the weights and the
epilogue are put in that order too, and packing the results undoes it.
"""

from collections.abc import Sequence

from torch_tpu.device_sim.codegen.builder import WORD, Builder
from torch_tpu.device_sim.codegen.primitives import QUAD_ORDER, dot_quads, woven
from torch_tpu.device_sim.codegen.values import I8, I32, LANES, Value, joined, vector
from torch_tpu.device_sim.kernels.epilogue import BATCH, Finisher, Form
from torch_tpu.device_sim.kernels.storage import store_strided
from torch_tpu.device_sim.kernels.windowed.sliding import Slider, tap_weights
from torch_tpu.device_sim.kernels.windowed.windows import Piece
from torch_tpu.ir.tensors import DType

_ORDER = tuple(4 * QUAD_ORDER[lane // 4] + lane % 4 for lane in range(BATCH * LANES))  # its own inverse
_REGISTER_BYTES = BATCH * LANES


def depthwise_quads(k: Builder, weight: DType, odd_taps: int, form: Form) -> None:
    """`odd_taps` are left over when the taps are taken in fours."""
    slider = Slider(k, DType.U8)
    for piece in slider.pieces():
        panel, whole = k.variable(piece.first_panel), piece.last_panel.min(slider.windows.channels.last // LANES)
        for span in (4, 2, 1):
            for first in k.range(panel.get(), piece.last_panel if span == 1 else whole - span + 1, span):
                _panels(slider, piece, first, span, weight, odd_taps, form)
                panel.set(first + span)


def _panels(slider: Slider, piece: Piece, first: Value, span: int, weight: DType, odd_taps: int, form: Form) -> None:
    k, windows, height = slider.k, slider.windows, BATCH // span
    sections = [slider.section(first + index) for index in range(span)]
    staged, last = slider.staged_weights, piece.last_pixel - piece.first_pixel - 1
    ones, sums = k.constant(0x01010101, vector(I32)), [k.variable(0, vector(I32)) for _ in range(BATCH)]

    def stage(tap: Value, count: int) -> None:
        def row(each: Value) -> Value:
            panels = [tap_weights(k, section + slider.summation.weights, each, weight, I8) for section in sections]
            return joined(panels * height)

        for index, (total, quads) in enumerate(zip(sums, woven([row(tap + n) for n in range(count)]), strict=True)):
            k.store(staged + (tap + index) * _REGISTER_BYTES, quads)
            total.set(dot_quads(k, total, ones, quads))

    def accumulate(totals: Sequence[Value], entries: Sequence[Value], tap: Value, count: int) -> list[Value]:
        def row(each: Value) -> Value:
            pixels = (k.load(entry + each * windows.jobs.table_pitch) + first * LANES for entry in entries)
            return joined([k.load(pixel, vector(I8, span * LANES)) for pixel in pixels])

        factors = (k.load(staged + (tap + index) * _REGISTER_BYTES, vector(I32)) for index in range(BATCH))
        inputs = woven([row(tap + n) for n in range(count)])
        return [dot_quads(k, *operands) for operands in zip(totals, inputs, factors, strict=True)]

    in_fours = windows.jobs.taps - odd_taps
    for tap in k.range(0, in_fours, 4):
        stage(tap, 4)
    if odd_taps:
        stage(in_fours, odd_taps)
    initial = [total * -slider.summation.zero_point for total in sums]
    finish, lanes = Finisher(k, form, slider.ending, sections * height, _ORDER), slider.lanes(first)
    for top in k.nonempty_range(0, last + 1, height):
        rows = [(top + row).min(last) * WORD for row in range(height)]  # past the end, the last pixel is done again
        entries = [windows.table + row for row in rows]
        totals = [k.variable(x) for x in (accumulate(initial, entries, in_fours, odd_taps) if odd_taps else initial)]
        for tap in k.range(0, in_fours, 4):
            for total, result in zip(totals, accumulate(totals, entries, tap, 4), strict=True):
                total.set(result)
        results = finish(*([total.get()] for total in totals)).pick(_ORDER).split(height)
        for row, result in zip(rows, results, strict=True):
            target = k.load(windows.targets + row) + first * (LANES * form.output.itemsize)
            store_strided(k, target, result, lanes) if span == 1 else k.store(target, result)
