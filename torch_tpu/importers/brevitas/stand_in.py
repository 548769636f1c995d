"""A stand-in for Brevitas's QuantTensor that Dynamo can trace through.

Brevitas's own class checks its scales with `.item()` and `allclose`, which breaks the graph. This one holds only the
value and the quantiser that made it, so Brevitas's layers and users' forwards run unchanged and leave no trace of it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from brevitas.quant_tensor import QuantTensor
from brevitas.quant_tensor.int_torch_handler import INT_QUANT_TENSOR_FN_HANDLER
from brevitas.quant_tensor.torch_handler import QUANT_TENSOR_FN_HANDLER

from torch_tpu.ir.errors import TpuError

_KEEP_THE_GRID = frozenset(QUANT_TENSOR_FN_HANDLER)
_MAKE_A_NEW_GRID = frozenset(INT_QUANT_TENSOR_FN_HANDLER)


def plain(item: Any) -> Any:
    """`item`, with each stand-in inside it replaced by its tensor."""
    if isinstance(item, StandIn):
        return item.value
    if isinstance(item, torch.Tensor):
        return item
    if type(item) in (list, tuple):
        return type(item)([plain(part) for part in item])
    if type(item) is dict:
        return {key: plain(part) for key, part in item.items()}
    return item


class StandIn(QuantTensor):
    """`grid` is the frozen quantiser whose steps `value` lies on, or None after arithmetic.

    `window` counts the pixels that adaptive pools have averaged since then: Brevitas divides the scale by it.
    """

    def __init__(self, value: torch.Tensor, grid: Any = None, window: int = 1) -> None:
        self.value = value
        self.grid = grid
        self.window = window

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*plain(tuple(args)), **plain(dict(kwargs)))
        if not args or not isinstance(result, torch.Tensor):
            return result
        first = args[0]
        if func is torch.cat:
            return first[0].set(value=result) if all(isinstance(part, StandIn) for part in first) else result
        if func is F.embedding:
            return args[1].set(value=result)
        if not isinstance(first, StandIn):
            return result
        if func is F.interpolate and kwargs.get("mode", "nearest") != "nearest":
            return result
        if func in _KEEP_THE_GRID:
            return first.set(value=result)
        if func is F.adaptive_avg_pool2d:
            window = first.window
            for axis in (-2, -1):
                size, count = first.shape[axis], result.shape[axis]
                window = window * (size - (count - 1) * (size // count))
            return StandIn(result, None, window)
        return StandIn(result, None, first.window) if func in _MAKE_A_NEW_GRID else result

    def set(self, value: torch.Tensor) -> "StandIn":
        return StandIn(value, self.grid, self.window)

    def _known_grid(self, field: str) -> Any:
        if self.grid is None:
            raise TpuError(
                f"The model reads `.{field}` of a QuantTensor that comes from arithmetic, not from a quantiser. "
                "Put a QuantIdentity before that use."
            )
        return self.grid

    @property
    def tensor(self) -> torch.Tensor:
        return self.value

    @property
    def scale(self) -> torch.Tensor:
        return self._known_grid("scale").scale()

    @property
    def zero_point(self) -> torch.Tensor:
        return self._known_grid("zero_point").zero_point()

    @property
    def bit_width(self) -> torch.Tensor:
        return self._known_grid("bit_width").bit_width()

    @property
    def signed(self) -> bool:
        return self._known_grid("signed").is_signed

    @property
    def training(self) -> bool:
        return False

    def int(self, float_datatype: bool = False) -> torch.Tensor:
        steps = torch.round(self.value / self.scale + self.zero_point)
        if float_datatype:
            return steps
        return steps.to(torch.int32 if self.grid.bits > 8 else torch.int8 if self.signed else torch.uint8)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)

    def view(self, *shape: Any) -> "StandIn":
        return self.set(self.value.view(*shape))

    def reshape(self, *shape: Any) -> "StandIn":
        return self.set(self.value.reshape(*shape))

    def flatten(self, *args: Any, **kwargs: Any) -> "StandIn":
        return self.set(self.value.flatten(*args, **kwargs))

    def transpose(self, *args: Any, **kwargs: Any) -> "StandIn":
        return self._with_axes_moved(self.value.transpose(*args, **kwargs))

    def permute(self, *args: Any, **kwargs: Any) -> "StandIn":
        return self._with_axes_moved(self.value.permute(*args, **kwargs))

    def _with_axes_moved(self, value: torch.Tensor) -> "StandIn":
        per_tensor = self.grid is not None and self.grid.step.numel() == 1
        return StandIn(value, self.grid if per_tensor else None, self.window)

    def contiguous(self) -> "StandIn":
        return self.set(self.value.contiguous())

    def detach(self) -> "StandIn":
        return self.set(self.value.detach())

    def to(self, *args: Any, **kwargs: Any) -> "StandIn":
        return self.set(self.value.to(*args, **kwargs))

    def cpu(self) -> "StandIn":
        return self.set(self.value.cpu())

    def __neg__(self) -> "StandIn":
        return StandIn(-self.value, None, self.window)

    def __abs__(self) -> "StandIn":
        return StandIn(self.value.abs(), None, self.window)

    def __add__(self, other: Any) -> "StandIn":
        return StandIn(self.value + plain(other), None, self.window)

    def __sub__(self, other: Any) -> "StandIn":
        return StandIn(self.value - plain(other), None, self.window)

    def __mul__(self, other: Any) -> Any:
        product = self.value * plain(other)
        return StandIn(product, None, self.window * other.window) if isinstance(other, StandIn) else product

    def __truediv__(self, other: Any) -> Any:
        quotient = self.value / plain(other)
        return StandIn(quotient, None, self.window * other.window) if isinstance(other, StandIn) else quotient
