"""Makes a graph's results behave as eager's do: dtypes, devices, mutated inputs, shared memory and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_tpu.backend.dynamo_graph import Captured
from torch_tpu.frontend.tracer import Result, View, extent_of, widened
from torch_tpu.ir.errors import TpuError

Runner = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_CPU = torch.device("cpu")


class _NoBackward(torch.autograd.Function):
    """Detached results would let a later backward pass skip the model in silence."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise TpuError(
            "A backward pass reached a result of the device, which computes no gradients. Call model.train() before "
            "the forward pass, or detach the result. Leave a function with no modules, such as a loss, uncompiled."
        )


class Overlap:
    """Tells whether a graph writes to an argument that another overlaps, which a functional graph cannot follow."""

    def __init__(self, written: Sequence[int], args: Sequence[Any]) -> None:
        self._positions = [position for position, x in enumerate(args) if isinstance(x, torch.Tensor) and x.numel()]
        self._written = [self._positions.index(position) for position in written]
        tensors = [args[position] for position in self._positions]
        self._bytes = np.array([extent_of(x) * x.element_size() for x in tensors], np.int64)

    def found_in(self, args: Sequence[Any]) -> bool:
        """For arguments of the first ones' sizes and strides."""
        starts = np.array([args[position].data_ptr() for position in self._positions], np.int64)
        ends = starts + self._bytes
        meeting = (starts < ends[self._written, None]) & (starts[self._written, None] < ends)
        return int(np.count_nonzero(meeting)) > len(self._written)  # each meets itself


def run_captured(captured: Captured, runner: Runner, args: Sequence[Any]) -> list[Any]:
    trace = captured.trace
    values = runner([widened(args[position]) for position in trace.positions])
    count = len(trace.results)
    values[:count] = map(_as_in_eager, values, trace.results)
    tracked = captured.tracked
    if len(values) > count + len(trace.mutated):
        tracked = _lay_out_bases(captured, values)
    if tracked:
        with torch.enable_grad():
            guarded = _NoBackward.apply([values[place] for place in tracked], *_gradient_sources(args, trace.positions))
        for place, y in zip(tracked, guarded, strict=True):
            values[place] = y
    for position, value in zip(trace.mutated, values[count:], strict=False):
        if value.requires_grad:
            args[position].copy_(value)
        elif value.data_ptr() != args[position].data_ptr():  # or it is a cache, and up to date
            args[position].detach().copy_(value)
    results = [
        _view(want.view, values, args) if want.view else y for y, want in zip(values, trace.results, strict=False)
    ]
    for position, value in captured.plain.items():
        results.insert(position, value)
    if captured.grad_mode is not None:
        torch.set_grad_enabled(captured.grad_mode)
    return results


def _lay_out_bases(captured: Captured, values: list[torch.Tensor]) -> tuple[int, ...]:
    """Gives the tensors that several results view eager's layout. Returns the places of all that need gradients."""
    tracked, done = dict.fromkeys(captured.tracked), set()
    for place, (dtype, device, _, view) in enumerate(captured.trace.results):
        if view and view.position is None:
            if view.base not in done:
                done.add(view.base)
                base = torch.empty_strided(values[view.base].shape, view.layout, dtype=dtype, device=device)
                values[view.base] = base.copy_(values[view.base])
            if place in tracked:
                tracked[view.base] = None
    return tuple(tracked)


def _view(view: View, values: Sequence[torch.Tensor], args: Sequence[Any]) -> torch.Tensor:
    base = values[view.base] if view.position is None else args[view.position]
    if (base.shape, base.stride(), 0) == (view.shape, view.strides, view.offset):
        return base
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def _as_in_eager(y: torch.Tensor, want: Result) -> torch.Tensor:
    if want.strides and not want.view:
        return torch.empty_strided(y.shape, want.strides, dtype=want.dtype, device=want.device).copy_(y)
    return y if y.dtype == want.dtype and want.device == _CPU else y.to(want.device, want.dtype)


def _gradient_sources(args: Sequence[Any], inputs: Sequence[int]) -> list[torch.Tensor]:
    """The inputs that need gradients; failing those, one weight that does."""
    sources = [args[position] for position in inputs if args[position].requires_grad]
    return sources or next(([x] for x in args if getattr(x, "requires_grad", False)), [])
