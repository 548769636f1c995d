"""Moves vectors between each storage format and the types that kernels compute in."""

import numpy as np

from torch_tpu.device_sim.codegen.builder import Builder
from torch_tpu.device_sim.codegen.values import F32, I8, I16, I32, I64, LANES, Type, Value, bits_of, vector
from torch_tpu.ir.tensors import DType, TensorType

INT32_MAX = 2**31 - 1
_INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}
_UNSIGNED = (DType.U8, DType.BOOL)


def stored_type(dtype: DType) -> Type:
    return _INTEGERS[dtype.itemsize]


def working_type(dtype: DType, wide: bool = False) -> Type:
    return F32 if dtype.is_float else I64 if wide else I32


def is_wide(*kinds: TensorType) -> bool:
    """Whether q − zero_point needs more than 32 bits."""
    return any(kind.magnitude > INT32_MAX for kind in kinds)


def float_bits(number: float) -> int:
    """A float as a word of a record; `from_bits` reads it."""
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


def from_bits(word: Value) -> Value:
    return word.to(I32).view(F32)


def decode(raw: Value, dtype: DType, element: Type) -> Value:
    """Stored bits as numbers of the type `element`."""
    if dtype is DType.F16:
        return _from_half(raw).to(element)
    if dtype.is_float:
        return (raw if dtype is DType.F32 else raw.to(I32) << 16).view(F32).to(element)
    return raw.to(element, unsigned=dtype in _UNSIGNED)


def encode(x: Value, dtype: DType) -> Value:
    """Numbers as stored bits. Floats round to the nearest, and integers must fit."""
    if not dtype.is_float:
        return x.to(stored_type(dtype))
    x = x.to(F32)
    bits = x.view(I32)
    if dtype is DType.BF16:
        return (x.differs(x).select(bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
    return bits if dtype is DType.F32 else _to_half(x)


def load(k: Builder, address: Value, dtype: DType, element: Type) -> Value:
    return decode(k.load(address, vector(stored_type(dtype))), dtype, element)


def load_strided(k: Builder, address: Value, stride: Value, count: Value, element: Type, exact: bool = False) -> Value:
    """`count` elements, and anything in the other lanes. With `exact`, it reads nothing past the last of them."""
    size, kind = bits_of(element) // 8, vector(element)
    result, dense = k.variable(0, kind), stride.equals(size)
    with k.either(dense & (count >= LANES) if exact else dense, likely=True) as (whole, otherwise):
        with whole:
            result.set(k.load(address, kind))
        with otherwise, k.either(stride.equals(0)) as (repeated, apart):
            with repeated:
                result.set(k.load(address, element))
            with apart:
                buffer = k.stack(LANES * size)
                k.store(buffer, result)
                for lane in k.range(count):
                    k.store(buffer + lane * size, k.load(address + lane * stride, element))
                result.set(k.load(buffer, kind))
    return result.get()


def store_strided(k: Builder, address: Value, raw: Value, count: Value, stride: Value | None = None) -> None:
    """Writes the first `count` lanes, and nothing else."""
    size = bits_of(raw.element) // 8
    step = k.constant(size) if stride is None else stride
    with k.either(step.equals(size) & (count >= LANES), likely=True) as (whole, apart):
        with whole:
            k.store(address, raw)
        with apart:
            buffer, first = k.stack(LANES * size), k.variable(0)
            if k.isa.masks:
                with k.when(step.equals(size)):
                    k.store_masked(address, raw, k.lane_numbers(I32) < count)
                    first.set(LANES)
            else:
                with k.when(step.equals(size) & (count >= LANES // 2)):
                    k.store(address, raw.pick(range(LANES // 2)))
                    first.set(LANES // 2)
            with k.when(first < count.min(LANES)):
                k.store(buffer, raw)
                for lane in k.range(first.get(), count.min(LANES)):
                    k.store(address + lane * step, k.load(buffer + lane * size, raw.element))


def extreme(a: Value, b: Value, mode: str) -> Value:
    """The "max" or "min" of each lane. NaN in either wins."""
    result = a.max(b) if mode == "max" else a.min(b)
    return b.differs(b).select(b, result) if b.is_float else result


# Half floats are converted with integer instructions, which every CPU has.
def _from_half(raw: Value) -> Value:
    bits = raw.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(bits.like(224 << 23), 112 << 23)
    small = (magnitude.to(F32) * 2.0**-24).view(I32)
    return ((magnitude < 0x400).select(small, normal) | bits & -(2**31)).view(F32)


def _to_half(x: Value) -> Value:
    bits = x.view(I32)
    magnitude = bits & INT32_MAX
    normal = ((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13).min(0x7C00)
    small = (abs(x) + 0.5).view(I32) - (126 << 23)  # floats near 0.5 are 2^−24 apart, as subnormal halves are
    half = x.differs(x).select(bits.like(0x7E00), (magnitude < 113 << 23).select(small, normal))
    return (half | bits >> 16 & 0x8000).to(I16)
