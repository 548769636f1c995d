"""The few vector operations in which the CPU paths differ."""

from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Type, Value, bits_of, joined, vector


def dot_pairs(k: Builder, total: Value, a: Value, b: Value) -> Value:
    """Adds to each 32-bit lane the products of its two signed halves in `a` and in `b`."""
    if not k.isa.register_bits:
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
    if k.isa.register_bits == 128:  # as two widening multiply-adds
        for lanes in (range(first, 2 * LANES, 2) for first in (0, 1)):
            total = total + a.view(I16).pick(lanes).to(I32) * b.view(I16).pick(lanes).to(I32)
        return total
    if k.isa.register_bits == 512:
        return total + k.call("llvm.x86.avx512.pmaddw.d.512", total.type, a.view(I16), b.view(I16))
    if k.isa.quads:  # LLVM joins each product and its sum into one instruction of VNNI
        return total + _by_register(k, "llvm.x86.avx2.pmadd.wd", I32, a.view(I16), b.view(I16))
    half, registers = vector(I32, LANES // 2), (range(LANES // 2), range(LANES // 2, LANES))
    products = [k.call("llvm.x86.avx2.pmadd.wd", half, a.pick(r).view(I16), b.pick(r).view(I16)) for r in registers]
    # Two products and then two sums keep more of the CPU's pipes busy than the order that LLVM would choose.
    signature = ir.FunctionType(ir.LiteralStructType([half] * 2), [half] * 4)
    operands = [x.ir for x in (*map(total.pick, registers), *products)]
    sums = k.code.asm(signature, "vpaddd $4, $0, $0; vpaddd $5, $1, $1", "=&x,=&x,0,1,x,x", operands, side_effect=True)
    low, high = (Value(k.code, k.code.extract_value(sums, index)) for index in (0, 1))
    return low.pick(range(LANES), high)


def spread_pair(k: Builder, address: Value) -> Value:
    """The two 16-bit values at an address, in every 32-bit lane."""
    if k.isa.register_bits == 128:  # so that LLVM sees each product's factor as one lane of a register
        return k.load(address, vector(I16, 4)).pick([0, 1] * LANES).view(I32)
    return k.load(address, I32).splat()


def dot_quads(k: Builder, total: Value, x: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the products of four bytes from `biased` and its four signed ones."""
    if not k.isa.register_bits:
        for shift in (0, 8, 16, 24):
            byte = x << 24 - shift >> 24 if k.isa.quad_bias else x >> shift & 255
            total = total + byte * (signed << 24 - shift >> 24)
        return total
    if k.isa.register_bits == 128:
        return _by_register(k, "llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, signed.view(I8), x.view(I8))
    element = I8 if llvm.llvm_version_info[0] >= 22 else I32  # the intrinsic's signature changed
    name = f"llvm.x86.avx512.vpdpbusd.{k.isa.register_bits}"  # AVX-VNNI goes by this name too
    return _by_register(k, name, I32, total, x.view(element), signed.view(element))


def dot_byte_pairs(k: Builder, unsigned: Value, signed: Value) -> Value:
    """On a 256-bit path, the 16-bit sums of each two products of bytes. They saturate, so they must be small."""
    return _by_register(k, "llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, signed)


def biased(k: Builder, quads: Value) -> Value:
    """32-bit lanes of four unsigned bytes, with the path's `quad_bias` taken off each byte."""
    return quads ^ -0x7F7F7F80 if k.isa.quad_bias else quads


def _by_register(k: Builder, intrinsic: str, element: Type, *operands: Value) -> Value:
    """Calls an intrinsic on each register's worth of the operands, and joins the results."""
    count = bits_of(operands[0].type) // k.isa.register_bits
    kind = vector(element, k.isa.register_bits // bits_of(element))
    return joined([k.call(intrinsic, kind, *parts) for parts in zip(*(x.split(count) for x in operands), strict=True)])


# Interleaving two vectors of 16-bit values is quickest within each 128 bits, which gives lanes in this order.
# The order is its own inverse.
PAIRED_ORDER = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)


def paired(a: Value, b: Value) -> Value:
    """32-bit lanes that each hold a 16-bit lane of `a` and one of `b`, in PAIRED_ORDER."""
    return a.pick((lane + side for lane in PAIRED_ORDER for side in (0, LANES)), b).view(I32)


def saturated_words(k: Builder, vectors: Sequence[Value]) -> Value:
    """Vectors of 32-bit lanes, joined, as 16-bit ones."""
    if k.isa.register_bits != 512 or len(vectors) == 1:
        return joined(vectors).clamp(-(2**15), 2**15 - 1).to(I16)
    pairs = (_pack_words(k, *vectors[first : first + 2]).view(I64) for first in range(0, len(vectors), 2))
    return joined([pair.pick((0, 2, 4, 6, 1, 3, 5, 7)).view(I16) for pair in pairs])


def saturated_bytes(
    k: Builder, vectors: Sequence[Value], limits: tuple[Value, Value, Value] | None, is_woven: bool = False
) -> Value:
    """Vectors of 32-bit lanes, joined, as unsigned bytes. `limits` are an addend of 0 to 255, and then a clamp.

    If they hold their values in `woven_order`, the bytes come in the plain order.
    """

    def raised(words: Value) -> Value:
        return words.intrinsic("sadd.sat", limits[0]) if limits else words

    def clamped(x: Value) -> Value:
        return x.intrinsic("umax", limits[1]).intrinsic("umin", limits[2]) if limits else x

    bits, count = k.isa.register_bits, len(vectors)
    if bits not in (256, 512) or count != k.isa.batch:
        result = clamped(raised(saturated_words(k, vectors)).clamp(0, 255).to(I8))
        return unwoven(result) if is_woven else result
    registers = vectors if bits == 512 else [half for each in vectors for half in each.split(2)]
    words = (raised(_pack_words(k, *pair)) for pair in (registers[:2], registers[2:]))
    name = "llvm.x86.avx512.packuswb.512" if bits == 512 else "llvm.x86.avx2.packuswb"
    packed = clamped(k.call(name, vector(I8, count * LANES), *words))
    return packed if is_woven else packed.view(I32).pick(lane // 4 for lane in woven_order(count)[::4]).view(I8)


def _pack_words(k: Builder, a: Value, b: Value) -> Value:
    name = "llvm.x86.avx512.packssdw.512" if k.isa.register_bits == 512 else "llvm.x86.avx2.packssdw"
    return k.call(name, vector(I16, 2 * a.type.count), a, b)


def woven_order(vectors: int) -> list[int]:
    """Which byte of a register each 32-bit lane comes from, when two rounds of `unpacked` make it so many vectors."""
    return [lane // 4 % vectors * LANES + lane // 4 // vectors * 4 + lane % 4 for lane in range(vectors * LANES)]


def unwoven(x: Value) -> Value:
    return x.pick(map(woven_order(x.type.count // LANES).index, range(x.type.count)))


def woven(rows: Sequence[Value]) -> list[Value]:
    """From up to four vectors of 64 bytes, four of 32-bit lanes that each hold one position's bytes, and then zeros."""
    a, b, c, d = (*rows, *[rows[0].like(0)] * (4 - len(rows)))
    pairs = zip(unpacked(a, b), unpacked(c, d), strict=True)
    return [quads.view(I32) for low, high in pairs for quads in unpacked(low.view(I16), high.view(I16))]


def unpacked(a: Value, b: Value) -> list[Value]:
    """Interleaves the low halves of each 128 bits, and the high halves."""
    count, block = a.type.count, 128 // bits_of(a.element)
    low = [lane // block * block + lane % block // 2 + lane % 2 * count for lane in range(count)]
    return [a.pick((lane + half for lane in low), b) for half in (0, block // 2)]


def permuted_words(k: Builder, table: Sequence[Value], indices: Value) -> Value:
    """Entries of a table of 16-bit values that fills 512-bit registers. Higher bits of an index are ignored."""
    if len(table) == 2:
        return k.call("llvm.x86.avx512.vpermi2var.hi.512", indices.type, table[0], indices, table[1])
    half = len(table) // 2
    low, high = (permuted_words(k, part, indices) for part in (table[:half], table[half:]))
    return (indices & half * indices.type.count).equals(0).select(low, high)


def shuffled_bytes(k: Builder, table: Value) -> Callable[[Value], Value]:
    """On a 256-bit path, a function that looks up a register of bytes in the 256 bytes at the address `table`.

    A shuffle picks from 16 entries, or gives zero for a negative index. An index that is lowered by 16 for each row of
    its half of the table so meets every row up to its own, and each row holds what it changes of the one before.
    """
    rows = [k.load(table + start, vector(I8, 16)).pick([*range(16)] * 2) for start in range(0, 256, 16)]
    changes = [row ^ rows[index - 1] if index % 8 else row for index, row in enumerate(rows)]

    def look_up(indices: Value) -> Value:
        result = indices.like(0)
        for half, lowered in ((changes[:8], indices), (changes[8:], indices ^ -128)):
            for change in half:
                result ^= k.call("llvm.x86.avx2.pshuf.b", result.type, change, lowered)
                lowered = lowered.intrinsic("ssub.sat", 16)
        return result

    return look_up


def halves(x: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of 32-bit integers, each in the low half of a 64-bit lane."""
    return x.view(I64), x.pick(lane | 1 for lane in range(LANES)).view(I64)


def multiply_low(a: Value, b: Value) -> Value:
    """The 64-bit products of the signed low halves of 64-bit lanes: one instruction on x86."""
    return (a << 32 >> 32) * (b << 32 >> 32)


def pause(k: Builder) -> None:
    """Tells the CPU that this is a spin loop."""
    if "neon" in k.isa.features:  # most Arm cores skip `yield`, and a spin must take time
        k.call("llvm.aarch64.isb", ir.VoidType(), k.constant(15, I32))
    elif k.isa.features:
        k.call("llvm.x86.sse2.pause", ir.VoidType())
