"""Has Dynamo trace a large model's batch size, and its count of tokens, as symbols from the first call on.

Left alone, it waits for a second size and then traces the whole model again, which takes seconds.
"""

import dataclasses
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.pgo import auto_dynamic
from torch._dynamo.variables import builder

LEAST_MODULES = 32  # a smaller model is soon traced again, and fixed sizes have quicker guards


class Guess:
    """The axes of a call's tensors that later calls are likely to change. `used` says that a trace has taken some."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.used, self._axes = False, list[tuple[torch.Tensor, list[int]]]()
        for x in tensors:
            if x.ndim > 1 and not x.is_nested:
                is_tokens = x.ndim == 2 and not x.is_floating_point()
                self._axes.append((x, [axis for axis in range(1 + is_tokens) if x.shape[axis] > 1]))

    def axes_of(self, x: torch.Tensor) -> list[int]:
        axes = next((axes for known, axes in self._axes if known is x), [])
        self.used |= bool(axes)
        return axes

    def withdraw(self) -> None:
        self.used, self._axes = False, []


GUESS = ContextVar[Guess | None]("the guess for the frame being traced", default=None)
_recorded = builder.record_automatic_dynamic


def install() -> None:
    builder.record_automatic_dynamic = _with_guess  # type: ignore[assignment]


def _with_guess(tracer: Any, name: str, x: torch.Tensor) -> Any:
    """What Dynamo has seen of a tensor's sizes. Its own record stays as it is, so that a guess can be withdrawn."""
    seen, guess = _recorded(tracer, name, x), GUESS.get()
    if guess is None or not isinstance(seen.size, tuple) or not (axes := guess.axes_of(x)):
        return seen
    sizes = tuple(auto_dynamic if axis in axes else size for axis, size in enumerate(seen.size))
    return dataclasses.replace(seen, size=sizes)
