"""Builds an ONNX graph from our tensors: their layouts, their quantise and dequantise nodes, and epilogues.

ONNX convolves channels first and the op graph is channels last, so each value keeps the axis order that it was made in,
and is transposed only when another is asked for.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.ops import Op
from torch_tpu.ir.tensors import DType, Tensor

Order = tuple[int, ...]
COMMON_TIE_BITS = 8  # a result with no more fraction bits than this is often exactly half way between two steps
_HALF_FLOATS = {DType.F16: onnx.TensorProto.FLOAT16, DType.BF16: onnx.TensorProto.BFLOAT16}


class Value(NamedTuple):
    """Axis j of the ONNX value `name` is axis order[j] of our tensor."""

    name: str
    order: Order


def natural(tensor: Tensor) -> Order:
    return tuple(range(len(tensor.shape)))


def is_wide(tensor: Tensor) -> bool:
    """Whether f32 cannot hold its integers."""
    return tensor.dtype in (DType.I32, DType.I64)


def precision(op: Op) -> Any:
    """What the op's arithmetic is done in: i64 where nothing is rounded, since f64 holds only 53 bits."""
    if isinstance(op.epilogue, Requant) and is_wide(op.output) and not op.epilogue.rshift.any():
        return np.int64
    return np.float64 if any(map(is_wide, (*op.inputs, op.output))) else np.float32


def storage(tensor: Tensor) -> np.dtype:
    return np.dtype(np.float32) if tensor.dtype.is_float else tensor.dtype.numpy


def step(tensor: Tensor) -> float:
    """The one scale of a tensor's QDQ nodes. Where its channels' scales differ, the epilogues make up for it."""
    return 1.0 if tensor.dtype.is_float or is_wide(tensor) else float(np.float32(np.max(tensor.type.scale)))


