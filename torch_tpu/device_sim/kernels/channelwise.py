"""Sliding windows that keep channels apart: depthwise convolutions and pools."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import PAIRED_ORDER, dot_pairs, paired
from torch_tpu.device_sim.codegen.values import F32, I16, LANES, Type, Value, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, finish_rows
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher
from torch_tpu.device_sim.kernels.staging import nibbles
from torch_tpu.device_sim.kernels.storage import encode, extreme, load, store_strided, stored_type, working_type
from torch_tpu.device_sim.kernels.walk import NO_ENDING
from torch_tpu.device_sim.kernels.windows import Channels, Piece, WindowPlan, Windows, window_geometry
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv, Pool
from torch_tpu.ir.packing import PANEL, epilogue_bytes
from torch_tpu.ir.tensors import DType

_CHUNK_PIXELS = 112
_ROWS = 4
_VECTOR_BYTES = 8 * LANES  # at most


class Summation(NamedTuple):
    finish: Word
    output_itemsize: Word
    zero_point: Word
    weights: Word  # their place in a panel
    staged_weights: Word  # their place in scratch


def channelwise_launcher(op: Conv | Pool, isa: Isa) -> Launcher:
    x, epilogue = op.inputs[0].type, Epilogue(op) if op.epilogue else None
    if epilogue:
        code = kernel(window_sums, isa, x.dtype, op.weight.dtype if isinstance(op, Conv) else None, epilogue.form.wide)
        finish, fill = kernel(finish_rows, isa, epilogue.form), np.array(x.zero_point, x.dtype.numpy)
    else:
        code = kernel(window_maxima, isa, x.dtype)
        finish, fill = 0, np.array(-math.inf if x.dtype.is_float else x.qmin, x.dtype.numpy)

    def launch(command: Compute) -> Launch:
        channels = command.output.shape[-1]
        outputs = Channels(0, channels, channels, -(-channels // PANEL), PANEL)
        plan = WindowPlan(window_geometry(op, command), outputs, _CHUNK_PIXELS, _ROWS, np.broadcast_to(fill, channels))
        summation = Summation(finish, op.output.dtype.itemsize, x.zero_point, epilogue_bytes(op), plan.scratch)
        record = [*summation, *(epilogue.record(command) if epilogue else NO_ENDING), *plan.record]
        return Launch(code, record, plan.vectors * (8 + 2 * op.depth), plan.scratch + _VECTOR_BYTES * (op.depth + 1))

    return launch


class _Slider:
    def __init__(self, k: Builder, dtype: DType) -> None:
        self.k, self.dtype, self.call = k, dtype, Call(k)
        self.summation, self.ending_record = self.call.take(Summation), self.call.address
        self.ending, self.windows = self.call.take(Ending), Windows(k, self.call)

    def panels(self) -> Iterator[tuple[Piece, Value, Value]]:
        """Each piece's panels, and their numbers of channels."""
        for piece in self.windows.pieces():
            self.windows.fill_table(piece, piece.source, [axis.source_stride for axis in self.windows.axes])
            for panel in self.k.range(piece.first_panel, piece.last_panel):
                yield piece, panel, (self.windows.channels.last - panel * PANEL).min(PANEL)

    def combine(
        self, piece: Piece, panel: Value, initial: Value, element: Type, at_once: int, step: Callable[..., Value]
    ) -> Iterator[tuple[Value, Value]]:
        """Yields each pixel's number and result. `step` takes the result so far, a tap, and `at_once` taps' inputs."""
        k, jobs, done = self.k, self.windows.jobs, self.k.variable(0)
        for height in (_ROWS, 1):
            for top in k.range(done.get(), piece.last_pixel - piece.first_pixel - height + 1, height):
                results = [k.variable(initial) for _ in range(height)]
                for tap in k.range(0, jobs.taps, at_once):
                    taps = [tap, (tap + 1).min(jobs.taps - 1)][:at_once]
                    entries = [self.windows.table + top * WORD + each * jobs.table_pitch for each in taps]
                    for row, result in enumerate(results):
                        pixels = (k.load(entry + row * WORD) + panel * PANEL * self.dtype.itemsize for entry in entries)
                        result.set(step(result, tap, *(load(k, pixel, self.dtype, element) for pixel in pixels)))
                for row, result in enumerate(results):
                    yield top + row, result
                done.set(top + height)


def window_maxima(k: Builder, dtype: DType) -> None:
    slider, element = _Slider(k, dtype), F32 if dtype.is_float else stored_type(dtype)

    def step(best: Value, tap: Value, x: Value) -> Value:
        return best.intrinsic("umax", x) if dtype.itemsize == 1 else extreme(best, x, "max")

    least = load(k, slider.windows.padding, dtype, element)
    for piece, panel, lanes in slider.panels():
        for pixel, best in slider.combine(piece, panel, least, element, 1, step):
            target = k.load(slider.windows.targets + pixel * WORD) + panel * PANEL * dtype.itemsize
            store_strided(k, target, encode(best, dtype), lanes)


def window_sums(k: Builder, dtype: DType, weight: DType | None, wide: bool) -> None:
    """Integer sums take stored values, and start from what cancels the zero point. They may wrap on the way."""
    slider, kind = _Slider(k, dtype), vector(working_type(dtype, wide))
    summation, ending, taps = slider.summation, slider.ending, slider.windows.jobs.taps
    pairs, size = weight is not None and not (wide or dtype.is_float), bits_of(kind) // 8
    element, at_once, order = (I16, 2, PAIRED_ORDER) if pairs else (kind.element, 1, range(LANES))
    staged, sums = slider.call.scratch + summation.staged_weights, k.stack(_CHUNK_PIXELS * size)

    def stage_weights(source: Value, storage: DType) -> Value:
        """Returns their sum."""
        total = k.variable(0, kind)
        for tap in k.range(0, taps, at_once):
            first = _weights(k, source, tap, storage, element)
            second = (tap + 1 < taps).select(_weights(k, source, tap + 1, storage, element), 0) if pairs else 0
            k.store(staged + tap * (size // at_once), paired(first, first.like(second)) if pairs else first)
            total.set(total + first + second)
        return total.get()

    def step(total: Value, tap: Value, *inputs: Value) -> Value:
        if weight is None:
            return total + inputs[0]
        factors = k.load(staged + tap * (size // at_once), kind)
        return dot_pairs(k, total, paired(*inputs), factors) if pairs else inputs[0].multiply_add(factors, total)

    for piece, panel, lanes in slider.panels():
        section = slider.call.resolve(ending.region, ending.offset) + panel * ending.step
        count = stage_weights(section + summation.weights, weight) if weight else taps.to(kind.element).splat()
        initial = count.like(0) if dtype.is_float else (count * -summation.zero_point).pick(order)
        for pixel, total in slider.combine(piece, panel, initial, element, at_once, step):
            k.store(sums + pixel * size, total.pick(order))
        outputs = (
            slider.windows.targets,
            piece.last_pixel - piece.first_pixel,
            panel * PANEL * summation.output_itemsize,
        )
        k.invoke(summation.finish, sums, *outputs, lanes, section, slider.ending_record)


def _weights(k: Builder, source: Value, tap: Value, dtype: DType, element: Type) -> Value:
    if dtype is DType.I4:
        return nibbles(k, source + tap * (LANES // 2), LANES).to(element)
    return load(k, source + tap * (LANES * dtype.itemsize), dtype, element)
