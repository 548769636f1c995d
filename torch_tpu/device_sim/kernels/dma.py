"""The DMA engine: strided copies, and gathers and scatters of rows."""

import functools
import math
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import Builder, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import I8, I32, I64, Value, vector
from torch_tpu.device_sim.kernels.launch import HOST, Call, Launch, Strided, axes_record, merged_axes
from torch_tpu.ir.tensors import Shape

_PIECE = 2048  # bytes: threads share a longer run in pieces of this size
_LONG_RUN = 512  # bytes: from here on, the C library copies faster
_BYTES_PER_CYCLE = 4


class End(NamedTuple):
    """One side of a transfer, and how far it moves in each round of a `Repeat`."""

    region: Word
    offset: Word
    step: Word


class Copy(NamedTuple):
    """`lines` lines, each of `runs` runs of `nbytes` contiguous bytes."""

    lines: Word
    runs: Word
    nbytes: Word
    source_stride: Word
    target_stride: Word


class Rows(NamedTuple):
    picks: Word
    rows: Word
    row_stride: Word
    width: Word
    nbytes: Word
    source_stride: Word
    target_stride: Word


class Slices(NamedTuple):
    """`given` positions among `size`, and the bytes from one to the next on each side."""

    given: Word
    size: Word
    position_stride: Word
    source_stride: Word
    target_stride: Word


@functools.lru_cache(1024)
def _lines(shape: Shape, itemsize: int, source: Shape, target: Shape) -> tuple[Copy, list[list[int]]]:
    """How to copy between these strides, and the axes that lead to each line."""
    order = sorted(range(len(shape)), key=lambda axis: -target[axis])
    strides = [[side[axis] for axis in order] for side in (source, target)]
    axes = merged_axes([shape[axis] for axis in order], strides)
    nbytes = itemsize * (axes.pop()[0] if axes and axes[-1][1:] == [itemsize, itemsize] else 1)
    if len(axes) > 1 and axes[-1][0] < min(axes[-2][0], 8):
        axes[-2:] = axes[-1], axes[-2]
    runs, *run_strides = axes.pop() if axes else (1, 0, 0)
    return Copy(math.prod(axis[0] for axis in axes), runs, nbytes, *run_strides), axes


def _ends(sides: list[Strided], steps: list[int]) -> list[int]:
    return [word for side, step in zip(sides, steps, strict=True) for word in End(*side[:2], step)]


