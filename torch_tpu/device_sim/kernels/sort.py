"""Sort: each row passes through a heap of the best keys so far. A key is a value's rank, then its position."""

import math

from torch_tpu.device_sim.codegen.builder import WORD, Builder
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import I32, I64, LANES, Value
from torch_tpu.device_sim.kernels.launch import Call, Launch, Launcher, local
from torch_tpu.device_sim.kernels.storage import INT32_MAX, working_type
from torch_tpu.device_sim.kernels.walk import Spot, Walk, walk_record
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Sort
from torch_tpu.ir.tensors import DType

_WORST = 2**63 - 1
_CYCLES_A_STEP = 4


def sort_launcher(op: Sort, isa: Isa) -> Launcher:
    code, length = kernel(sort, isa, op.inputs[0].dtype, op.descending), op.inputs[0].shape[-1]

    def launch(command: Compute) -> Launch:
        shape = command.output.shape
        walk = walk_record(shape, [local(command.inputs[0]), local(command.output)], fixed=1, whole_rows=True)
        work = _CYCLES_A_STEP * op.depth * math.prod(shape)
        return Launch(code, [length, *walk], work, WORD * (LANES + shape[-1]))

    return launch


def sort(k: Builder, dtype: DType, descending: bool) -> None:
    call = Call(k)
    (length,), walk = call.words(1), Walk(k, call, [None] * 2)
    keys, heap, count = call.scratch, call.scratch + WORD * LANES, walk.grid.columns
    for block in walk.blocks():
        for row in walk.rows(block):
            for place in k.range(count):
                k.store(heap + place * WORD, k.constant(_WORST))
            for first in k.range(0, length, LANES):
                spot = Spot(walk, block, row, first, (length - first).min(LANES))
                ranks = _ranks(spot.load(0, dtype, working_type(dtype)))
                k.store(keys, (~ranks if descending else ranks).to(I64) << 32 | k.lane_numbers(I64) + first)
                for lane in k.range(spot.lanes):
                    key = k.load(keys + lane * WORD)
                    with k.when(key < k.load(heap)):
                        _replace_worst(k, heap, count, key)
            for done in k.range(count):
                last = count - 1 - done
                k.store(Spot(walk, block, row, last, k.constant(1)).address(-1), k.load(heap).to(I32))
                _replace_worst(k, heap, last, k.load(heap + last * WORD))


def _ranks(x: Value) -> Value:
    """Integers in the values' order, with NaN last."""
    if not x.is_float:
        return x
    size = abs(x).view(I32)
    return x.differs(x).select(size.like(INT32_MAX), (x < 0).select(-size, size))


def _replace_worst(k: Builder, heap: Value, count: Value, key: Value) -> None:
    """In a heap whose greatest key is first."""
    hole, child = k.variable(0), k.variable(1)
    with k.repeat(lambda: child < count):
        other = (child + 1).min(count - 1)
        greater = (k.load(heap + other * WORD) > k.load(heap + child * WORD)).select(other, child)
        rises = k.load(heap + greater * WORD) > key
        k.store(heap + hole * WORD, k.load(heap + greater * WORD))
        hole.set(rises.select(greater, hole))
        child.set(rises.select(2 * greater + 1, count))
    k.store(heap + hole * WORD, key)
