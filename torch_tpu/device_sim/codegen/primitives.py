"""The few vector operations in which the CPU paths differ."""

import llvmlite.binding as llvm
from llvmlite import ir

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Value, vector


def dot_pairs(k: Builder, total: Value, a: Value, b: Value) -> Value:
    """Adds to each 32-bit lane the products of its two signed halves in `a` and in `b`."""
    if not k.isa.register_bits:
        a0, a1, b0, b1 = (x.view(I16).pick(range(first, 2 * LANES, 2)).to(I32) for x in (a, b) for first in (0, 1))
        return total + (a0 * b0 + a1 * b1)
    if k.isa.register_bits == 512:
        return total + k.call("llvm.x86.avx512.pmaddw.d.512", total.type, a.view(I16), b.view(I16))
    half, registers = vector(I32, LANES // 2), (range(LANES // 2), range(LANES // 2, LANES))
    products = [k.call("llvm.x86.avx2.pmadd.wd", half, a.pick(r).view(I16), b.pick(r).view(I16)) for r in registers]
    # Two products and then two sums keep more of the CPU's pipes busy than the order that LLVM would choose.
    signature = ir.FunctionType(ir.LiteralStructType([half] * 2), [half] * 4)
    operands = [x.ir for x in (*map(total.pick, registers), *products)]
    sums = k.code.asm(signature, "vpaddd $4, $0, $0; vpaddd $5, $1, $1", "=&x,=&x,0,1,x,x", operands, side_effect=True)
    low, high = (Value(k.code, k.code.extract_value(sums, index)) for index in (0, 1))
    return low.pick(range(LANES), high)


def dot_quads(k: Builder, total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the products of its four unsigned bytes and its four signed ones."""
    if not k.isa.register_bits:
        for shift in (0, 8, 16, 24):
            total = total + (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
        return total
    element = I8 if llvm.llvm_version_info[0] >= 22 else I32  # the intrinsic's signature changed
    return k.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned.view(element), signed.view(element))


# Interleaving two vectors of 16-bit values is quickest within each 128 bits, which gives lanes in this order.
# The order is its own inverse.
PAIRED_ORDER = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)


def paired(a: Value, b: Value) -> Value:
    """32-bit lanes that each hold a 16-bit lane of `a` and one of `b`, in PAIRED_ORDER."""
    return a.pick((lane + side for lane in PAIRED_ORDER for side in (0, LANES)), b).view(I32)


def halves(x: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of 32-bit integers, each in the low half of a 64-bit lane."""
    return x.view(I64), x.pick(lane | 1 for lane in range(LANES)).view(I64)


def multiply_low(a: Value, b: Value) -> Value:
    """The 64-bit products of the signed low halves of 64-bit lanes: one instruction on x86."""
    return (a << 32 >> 32) * (b << 32 >> 32)


def pause(k: Builder) -> None:
    """Tells the CPU that this is a spin loop."""
    if k.isa.features:
        k.call("llvm.x86.sse2.pause", ir.VoidType())
