"""Brings a matrix product's operands from their storage to the form that its inner loop reads.

The loop works in steps. In a step, each pixel gives four bytes and each lane of a panel four bytes, which are, by mode:

- "quads": four u8 against four i8, with the input's zero point corrected for afterwards;
- "pairs": two centred i16;
- "wide": one centred i32, for sums of 64 bits;
- "real": one f32.
"""

from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Reader, Word
from torch_tpu.device_sim.codegen.values import F32, I8, I16, I32, LANES, Value, bits_of, vector
from torch_tpu.device_sim.kernels.storage import load
from torch_tpu.ir.tensors import DType

ELEMENTS = {"quads": I8, "pairs": I16, "wide": I32, "real": F32}
STEP_BYTES = 4 * LANES


class Weights(NamedTuple):
    """`stride` is the bytes from one run of a panel to the next, or from one row of a matrix to the next."""

    depth: Word
    stride: Word
    zero_point: Word


def element_bytes(mode: str) -> int:
    return bits_of(ELEMENTS[mode]) // 8


def _centred(k: Builder, address: Value, dtype: DType, mode: str, zero_point: Value) -> Value:
    x = load(k, address, dtype, ELEMENTS[mode])
    return x if mode in ("real", "quads") else x - zero_point


def stage_pixels(k: Builder, dtype: DType, mode: str) -> None:
    """Copies `pixels` pixels, `stride` apart, to a dense target. It writes up to a vector too far."""
    target, source, pixels, stride, channels, zero_point = k.arguments[:6]
    size, dense = element_bytes(mode), stride.equals(channels * dtype.itemsize)
    length = dense.select(pixels * channels, channels)
    for pixel in k.range(dense.select(k.constant(1), pixels)):
        here, there = source + pixel * stride, target + pixel * channels * size
        for index in k.range(0, length, LANES):
            k.store(there + index * size, _centred(k, here + index * dtype.itemsize, dtype, mode, zero_point))


def stage_panel(k: Builder, dtype: DType, mode: str) -> None:
    """Stages the weight section of a convolution's panel."""
    target, source, record = k.arguments[:3]
    weights = Reader(k, record).take(Weights)
    for run in k.range(weights.depth if mode == "real" else (weights.depth + 3) // 4):
        address = source + run * weights.stride
        steps = [load(k, address, dtype, F32)] if mode == "real" else integer_steps(k, address, dtype, mode)
        for index, step in enumerate(steps):
            k.store(target + (run * len(steps) + index) * STEP_BYTES, step)


def integer_steps(k: Builder, address: Value, dtype: DType, mode: str) -> list[Value]:
    """The steps that one run of four weights gives."""
    if dtype is DType.I16:
        words = k.load(address, vector(I32, 2 * LANES))
        pairs = [words.pick(range(first, 2 * LANES, 2)) for first in (0, 1)]
    else:
        quads = k.load(address, vector(I8, 4 * LANES)) if dtype is DType.I8 else nibbles(k, address, 4 * LANES)
        if mode == "quads":
            return [quads]
        doubled = [quads.pick(byte // 4 * 4 + byte % 4 // 2 + first for byte in range(4 * LANES)) for first in (0, 2)]
        pairs = [(each.view(I16) >> 8).view(I32) for each in doubled]
    return pairs if mode == "pairs" else [half for pair in pairs for half in (pair << 16 >> 16, pair >> 16)]


def nibbles(k: Builder, address: Value, count: int) -> Value:
    """I4 weights as bytes."""
    both = k.load(address, vector(I8, count // 2)).to(I16, unsigned=True)
    return (((both | both << 4) & 0x0F0F).view(I8) ^ 8) - 8


def stage_columns(k: Builder, dtype: DType, mode: str) -> None:
    """Stages a vector's width of the columns of a [depth, columns] matrix."""
    target, source, record = k.arguments[:3]
    weights, per_step = Reader(k, record).take(Weights), 4 // element_bytes(mode)
    for first in k.range(0, (weights.depth + 3) // 4 * 4, per_step):
        rows = []
        for row in (first + index for index in range(per_step)):
            x = _centred(k, source + row.min(weights.depth - 1) * weights.stride, dtype, mode, weights.zero_point)
            rows.append((row < weights.depth).select(x, 0))
        k.store(target + first // per_step * STEP_BYTES, rows[0].interleave(rows[1]) if per_step == 2 else rows[0])


def stage_rows(k: Builder, dtype: DType, mode: str) -> None:
    """Stages `count` rows of a [rows, depth] matrix, as lanes."""
    target, source, record, count = k.arguments[:4]
    weights, size = Reader(k, record).take(Weights), element_bytes(mode)
    for first in k.range(0, weights.depth, LANES):
        inside, steps = k.lane_numbers(I32) < weights.depth - first, target + first * size // 4 * STEP_BYTES
        for row in k.range(count):
            x = _centred(k, source + row * weights.stride + first * dtype.itemsize, dtype, mode, weights.zero_point)
            words = inside.select(x, 0).view(I32)
            for step in range(words.type.count):
                k.store(steps + 4 * row + step * STEP_BYTES, words[step])
