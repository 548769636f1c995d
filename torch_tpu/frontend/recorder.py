"""What a decomposition may ask of the tracer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, fx


class Recorder(Protocol):
    def node(self, x: Tensor) -> fx.Node: ...

    def is_constant(self, *tensors: Any) -> bool: ...

    def record(self, target: Any, /, **named: Any) -> Any: ...

    def write(self, target: Tensor, value: Tensor) -> Tensor: ...

    def scan(
        self, step: Callable[..., Any], states: Sequence[Any], sequences: Sequence[Any], reverse: bool = False
    ) -> list[Tensor]: ...

    def scope(self, label: str) -> AbstractContextManager[None]: ...

    def refuse_training(self) -> None: ...
