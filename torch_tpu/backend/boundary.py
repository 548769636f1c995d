"""Makes a graph's results behave as eager's do: dtypes, devices, mutated inputs, shared memory and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tpu.backend.segment import Captured
from torch_tpu.frontend.tracer import Result, widened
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
            "A backward pass reached a model that ran on the device in eval mode, which computes no gradients. "
            "Call model.train() before the forward pass, or detach its output."
        )


def shares_memory(captured: Captured, args: Sequence[Any]) -> bool:
    """Whether the graph writes to an argument that another one overlaps, which a functional graph cannot follow."""
    spans = {position: _span(x) for position, x in enumerate(args) if isinstance(x, torch.Tensor) and x.numel()}
    return any(
        other != position and start < spans[position][1] and spans[position][0] < end
        for position in captured.trace.mutated
        for other, (start, end) in spans.items()
    )


def _span(x: torch.Tensor) -> tuple[int, int]:
    extent = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.data_ptr(), x.data_ptr() + extent * x.element_size()


def run_captured(captured: Captured, runner: Runner, args: Sequence[Any]) -> list[Any]:
    trace = captured.trace
    values = runner([widened(args[position]) for position in trace.positions])
    results = list(map(_as_in_eager, values, trace.results))
    for position, value in zip(trace.mutated, values[len(results) :], strict=False):
        args[position].detach().copy_(value)
    bases: dict[int, torch.Tensor] = {}
    for want in trace.results:
        if want.view and want.view.position is None and want.view.base not in bases:
            value = values[want.view.base]
            bases[want.view.base] = torch.empty_strided(
                value.shape, want.view.layout, dtype=want.dtype, device=want.device
            ).copy_(value)
    if torch.is_grad_enabled() and (sources := _gradient_sources(args, trace.positions)):
        guarded = _NoBackward.apply([*results, *bases.values()], *sources)
        results, bases = list(guarded[: len(results)]), dict(zip(bases, guarded[len(results) :], strict=True))
    for index, (*_, view) in enumerate(trace.results):
        if view:
            base = bases[view.base] if view.position is None else args[view.position]
            whole = (base.shape, base.stride(), 0) == (view.shape, view.strides, view.offset)
            results[index] = (
                base if whole else base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)
            )
    for position, value in captured.plain.items():
        results.insert(position, value)
    if captured.grad_mode is not None:
        torch.set_grad_enabled(captured.grad_mode)
    return results


def _as_in_eager(y: torch.Tensor, want: Result) -> torch.Tensor:
    if want.strides and not want.view:
        return torch.empty_strided(y.shape, want.strides, dtype=want.dtype, device=want.device).copy_(y)
    return y if y.dtype == want.dtype and want.device == _CPU else y.to(want.device, want.dtype)


def _gradient_sources(args: Sequence[Any], inputs: Sequence[int]) -> list[torch.Tensor]:
    """The inputs that need gradients; failing those, one weight that does."""
    sources = [args[position] for position in inputs if args[position].requires_grad]
    return sources or next(([x] for x in args if getattr(x, "requires_grad", False)), [])
