"""The table from ATen ops to their decompositions.

A decomposition takes the recorder, then the op's arguments in schema order. It may decline with NotImplemented.
Its docstring, if it has one, is its entry in the list of supported ops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposes(*ops: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register
