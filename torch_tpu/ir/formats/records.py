"""Turns the IR's values into JSON and back, led by the type hints of their fields.

Tensors and ops keep their identity: each is written once, in a table, and referred to by its row. A row refers only to
earlier rows, so no file can describe a cycle. Arrays are kept apart, by name.

A field that version 1 lacks is left out while it has its default, so a program that uses nothing new keeps its bytes.
"""

import dataclasses
import enum
import functools
import math
import operator
import types
import typing
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.formats import version_1
from torch_tpu.ir.ops import KINDS, Op
from torch_tpu.ir.tensors import DType, Tensor

MAX_TEXT = 65_536
_NOT_FINITE = ("inf", "-inf", "nan")


class Writer:
    """`in_version_1` holds for as long as that version can say all that was written."""

    def __init__(self) -> None:
        self.in_version_1 = True
        self.arrays: dict[str, np.ndarray] = {}
        self._tables: dict[type, list[Any]] = {Tensor: [], Op: []}
        self._rows: dict[Tensor | Op, int] = {}
        self._counts = {Tensor: 0, Op: 0}
        self._array_names: dict[int, str] = {}
        self.prefix = ""

    def take_tables(self) -> dict[str, list[Any]]:
        """The rows added since the last call. Later rows go on counting from these."""
        tables, self._tables = self._tables, {Tensor: [], Op: []}
        return {"tensors": tables[Tensor], "ops": tables[Op]}

    def encode(self, value: Any, hint: Any) -> Any:
        if hint in (int, bool):
            return operator.index(value) if hint is int else bool(value)
        if hint is float:
            if isinstance(value, int | np.integer):
                return int(value)
            return float(value) if math.isfinite(value) else repr(float(value))
        if hint is str:
            return _text(value)
        if hint in (Tensor, Op):
            return self._row(value, hint)
        if hint is np.ndarray:
            return self._array(value)
        if _is_union(hint):
            return self._choice(value, hint)
        if typing.get_origin(hint) is tuple:
            return [self.encode(item, kind) for item, kind in zip(value, _item_hints(hint, len(value)), strict=True)]
        if issubclass(hint, enum.Enum):
            return value.value
        return self.record(value)

    def record(self, value: Any, without: Container[str] = ()) -> dict[str, Any]:
        own: Any = type(value)
        tag = value.kind if isinstance(value, Op) else own.__name__.lower()
        optional, row = _later_defaults(own, tag), {}
        for name, hint in _fields(own).items():
            field = getattr(value, name)
            is_default = name in optional and not isinstance(field, np.ndarray) and field == optional[name]
            if name not in without and not is_default:
                row[name] = self.encode(field, hint)
        self.in_version_1 &= version_1.can_say(value, tag, row)
        return row

    def _choice(self, value: Any, hint: Any) -> Any:
        """Classes are told apart by a tag; None, a list and a plain value by their form."""
        if value is None:
            return None
        plain, listed, classes = _options(hint)
        for name, option in classes.items():
            if isinstance(value, option):
                encoded = self.encode(value, option)
                return {name: encoded} if len(classes) > 1 else encoded
        return self.encode(value, listed if isinstance(value, tuple | list) else plain)

    def _row(self, value: Any, table: Any) -> int:
        if value not in self._rows:
            row = self.record(value)
            self._tables[table].append({"kind": value.kind, **row} if table is Op else row)
            self._rows[value] = self._counts[table]
            self._counts[table] += 1
        return self._rows[value]

    def _array(self, array: np.ndarray) -> str:
        if id(array) not in self._array_names:
            bf16 = array.dtype.name == "bfloat16"
            name = self._array_names[id(array)] = f"{self.prefix}{len(self.arrays)}{'.bf16' if bf16 else ''}"
            self.arrays[name] = np.ascontiguousarray(array.view(np.uint16) if bf16 else array)
        return self._array_names[id(array)]