def factors(op: Op, units: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """(gain, shift), for which the real output is Σ gain[i] × value i + shift. Value i is term i times units[i]."""
    end = op.epilogue
    assert end is not None
    if not isinstance(end, Requant):
        return end.scale / np.array(units)[:, None], end.shift.astype(np.float64)
    size = np.ldexp(step(op.output), -end.rshift)
    return end.multiplier * size / np.array(units)[:, None], end.offset * size


class Builder:
    """A scan's body has a builder of its own, which shares its parent's names and initialisers."""

    def __init__(self, parent: "Builder | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initialisers: list[onnx.TensorProto] = parent.initialisers if parent else []
        self.layer = ""
        self._taken: dict[str, int] = parent._taken if parent else {}
        self._values: dict[Tensor, dict[Order, str]] = {}

    def unique(self, wanted: str) -> str:
        name = base = wanted.encode(errors="backslashreplace").decode() or "value"
        while name in self._taken:
            self._taken[base] += 1
            name = f"{base}_{self._taken[base]}"
        self._taken[name] = 0
        return name

    def node(self, kind: str, *inputs: str | np.ndarray | np.generic, output: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = self.unique(f"{self.layer}/{kind}")
        self.nodes.append(helper.make_node(kind, names, [output or name], name, **attributes))
        return output or name

    def constant(self, array: np.ndarray | np.generic) -> str:
        name = self.unique(f"{self.layer}/constant")
        self.initialisers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, np.array(shape, np.int64))

    def transposed(self, value: Value, order: Order) -> str:
        if value.order == order:
            return value.name
        return self.node("Transpose", value.name, perm=[value.order.index(axis) for axis in order])

    def define(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor] = {value.order: value.name}

    def order_of(self, *tensors: Tensor) -> Order:
        """The order in which the first of these that is no constant was made."""
        return next((next(iter(self._values[x])) for x in tensors if x.data is None), natural(tensors[0]))

    def stored(self, tensor: Tensor, order: Order) -> str:
        """The tensor's stored values. Every float is held as f32."""
        known = self._values.setdefault(tensor, {})
        if order not in known:
            if tensor.data is not None:
                known[order] = self.constant(tensor.data.astype(storage(tensor)).transpose(order))
            else:
                first = self.order_of(tensor)
                known[order] = self.transposed(Value(known[first], first), order)
        return known[order]

    def real(self, tensor: Tensor, order: Order, dtype: Any = np.float32) -> str:
        """(q − zero_point) × `step`."""
        return self.dequantise(tensor, self.stored(tensor, order), dtype)

    def dequantise(self, tensor: Tensor, x: str, dtype: Any = np.float32) -> str:
        if is_wide(tensor):
            return self.centred(tensor, x, dtype)
        if not tensor.dtype.is_float:
            x = self.node("DequantizeLinear", x, *self._grid(tensor))
        return x if dtype == np.float32 else self.cast(x, dtype)

    def centred(self, tensor: Tensor, x: str, dtype: Any) -> str:
        x = self.cast(x, dtype)
        return self.node("Sub", x, np.array(tensor.type.zero_point, dtype)) if tensor.type.zero_point else x

    def quantise(self, tensor: Tensor, x: str) -> str:
        return self.node("QuantizeLinear", x, *self._grid(tensor))

    def by_channel(self, values: np.ndarray, order: Order, dtype: Any = np.float32) -> np.ndarray:
        """Shapes a vector to broadcast along our last axis."""
        shape = [-1 if axis == len(order) - 1 else 1 for axis in order]
        return np.asarray(values, dtype).reshape(shape if np.size(values) > 1 else ())

    def affine(self, terms: Sequence[str], gain: np.ndarray, shift: np.ndarray, order: Order, dtype: Any) -> str:
        """Leaves out a gain of 1 and a shift of 0, so that the usual patterns stay plain for other tools."""
        exactly = 3e-7 if dtype == np.float32 else 0.0
        scaled = [
            x if np.abs(row - 1).max() <= exactly else self.node("Mul", x, self.by_channel(row, order, dtype))
            for x, row in zip(terms, gain, strict=True)
        ]
        total = scaled[0] if len(scaled) == 1 else self.node("Add", *scaled)
        return self.node("Add", total, self.by_channel(shift, order, dtype)) if shift.any() else total

    def finish(
        self, op: Op, terms: Sequence[str], units: Sequence[float], order: Order, dtype: Any = np.float32
    ) -> None:
        """Applies the op's epilogue, and defines its output."""
        real = self.affine(terms, *factors(op, units), order, dtype)
        self.define(op.output, Value(self.store(op, real, dtype), order))

    def store(self, op: Op, real: str, dtype: Any = np.float32) -> str:
        """Clamps and rounds an arithmetic op's real output."""
        end, y = op.epilogue, op.output
        assert end is not None
        if not isinstance(end, Requant) or y.dtype.is_float:
            if any(map(math.isfinite, end.clamp)):
                real = self.node("Clip", real, *(np.array(bound, dtype) for bound in end.clamp))
            return self.narrowed(y, real if dtype == np.float32 else self.cast(real, np.float32))
        if dtype == np.int64:
            return self.saturate(y, real, end.clamp, dtype)
        if is_wide(y):
            return self.saturate(y, self._round(self.cast(real, np.float64), end), end.clamp)
        real = real if dtype == np.float32 else self.cast(real, np.float32)
        if bits := _tie_bits(end):  # f32's error, or QuantizeLinear's rounding, would send ties the wrong way
            exact = self.node("Round", self.node("Mul", self.cast(real, np.float64), np.float64(2**bits / step(y))))
            steps = self._round(self.node("Mul", exact, np.float64(2.0**-bits)), end)
            real = self.cast(self.node("Mul", steps, np.float64(step(y))), np.float32)
        limits = np.iinfo(y.dtype.numpy)
        if tuple(end.clamp) != (limits.min, limits.max):
            real = self.node("Clip", real, *(np.float32((q - y.type.zero_point) * step(y)) for q in end.clamp))
        return self.quantise(y, real)

    def saturate(self, tensor: Tensor, steps: str, clamp: tuple[float, float], dtype: Any = np.float64) -> str:
        """From whole steps to stored values."""
        shifted = self.node("Add", steps, dtype(tensor.type.zero_point))
        low, high = map(dtype, clamp)
        return self.cast(self.node("Min", self.node("Max", shifted, low), high), storage(tensor))

    def narrowed(self, tensor: Tensor, x: str) -> str:
        """Rounds an f32 to the tensor's float format."""
        if tensor.dtype not in _HALF_FLOATS:
            return x
        return self.cast(self.node("Cast", x, to=_HALF_FLOATS[tensor.dtype]), np.float32)

    def _round(self, x: str, end: Requant) -> str:
        if end.rounding == "half_even":
            return self.node("Round", x)
        away = end.rounding == "half_away" or (end.rounding == "double" and end.rshift.min() > 31)
        rounded = self.node("Floor", self.node("Add", self.node("Abs", x) if away else x, np.float64(0.5)))
        return self.node("Mul", self.node("Sign", x), rounded) if away else rounded

    def _grid(self, tensor: Tensor) -> tuple[np.generic, np.ndarray]:
        return np.float32(step(tensor)), np.array(tensor.type.zero_point, tensor.dtype.numpy)


def _tie_bits(end: Requant) -> int:
    """How many fraction bits the results have before rounding, if they are so few that ties are common; otherwise 0."""
    for bits in range(COMMON_TIE_BITS + 1):
        unit = np.int64(1) << np.maximum(end.rshift.astype(np.int64) - bits, 0)
        if not (end.multiplier % unit).any() and not (end.offset % unit).any():
            return bits
    return 0
