"""The results of the dearest ops, as zeros with eager's sizes and strides.

Only a constant's values reach the graph. So once some code has run in full, a trace of another shape needs no others.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_tpu.fx_ir import composites
from torch_tpu.fx_ir.graph import aten

_BROADCASTING = frozenset(
    (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.gelu.default, aten.silu.default)
)


class Sketcher:
    """Its results lie over one buffer, though torch sees no alias. So a write to one changes the others' values."""

    def __init__(self) -> None:
        self._zeros = np.zeros(0, np.float32)

    def __call__(self, target: Any, named: Mapping[str, Any]) -> torch.Tensor | None:
        """None where the op has to run for its result's layout to be known."""
        tensors = [x for x in named.values() if isinstance(x, torch.Tensor)]
        if (shape := _shape_of(target, named, tensors)) is None:
            return None
        if not (tensors[0].is_cpu and tensors[0].dtype is torch.float32 and (size := math.prod(shape))):
            return tensors[0].new_zeros(shape)
        if len(self._zeros) < size:
            self._zeros = np.zeros(size, np.float32)
        return torch.from_numpy(self._zeros[:size].reshape(shape))


def _shape_of(target: Any, named: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    """Of a result that is contiguous, and has the first tensor's dtype."""
    if target is aten.linear.default and tensors[1].ndim == 2:
        return *tensors[0].shape[:-1], len(tensors[1])
    if not tensors or tensors[0].dtype is not torch.float32:
        return None
    x, shapes = tensors[0], [each.shape for each in tensors]
    if target is aten.matmul.default and x.ndim == tensors[1].ndim > 2:
        return *np.broadcast_shapes(*(shape[:-2] for shape in shapes)), x.shape[-2], shapes[1][-1]
    by_rows = target in (composites.softmax, composites.normalise) and named["dim"] == x.ndim - 1
    alike = target in _BROADCASTING and all(each.dtype is x.dtype for each in tensors)
    if (by_rows or alike) and x.ndim and all(each.is_contiguous() for each in tensors):
        return np.broadcast_shapes(*shapes)
    return None
