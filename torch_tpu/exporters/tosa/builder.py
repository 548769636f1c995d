"""Collects TOSA operators, and packs them as a flatbuffer of version 1.0."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.tensors import Shape
from torch_tpu.ir.tflite.schema import MISSING_EXTRA

INT8, INT16, INT32, INT48 = 3, 4, 5, 6  # the schema's numbers, as are those below
SINGLE_ROUND, DOUBLE_ROUND = 1, 3
NEAREST, BILINEAR = 1, 2
PROPAGATE = 1  # what to do with NaN, which must be said even of integers
MAX_BYTES = 2**31 - 2**24  # of constants, in a format of 31-bit offsets
_BYTES = {INT8: 1, INT16: 2, INT32: 4, INT48: 6}
_ALIGNMENT = 16
_OPS = {  # each op's attribute has the same number
    **{"ARGMAX": 1, "AVG_POOL2D": 2, "CONV2D": 3, "DEPTHWISE_CONV2D": 5, "MATMUL": 7, "MAX_POOL2D": 8, "CLAMP": 11},
    **{"ADD": 15, "ARITHMETIC_RIGHT_SHIFT": 16, "LOGICAL_LEFT_SHIFT": 22, "MAXIMUM": 26, "MINIMUM": 27, "MUL": 28},
    **{"SUB": 30, "TABLE": 31, "ABS": 32, "CLZ": 35, "REDUCE_MAX": 51, "REDUCE_MIN": 52, "REDUCE_SUM": 54},
    **{"CONCAT": 55, "PAD": 56, "RESHAPE": 57, "SLICE": 59, "TRANSPOSE": 61, "RESIZE": 64, "CAST": 65, "RESCALE": 66},
    **{"CONST": 67, "CONST_SHAPE": 75},
}

# A table is the list of its fields in the schema's order. A field is a bool, an int, text, bytes, a list of ints, or
# another table's or vector's place in the file.


class _Place(NamedTuple):
    offset: int


class Value(NamedTuple):
    name: str
    shape: Shape
    dtype: int


class Builder:
    """`layer` starts the names of the tensors that are made for it. Only ports get `reserved` names."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        try:
            import flatbuffers
        except ImportError as error:
            raise TpuError(f"Writing TOSA {MISSING_EXTRA}") from error
        self.layer = ""
        self._file = flatbuffers.Builder()
        self._operators: list[_Place] = []
        self._tensors: list[_Place] = []
        self._shapes: list[_Place] = []
        self._names: set[str] = set()
        self._reserved = set(reserved)

    def tensor(self, name: str, shape: Sequence[int], dtype: int, data: bytes = b"") -> Value:
        value = Value(self._fresh(name), tuple(map(int, shape)), dtype)
        self._tensors.append(self._table(value.name, list(value.shape), dtype, *[data] * bool(data)))
        return value

    def port(self, name: str, shape: Sequence[int], dtype: int) -> Value:
        self._reserved.discard(name)
        return self.tensor(name, shape, dtype)

    def output(self, name: str, x: Value) -> Value:
        self._reserved.discard(name)
        return self.op("RESHAPE", [x, self.shape(x.shape)], name=name)

    def constant(self, values: Any, dtype: int, role: str = "constant") -> Value:
        array = np.atleast_1d(values)
        value = self.tensor(f"{self.layer}.{role}", array.shape, dtype, packed_integers(array, dtype))
        self._operator("CONST", [], value.name, [])
        return value

    def shape(self, sizes: Sequence[int]) -> Value:
        name = self._fresh(f"{self.layer}.shape")
        self._shapes.append(self._table(name, len(sizes), np.array(sizes, "<i8").tobytes()))
        self._operator("CONST_SHAPE", [], name, [])
        return Value(name, (len(sizes),), 0)

    def op(
        self, kind: str, inputs: Sequence[Value], *attribute: Any, shape: Shape = (), dtype: int = 0, name: str = ""
    ) -> Value:
        """By default the result has the first input's type and shape."""
        result = self.tensor(name or f"{self.layer}.{kind.lower()}", shape or inputs[0].shape, dtype or inputs[0].dtype)
        self._operator(kind, [x.name for x in inputs], result.name, attribute)
        return result

    def packed(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> bytes:
        ports = [self._names_of([x.name for x in side]) for side in (inputs, outputs)]
        lists = map(self._vector, (self._operators, self._tensors))
        block = self._table("main", *lists, *ports, self._vector(self._shapes))
        region = self._table("main", self._vector([block]))
        self._file.Finish(self._table(self._table(1, 0, 0, False), self._vector([region])).offset, b"TOSA")
        return bytes(self._file.Output())

    def _fresh(self, name: str) -> str:
        name = f"{name}~{len(self._names)}" if name in self._names or name in self._reserved else name
        self._names.add(name)
        return name

    def _operator(self, kind: str, inputs: list[str], output: str, attribute: Sequence[Any]) -> None:
        number, operands = _OPS[kind], (self._names_of(inputs), self._names_of([output]))
        self._operators.append(self._table(number, np.uint8(number), self._table(*attribute), *operands))

    def _names_of(self, names: list[str]) -> _Place:
        return self._vector([_Place(self._file.CreateSharedString(name)) for name in names])

    def _vector(self, places: list[_Place]) -> _Place:
        self._file.StartVector(4, len(places), 4)
        for place in reversed(places):
            self._file.PrependUOffsetTRelative(place.offset)
        return _Place(self._file.EndVector())

    def _table(self, *fields: Any) -> _Place:
        file, placed = self._file, [self._placed(field) for field in fields]
        file.StartObject(len(placed))
        for slot, field in enumerate(placed):
            if isinstance(field, _Place):
                file.PrependUOffsetTRelativeSlot(slot, field.offset, 0)
            else:
                (file.PrependUint8 if isinstance(field, bool | np.uint8) else file.PrependInt32)(int(field))
                file.Slot(slot)
        return _Place(file.EndObject())

    def _placed(self, field: Any) -> Any:
        if isinstance(field, str):
            return _Place(self._file.CreateSharedString(field))
        if isinstance(field, bytes):
            if self._file.Offset() + len(field) > MAX_BYTES:
                raise TpuError(f"The constants take over a file's {MAX_BYTES:,} bytes. Split the model.")
            self._file.Prep(_ALIGNMENT, len(field))
            return _Place(self._file.CreateByteVector(field))
        return _Place(self._file.CreateNumpyVector(np.array(field, np.int32))) if isinstance(field, list) else field


def packed_integers(values: Any, dtype: int) -> bytes:
    if dtype == INT48:
        return np.ascontiguousarray(values, "<i8").reshape(-1, 1).view(np.uint8)[:, : _BYTES[dtype]].tobytes()
    return np.asarray(values).astype(f"<i{_BYTES[dtype]}").tobytes()
