"""Softmax and Norm: a pass over each row for its statistics, and then the epilogue."""

import math
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import halves, multiply_low
from torch_tpu.device_sim.codegen.values import F32, F64, I8, I16, I32, I64, LANES, Value, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, Form, shifted_halves
from torch_tpu.device_sim.kernels.formula import exp
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher, local
from torch_tpu.device_sim.kernels.storage import extreme, load
from torch_tpu.device_sim.kernels.walk import Block, Spot, Walk, block_rows_for, walk_record
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import EXP2_BITS, EXP2_CUBIC, NORM_BITS, SOFTMAX_BITS, Norm, Softmax
from torch_tpu.ir.tensors import DType

_BLOCK_ELEMENTS = 8192
_LONGEST_SHORT_ROW = LANES * (2 ** (32 - SOFTMAX_BITS) - 1)  # each lane's sum of powers fits 32 bits
_STATISTICS_BYTES = 4 * WORD  # for each row of a block, at the start of scratch


class Exponent(NamedTuple):
    multiplier: Word
    rshift: Word
    limit: Word


class Moments(NamedTuple):
    zero_point: Word
    centre: Word
    eps: Word  # an integer, or the bits of a double
    limit: Word


def _launcher(code: int, epilogue: Epilogue, words: Sequence[int]) -> Launcher:
    def launch(command: Compute) -> Launch:
        shape, operands = command.output.shape, [*map(local, command.inputs), local(command.output)]
        walk = walk_record(shape, operands, fixed=1, whole_rows=True, elements=_BLOCK_ELEMENTS)
        scratch = block_rows_for(shape[-1], _BLOCK_ELEMENTS) * (_STATISTICS_BYTES + 4 * (shape[-1] + LANES))
        return Launch(code, [*epilogue.record(command), *words, *walk], 3 * math.prod(shape), scratch)

    return launch


def softmax_launcher(op: Softmax, isa: Isa) -> Launcher:
    epilogue = Epilogue(op)
    masked, long = len(op.inputs) > 1, op.output.shape[-1] > _LONGEST_SHORT_ROW
    code = kernel(softmax, isa, op.inputs[0].dtype, masked, long, epilogue.form, epilogue.per_channel)
    return _launcher(code, epilogue, Exponent(op.exp_multiplier, op.exp_rshift, op.exp_limit))


def norm_launcher(op: Norm, isa: Isa) -> Launcher:
    epilogue, x = Epilogue(op), op.inputs[0]
    code = kernel(norm, isa, x.dtype, x.type.magnitude > op.limit, epilogue.form, epilogue.per_channel)
    eps = struct.unpack("q", struct.pack("d", op.eps))[0] if x.dtype.is_float else op.int_eps
    return _launcher(code, epilogue, Moments(x.type.zero_point, op.centre, eps, op.limit))


def _statistics(call: Call, block: Block, row: Value) -> Value:
    return call.scratch + (row - block.first_row) * _STATISTICS_BYTES


def _inside(k: Builder, spot: Spot) -> Value:
    return k.lane_numbers(I16) < spot.lanes


def softmax(k: Builder, dtype: DType, masked: bool, long: bool, form: Form, per_channel: bool) -> None:
    call = Call(k)
    ending, exponent, walk = (
        call.take(Ending),
        call.take(Exponent),
        Walk(k, call, [dtype.itemsize, *[None] * masked, form.output.itemsize]),
    )
    element, read = form.term_type, F32 if form.real else I16
    least, summed = (-math.inf, F64) if form.real else (-(2**15), I64 if long else I32)

    def kept(spot: Spot) -> Value:
        return _inside(k, spot) & spot.raw(1, I8).differs(0) if masked else _inside(k, spot)

    def power_address(spot: Spot) -> Value:
        index = (spot.row - spot.block.first_row) * (walk.grid.columns + LANES) + spot.column
        return call.scratch + walk.grid.block_rows * _STATISTICS_BYTES + 4 * index

    def terms(spot: Spot) -> list[Value]:
        powers = k.load(power_address(spot), vector(element))
        reciprocal = k.load(_statistics(call, spot.block, spot.row), element)
        if form.real:
            return [kept(spot).select(powers * reciprocal, 0)]
        even, odd = (multiply_low(half, reciprocal.splat().view(I64)) for half in halves(powers))
        return [shifted_halves(even, odd, powers.like(30))]

    for block in walk.blocks():
        for row in walk.rows(block):
            peaks, totals = k.variable(least, vector(read)), k.variable(0, vector(summed))
            for spot in walk.along(block, row):
                peaks.set(extreme(peaks, kept(spot).select(load(k, spot.address(0), dtype, read), least), "max"))
            peak = peaks.fold(lambda a, b: extreme(a, b, "max"))
            for spot in walk.along(block, row):
                x, keeps = load(k, spot.address(0), dtype, read), kept(spot)
                powers = keeps.select(exp(x - peak), 0) if form.real else _integer_power(peak - x, keeps, exponent)
                k.store(power_address(spot), powers)
                totals.set(totals + powers.to(summed, unsigned=True))
            total = totals.to(F64 if form.real else I64, unsigned=True).fold(operator.add)
            reciprocal = 1 / total if form.real else (1 << SOFTMAX_BITS + 30) // total.max(1)
            k.store(_statistics(call, block, row), reciprocal.to(element))
        walk.finish(block, form, per_channel, ending, terms)


