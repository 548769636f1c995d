"""Storage formats, tensor types and tensors."""

import enum
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1

Shape = tuple[int, ...]
Span = tuple[int, int]  # half-open
Box = tuple[Span, ...]


class DType(enum.Enum):
    """How an element is stored. I4 and I8 are for weights: every activation of up to 8 bits is U8."""

    BOOL = "bool"
    U8 = "u8"
    I4 = "i4"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"

    @cached_property
    def numpy(self) -> np.dtype:
        """The type of a logical array. I4 takes a byte here, and half of one once packed."""
        if self is DType.BF16:
            import ml_dtypes  # takes half a second, and most programs have no bf16

            return np.dtype(ml_dtypes.bfloat16)
        return _NUMPY[self.value]

    @cached_property
    def itemsize(self) -> int:
        return 2 if self is DType.BF16 else _NUMPY[self.value].itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.value in ("f32", "bf16", "f16")

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest integer stored."""
        if self.is_float:
            return 0, 0
        info = np.iinfo(self.numpy)
        return {"bool": (0, 1), "i4": (-8, 7)}.get(self.value, (int(info.min), int(info.max)))


_NUMPY: dict[str, np.dtype] = {
    "bool": np.dtype(np.uint8),
    "u8": np.dtype(np.uint8),
    "i4": np.dtype(np.int8),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
}


@dataclass(frozen=True)
class TensorType:
    """real = scale × (q − zero_point), for q in [qmin, qmax]. Floats leave all but `dtype` at their defaults.

    A tuple of scales runs along an activation's last axis, or a weight's first. Ops carry their own multipliers, so
    scales are read only at the ports, by `Convert`, and by tools that show real values.
    """

    dtype: DType
    scale: float | tuple[float, ...] = 1.0
    zero_point: int = 0
    qmin: int = 0
    qmax: int = 0

    @staticmethod
    def plain(dtype: DType) -> "TensorType":
        """A float, or an integer that means itself."""
        return TensorType(dtype, 1.0, 0, *dtype.limits)

    @property
    def per_channel(self) -> bool:
        return isinstance(self.scale, tuple)

    @cached_property
    def has_sound_scales(self) -> bool:
        scales = self.scale if isinstance(self.scale, tuple) else (self.scale,)
        return min(scales) > 0 and math.isfinite(sum(scales))

    @property
    def magnitude(self) -> int:
        """The greatest |q − zero_point|."""
        return max(abs(self.qmax - self.zero_point), abs(self.zero_point - self.qmin))


F32 = TensorType.plain(DType.F32)
BOOL = TensorType.plain(DType.BOOL)
INDEX = TensorType.plain(DType.I32)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value of a graph, channels last, of rank 1 to MAX_RANK and never empty. A constant has `data`.

    Tensors compare by identity, and names are unique within a graph and its scan bodies.
    """

    name: str
    shape: Shape
    type: TensorType
    data: np.ndarray | None = field(default=None, repr=False)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return tuple((0, size) for size in self.shape)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """A constant's least and greatest value, which are exact for integers."""
        assert self.data is not None
        return self.data.min().item(), self.data.max().item()

    @cached_property
    def row_magnitudes(self) -> np.ndarray:
        """For an integer constant, the sum of the absolute values at each index of its first axis."""
        assert self.data is not None
        rows = np.abs(self.data.reshape(self.shape[0], -1))
        return rows.view(f"u{rows.itemsize}").sum(1, np.int64)  # unsigned, the least integer has its magnitude too
