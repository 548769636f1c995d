"""Ops whose every output depends on one element of each input."""

import math
import operator
from collections.abc import Sequence

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import unpacked
from torch_tpu.device_sim.codegen.values import I8, I32, LANES, Value, vector
from torch_tpu.device_sim.kernels.epilogue import BATCH, Ending, Epilogue, Form
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher, local
from torch_tpu.device_sim.kernels.storage import encode, extreme, is_wide, stored_type, working_type
from torch_tpu.device_sim.kernels.walk import Spot, Walk, column_strides, walk_record
from torch_tpu.ir import ops
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.tensors import DType

_BLOCK_ELEMENTS, _BLOCK_ROWS = 16384, 64  # rows enough to pay for loading an epilogue section
_COMPARISONS = {"eq": Value.equals, "ne": Value.differs, "lt": operator.lt, "le": operator.le}


def elementwise_launch(code: int, words: Sequence[int], command: Compute, cycles: float) -> Launch:
    """A launch that walks the command's inputs and output, at about `cycles` for each element."""
    return Launch(code, [*words, *elementwise_walk(command)], int(cycles * math.prod(command.output.shape)))


def elementwise_walk(command: Compute, fixed: int = 0) -> list[int]:
    operands = [*map(local, command.inputs), local(command.output)]
    return walk_record(command.output.shape, operands, fixed=fixed, elements=_BLOCK_ELEMENTS, rows=_BLOCK_ROWS)


def is_dense(walk: Sequence[int], op: ops.Op) -> bool:
    """Whether every operand's columns are contiguous."""
    sizes = [x.dtype.itemsize for x in (*op.inputs, op.output)]
    return column_strides(walk, len(sizes)) == sizes


def arithmetic_launcher(op: ops.WeightedSum | ops.Mul | ops.Div, isa: Isa, follows: bool = False) -> Launcher:
    """If it `follows`, its launches are `Follower`s, whose columns are the channels."""
    epilogue = Epilogue(op, is_wide(*(x.type for x in op.inputs)))
    dtypes = tuple(x.dtype for x in op.inputs)
    words = [op.lshift if isinstance(op, ops.Div) else 0, *(x.type.zero_point for x in op.inputs)]
    cycles = 8 if isinstance(op, ops.Div) else 0.4

    def launch(command: Compute) -> Launch:
        walk = elementwise_walk(command, fixed=follows or epilogue.per_channel)
        code = kernel(
            arithmetic, isa, op.kind, dtypes, epilogue.form, epilogue.per_channel, is_dense(walk, op), follows
        )
        work = int(cycles * math.prod(command.output.shape))
        return Launch(code, [*epilogue.record(command), *words, *walk], work, keep=epilogue)

    return launch


def arithmetic(
    k: Builder, kind: str, dtypes: tuple[DType, ...], form: Form, per_channel: bool, dense: bool, follows: bool
) -> None:
    call = Call(k)
    ending, (lshift, *zero_points) = call.take(Ending), call.words(1 + len(dtypes))
    walk = Walk(k, call, [dtype.itemsize if dense else None for dtype in (*dtypes, form.output)])

    folded = kind == ops.WeightedSum.kind and not (form.real or form.wide)

    def terms(spot: Spot) -> list[Value]:
        values = [spot.load(index, dtype, form.term_type) for index, dtype in enumerate(dtypes)]
        if not form.real and not folded:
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

    def paired_bytes(spot: Spot) -> list[Value]:
        """Each lane has one input's byte in each half, which is how the epilogue multiplies them."""
        a, b = (k.load(spot.address(index), vector(I8, k.isa.batch * LANES)) for index in (0, 1))
        return [lanes.view(I32) for both in unpacked(a, b) for lanes in unpacked(both, both.like(0))]

    weaves = form.bytes and dense and len(dtypes) == 2 and k.isa.batch == BATCH
    for block in [walk.given_block()] if follows else walk.blocks():
        walk.finish(
            block, form, per_channel, ending, terms, zero_points if folded else (), paired_bytes if weaves else None
        )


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
