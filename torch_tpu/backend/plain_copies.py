"""Lets a quantised model be compiled directly: calls go to a converted copy, made again when the model changes."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.backend.module_paths import ModelNames
from torch_tpu.backend.weight_changes import WeightWatch
from torch_tpu.importers import copies

_MAX_COPIES = 4  # a truncating adaptive pool ties a copy to one image size


class _ModelWatch:
    """Notices new weights, a swapped module or a quantiser switched off.

    Each quantiser is dozens of modules, so walking the model on every call would take as long as running it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self._tables: list[Any] = [part for m in modules for part in (m._parameters, m._buffers, m._modules) if part]
        self._switches, inner = copies.watched(model)
        self._members = list(self._current_members())  # held, so that no other object can take one of their ids
        self._state = self._read()
        self._weights = WeightWatch([*model.parameters(), *model.buffers(), *inner])

    def _current_members(self) -> Iterator[Any]:
        switches = itertools.starmap(getattr, self._switches)
        return itertools.chain(switches, *[table.values() for table in self._tables])

    def _read(self) -> list[int]:
        return list(map(id, self._current_members()))

    def holds(self) -> bool:
        return self._read() == self._state and self._weights.holds(self._weights.weights)


class _Method(torch.nn.Module):
    """Calls the method that was compiled. Layer names leave out a wrapper's `module`."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)


def warn_of_unconverted(variables: Mapping[str, Any]) -> None:
    """`variables` are those that a compiled function can reach. Only a module can be swapped for its copy."""
    if names := [name for name, value in variables.items() if copies.needs_copy(value)]:
        warnings.warn(f"torch_tpu: {copies.uncopied_warning(names[0], variables[names[0]])}", stacklevel=2)


class Copy(NamedTuple):
    module: torch.nn.Module
    compiled: Callable[..., Any]
    names: ModelNames

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return copies.restore_outputs(self.module, self.compiled(*args, **kwargs))


class Copies:
    """The converted copies of `model`, whose call or method `eager` is."""

    def __init__(self, model: torch.nn.Module, eager: Any, compile_module: Callable[..., Any]) -> None:
        function = getattr(eager, "__func__", None)
        is_whole_call = function in (None, type(model)._call_impl, type(model)._wrapped_call_impl)
        self.model, self.compile_module = model, compile_module
        self._called = model if is_whole_call else _Method(model, function)  # type: ignore[arg-type]
        self._lock = threading.Lock()
        self.forget()

    @staticmethod
    def of(model: torch.nn.Module | None, eager: Any, compile_module: Callable[..., Any]) -> "Copies | None":
        return Copies(model, eager, compile_module) if model is not None and copies.needs_copy(model) else None

    def forget(self) -> None:
        self._copies: list[Copy] = []
        self._watch: _ModelWatch | None = None

    def suiting(self, args: Sequence[Any], kwargs: Mapping[str, Any], on_change: Callable[[], None]) -> Copy:
        """The copy for a call. `on_change` is told when the earlier ones have been dropped."""
        with self._lock:
            if self._watch is None or not self._watch.holds():
                self._copies, self._watch = [], _ModelWatch(self.model)
                on_change()
            found = next((copy for copy in self._copies if copies.suits(copy.module, *args, **kwargs)), None)
            if found is None:
                module = copies.plain_copy(self._called, *args, **kwargs)
                found = Copy(module, self.compile_module(module), ModelNames({"": module}))
                self._copies = [found, *self._copies][:_MAX_COPIES]
            return found
