"""Compares many small pieces of memory with a copy, in one call of machine code.

A call of a model pushes Python's own objects out of the caches, so a loop over them would take twice as long.
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from torch_tpu.device_sim.codegen import isa
from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import I8, I32, I64
from torch_tpu.device_sim.kernels.launch import address_of

_Compare = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)
_PIECE_WORDS = 4


class MemoryCopy:
    """Of arrays with one axis and any stride. It holds them, so their memory stays."""

    def __init__(self, pieces: Sequence[np.ndarray]) -> None:
        self._pieces, self._copy = pieces, np.frombuffer(b"".join(x.tobytes() for x in pieces), np.uint8)
        self._table = np.array([(address_of(x), x.nbytes, x.itemsize, x.strides[0]) for x in pieces], np.int64)
        self._arguments = address_of(self._table), self._table.nbytes, address_of(self._copy)
        self._differs = _Compare(kernel(differs, isa.choose(None)))

    def holds(self) -> bool:
        return not self._differs(*self._arguments)


def differs(k: Builder) -> None:
    """Reports a fault if any byte has changed."""
    table, table_bytes, first = k.arguments[:3]
    copy, changes = k.variable(first), k.variable(0, I32)
    for entry in k.range(table, table + table_bytes, _PIECE_WORDS * WORD):
        address, nbytes, itemsize, stride = Reader(k, entry).words(_PIECE_WORDS)
        with k.either(stride.equals(itemsize)) as (dense, spread):
            with dense:
                changes.set(changes | k.call("memcmp", I32, address, copy.get(), nbytes))
            with spread:
                for byte in k.range(itemsize):  # outermost, so that the first sweep's cache misses overlap
                    source = k.variable(address + byte)
                    for place in k.range(copy + byte, copy + nbytes, itemsize):
                        changes.set(changes | (k.load(source.get(), I8) ^ k.load(place, I8)).to(I32))
                        source.set(source + stride)
        copy.set(copy + nbytes)
    k.fault.set(changes.to(I64))
