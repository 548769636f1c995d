"""The table from ATen ops to lowering rules."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch_tpu.fx_ir.schemas import schema_of
from torch_tpu.lowering.builder import Builder, Known, Unsupported

F = TypeVar("F", bound=Callable[..., Any])

# Arguments that cannot change a value.
_HARMLESS = frozenset(("cudnn_enabled", "device", "implicit", "layout", "memory_format", "non_blocking", "pin_memory"))


@dataclass(frozen=True)
class Rule:
    """`function` takes the builder, the op's first argument, and the others by their names in the schema."""

    function: Callable[..., Any]
    reads: frozenset[str] | None  # None if it takes any argument

    def apply(self, builder: Builder, target: Any, arguments: Mapping[str, Any]) -> Any:
        (_, first), *rest = arguments.items()
        defaults = schema_of(target).defaults if hasattr(target, "_schema") else {}
        named = {name: value for name, value in rest if self.reads is None or name in self.reads}
        for name, value in rest:
            if (
                name not in named
                and name not in _HARMLESS
                and (isinstance(value, Known) or value != defaults.get(name))
            ):
                raise Unsupported(f"with {name}={value!r} is not supported")
        return self.function(builder, first, **named)


RULES: dict[Any, Rule] = {}


def rule(*ops: Any) -> Callable[[F], F]:
    """Registers a rule for ops, or for single overloads. Its docstring is its entry in the list of supported ops.

    An argument that the rule does not name must have its default value, or the node is refused.
    """

    def register(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())[2:]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        RULES.update(dict.fromkeys(ops, Rule(function, None if takes_any else frozenset(p.name for p in parameters))))
        return function

    return register


def find_rule(target: Any) -> Rule | None:
    return RULES.get(target) or RULES.get(getattr(target, "overloadpacket", type(target)))
