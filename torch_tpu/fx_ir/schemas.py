"""What tracing and lowering need of an op's schema, which is slow to read, and so is read once."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_tpu.fx_ir.graph import aten, op_name

_ENUMS = ("dtype", "layout", "memory_format")  # a schema gives their defaults as bare integers


class Schema(NamedTuple):
    """`written` names the arguments that the op writes to."""

    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by its name, in order, with defaults filled in."""
        given = dict(zip(self.defaults, args, strict=False))
        rest = {name: kwargs.get(name, default) for name, default in self.defaults.items() if name not in given}
        return given | {name: x for name, x in rest.items() if not (name in _ENUMS and type(x) is int)}


@functools.cache
def schema_of(op: Any) -> Schema:
    arguments = op._schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    return Schema(op._schema.name, {a.name: a.default_value for a in arguments}, written)


@functools.cache
def functional_of(op: Any) -> Any:
    """The overload that returns what `op` writes."""
    if schema_of(op).written not in (("self",), ("out",)) or op.namespace != "aten":
        return None
    name = op_name(op)
    packet = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments if a.name != "out"]
    for overload in (getattr(packet, name) for name in packet.overloads()) if packet else ():
        if not overload._schema.is_mutable and [(a.name, str(a.type)) for a in overload._schema.arguments] == wanted:
            return overload
    return None
