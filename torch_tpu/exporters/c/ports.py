"""The caller's arrays: how the header describes them, and the calls that move them in and out."""

import math
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim.reference.graphs import initial_stored
from torch_tpu.exporters.c.calls import Array, Call, Pointer, Table
from torch_tpu.exporters.c.kernels.elementwise import conversion
from torch_tpu.exporters.c.kernels.transfers import copy
from torch_tpu.ir.graph import Port, State
from torch_tpu.ir.tensors import DType

_DTYPES = {"bool": DType.BOOL, "uint8": DType.U8} | {f"int{bits}": DType[f"I{bits}"] for bits in (8, 16, 32, 64)}


class CPort(NamedTuple):
    """`stored` is the port's tensor in memory."""

    port: Port
    variable: str
    stored: Array

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def c_type(self) -> str:
        return "float" if self.port.is_float else f"{_DTYPES[self.port.dtype].numpy.name}_t"

    @property
    def scales(self) -> list[str]:
        """There are none unless the caller handles quantised integers."""
        kind = self.port.tensor.type
        if self.port.is_float or (kind.scale, kind.zero_point) == (1.0, 0):
            return []
        return [f"{scale:.8e}f" for scale in np.ravel(np.asarray(kind.scale, np.float32))]

    def upload(self) -> Call:
        given, kind = self._callers(f"(const uint8_t *){self.variable}"), self.port.tensor.type
        if given.dtype is kind.dtype and (kind.qmin, kind.qmax) == kind.dtype.limits and kind.dtype is not DType.BOOL:
            return copy(self.stored, given)
        return conversion(self.stored, given, kind, checked=True)

    def download(self) -> Call:
        wanted, kind = self._callers(f"(uint8_t *){self.variable}"), self.port.tensor.type
        return copy(wanted, self.stored) if wanted.dtype is kind.dtype else conversion(wanted, self.stored, kind)

    def _callers(self, base: str) -> Array:
        """The caller's array, with its axes in the device's order."""
        dtype, shape = _DTYPES.get(self.port.dtype, DType.F32), self.port.shape or (1,)
        strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) * (shape[i] > 1) for i in self.port.order)
        return Array(Pointer(base), self.stored.shape, strides, dtype)


def reset(state: State, port: Port, stored: Array) -> Call:
    """Gives a state its first value."""
    initial = np.ascontiguousarray(initial_stored(state, port))
    words = initial.view(np.int32) if stored.dtype.is_float else initial
    strides = np.broadcast_to(words, stored.shape).strides
    return copy(stored, stored._replace(pointer=Pointer(Table.of(words)), strides=strides))
