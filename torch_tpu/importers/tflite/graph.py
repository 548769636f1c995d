"""A TFLite file's tensors and operators, as plain values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_tpu.ir.tensors import DType, Shape, TensorType
from torch_tpu.ir.tflite.grids import grid

_STORAGE = {"int8": (DType.U8, 128), "uint8": (DType.U8, 0), "int16": (DType.I16, 0)}  # and the stored value of 0


class Unsupported(Exception):
    """An operator is valid, but has a form that cannot be imported. The message follows the operator's name."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the file. `dtype` is NumPy's name. Several `scales` run along `axis`. A constant has `data`."""

    name: str
    shape: Shape
    dtype: str
    scales: tuple[float, ...] = ()
    zero_point: int = 0
    axis: int = 0
    index: int = -1  # among the file's tensors
    data: np.ndarray | None = field(default=None, repr=False)

    @property
    def is_quantised(self) -> bool:
        return self.dtype in _STORAGE and bool(self.scales)

    @property
    def type(self) -> TensorType:
        """The device's type for an activation."""
        if not self.is_quantised or len(self.scales) > 1:
            raise Unsupported(f"on {self.dtype} with {len(self.scales)} scales")
        dtype, origin = _STORAGE[self.dtype]
        return grid(dtype, self.scales[0], self.zero_point + origin)

    @property
    def stored(self) -> np.ndarray:
        """A constant's values in `type`."""
        assert self.data is not None
        return (self.data.astype(np.int32) + _STORAGE[self.dtype][1]).astype(self.type.dtype.numpy)

    @property
    def real(self) -> np.ndarray:
        """A constant's values as floats."""
        assert self.data is not None
        if not self.scales or self.data.dtype.kind == "f":
            return self.data.astype(np.float32)
        along = [-1 if axis == self.axis else 1 for axis in range(self.data.ndim)] if self.scales[1:] else ()
        return np.asarray((self.data.astype(np.float32) - self.zero_point) * np.reshape(self.scales, along), "f4")


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is the builtin's name. `options` have the schema's names. An input that is left out is None."""

    kind: str
    options: dict[str, Any]
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def computed_inputs(self) -> list[Operand]:
        return [x for x in self.inputs if x and x.data is None]


@dataclass(frozen=True, eq=False)
class FileGraph:
    inputs: tuple[Operand, ...]
    operators: tuple[Operator, ...]
    outputs: tuple[Operand, ...]
