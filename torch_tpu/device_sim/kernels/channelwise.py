"""Sliding windows that keep channels apart: depthwise convolutions and pools."""

import math
from collections.abc import Callable

import numpy as np

from torch_tpu.device_sim.codegen.builder import WORD, Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import dot_pairs
from torch_tpu.device_sim.codegen.values import F32, I16, I32, LANES, Value, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, Finisher, Form
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher
from torch_tpu.device_sim.kernels.staging import nibbles
from torch_tpu.device_sim.kernels.storage import encode, extreme, load, store_strided, stored_type
from torch_tpu.device_sim.kernels.walk import NO_ENDING
from torch_tpu.device_sim.kernels.windows import Channels, WindowPlan, Windows, window_geometry
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv, Pool
from torch_tpu.ir.packing import PANEL, epilogue_bytes
from torch_tpu.ir.tensors import DType

_CHUNK_PIXELS = 64
_ROWS = 4
_WEIGHT_BYTES = 8 * LANES  # of scratch for each tap


def channelwise_launcher(op: Conv | Pool, isa: Isa) -> Launcher:
    x, epilogue = op.inputs[0].type, Epilogue(op) if op.epilogue else None
    weight = op.weight.dtype if isinstance(op, Conv) else None
    code = kernel(channelwise, isa, x.dtype, weight, epilogue and epilogue.form)
    fill = np.array(x.zero_point if epilogue else -math.inf if x.dtype.is_float else x.qmin, x.dtype.numpy)

    def launch(command: Compute) -> Launch:
        channels = command.output.shape[-1]
        outputs = Channels(0, channels, channels, -(-channels // PANEL), PANEL)
        plan = WindowPlan(window_geometry(op, command), outputs, _CHUNK_PIXELS, _ROWS, np.broadcast_to(fill, channels))
        ending = epilogue.record(command) if epilogue else NO_ENDING
        record = [*ending, x.zero_point, epilogue_bytes(op), plan.scratch, *plan.record]
        return Launch(code, record, plan.vectors * (8 + 2 * op.depth), plan.scratch + _WEIGHT_BYTES * (op.depth + 1))

    return launch


def channelwise(k: Builder, dtype: DType, weight: DType | None, form: Form | None) -> None:
    """A depthwise convolution if there is a `weight`, else a sum if there is an epilogue, else a max.

    Integer sums take stored values, and start from what cancels the zero point. They may wrap on the way.
    """
    call = Call(k)
    ending, (zero_point, weights_offset, staged_offset) = call.take(Ending), call.words(3)
    windows, staged = Windows(k, call), call.scratch + staged_offset
    taps, pitch = windows.jobs.taps, windows.jobs.table_pitch
    element = form.term_type if form else F32 if dtype.is_float else stored_type(dtype)
    paired, kind = weight is not None and element == I32, vector(element)

    def stage_weights(source: Value) -> Value:
        """Returns their sum."""
        assert weight is not None
        total = k.variable(0, kind)
        for tap in k.range(0, taps, 1 + paired):
            if paired:
                first, second = (_weights(k, source, tap + n, weight, I16) for n in (0, 1))
                second = (tap + 1 < taps).select(second, 0)
                k.store(staged + tap // 2 * 4 * LANES, first.interleave(second))
                total.set(total + first + second)
            else:
                k.store(staged + tap * (bits_of(kind) // 8), _weights(k, source, tap, weight, element))
                total.set(total + _weights(k, source, tap, weight, element))
        return total.get()

    def accumulate(total: Value, tap: Value, entry: Value, column: Value) -> Value:
        def seen(index: Value, into: object) -> Value:
            return load(k, k.load(entry + index * pitch) + column, dtype, into)

        if paired:
            x = seen(tap, I16).interleave(seen((tap + 1).min(taps - 1), I16)).view(I32)
            return dot_pairs(k, total, x, k.load(staged + tap * 2 * LANES, kind))
        if weight:
            return seen(tap, element).multiply_add(k.load(staged + tap * (bits_of(kind) // 8), kind), total)
        if form:
            return total + seen(tap, element)
        x = seen(tap, element)
        return total.intrinsic("umax", x) if dtype.itemsize == 1 else extreme(total, x, "max")

    for piece in windows.pieces():
        windows.fill_table(piece, piece.source, [axis.source_stride for axis in windows.axes])
        for panel in k.range(piece.first_panel, piece.last_panel):
            channel, lanes = panel * PANEL, (windows.channels.last - panel * PANEL).min(PANEL)
            finish: Callable[[Value], Value]
            if form:
                section = call.resolve(ending.region, ending.offset) + panel * ending.step
                finish, count = Finisher(k, form, ending, section), taps.to(element).splat()
                count = stage_weights(section + weights_offset) if weight else count
                initial = count.like(0) if form.real else count * -zero_point
            else:
                finish, initial = (lambda best: encode(best, dtype)), load(k, windows.padding, dtype, element)
            done = k.variable(0)
            for height in (_ROWS, 1):
                for top in k.range(done.get(), piece.last_pixel - piece.first_pixel - height + 1, height):
                    totals = [k.variable(initial) for _ in range(height)]
                    for tap in k.range(0, taps, 1 + paired):
                        for row, total in enumerate(totals):
                            entry = windows.table + (top + row) * WORD
                            total.set(accumulate(total, tap, entry, channel * dtype.itemsize))
                    for row, total in enumerate(totals):
                        target = k.load(windows.targets + (top + row) * WORD)
                        store_strided(
                            k, target + channel * (form.output if form else dtype).itemsize, finish(total), lanes
                        )
                    done.set(top + height)


def _weights(k: Builder, source: Value, tap: Value, dtype: DType, element: object) -> Value:
    if dtype is DType.I4:
        return nibbles(k, source + tap * (LANES // 2), LANES).to(element)
    return load(k, source + tap * (LANES * dtype.itemsize), dtype, element)
