"""Lookup tables: indexed by bytes, or interpolated by wider values."""

import math
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.primitives import permuted_words, shuffled_bytes
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Type, Value, bits_of, joined, vector
from torch_tpu.device_sim.kernels.elementwise import elementwise_walk, is_dense
from torch_tpu.device_sim.kernels.launch import LOCAL, Call, Launch, Launcher
from torch_tpu.device_sim.kernels.storage import decode, encode, stored_type
from torch_tpu.device_sim.kernels.walk import Spot, Walk
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import TURN, Lookup, log_entry
from torch_tpu.ir.tensors import DType

_BYTE_ENTRIES = 256
_WORDS = 2 * LANES  # in a register


class Index(NamedTuple):
    """How an input finds its entry. A table spaced by octaves spans `qmin` to `qmax`, from the entry `first`."""

    bits: Word
    qmin: Word
    qmax: Word
    first: Word


def lookup_launcher(op: Lookup, isa: Isa) -> Launcher:
    x = op.inputs[0].type
    index = Index(op.index_bits, x.qmin, x.qmax, log_entry(x.qmin, op.index_bits))
    cycles = 0.2 if x.dtype is DType.U8 and isa.register_bits == 512 else 1.3

    def launch(command: Compute) -> Launch:
        walk = elementwise_walk(command)
        code = kernel(lookup, isa, x.dtype, op.output.dtype, op.spacing, is_dense(walk, op))
        return Launch(code, [command.parameters, *index, *walk], int(cycles * math.prod(command.output.shape)))

    return launch


def lookup(k: Builder, source: DType, target: DType, spacing: str, dense: bool) -> None:
    call = Call(k)
    (offset,), index = call.words(1), call.take(Index)
    table, entry = call.resolve(LOCAL, offset), stored_type(target)
    walk = Walk(k, call, [dtype.itemsize if dense else None for dtype in (source, target)])
    permutes = source is DType.U8 and target is not DType.I32 and k.isa.register_bits == 512
    starts = range(0, _BYTE_ENTRIES * target.itemsize * permutes, 2 * _WORDS)
    registers = [k.load(table + start, vector(I16, _WORDS)) for start in starts]
    shuffled = shuffled_bytes(k, table) if source is target is DType.U8 and k.isa.register_bits == 256 else None

    def indexed(spots: list[Spot]) -> Value:
        if shuffled and spots[1:]:
            return shuffled(k.load(spots[0].address(0), vector(I8, 2 * LANES)))
        if not (permutes and spots[1:]):
            return joined([_gather(k, table, spot.raw(0, I8), target.itemsize, entry) for spot in spots])
        pairs = k.load(spots[0].address(0), vector(I16, _WORDS))
        if target is DType.I16:
            halves = pairs.view(I8).to(I16, unsigned=True).split(2)
            return joined([permuted_words(k, registers, half) for half in halves])
        even, odd = (permuted_words(k, registers, pairs.logical_shift(shift)) for shift in (1, 9))
        low, high = even.logical_shift(pairs << 3 & 8), odd << (~pairs >> 5 & 8)  # each word holds two entries
        return (low & 255 | high & -256).view(I8)

    def interpolated(spot: Spot) -> Value:
        below, rest, shift = _located(spot.load(0, source, I32), spacing, index)
        neighbours = {DType.U8: I16, DType.I16: I32, DType.I32: I64}[target]  # an entry and the next, in one load
        element = I64 if target is DType.I32 or spacing == "log" else I32
        pairs = _gather(k, table, below, target.itemsize, neighbours)
        low, high = (decode(bits.to(entry), target, element) for bits in (pairs, pairs >> 8 * target.itemsize))
        return encode(low + ((high - low) * rest + (1 << shift >> 1) >> shift), target)

    for block in walk.blocks():
        walk.map(block, indexed if source is DType.U8 else lambda spots: joined(list(map(interpolated, spots))))


def _located(x: Value, spacing: str, index: Index) -> tuple[Value, Value, Value]:
    """The entry at or below each input, how far past it the input is, and the bits of the distance to the next."""
    if spacing == "log":
        x = x.clamp(index.qmin, index.qmax)  # unused lanes hold anything
        sign = x >> 31
        shift = (31 - (x ^ sign).leading_zeros() - index.bits).max(0)
        below = (x >> shift) + ((shift << index.bits ^ sign) - sign) - index.first
    else:
        x, shift = x + TURN // 2 if spacing == "even" else x & TURN - 1, 16 - index.bits
        below = x >> shift
    return below, x & (1 << shift) - 1, shift


def _gather(k: Builder, table: Value, indices: Value, stride: int, element: Type) -> Value:
    """Loads lane by lane, which is as quick as a CPU's gather instruction, and on some much quicker."""
    buffer, size = k.stack(4 * LANES), bits_of(indices.element) // 8
    k.store(buffer, indices)
    result = k.constant(0, vector(element))
    for lane in range(LANES):
        index = k.load(buffer + lane * size, indices.element).to(I64, unsigned=True)
        result = result.with_lane(lane, k.load(table + index * stride, element))
    return result
