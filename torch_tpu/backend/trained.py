"""Lets a Brevitas model be compiled directly: calls go to a converted copy, made again when the model changes."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from torch_tpu.backend.names import ModelNames
from torch_tpu.backend.watch import WeightWatch
from torch_tpu.frontend import brevitas_import

if TYPE_CHECKING:
    from torch_tpu.backend.session import Call

_MAX_COPIES = 4  # a truncating adaptive pool ties a copy to one image size


class _ModelWatch:
    """Notices new weights, a swapped module or a quantiser switched off.

    Each quantiser is dozens of modules, so walking the model on every call would take as long as running it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self._tables: list[Any] = [part for m in modules for part in (m._parameters, m._buffers, m._modules) if part]
        self._switches = [module for module in modules if hasattr(module, "disable_quant")]
        self._members = list(self._current_members())  # held, so that no other object can take one of their ids
        self._state = self._read()
        self._weights = WeightWatch([*model.parameters(), *model.buffers()])

    def _current_members(self) -> Iterator[Any]:
        return itertools.chain.from_iterable([table.values() for table in self._tables])

    def _read(self) -> tuple[list[int], list[Any]]:
        return list(map(id, self._current_members())), [module.disable_quant for module in self._switches]

    def holds(self) -> bool:
        return self._read() == self._state and self._weights.holds(self._weights.weights)


class TrainedModel:
    def __init__(self, model: torch.nn.Module, compile_module: Callable[..., Any]) -> None:
        self.model, self.compile_module = model, compile_module
        self.lock = threading.Lock()
        self.forget()

    @staticmethod
    def of(model: torch.nn.Module | None, compile_module: Callable[..., Any]) -> "TrainedModel | None":
        return TrainedModel(model, compile_module) if model is not None and brevitas_import.is_brevitas(model) else None

    def forget(self) -> None:
        self.copies: list[tuple[torch.nn.Module, Any, ModelNames]] = []
        self.watch: _ModelWatch | None = None

    def call(self, call: "Call") -> Any:
        with self.lock:
            if self.watch is None or not self.watch.holds():
                self.copies, self.watch = [], _ModelWatch(self.model)
                call.session.sites.clear()
                call.session.weights_changed()
            found = next(
                (copy for copy in self.copies if brevitas_import.suits(copy[0], *call.args, **call.kwargs)), None
            )
            if found is None:
                converted = brevitas_import.from_brevitas(self.model, *call.args, **call.kwargs)
                found = converted, self.compile_module(converted), ModelNames({"": converted})
                self.copies = [found, *self.copies][:_MAX_COPIES]
        converted, compiled, call.model_names = found
        return brevitas_import.restore_outputs(converted, compiled(*call.args, **call.kwargs))