class Reader:
    """Raises `ValueError` at any value that does not have its field's type."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.tensors: list[Tensor] = []
        self.ops: list[Op] = []

    def add_tables(self, tables: Mapping[str, Any]) -> None:
        for row in _expect(tables["tensors"], list):
            self.tensors.append(self.record(row, Tensor))
        for row in _expect(tables["ops"], list):
            fields = dict(_expect(row, dict))
            if (kind := _expect(fields.pop("kind", None), str)) not in KINDS:
                raise ValueError(f"there is no op of kind {kind!r:.40}")
            self.ops.append(self.record(fields, KINDS[kind]))

    def decode(self, value: Any, hint: Any) -> Any:
        if hint is float and (type(value) is float or value in _NOT_FINITE):
            return float(value)
        if hint in (int, float):
            if abs(_expect(value, int)) >= 2**63:
                raise ValueError("a number is beyond 64 bits")
            return value
        if hint in (bool, str):
            return _expect(value, bool) if hint is bool else _text(_expect(value, str))
        if hint in (Tensor, Op):
            table = self.tensors if hint is Tensor else self.ops
            if not 0 <= _expect(value, int) < len(table):
                raise ValueError(f"there is no {hint.__name__.lower()} {value}")
            return table[value]
        if hint is np.ndarray:
            array = self._arrays[_expect(value, str)]
            return array.view(DType.BF16.numpy) if value.endswith(".bf16") and array.dtype == np.uint16 else array
        if _is_union(hint):
            return self._choice(value, hint)
        if typing.get_origin(hint) is tuple:
            hints = _item_hints(hint, len(_expect(value, list)))
            return tuple(self.decode(item, kind) for item, kind in zip(value, hints, strict=True))
        return hint(value) if issubclass(hint, enum.Enum) else self.record(value, hint)

    def _choice(self, value: Any, hint: Any) -> Any:
        if value is None and type(None) in typing.get_args(hint):
            return None
        plain, listed, classes = _options(hint)
        if len(classes) > 1:
            ((name, inner),) = _expect(value, dict).items()
            return self.decode(inner, classes[name])
        return self.decode(value, listed if listed and type(value) is list else plain or next(iter(classes.values())))

    def record(self, row: Any, kind: Any, **given: Any) -> Any:
        """A field that the row lacks takes its default, so a release may add fields and still read older files."""
        hints = _fields(kind)
        if unknown := _expect(row, dict).keys() - hints.keys():
            raise ValueError(f"{kind.__name__} has no field {min(unknown)!r:.40}")
        return kind(**{name: self.decode(value, hints[name]) for name, value in row.items()}, **given)


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} stands where {kind.__name__} belongs")
    return value


def _text(value: str) -> str:
    if len(value) > MAX_TEXT:
        raise TpuError(f"The name {value[:40]!r}... has over {MAX_TEXT:,} characters. Shorten it.")
    return value.encode(errors="backslashreplace").decode()


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    return {name: hints[name] for name in names}


@functools.cache
def _later_defaults(kind: Any, tag: str) -> dict[str, Any]:
    """The defaults of the fields that came after version 1."""
    if dataclasses.is_dataclass(kind):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    else:
        defaults = kind._field_defaults
    return {name: default for name, default in defaults.items() if name not in version_1.FIELDS.get(tag, ())}


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (types.UnionType, typing.Union)


@functools.cache
def _options(hint: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A union's plain type, its tuple type, and its classes by tag."""
    options = [option for option in typing.get_args(hint) if option is not type(None)]
    plain = next((option for option in options if option in (int, float, bool, str)), None)
    listed = next((option for option in options if typing.get_origin(option) is tuple), None)
    return plain, listed, {option.__name__.lower(): option for option in options if option not in (plain, listed)}


def _item_hints(hint: Any, count: int) -> tuple[Any, ...]:
    items = typing.get_args(hint)
    return items[:1] * count if items[-1] is Ellipsis else items
