"""Moves the user's arrays into DDR and the results out of it."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.decode import Task
from torch_tpu.device_sim.kernels.convert import port_conversion
from torch_tpu.device_sim.kernels.launch import Launch, Strided, address_of
from torch_tpu.device_sim.memories import AddressMap
from torch_tpu.ir.commands import DDR, View
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Port
from torch_tpu.ir.tensors import Shape

_MOST_LAYOUTS = 8


def _dense_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Transfer:
    """One port's upload or download. The user's array is at `region`, and an upload's record at the next region."""

    def __init__(self, port: Port, address: int, incoming: bool, region: int, isa: Isa, addresses: AddressMap) -> None:
        tensor, size = port.tensor, port.tensor.dtype.itemsize
        view = View(DDR, address, tensor.shape, _dense_strides(tensor.shape, size), size)
        self.port, self.region, self._incoming = port, region, incoming
        self.dtype = np.dtype(np.float32 if port.is_float else port.dtype)
        self._conversion, self._stored = port_conversion(port, isa, incoming), addresses.locate(view, 1, incoming)
        self._records: dict[tuple[int, ...], tuple[int, np.ndarray]] = {}
        launch, touched = self._launch(_dense_strides(port.shape, self.dtype.itemsize)), [(DDR, *addresses.check(view))]
        self.task = Task(launch, [], touched, region=region + 1) if incoming else Task(launch, touched, [])

    def record(self, array: np.ndarray) -> tuple[int, np.ndarray]:
        """The record that uploads this array, and its address."""
        if not isinstance(array, np.ndarray) or array.shape != self.port.shape or array.dtype != self.dtype:
            found = f"{array.dtype} {list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__
            raise TpuError(f"Input {self.port.name} is {found}. Pass an array of {self.dtype} {list(self.port.shape)}.")
        known = self._records.get(array.strides)
        if known is None:
            if len(self._records) >= _MOST_LAYOUTS:
                self._records.clear()
            words = np.array(self._launch(array.strides).record, np.int64)
            known = self._records[array.strides] = address_of(words), words
        return known

    def _launch(self, strides: Sequence[int]) -> Launch:
        user = Strided(self.region, 0, tuple((strides or (0,))[axis] for axis in self.port.order))
        sides = (user, self._stored) if self._incoming else (self._stored, user)
        return self._conversion.launch(self.port.tensor.shape, *sides)
