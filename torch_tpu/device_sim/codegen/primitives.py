"""The few vector operations in which the CPU paths differ."""

from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.values import I8, I16, I32, I64, LANES, Value, vector


def dot_pairs(k: Builder, total: Value, a: Value, b: Value) -> Value:
    """Adds to each 32-bit lane the products of its two signed halves in `a` and in `b`."""
    if not k.isa.register_bits:
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
    name = "llvm.x86.avx2.pmadd.wd" if k.isa.register_bits == 256 else "llvm.x86.avx512.pmaddw.d.512"
    return total + _by_register(k, lambda x, y: k.call(name, x.type, x.view(I16), y.view(I16)), a, b)


def dot_quads(k: Builder, total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the products of its four unsigned bytes and its four signed ones."""
    if not k.isa.register_bits:
        for shift in (0, 8, 16, 24):
            total = total + (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
        return total
    element = I8 if llvm.llvm_version_info[0] >= 22 else I32  # the intrinsic's signature changed
    return k.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned.view(element), signed.view(element))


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


def _by_register(k: Builder, operation: Callable[..., Value], *operands: Value) -> Value:
    if k.isa.register_bits == 32 * LANES:
        return operation(*operands)
    half = LANES // 2
    low, high = (operation(*(x.pick(range(start, start + half)) for x in operands)) for start in (0, half))
    assert low.type == vector(I32, half)
    return low.pick(range(LANES), high)
