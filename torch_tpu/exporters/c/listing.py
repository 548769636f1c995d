"""Turns calls into C text: one function for each distinct description, and a statement for each use."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_tpu.exporters.c.calls import Axis, Call, Pointer, Table


class Function(NamedTuple):
    """`layer` is the first layer that calls it."""

    name: str
    layer: str
    kernel: str
    fields: str
    parameters: str
    arguments: str
    fails: bool


def integer_literal(value: int) -> str:
    """The least 64-bit integer has no literal of its own."""
    return "INT64_MIN" if value == -(2**63) else str(int(value))


class Listing:
    def __init__(self) -> None:
        self.functions: dict[tuple[str, str], Function] = {}
        self.tables: dict[Table, str] = {}
        self.headers = {"tpu_port.h", "tpu_runtime.h"}

    def statement(self, call: Call, layer: str) -> str:
        loops = [axis for axis in call.loops if axis[0] > 1]
        arguments = [self.pointer(pointer, loops, place) for place, pointer in enumerate(call.pointers, 1)]
        arguments += [] if call.command is None else [str(call.command)]
        text = f"{self._function(call, layer).name}({', '.join(arguments)})"
        heads = "".join(f"for (int32_t i{n} = 0; i{n} < {axis[0]}; i{n}++) " for n, axis in enumerate(loops))
        return f"{heads}TRY({text});" if call.fails else f"{heads}{text};"

    def pointer(self, pointer: Pointer, loops: list[Axis] | None = None, place: int = 0) -> str:
        base = pointer.base if isinstance(pointer.base, str) else f"(const uint8_t *){self._table(pointer.base)}"
        terms = [base, *([str(pointer.offset)] if pointer.offset else [])]
        terms += [f"turn * {pointer.step}"] if pointer.step else []
        terms += [f"i{n} * {axis[place]}" for n, axis in enumerate(loops or ()) if any(axis[place : place + 1])]
        return " + ".join(terms)

    def _function(self, call: Call, layer: str) -> Function:
        members = (f".{name} = {text}," for name, value in call.fields.items() if (text := self._value(value)))
        fields = "\n".join(
            textwrap.fill(member, 120, initial_indent=" " * 8, subsequent_indent=" " * 12) for member in members
        )
        if (call.kernel, fields) not in self.functions:
            names = ["out", *(f"in{n}" for n in range(len(call.pointers) - 1))]
            declared = ["uint8_t *out", *(f"const uint8_t *{name}" for name in names[1:])]
            if call.command is not None:
                names, declared = [*names, "id"], [*declared, "uint32_t id"]
            name = f"{call.kernel}_{len(self.functions)}"
            self.headers.add(call.header)
            self.functions[call.kernel, fields] = Function(
                name, layer, call.kernel, fields, ", ".join(declared), ", ".join(names), call.fails
            )
        return self.functions[call.kernel, fields]

    def _value(self, value: Any) -> str:
        """An initialiser, or nothing where zeros will do."""
        if isinstance(value, Table):
            return self._table(value)
        if isinstance(value, Mapping):
            members = [f".{name} = {text}" for name, member in value.items() if (text := self._value(member))]
            return f"{{{', '.join(members)}}}" if members else ""
        if isinstance(value, tuple):
            return f"{{{', '.join(map(str, value))}}}"
        if isinstance(value, str):
            return value
        return integer_literal(value) if value else ""

    def _table(self, table: Table) -> str:
        return self.tables.setdefault(table, f"table{len(self.tables)}")
