"""Notices changed weights on every call, at far less cost than reading them all.

A tensor's version counter misses fused optimisers, writes through `.data` or NumPy, and BatchNorm's statistics. So a
hook sees every optimiser's step, and the smaller tensors are also compared whole, and the larger ones at evenly spread
samples.
"""

import operator
import threading
import weakref
from collections.abc import Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu.backend.memory_copy import MemoryCopy
from torch_tpu.frontend.tracer import extent_of, is_dense

WHOLE_BYTES = 2**19
SAMPLES = 61  # a prime, so that samples do not all fall in one column
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_version = operator.attrgetter("_version")
_watches, _watches_lock = weakref.WeakSet["WeightWatch"](), threading.Lock()


class WeightWatch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights = list(weights)
        self._dense = weights = list(filter(is_dense, weights))
        self._versioned = [x for x in weights if not x.is_inference()]
        self._elsewhere: list[torch.Tensor] = []
        budget, pieces = WHOLE_BYTES, []
        for x in sorted(weights, key=torch.numel):
            if not x.numel() or x.element_size() not in _INTEGERS:
                continue
            extent = extent_of(x)
            budget -= extent * x.element_size()
            step = 1 if budget >= 0 else (extent - 1) // SAMPLES | 1
            view = x.detach().as_strided(((extent - 1) // step + 1,), (step,)).view(_INTEGERS[x.element_size()])
            if x.is_cpu:
                pieces.append(view.numpy())
            else:
                self._elsewhere.append(view)
        self._state, self._values = self._read(), MemoryCopy(pieces)
        self.addresses = [x.data_ptr() for x in weights if x.is_cpu]
        self.ids, self.stepped = set(map(id, self.weights)), False
        with _watches_lock:
            _watches.add(self)

    def _read(self) -> tuple[object, ...]:
        return (
            list(map(torch.Tensor.data_ptr, self._dense)),
            list(map(_version, self._versioned)),
            self._elsewhere
            and torch.cat([x.to(self._elsewhere[0].device, torch.int64) for x in self._elsewhere])
            .cpu()
            .numpy()
            .tobytes(),
        )

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether these are the same tensors, with the same values."""
        return (
            not self.stepped
            and len(weights) == len(self.weights)
            and all(map(operator.is_, weights, self.weights))
            and self._read() == self._state
            and self._values.holds()
        )


def _after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_dynamo_compiling():  # a compiled step writes with ordinary ops, which count as versions
        return
    with _watches_lock:
        watches = list(_watches)
    groups = optimiser.param_groups if watches else ()
    stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None or optimiser.state.get(x)}
    for watch in watches:
        watch.stepped |= not watch.ids.isdisjoint(stepped)


register_optimizer_step_post_hook(_after_step)
