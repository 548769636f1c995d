"""The observations of one calibration, from any number of threads."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from torch_tpu.backend.kept_samples import KeptSamples
from torch_tpu.backend.module_paths import ModelNames
from torch_tpu.frontend.tracer import is_dense
from torch_tpu.fx_ir.graph import run
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.layer import Layer
from torch_tpu.quant.calibration.contents import merge_observations
from torch_tpu.quant.calibration.observer import Observation, observe


class Collector:
    """`failure` keeps an error that the user's loop may have swallowed. `varied` says that an input had two values."""

    def __init__(self) -> None:
        self.observations: dict[str, Observation] = {}
        self.attributes: dict[str, float | None] = {}
        self.batches = 0
        self.varied, self._fills = False, dict[str, Any]()
        self.kept = KeptSamples()
        self.names: ModelNames | None = None  # of the model that ran, which a function may have been passed
        self.failure: TpuError | None = None
        self.lock = threading.Lock()

    def fail(self, message: str) -> TpuError:
        self.failure = TpuError(f"{message} The previous calibration, if any, stands.")
        return self.failure

    def count(self, inputs: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Takes note of one call, whose tensors these are."""
        self.batches += 1
        for path, x in () if self.varied else inputs:
            if x.numel() and is_dense(x):
                fill = x[(0,) * x.ndim].item()
                self.varied |= self._fills.setdefault(path, fill) != fill or not (x == fill).all()

    @property
    def is_constant(self) -> bool:
        return bool(self._fills) and not self.varied

    def record(self, layer: Layer, x: torch.Tensor, axis: int | None, is_input: bool) -> None:
        try:
            seen = observe(x, axis, layer)
            flaw = "infinity" if seen.infinite and is_input else None
        except FloatingPointError:
            flaw = "NaN"
        if flaw:
            raise self.fail(
                f"{layer} holds {flaw} in calibration batch {self.batches} (the first is 1). Drop or repair that batch."
            )
        with self.lock:
            merge_observations(self.observations, {layer.key: seen})

    @staticmethod
    def run(graph: fx.Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.autocast("cpu", enabled=False):
            return [y.clone(memory_format=torch.contiguous_format) for y in run(graph, inputs)]
