"""A stand-in for the quantised tensors that flow through a model from `torch.ao`'s `convert`.

It holds floats and the grid that they lie on. Each of PyTorch's quantised kernels is its float op and then a rounding,
so the model's own forward runs unchanged, and leaves only those for Dynamo to see.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu.importers.pytorch.refusals import other_format, refusal

_LIMITS = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}


class StandIn:
    """`x` rounded to a grid."""

    is_quantized = True

    def __init__(self, x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> None:
        if dtype not in _LIMITS:
            raise other_format("", dtype)
        self.dtype, (self.qmin, self.qmax) = dtype, _LIMITS[dtype]
        self.scale = torch.as_tensor(scale).float().reshape(())
        self.zero_point = torch.as_tensor(zero_point).int().reshape(())
        self.value = torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, self.qmin, self.qmax)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, StandIn))
        args, kwargs = plain((args, kwargs))
        if func in _KERNELS:
            return first.regridded(*_KERNELS[func](first, *args, **kwargs))
        if isinstance(func, torch._ops.OpOverloadPacket):
            raise refusal("", f"{func} is not supported", "Leave that layer out of the quantisation")
        return first.finished(func.__name__, func(*args, **kwargs))

    def regridded(self, x: Tensor, scale: Any, zero_point: Any) -> "StandIn":
        return StandIn(x, scale, zero_point, self.dtype)

    def finished(self, name: str, result: Any) -> Any:
        """What an op that takes no scale gives. All keep their input's grid, except the few with a fixed range."""
        scale, zero_point = self.scale, self.zero_point
        if name in ("sigmoid", "sigmoid_", "hardsigmoid"):
            scale, zero_point = 1 / 256, self.qmin  # type: ignore[assignment]
        elif name in ("tanh", "tanh_"):
            scale, zero_point = 2 / 256, self.qmin + 128  # type: ignore[assignment]
        elif name == "dequantize":
            return result

        def rounded(y: Tensor) -> Any:
            return self.regridded(y, scale, zero_point) if y.is_floating_point() else y

        if isinstance(result, Tensor):
            return rounded(result)
        return tree_map_only(Tensor, rounded, result) if any(map(torch.is_tensor, tree_leaves(result))) else result

    def dequantize(self) -> Tensor:
        return self.value.clone()

    def int_repr(self) -> Tensor:
        dtype = torch.int8 if self.qmin else torch.uint8
        return torch.ops.torch_tpu.to_integers(self.value / self.scale + self.zero_point, self.qmin, self.qmax, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        if name in ("shape", "ndim", "device", "size", "dim", "numel"):
            return getattr(self.value, name)
        if name in ("T", "mT", "data"):
            return self.finished(name, getattr(self.value, name))
        return lambda *args, **kwargs: self.finished(name, getattr(self.value, name)(*plain(args), **plain(kwargs)))

    def __getitem__(self, index: Any) -> "StandIn":
        return self.regridded(self.value[index], self.scale, self.zero_point)

    def __len__(self) -> int:
        return len(self.value)


def quantise(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> StandIn:
    return StandIn(x, scale, zero_point, dtype)


def plain(tree: Any) -> Any:
    return tree_map_only(StandIn, lambda x: x.value, tree)


# Each kernel takes its first quantised operand and then the op's arguments, as floats. It gives the float result, and
# the scale and zero point to round that to.
Rounded = tuple[Tensor, Any, Any]
Kernel = Callable[..., Rounded]


def _ending_in_grid(function: Callable[..., Tensor]) -> Kernel:
    def kernel(_: StandIn, *args: Any, **kwargs: Any) -> Rounded:
        *operands, scale, zero_point = *args, *kwargs.values()  # torch.ao passes keywords in the schema's order
        return function(*operands), scale, zero_point

    return kernel


def _with_relu(inner: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Rounded:
        y, scale, zero_point = inner(*args, **kwargs)
        return y.relu(), scale, zero_point

    return kernel


def _add(first: StandIn, a: Any, b: Any, scale: Any = None, zero_point: Any = None) -> Rounded:
    """A number is rounded to the tensor's step and moves its zero point. The step grows if that leaves the range."""
    if scale is not None:
        return a + b, scale, zero_point
    steps = ((b if isinstance(a, Tensor) else a) / first.scale).round()
    moved = first.zero_point - steps
    span = moved.clamp(min=first.qmax) - moved.clamp(max=first.qmin)
    scale = first.scale * (span / (first.qmax - first.qmin))
    return first.value + steps * first.scale, scale, moved.clamp(first.qmin, first.qmax)


def _mul(first: StandIn, a: Any, b: Any, scale: Any = None, zero_point: Any = None) -> Rounded:
    """A number goes into the scale."""
    if scale is not None:
        return a * b, scale, zero_point
    factor = b if isinstance(a, Tensor) else a
    mirrored = first.qmax + first.qmin - first.zero_point
    return a * b, first.scale * (abs(factor) or 1), first.zero_point if factor >= 0 else mirrored


def _cat(first: StandIn, parts: Any, dim: int, scale: Any = None, zero_point: Any = None) -> Rounded:
    grid = (first.scale, first.zero_point) if scale is None else (scale, zero_point)
    return torch.cat(parts, dim), grid[0], grid[1]


def _elu(_: StandIn, x: Tensor, scale: Any, zero_point: Any, alpha: float = 1.0) -> Rounded:
    return F.elu(x, alpha), scale, zero_point


def _relu6(first: StandIn, x: Tensor, inplace: bool = False) -> Rounded:
    return F.relu6(x, inplace), first.scale, first.zero_point


@_ending_in_grid
def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


@_ending_in_grid
def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias, eps=eps)


_ops = torch.ops.quantized
_KERNELS: dict[Any, Kernel] = {
    **dict.fromkeys((_ops.add, _ops.add_scalar), _add),
    **dict.fromkeys((_ops.mul, _ops.mul_scalar), _mul),
    **dict.fromkeys((_ops.batch_norm2d, _ops.batch_norm3d), _batch_norm),
    **dict.fromkeys((_ops.batch_norm2d_relu, _ops.batch_norm3d_relu), _with_relu(_batch_norm)),
    _ops.add_relu: _with_relu(_add),
    _ops.mul_relu: _with_relu(_mul),
    _ops.cat: _cat,
    _ops.elu: _elu,
    _ops.relu6: _relu6,
    _ops.matmul: _ending_in_grid(torch.matmul),
    _ops.hardswish: _ending_in_grid(F.hardswish),
    _ops.leaky_relu: _ending_in_grid(F.leaky_relu),
    _ops.sigmoid: _ending_in_grid(torch.sigmoid),
    _ops.softmax: _ending_in_grid(torch.softmax),
    _ops.layer_norm: _ending_in_grid(F.layer_norm),
    _ops.group_norm: _ending_in_grid(F.group_norm),
    _ops.instance_norm: _instance_norm,
}