def _integer_power(below: Value, kept: Value, exponent: Exponent) -> Value:
    """`below` has unsigned 16-bit lanes, and so has the cubic, of which a register then takes twice as many."""
    limited = below.intrinsic("umin", exponent.limit).to(I32, unsigned=True)
    scaled = (limited * exponent.multiplier).logical_shift(exponent.rshift)
    f = (scaled.to(I16) << 16 - EXP2_BITS).to(I32, unsigned=True)

    def times_f(factor: Value) -> Value:
        return (f * factor.to(I32, unsigned=True)).logical_shift(16).to(I16)

    a, b, c = EXP2_CUBIC
    fraction = kept.select((1 << EXP2_BITS) - times_f(a - times_f(b - times_f(below.like(c)))), 0)
    power = fraction.to(I32, unsigned=True) << SOFTMAX_BITS - EXP2_BITS
    return power.logical_shift(scaled.logical_shift(EXP2_BITS).min(31))


def norm(k: Builder, dtype: DType, shifts: bool, form: Form, per_channel: bool) -> None:
    """With `shifts`, a row may hold values too large to sum as they are."""
    call = Call(k)
    ending, moments, walk = call.take(Ending), call.take(Moments), Walk(k, call, [dtype.itemsize, form.output.itemsize])
    length = walk.grid.columns

    def values(spot: Spot) -> Value:
        x = load(k, spot.address(0), dtype, F64 if form.real else I32)
        return x if form.real else x - moments.zero_point

    def shifted(spot: Spot, shift: Value) -> Value:
        return values(spot) + (1 << shift >> 1) >> shift if shifts else values(spot)

    def row_shift(block: Block, row: Value) -> Value:
        peaks = k.variable(1, vector(I32))
        for spot in walk.along(block, row):
            peaks.set(peaks.max(_inside(k, spot).select(abs(values(spot)), 0)))
        return 64 - ((peaks.fold(Value.max).to(I64) - 1) // moments.limit).leading_zeros()

    def real_statistics(block: Block, row: Value) -> list[Value]:
        totals, squares = k.variable(0, vector(F64)), k.variable(0, vector(F64))
        for spot in walk.along(block, row):
            totals.set(totals + _inside(k, spot).select(values(spot), 0))
        mean = totals.fold(operator.add) * moments.centre / length
        for spot in walk.along(block, row):
            deviation = _inside(k, spot).select(values(spot) - mean, 0)
            squares.set(deviation.multiply_add(deviation, squares))
        return [mean, 1 / (squares.fold(operator.add) / length + moments.eps.view(F64)).intrinsic("sqrt")]

    def integer_statistics(block: Block, row: Value) -> list[Value]:
        totals, squares = k.variable(0, vector(I32)), k.variable(0, vector(I64, LANES // 2))
        shift = row_shift(block, row) if shifts else k.constant(0)
        for spot in walk.along(block, row):
            x = _inside(k, spot).select(shifted(spot, shift), 0)
            totals.set(totals + x)
            squares.set(sum((multiply_low(half, half) for half in halves(x)), squares.get()))
        total = totals.fold(operator.add).to(I64) * moments.centre
        eps = (moments.eps >> 2 * shift).max(1)
        spread = (length * squares.fold(operator.add) - total * total + eps).clamp(1, 2**62 - 1)
        headroom = spread.leading_zeros() - 2 >> 1
        return [total, (1 << 60) // _whole_root(spread << 2 * headroom), 60 - NORM_BITS - headroom, shift]

    def terms(spot: Spot) -> list[Value]:
        total, factor, rshift, shift = Reader(k, _statistics(call, spot.block, spot.row)).words(4)
        if form.real:
            return [((values(spot) - total.view(F64)) * factor.view(F64)).to(F32)]
        deviation = shifted(spot, shift) * length - total
        if form.wide:
            return [deviation.to(I64) * factor >> rshift]
        even, odd = (multiply_low(half, half.like(factor)) for half in halves(deviation))
        first = rshift.min(32)
        low, high = even.logical_shift(first).view(I32), (odd << 32 - first).view(I32)
        return [low.pick((lane + lane % 2 * LANES for lane in range(LANES)), high) >> rshift - first]

    for block in walk.blocks():
        for row in walk.rows(block):
            for index, value in enumerate((real_statistics if form.real else integer_statistics)(block, row)):
                k.store(_statistics(call, block, row) + index * WORD, value)
        walk.finish(block, form, per_channel, ending, terms)


def _whole_root(square: Value) -> Value:
    """A double's root of a 62-bit integer is within one of the answer."""
    root = square.to(F64).intrinsic("sqrt").to(I64)
    return root - (root * root > square) + ((root + 1) * (root + 1) <= square)
