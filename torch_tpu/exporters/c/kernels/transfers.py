"""Copies, gathers and scatters."""

from torch_tpu.exporters.c.calls import Array, Axis, Call, Fields, last_two, walk

PROCESSOR = -1  # in place of an engine
_HEADER = "tpu_transfers.h"


def copy(target: Array, source: Array, engine: int = PROCESSOR, command: int = 0) -> Call:
    pointers, (nbytes, axes) = [target.pointer, source.pointer], _blocks(target, source)
    if engine != PROCESSOR:
        return Call(_HEADER, "dma", _dma(engine, nbytes, axes), pointers, command=command)
    rows, loops = last_two([target, source], axes)
    return Call(_HEADER, "blocks", {"rows": rows, "bytes": nbytes}, pointers, loops)


def gather(target: Array, table: Array, indices: Array, engine: int, command: int) -> Call:
    rank = len(indices.shape)
    *loops, inner = walk(indices.shape, [target, indices], range(rank)) or [[1, 0, 0]]
    fields: dict[str, object] = {"copy": _dma(engine, *_blocks(_slice(target, rank), _slice(table, 1)))}
    fields |= {"count": inner[0], "other_stride": inner[1], "index_stride": inner[2]}
    fields |= {"limit": table.shape[0], "picked_stride": table.strides[0]}
    outer = [[size, along_target, 0, along_indices] for size, along_target, along_indices in loops]
    return Call(_HEADER, "indexed", fields, [target.pointer, table.pointer, indices.pointer], outer, True, command)


def scatter(target: Array, source: Array, positions: Array, engine: int, command: int) -> Call:
    fields = {"copy": _dma(engine, *_blocks(_slice(target, 1), _slice(source, 1))), "scatters": True}
    fields |= {"count": positions.shape[0], "other_stride": source.strides[0], "index_stride": positions.strides[0]}
    fields |= {"limit": target.shape[0], "picked_stride": target.strides[0]}
    return Call(_HEADER, "indexed", fields, [target.pointer, source.pointer, positions.pointer], (), True, command)


def _slice(array: Array, axes: int) -> Array:
    """What lies at one position of the first `axes` axes."""
    return array._replace(shape=array.shape[axes:], strides=array.strides[axes:])


def _blocks(target: Array, source: Array) -> tuple[int, list[Axis]]:
    """The bytes that are contiguous at both ends, and the axes along which such blocks lie."""
    axes, itemsize = walk(target.shape, [target, source], range(len(target.shape))), target.dtype.itemsize
    if axes and axes[-1][1:] == [itemsize, itemsize]:
        return axes[-1][0] * itemsize, axes[:-1]
    return itemsize, axes


def _dma(engine: int, nbytes: int, axes: list[Axis]) -> dict[str, object]:
    columns: Fields = dict(zip(("shape", "target_strides", "source_strides"), zip(*axes, strict=True), strict=False))
    return {"engine": engine, "bytes": nbytes, "rank": len(axes), **columns}
