"""The DMA engine: strided copies, and gathers of rows."""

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


def copy_launch(isa: Isa, shape: Shape, itemsize: int, sides: list[Strided], steps: list[int]) -> Launch:
    """`sides` and `steps` are those of the source and the target."""
    source, target = sides
    order = sorted(range(len(shape)), key=lambda axis: -target.strides[axis])
    strides = [[side.strides[axis] for axis in order] for side in (source, target)]
    axes = merged_axes([shape[axis] for axis in order], strides)
    nbytes = itemsize * (axes.pop()[0] if axes and axes[-1][1:] == [itemsize, itemsize] else 1)
    if len(axes) > 1 and axes[-1][0] < min(axes[-2][0], 8):
        axes[-2:] = axes[-1], axes[-2]
    runs, *run_strides = axes.pop() if axes else (1, 0, 0)
    lines = math.prod(axis[0] for axis in axes)
    ends = [*End(*source[:2], steps[0]), *End(*target[:2], steps[1])]
    record = [*ends, *Copy(lines, runs, nbytes, *run_strides), *axes_record(axes)]
    streams = (source.offset, nbytes) if source.region == HOST and lines * runs == 1 else None
    return Launch(kernel(copy, isa), record, lines * runs * (2 + nbytes // _BYTES_PER_CYCLE), streams=streams)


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
    ends = [word for side, step in zip(sides, steps, strict=True) for word in End(*side[:2], step)]
    plan = Rows(math.prod(picks), rows, table.strides[0], *run, *strides)
    record = [*ends, *plan, *axes_record(merged_axes(picks, [indices.strides, target.strides[:-1]]))]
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


def fill_launch(isa: Isa, target: Strided, nbytes: int, byte: int) -> Launch:
    return Launch(kernel(fill, isa), [*End(*target[:2], 0), nbytes, byte], nbytes // _BYTES_PER_CYCLE)


def fill(k: Builder) -> None:
    call = Call(k)
    target, (nbytes, byte) = _address(call), call.words(2)
    first, last = call.share(nbytes)
    k.call("memset", I64, target + first, byte.to(I32), last - first)