def _work(plan: Copy) -> int:
    return int(plan.lines * plan.runs * (2 + plan.nbytes // _BYTES_PER_CYCLE))


def copy_launch(isa: Isa, shape: Shape, itemsize: int, sides: list[Strided], steps: list[int]) -> Launch:
    """`sides` and `steps` are those of the source and the target."""
    source, target = sides
    plan, axes = _lines(shape, itemsize, source.strides, target.strides)
    streams = (source.offset, plan.nbytes) if source.region == HOST and plan.lines * plan.runs == 1 else None
    return Launch(kernel(copy, isa), [*_ends(sides, steps), *plan, *axes_record(axes)], _work(plan), streams=streams)


def _address(call: Call) -> Value:
    end = call.take(End)
    return call.resolve(end.region, end.offset + call.round * end.step)


def copy(k: Builder) -> None:
    call = Call(k)
    source, target, plan = _address(call), _address(call), call.take(Copy)
    total = plan.lines * plan.runs
    with k.either(total.equals(1)) as (single, several):
        with single:
            first, last = (piece * _PIECE for piece in call.share((plan.nbytes + _PIECE - 1) // _PIECE))
            k.copy(target + first, source + first, last.min(plan.nbytes) - first)
        with several:
            first, last = call.share(total)
            for line in k.range(first // plan.runs, (last + plan.runs - 1) // plan.runs):
                start, stop = (first - line * plan.runs).max(0), (last - line * plan.runs).min(plan.runs)
                here, there = call.offsets(line, [source, target])
                _copy_runs(k, plan, here + start * plan.source_stride, there + start * plan.target_stride, stop - start)


def _copy_runs(k: Builder, plan: Copy | Rows, source: Value, target: Value, count: Value) -> None:
    """A short run moves as chunks of the largest power of two that fits it, the last of which may overlap."""
    sizes = (1, 2, 4, 8, 16, 32)
    choice = (63 - plan.nbytes.leading_zeros()).min(len(sizes) - 1)
    for case in k.cases((plan.nbytes < _LONG_RUN).select(choice, len(sizes)), len(sizes) + 1):
        for run in k.range(count):
            here, there = source + run * plan.source_stride, target + run * plan.target_stride
            if case == len(sizes):
                k.copy(there, here, plan.nbytes)
                continue
            chunk, final = vector(I8, sizes[case]), plan.nbytes - sizes[case]
            for offset in k.range(0, final, sizes[case]):
                k.store(there + offset, k.load(here + offset, chunk))
            k.store(there + final, k.load(here + final, chunk))


def gather_launch(
    isa: Isa, table_shape: Shape, picks: Shape, itemsize: int, sides: list[Strided], steps: list[int]
) -> Launch:
    """`sides` and `steps` are those of the table, the indices and the target."""
    (rows, width), (table, indices, target) = table_shape, sides
    strides = table.strides[1], target.strides[-1]
    run = (1, width * itemsize) if strides == (itemsize, itemsize) else (width, itemsize)
    plan = Rows(math.prod(picks), rows, table.strides[0], *run, *strides)
    record = [*_ends(sides, steps), *plan, *axes_record(merged_axes(picks, [indices.strides, target.strides[:-1]]))]
    return Launch(kernel(gather, isa), record, plan.picks * (20 + width * itemsize // _BYTES_PER_CYCLE))


def gather(k: Builder) -> None:
    call = Call(k)
    table, indices, target, plan = _address(call), _address(call), _address(call), call.take(Rows)
    for pick in k.range(*call.share(plan.picks)):
        entry, there = call.offsets(pick, [indices, target])
        row = k.load(entry, I32).to(I64)
        with k.either((row >= 0) & (row < plan.rows)) as (inside, outside):
            with inside:
                _copy_runs(k, plan, table + row * plan.row_stride, there, plan.width)
            with outside:
                k.fault.set(1)


def scatter_launch(isa: Isa, shape: Shape, size: int, itemsize: int, sides: list[Strided], steps: list[int]) -> Launch:
    """`shape` is the source's. `sides` and `steps` are those of the source, the positions and the target."""
    source, positions, target = (side.strides for side in sides)
    plan, axes = _lines(shape[1:], itemsize, source[1:], target[1:])
    slices = Slices(shape[0], size, positions[0], source[0], target[0])
    return Launch(
        kernel(scatter, isa), [*_ends(sides, steps), *slices, *plan, *axes_record(axes)], shape[0] * _work(plan)
    )


def scatter(k: Builder) -> None:
    """Threads share the lines of a slice, not the slices, so the last of equal positions wins."""
    call = Call(k)
    source, positions, target = _address(call), _address(call), _address(call)
    slices, plan = call.take(Slices), call.take(Copy)

    def position(j: Value) -> Value:
        return k.load(positions + j * slices.position_stride, I32).to(I64)

    for j in k.range(slices.given):
        with k.when((position(j) < 0) | (position(j) >= slices.size)):
            k.fault.set(1)
    with k.when(k.fault.equals(0)):
        for line in k.range(*call.share(plan.lines)):
            here, there = call.offsets(line, [source, target])
            for j in k.range(slices.given):
                at = there + position(j) * slices.target_stride
                _copy_runs(k, plan, here + j * slices.source_stride, at, plan.runs)


def fill_launch(isa: Isa, target: Strided, nbytes: int, byte: int) -> Launch:
    return Launch(kernel(fill, isa), [*End(*target[:2], 0), nbytes, byte], nbytes // _BYTES_PER_CYCLE)


def fill(k: Builder) -> None:
    call = Call(k)
    target, (nbytes, byte) = _address(call), call.words(2)
    first, last = call.share(nbytes)
    k.call("memset", I64, target + first, byte.to(I32), last - first)
