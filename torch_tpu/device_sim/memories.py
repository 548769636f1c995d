"""The byte arrays behind the device's memories.

DDR is in two pieces. The arena, like every inner memory, belongs to one call at a time. The constants are read-only, so
equal ones are kept once in a process, whichever devices use them. Only a target with one memory has them before the
arena in one piece, since compute reads them there.
"""

import bisect
import operator
import weakref
import zlib
from collections.abc import Hashable

import numpy as np

from torch_tpu.device_sim.kernels.launch import HOST, LOCAL, SLACK, Strided, address_of
from torch_tpu.ir.commands import DDR, View
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.ops import Conv, Op, Resample
from torch_tpu.ir.packing import constant_image, pack_constant, panel_layout
from torch_tpu.ir.tensors import Tensor

_ALIGNMENT = 64

_shared: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def allocate(nbytes: int) -> np.ndarray:
    """Zeros that start on a cache line, with slack after them."""
    try:
        spare = np.zeros(nbytes + SLACK + _ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise TpuError(f"The host cannot give the device {nbytes:,} bytes. Use a smaller batch or input.") from error
    return spare[-address_of(spare) % _ALIGNMENT :][:nbytes]


def extent(view: View, rounds: int = 1) -> tuple[int, int]:
    """The bytes from the first that a view touches to the last, over all rounds."""
    span = view.itemsize + sum(map(operator.mul, view.shape, view.strides)) - sum(view.strides)
    travel = (rounds - 1) * view.step
    return view.offset + min(travel, 0), view.offset + span + max(travel, 0)


class AddressMap:
    """Gives each view its region. Regions from LOCAL on are the memories, innermost first."""

    def __init__(self, executable: Executable, image: np.ndarray | None = None) -> None:
        self._executable, self._image = executable, image
        self._constants = sorted(executable.constants, key=lambda constant: constant.offset)
        self._offsets = [constant.offset for constant in self._constants]
        self._packed: dict[int, np.ndarray] = {}
        self.arena_start = executable.constant_bytes * executable.target.in_place  # in DDR's region
        self._skipped = executable.constant_bytes - self.arena_start
        sizes = [max(executable.memory_bytes[DDR] - self._skipped, 0), *executable.memory_bytes[1:]]
        self.region_bytes = sizes[::-1]

    def region(self, memory: int) -> int:
        return LOCAL + len(self.region_bytes) - 1 - memory

    def check(self, view: View, rounds: int = 1) -> tuple[int, int]:
        """The view's extent, which must be inside its memory."""
        low, high = extent(view, rounds)
        if low < 0 or high > self._executable.memory_bytes[view.memory]:
            raise VerifyError("A command reaches outside its memory. Compile the program again from its model.")
        return low, high

    def locate(self, view: View, rounds: int = 1, written: bool = False) -> Strided:
        (low, high), constant_bytes = self.check(view, rounds), self._executable.constant_bytes
        if view.memory != DDR or low >= constant_bytes:
            return Strided(self.region(view.memory), view.offset - self._skipped * (view.memory == DDR), view.strides)
        if written or high > constant_bytes:
            raise VerifyError("A command writes to the constants, or reads past them. Compile the program again.")
        index = bisect.bisect_right(self._offsets, low) - 1
        if self._image is not None or index < 0 or high > self._offsets[index] + self._constants[index].nbytes:
            return Strided(HOST, address_of(self.image()) + view.offset, view.strides)
        return Strided(HOST, address_of(self._constant(index)) + view.offset - self._offsets[index], view.strides)

    def image(self) -> np.ndarray:
        """All the constants in one array, for a view that spans several."""
        if self._image is None:
            self._image = _intern(constant_image(self._executable))
        return self._image

    def _constant(self, index: int) -> np.ndarray:
        if index not in self._packed:
            packed = _packed_once(self._constants[index].content)
            if packed.nbytes != self._constants[index].nbytes:
                raise VerifyError("A constant does not fill its place. Compile the program again from its model.")
            self._packed.setdefault(index, packed)
        return self._packed[index]


def _packed_once(content: Op | Tensor) -> np.ndarray:
    """Programs for several shapes share the tensors of their constants, which then need no packing again."""
    if isinstance(content, Tensor):
        key: Hashable = content
    elif content.epilogue is None or isinstance(content, Resample):
        return _intern(pack_constant(content))
    else:
        arrays = ((x.shape, x.tobytes()) for x in vars(content.epilogue).values() if isinstance(x, np.ndarray))
        key = content.matrix, isinstance(content, Conv) and panel_layout(content), *arrays
    if (packed := _shared.get(key)) is None:
        _shared[key] = packed = _intern(pack_constant(content))
    return packed


def _intern(content: np.ndarray) -> np.ndarray:
    key = content.nbytes, zlib.crc32(content.data)
    known = _shared.get(key)
    if known is not None and np.array_equal(known, content):
        return known
    _shared[key] = private = allocate(content.nbytes)
    private[:] = content
    return private
