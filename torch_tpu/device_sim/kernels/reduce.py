"""Reduce and Resample: each output combines inputs along some axes."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import F32, F64, I32, I64, LANES, Type, Value, bits_of, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, Form
from torch_tpu.device_sim.kernels.launch import (
    LOCAL,
    Call,
    Launch,
    Launcher,
    Strided,
    axes_record,
    local,
    merged_axes,
    unravel,
)
from torch_tpu.device_sim.kernels.storage import (
    INT32_MAX,
    decode,
    encode,
    extreme,
    is_wide,
    load,
    load_strided,
    stored_type,
    working_type,
)
from torch_tpu.device_sim.kernels.walk import BLOCK_ELEMENTS, NO_ENDING, Spot, Walk, walk_record
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Reduce, Resample
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.tensors import DType


class Runs(NamedTuple):
    """An output reduces `total` runs of `length` inputs. The axes of the runs follow, and take `axes_bytes`."""

    zero_point: Word
    total: Word
    length: Word
    stride: Word
    axes_bytes: Word


class Taps(NamedTuple):
    """The window holds positions `first` to `last` of the input's axis, `stride` apart."""

    zero_point: Word
    parameters: Word
    section_bytes: Word
    taps: Word
    first: Word
    last: Word
    stride: Word


def reduce_launcher(op: Reduce, isa: Isa) -> Launcher:
    x, epilogue = op.inputs[0], Epilogue(op) if op.epilogue else None
    across = op.axes[-1] == len(x.shape) - 1
    per_channel = epilogue is not None and epilogue.per_channel
    code = kernel(reduce, isa, op.mode, x.dtype, across, epilogue and epilogue.form, per_channel)
    reduced = slice(op.axes[0], op.axes[-1] + 1)

    def launch(command: Compute) -> Launch:
        window = command.inputs[0]
        axes = merged_axes(window.shape[reduced], [window.strides[reduced]])
        length, stride = axes.pop() if axes else (1, 0)
        outer = axes_record(axes)
        runs = Runs(x.type.zero_point, op.depth // length, length, stride, 8 * len(outer))
        operands = [local(window), local(command.output)]
        walk = walk_record(command.output.shape, operands, fixed=1, elements=BLOCK_ELEMENTS // op.depth)
        ending = epilogue.record(command) if epilogue else NO_ENDING
        return Launch(code, [*ending, *runs, *outer, *walk], math.prod(window.shape))

    return launch


def reduce(k: Builder, mode: str, dtype: DType, across: bool, form: Form | None, per_channel: bool) -> None:
    """With `across`, the last axis is reduced: lanes run along it, and are combined at the end."""
    call = Call(k)
    ending, runs, axes = call.take(Ending), call.take(Runs), call.address
    call.address += runs.axes_bytes
    walk, element = Walk(k, call, [None] * 2), working_type(dtype, form.wide if form else dtype is DType.I64)

    def inputs(spot: Spot, neutral: Value) -> Iterator[tuple[Value, Value]]:
        """Vectors of inputs, with their positions. Lanes past the end of a run hold `neutral`."""
        for run in k.range(runs.total):
            (start,) = unravel(k, axes, run, [spot.address(0)])
            for index in k.range(0, runs.length, LANES if across else 1):
                address, position = start + index * runs.stride, (run * runs.length + index).to(I32).splat()
                if not across:
                    yield load(k, address, dtype, element), position
                    continue
                count, lanes = (runs.length - index).min(LANES), k.lane_numbers(I32)
                x = decode(load_strided(k, address, runs.stride, count, stored_type(dtype)), dtype, element)
                yield (lanes < count).select(x, neutral), position + lanes

    def terms(spot: Spot) -> list[Value]:
        total = k.variable(0, vector(F64 if dtype.is_float else element))
        for x, _ in inputs(spot, runs.zero_point):
            total.set(total + (x if dtype.is_float else x - runs.zero_point))
        return [(total.fold(operator.add).splat() if across else total.get()).to(element)]

    def best_value(spot: Spot) -> Value:
        best = k.variable(_worst(k, element, mode))
        for x, _ in inputs(spot, _worst(k, element, mode)):
            best.set(extreme(best, x, mode))
        return encode(best.fold(lambda a, b: extreme(a, b, mode)).splat() if across else best, dtype)

    def best_position(spot: Spot) -> Value:
        worst = _worst(k, element, mode.removeprefix("arg"))
        best, where = k.variable(_rank(worst, mode)), k.variable(0, vector(I32))
        for x, position in inputs(spot, worst):
            rank = _rank(x, mode)
            where.set((rank > best).select(position, where))
            best.set(best.max(rank))
        return best.equals(best.fold(Value.max)).select(where, INT32_MAX).fold(Value.min).splat() if across else where

    for block in walk.blocks():
        if form:
            walk.finish(block, form, per_channel, ending, terms)
            continue
        for spot in walk.spots(block):
            spot.store(best_position(spot) if mode.startswith("arg") else best_value(spot))


def _worst(k: Builder, element: Type, mode: str) -> Value:
    least = -math.inf if element == F32 else -(2 ** (bits_of(element) - 1))
    return k.constant(least if mode == "max" else -least - 1, vector(element))


def _rank(x: Value, mode: str) -> Value:
    """An integer that is greater for a better value, and greatest for NaN."""
    if not x.is_float:
        return x if mode == "argmax" else ~x
    magnitude = abs(x).view(I32)
    return x.differs(x).select(
        magnitude.like(INT32_MAX), (x > 0 if mode == "argmax" else x < 0).select(magnitude, -magnitude)
    )


def resample_launcher(op: Resample, isa: Isa) -> Launcher:
    x, axis, last = op.inputs[0], op.axis, len(op.output.shape) - 1
    epilogue = Epilogue(op, is_wide(x.type)) if op.epilogue else None
    code, section_bytes = kernel(resample, isa, x.dtype, epilogue and epilogue.form), parameter_layout(op).block_bytes

    def launch(command: Compute) -> Launch:
        window, shape = command.inputs[0], command.output.shape
        first = int(op.indices[command.origin[axis] :][: shape[axis]].min())
        extent = first, first + window.shape[axis] - 1, window.strides[axis]
        taps = Taps(x.type.zero_point, command.parameters, section_bytes, op.depth, *extent)
        # The rows are the positions, and the columns the longest other axis if the positions are the channels.
        others = [i for i in range(last + 1) if i != axis]
        columns = last if axis != last else max(others, key=shape.__getitem__, default=None)
        order = [*(i for i in others if i != columns), axis, columns]
        source, target = local(window), local(command.output)
        operands = [
            Strided(LOCAL, source.offset, tuple(0 if i in (None, axis) else source.strides[i or 0] for i in order)),
            Strided(LOCAL, target.offset, tuple(0 if i is None else target.strides[i] for i in order)),
        ]
        walk = walk_record([1 if i is None else shape[i] for i in order], operands, fixed=2)
        ending = epilogue.record(command) if epilogue else NO_ENDING
        return Launch(code, [*ending, *taps, *walk], math.prod(shape) * op.depth)

    return launch


def resample(k: Builder, dtype: DType, form: Form | None) -> None:
    call = Call(k)
    ending, taps, walk = call.take(Ending), call.take(Taps), Walk(k, call, [None] * 2)
    element, sections = (
        working_type(dtype, form.wide if form else dtype is DType.I64),
        call.resolve(LOCAL, taps.parameters),
    )

    def inputs(spot: Spot) -> Iterator[tuple[Value, Value]]:
        """Each tap's inputs, and the address of its weight."""
        for tap in k.range(taps.taps):
            entry = sections + spot.row * taps.section_bytes + 4 * tap
            index = k.load(entry, I32).to(I64).clamp(taps.first, taps.last)  # damaged parameters stay in bounds
            address = spot.address(0) + (index - taps.first) * taps.stride
            raw = load_strided(k, address, walk.planes[0].column_stride, spot.lanes, stored_type(dtype))
            yield decode(raw, dtype, element), entry + 4 * taps.taps

    def terms(spot: Spot) -> list[Value]:
        total = k.variable(0, vector(element))
        for x, weight in inputs(spot):
            centred = x if dtype.is_float else x - taps.zero_point
            total.set(centred.multiply_add(k.load(weight, working_type(dtype)), total))
        return [total.get()]

    for block in walk.blocks():
        if form:
            walk.finish(block, form, False, ending, terms)
            continue
        for spot in walk.spots(block):
            best = k.variable(_worst(k, element, "max"))
            for x, _ in inputs(spot):
                best.set(extreme(best, x, "max"))
            spot.store(encode(best, dtype))
