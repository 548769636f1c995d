"""Sliding windows that keep channels apart: depthwise convolutions and pools."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import PAIRED_ORDER, dot_pairs, paired
from torch_tpu.device_sim.codegen.values import F32, I16, LANES, Type, Value, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import Epilogue, finish_rows
from torch_tpu.device_sim.kernels.launch import Launch, Launcher
from torch_tpu.device_sim.kernels.storage import encode, extreme, load, store_strided, stored_type, working_type
from torch_tpu.device_sim.kernels.walk import NO_ENDING
from torch_tpu.device_sim.kernels.windowed import depthwise
from torch_tpu.device_sim.kernels.windowed.sliding import Slider, Summation, tap_weights
from torch_tpu.device_sim.kernels.windowed.windows import Channels, Piece, WindowPlan, window_geometry
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv, Pool
from torch_tpu.ir.packing import PANEL, epilogue_bytes
from torch_tpu.ir.tensors import DType

_CHUNK_PIXELS = 112
_ROWS = 4
_VECTOR_BYTES = 8 * LANES  # at most


def channelwise_launcher(op: Conv | Pool, isa: Isa) -> Launcher:
    x, epilogue = op.inputs[0].type, Epilogue(op) if op.epilogue else None
    weight, finish, cycles_a_tap = op.weight.dtype if isinstance(op, Conv) else None, 0, 2.0
    weaves = depthwise.suits(isa, op.depth, x.dtype)
    if not epilogue:
        code = kernel(window_maxima, isa, x.dtype)
    elif weaves and weight in (DType.I4, DType.I8) and not epilogue.form.wide:
        code, cycles_a_tap = (
            kernel(depthwise.depthwise, isa, x.dtype, weight, op.depth % 4, epilogue.form),
            x.dtype.itemsize / 2,
        )
    else:
        code = kernel(window_sums, isa, x.dtype, weight, epilogue.form.wide)
        finish = kernel(finish_rows, isa, epilogue.form)
    fill = np.array(x.zero_point if epilogue else -math.inf if x.dtype.is_float else x.qmin, x.dtype.numpy)

    def launch(command: Compute) -> Launch:
        channels = command.output.shape[-1]
        outputs = Channels(0, channels, channels, -(-channels // PANEL), PANEL)
        geometry = window_geometry(op, command)
        by_pixels = 4 * geometry.pixels > channels  # about where the convolutions on either side change over too
        plan = WindowPlan(geometry, outputs, _CHUNK_PIXELS, by_pixels, np.broadcast_to(fill, channels))
        summation = Summation(finish, op.output.dtype.itemsize, x.zero_point, epilogue_bytes(op), plan.scratch)
        record = [*summation, *(epilogue.record(command) if epilogue else NO_ENDING), *plan.record]
        work = int(plan.vectors * (4 + cycles_a_tap * op.depth))
        return Launch(code, record, work, plan.scratch + _VECTOR_BYTES * (op.depth + 3))

    return launch


def _panels(slider: Slider) -> Iterator[tuple[Piece, Value]]:
    for piece in slider.pieces():
        for panel in slider.k.range(piece.first_panel, piece.last_panel):
            yield piece, panel


def _combine(
    slider: Slider, piece: Piece, panel: Value, initial: Value, element: Type, at_once: int, step: Callable[..., Value]
) -> Iterator[tuple[Value, Value]]:
    """Yields each pixel's number and result. `step` takes the result so far, a tap, and `at_once` taps' inputs."""
    k, jobs, done = slider.k, slider.windows.jobs, slider.k.variable(0)
    for height in (_ROWS, 1):
        for top in k.range(done.get(), piece.last_pixel - piece.first_pixel - height + 1, height):
            results = [k.variable(initial) for _ in range(height)]
            for tap in k.nonempty_range(0, jobs.taps, at_once):
                taps = [tap, (tap + 1).min(jobs.taps - 1)][:at_once]
                entries = [slider.windows.table + top * WORD + each * jobs.table_pitch for each in taps]
                for row, result in enumerate(results):
                    pixels = (k.load(entry + row * WORD) + panel * PANEL * slider.dtype.itemsize for entry in entries)
                    result.set(step(result, tap, *(load(k, pixel, slider.dtype, element) for pixel in pixels)))
            for row, result in enumerate(results):
                yield top + row, result
            done.set(top + height)


def window_maxima(k: Builder, dtype: DType) -> None:
    slider, element = Slider(k, dtype), F32 if dtype.is_float else stored_type(dtype)

    def step(best: Value, tap: Value, x: Value) -> Value:
        return best.intrinsic("umax", x) if dtype.itemsize == 1 else extreme(best, x, "max")

    least = load(k, slider.windows.padding, dtype, element)
    for piece, panel in _panels(slider):
        for pixel, best in _combine(slider, piece, panel, least, element, 1, step):
            target = k.load(slider.windows.targets + pixel * WORD) + panel * PANEL * dtype.itemsize
            store_strided(k, target, encode(best, dtype), slider.lanes(panel))


def window_sums(k: Builder, dtype: DType, weight: DType | None, wide: bool) -> None:
    """Integer sums take stored values, and start from what cancels the zero point. They may wrap on the way."""
    slider, kind = Slider(k, dtype), vector(working_type(dtype, wide))
    summation, taps = slider.summation, slider.windows.jobs.taps
    pairs, size = weight is not None and not (wide or dtype.is_float), bits_of(kind) // 8
    element, at_once, order = (I16, 2, PAIRED_ORDER) if pairs else (kind.element, 1, range(LANES))
    staged, sums = slider.staged_weights, k.stack(_CHUNK_PIXELS * size)

    def stage_weights(source: Value, storage: DType) -> Value:
        """Returns their sum."""
        total = k.variable(0, kind)
        for tap in k.range(0, taps, at_once):
            first = tap_weights(k, source, tap, storage, element)
            second = (tap + 1 < taps).select(tap_weights(k, source, tap + 1, storage, element), 0) if pairs else 0
            k.store(staged + tap * (size // at_once), paired(first, first.like(second)) if pairs else first)
            total.set(total + first + second)
        return total.get()

    def step(total: Value, tap: Value, *inputs: Value) -> Value:
        if weight is None:
            return total + inputs[0]
        factors = k.load(staged + tap * (size // at_once), kind)
        return dot_pairs(k, total, paired(*inputs), factors) if pairs else inputs[0].multiply_add(factors, total)

    for piece, panel in _panels(slider):
        section = slider.section(panel)
        count = stage_weights(section + summation.weights, weight) if weight else taps.to(kind.element).splat()
        initial = count.like(0) if dtype.is_float else (count * -summation.zero_point).pick(order)
        for pixel, total in _combine(slider, piece, panel, initial, element, at_once, step):
            k.store(sums + pixel * size, total.pick(order))
        outputs = (
            slider.windows.targets,
            piece.last_pixel - piece.first_pixel,
            panel * PANEL * summation.output_itemsize,
        )
        k.invoke(summation.finish, sums, *outputs, slider.lanes(panel), section, slider.ending_record)
