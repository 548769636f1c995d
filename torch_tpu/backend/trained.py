"""Lets a Brevitas model be compiled directly: calls go to a converted copy, which is made again when the model changes."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torch_tpu.backend.names import ModelNames
from torch_tpu.backend.watch import WeightWatch
from torch_tpu.frontend import brevitas_import

if TYPE_CHECKING:
    from torch_tpu.backend.session import Call

_MAX_COPIES = 4  # a truncating adaptive pool ties a copy to one image size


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
        self.watch: WeightWatch | None = None

    def call(self, call: "Call") -> Any:
        with self.lock:
            weights = [*self.model.parameters(), *self.model.buffers()]
            if self.watch is None or not self.watch.holds(weights):
                self.copies, self.watch = [], WeightWatch(weights)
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
