"""TFLite's add, softmax and 16-bit sigmoid."""

import math
import operator

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Value, vector
from torch_tpu.device_sim.kernels.elementwise import elementwise_launch, elementwise_walk, is_dense
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, Form
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher, address_of, local, with_slack
from torch_tpu.device_sim.kernels.walk import Spot, Walk, walk_record
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops.tflite import NEWTON_START, SIGMOID_KNOTS, SUM_INTEGER_BITS, Logistic, StagedSum, TfliteSoftmax
from torch_tpu.ir.tensors import DType


def staged_sum_launcher(op: StagedSum, isa: Isa) -> Launcher:
    epilogue, dtypes = Epilogue(op), tuple(x.dtype for x in op.inputs)
    words = [*(x.type.zero_point for x in op.inputs), *op.factors, *op.shifts, op.lshift, -1 if op.subtract else 1]

    def launch(command: Compute) -> Launch:
        walk = elementwise_walk(command, fixed=epilogue.per_channel)
        code = kernel(staged_sum, isa, dtypes, epilogue.form, epilogue.per_channel, is_dense(walk, op))
        return Launch(code, [*epilogue.record(command), *words, *walk], 2 * math.prod(command.output.shape))

    return launch


def staged_sum(k: Builder, dtypes: tuple[DType, ...], form: Form, per_channel: bool, dense: bool) -> None:
    call = Call(k)
    ending, zero_points, factors, shifts = call.take(Ending), call.words(2), call.words(2), call.words(2)
    lshift, sign = call.words(2)
    walk = Walk(k, call, [dtype.itemsize if dense else None for dtype in (*dtypes, form.output)])

    def stage(spot: Spot, index: int) -> Value:
        x = spot.load(index, dtypes[index], I32) - zero_points[index] << lshift
        first = shifts[index].min(31)
        scaled = _shift_up(x.to(I64) * factors[index].to(I32).to(I64), first).to(I32)
        rest = shifts[index] - first
        return _shift_up(scaled + (scaled >> 31 & 0 - rest.min(1)), rest)  # a negative tie goes down

    for block in walk.blocks():
        walk.finish(block, form, per_channel, ending, lambda spot: [stage(spot, 0) + stage(spot, 1) * sign])


def softmax_launcher(op: TfliteSoftmax, isa: Isa) -> Launcher:
    code, table = kernel(softmax, isa), with_slack(op.exponentials)

    def launch(command: Compute) -> Launch:
        shape, operands = command.output.shape, [local(command.inputs[0]), local(command.output)]
        walk = walk_record(shape, operands, fixed=1, whole_rows=True)
        return Launch(code, [address_of(table), *walk], 4 * math.prod(shape), keep=table)

    return launch


def softmax(k: Builder) -> None:
    call = Call(k)
    (table,), walk = call.words(1), Walk(k, call, [1, 1])

    def inside(spot: Spot, x: Value) -> Value:
        return (k.lane_numbers(I32) < spot.lanes).select(x, 0)

    def powers(spot: Spot, peak: Value) -> Value:
        return inside(spot, _entries(k, table, peak - spot.load(0, DType.U8, I32) & 255).to(I64))

    for block in walk.blocks():
        for row in walk.rows(block):
            peaks, totals = k.variable(0, vector(I32)), k.variable(0, vector(I64))
            for spot in walk.along(block, row):
                peaks.set(peaks.max(inside(spot, spot.load(0, DType.U8, I32))))
            peak = peaks.fold(Value.max)
            for spot in walk.along(block, row):
                totals.set(totals + _shift_up(powers(spot, peak), k.constant(SUM_INTEGER_BITS)))
            total = totals.fold(operator.add)
            zeros = total.leading_zeros()
            reciprocal = _reciprocal((total << zeros).logical_shift(33))
            for spot in walk.along(block, row):
                shares = _high_product(powers(spot, peak), reciprocal)
                spot.store(_shift_up(shares, 55 + SUM_INTEGER_BITS - zeros).min(255).to(I8))


def _reciprocal(half: Value) -> Value:
    """1 / (2 × half), for `half` in [1/2, 1). Both have 31 fraction bits."""
    guess = _high_product(half, half.like(NEWTON_START[1])) + NEWTON_START[0]
    for _ in range(3):
        guess = guess + (_high_product(guess, 2**29 - _high_product(half, guess)) << 2)
    return (guess << 1).min(2**31 - 1)


def logistic_launcher(op: Logistic, isa: Isa) -> Launcher:
    code = kernel(logistic, isa, op.function, op.fraction_bits)
    return lambda command: elementwise_launch(code, [address_of(SIGMOID_KNOTS), op.gain, op.shift], command, 3)


def logistic(k: Builder, function: str, bits: int) -> None:
    call = Call(k)
    (table, gain, shift), walk = call.words(3), Walk(k, call, [None] * 2)
    for block in walk.blocks():
        for spot in walk.spots(block):
            argument = _shift_up(spot.load(0, DType.I16, I32) * gain, shift)
            knot, negative = abs(argument) >> bits, argument < 0
            low, high = (_entries(k, table, index.min(255)) for index in (knot, knot + 1))
            value = (low << bits) + (abs(argument) & (1 << bits) - 1) * (high - low)
            if function == "tanh":
                size = value + (2**7 - 2**23) >> 8
                spot.store(negative.select(-size, size).to(I16))
            else:
                size = (knot < 255).select(value + 2**9 >> 10, 2**15 - 1)
                spot.store(negative.select(2**15 - size, size).to(I16))


def _shift_up(x: Value, bits: Value) -> Value:
    """x / 2^bits, rounded half up."""
    return x + (1 << bits >> 1) >> bits


def _high_product(a: Value, b: Value) -> Value:
    return a * b + 2**30 >> 31


def _entries(k: Builder, table: Value, indices: Value) -> Value:
    result = k.constant(0, vector(I32))
    for lane in range(LANES):
        result = result.with_lane(lane, k.load(table + indices[lane].to(I64) * 4, I32))
    return result
