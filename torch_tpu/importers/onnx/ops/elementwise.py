"""Ops that work element by element: maths, activations, comparisons, logic and casts."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu.importers.onnx.graph import DTYPES, Node, type_name
from torch_tpu.importers.onnx.registry import only, op

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Erf", "IsNaN")},
    **{name: getattr(torch, name.lower()) for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", "Sigmoid")},
    **{name: getattr(torch, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Reciprocal", "Relu")},
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round")},
    "Not": torch.logical_not,
    "BitwiseNot": torch.bitwise_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Mish": F.mish,
    "HardSwish": F.hardswish,
}
_BINARY: dict[str, Callable[[Any, Any], Tensor]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
}


@op(*_UNARY)
def unary(x: Tensor, *, op: str) -> Tensor:
    return _UNARY[op](x)


@op(*_BINARY, scalars=("a", "b"))
def binary(a: Tensor | float, b: Tensor | float, *, op: str) -> Tensor:
    return _BINARY[op](a, b)


@op("Div", scalars=("b",))
def div(a: Tensor, b: Tensor | float) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@op("Mod", scalars=("b",))
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return torch.fmod(a, b)
    result = torch.remainder(a, b)
    return torch.copysign(result, b) if a.is_floating_point() else result


@op("Pow", scalars=("exponent",))
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


@op("Sum", "Mean", "Min", "Max")
def variadic(*operands: Tensor, op: str) -> Tensor:
    combine = torch.minimum if op == "Min" else torch.maximum if op == "Max" else torch.add
    result = functools.reduce(combine, operands)  # type: ignore[arg-type]
    return result / len(operands) if op == "Mean" else result


@op("BitShift", limit=only(direction=("LEFT", "RIGHT")))
def bit_shift(x: Tensor, amounts: Tensor, *, direction: str) -> Tensor:
    return x << amounts if direction == "LEFT" else x >> amounts


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (torch.isneginf(x) & bool(detect_negative)) | (torch.isposinf(x) & bool(detect_positive))


@op("Clip", scalars=("low", "high"))
def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor) or (low is None and high is None):
        x = x if low is None else x.clamp(min=low)
        return x if high is None else x.clamp(max=high)
    return x.clamp(low, high)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    shape = [1] * (x.dim() - slope.dim()) + list(slope.shape)
    if x.is_floating_point() and (slope.numel() == 1 or (x.dim() > 1 and shape[1] == slope.numel())):
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-8 and beta == 0.5:
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp(0.0, 1.0)


@op("Gelu", limit=only(approximate=("none", "tanh")))
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """On some CPUs torch's op has too few digits below −3 for the standard. A compiler gets the whole op."""
    if approximate == "tanh" or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.gelu(x, approximate=approximate)
    return x * 0.5 * torch.erfc(x * -(0.5**0.5))


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@op("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@op("GeGLU", limit=only(approximate=("none", "tanh")))
def geglu(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * x


@op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


def _unknown_target(node: Node) -> str | None:
    return None if node.attributes["to"] in DTYPES else f"to={type_name(node.attributes['to'])}"


@op("Cast", limit=_unknown_target)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only the eight-bit float types, which are refused."""
    return x.to(DTYPES[to])


@op("BitCast", limit=_unknown_target)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(DTYPES[to])


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)
