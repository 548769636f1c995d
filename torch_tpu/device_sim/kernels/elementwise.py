"""Ops whose every output depends on one element of each input."""

import math
import operator
from collections.abc import Sequence

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Value, vector
from torch_tpu.device_sim.kernels.epilogue import Ending, Epilogue, Form
from torch_tpu.device_sim.kernels.launch import LOCAL, Call, Launch, Launcher, local
from torch_tpu.device_sim.kernels.storage import decode, encode, extreme, is_wide, stored_type, working_type
from torch_tpu.device_sim.kernels.walk import Spot, Walk, column_strides, walk_record
from torch_tpu.ir import ops
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.tensors import DType

_COMPARISONS = {"eq": Value.equals, "ne": Value.differs, "lt": operator.lt, "le": operator.le}


def elementwise_launch(code: int, words: Sequence[int], command: Compute, cycles: float) -> Launch:
    """A launch that walks the command's inputs and output, at about `cycles` for each element."""
    return Launch(code, [*words, *_walk(command)], int(cycles * math.prod(command.output.shape)))


def _walk(command: Compute, fixed: int = 0) -> list[int]:
    return walk_record(command.output.shape, [*map(local, command.inputs), local(command.output)], fixed=fixed)


def arithmetic_launcher(op: ops.WeightedSum | ops.Mul | ops.Div, isa: Isa) -> Launcher:
    epilogue = Epilogue(op, is_wide(*(x.type for x in op.inputs)))
    dtypes = tuple(x.dtype for x in op.inputs)
    words = [op.lshift if isinstance(op, ops.Div) else 0, *(x.type.zero_point for x in op.inputs)]
    sizes, cycles = [x.dtype.itemsize for x in (*op.inputs, op.output)], 8 if isinstance(op, ops.Div) else 1

    def launch(command: Compute) -> Launch:
        walk = _walk(command, fixed=epilogue.per_channel)
        dense = column_strides(walk, len(sizes)) == sizes
        code = kernel(arithmetic, isa, op.kind, dtypes, epilogue.form, epilogue.per_channel, dense)
        return Launch(code, [*epilogue.record(command), *words, *walk], cycles * math.prod(command.output.shape))

    return launch


def arithmetic(k: Builder, kind: str, dtypes: tuple[DType, ...], form: Form, per_channel: bool, dense: bool) -> None:
    call = Call(k)
    ending, (lshift, *zero_points) = call.take(Ending), call.words(1 + len(dtypes))
    walk = Walk(k, call, [dtype.itemsize if dense else None for dtype in (*dtypes, form.output)])

    def terms(spot: Spot) -> list[Value]:
        values = [spot.load(index, dtype, form.term_type) for index, dtype in enumerate(dtypes)]
        if not form.real:
            values = [x - zero_point for x, zero_point in zip(values, zero_points, strict=True)]
        if kind == ops.WeightedSum.kind:
            return values
        a, b = values
        if kind == ops.Mul.kind:
            return [a * b]
        if form.real:
            return [a / b]
        quotient = (abs(a) << lshift) // abs(b).intrinsic("umax", 1)
        return [((a ^ b) < 0).select(-quotient, quotient)]

    for block in walk.blocks():
        walk.finish(block, form, per_channel, ending, terms)


def pairwise_launcher(op: ops.Pairwise, isa: Isa) -> Launcher:
    kinds = [x.type for x in op.inputs]
    wide = is_wide(*kinds) or any(kind.dtype is DType.I64 for kind in kinds)
    code = kernel(pairwise, isa, op.function, tuple(kind.dtype for kind in kinds), wide)
    return lambda command: elementwise_launch(code, [kind.zero_point for kind in kinds], command, 0.5)


def pairwise(k: Builder, function: str, dtypes: tuple[DType, ...], wide: bool) -> None:
    call = Call(k)
    zero_points, walk = call.words(2), Walk(k, call, [None] * 3)
    for block in walk.blocks():
        for spot in walk.spots(block):
            a, b = (spot.load(index, dtype, working_type(dtype, wide)) for index, dtype in enumerate(dtypes))
            if function not in _COMPARISONS:
                spot.store(encode(extreme(a, b, function), dtypes[0]))
            elif a.is_float:
                spot.store(_COMPARISONS[function](a, b).to(I8))
            else:
                spot.store(_COMPARISONS[function](a - zero_points[0], b - zero_points[1]).to(I8))


def select_launcher(op: ops.Select, isa: Isa) -> Launcher:
    code = kernel(select, isa, op.output.dtype)
    return lambda command: elementwise_launch(code, [], command, 0.5)


def select(k: Builder, dtype: DType) -> None:
    walk = Walk(k, Call(k), [None] * 4)
    for block in walk.blocks():
        for spot in walk.spots(block):
            spot.store(spot.raw(0, I8).differs(0).select(*(spot.raw(index, stored_type(dtype)) for index in (1, 2))))


def lookup_launcher(op: ops.Lookup, isa: Isa) -> Launcher:
    code = kernel(lookup, isa, op.inputs[0].dtype, op.output.dtype)
    fraction_bits = 17 - (len(op.table) - 1).bit_length()
    return lambda command: elementwise_launch(code, [command.parameters, fraction_bits], command, 2)


def lookup(k: Builder, source: DType, target: DType) -> None:
    call = Call(k)
    offset, fraction_bits = call.words(2)
    table, walk, entry = call.resolve(LOCAL, offset), Walk(k, call, [None] * 2), stored_type(target)
    for block in walk.blocks():
        for spot in walk.spots(block):
            if source is DType.U8:
                spot.store(_gather(k, table, spot.raw(0, I8), target.itemsize, entry))
                continue
            position = spot.load(0, source, I32) + 2**15
            neighbours = I16 if target is DType.U8 else I32  # an entry and the next, in one load
            pairs = _gather(k, table, position >> fraction_bits, target.itemsize, neighbours)
            low, high = (decode(bits.to(entry), target, I32) for bits in (pairs, pairs >> 8 * target.itemsize))
            step = 1 << fraction_bits
            spot.store(encode(low + ((high - low) * (position & step - 1) + (step >> 1) >> fraction_bits), target))


def _gather(k: Builder, table: Value, indices: Value, stride: int, element: object) -> Value:
    """Loads lane by lane, which is as quick as a CPU's gather instruction, and on some much quicker."""
    buffer, size = k.stack(4 * LANES), indices.element.width // 8
    k.store(buffer, indices)
    result = k.constant(0, vector(element))
    for lane in range(LANES):
        index = k.load(buffer + lane * size, indices.element).to(I64, unsigned=True)
        result = result.with_lane(lane, k.load(table + index * stride, element))
    return result
