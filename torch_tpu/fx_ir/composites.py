"""The few ops of the float graph that ATen does not have. Each runs in eager PyTorch, like any other node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tpu.fx_ir.graph import Body, op_name, run
from torch_tpu.ir.ops import Step


def softmax(x: torch.Tensor, dim: int, keep: torch.Tensor | None) -> torch.Tensor:
    """Softmax over the entries that `keep` marks. The others are exactly 0."""
    if keep is None:
        return x.softmax(dim)
    return torch.where(keep, torch.where(keep, x, -math.inf).softmax(dim), 0.0)


def normalise(x: torch.Tensor, dim: int, centre: bool, eps: float) -> torch.Tensor:
    """LayerNorm, or without `centre` RMSNorm, along one axis and with no weights."""
    norm = torch.nn.functional.layer_norm if centre else torch.nn.functional.rms_norm
    return norm(x.movedim(dim, -1), (x.shape[dim],), eps=eps).movedim(-1, dim)


def ranking(x: torch.Tensor, dim: int, count: int, descending: bool) -> torch.Tensor:
    """The positions of the first `count` values in sorted order. Of equal values the earlier comes first."""
    return x.argsort(dim=dim, descending=descending, stable=True).narrow(dim, 0, count).contiguous()


def as_complex(x: torch.Tensor) -> torch.Tensor:
    """`view_as_complex` as a copy, which takes any strides."""
    return torch.complex(x[..., 0], x[..., 1])


def as_pairs(z: torch.Tensor) -> torch.Tensor:
    """`view_as_real` as a copy, which takes a lazy conjugate too."""
    return torch.stack([z.real, z.imag], -1)


def magnitude(x: torch.Tensor) -> torch.Tensor:
    """Of complex numbers that are held as pairs along the last axis."""
    return torch.hypot(x[..., 0], x[..., 1])


def power(x: torch.Tensor) -> torch.Tensor:
    """Their squared magnitudes."""
    return x.square().sum(-1)


def prelu(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    """PReLU, with a slope that broadcasts against `x`."""
    return torch.where(x > 0, x, x * slope)


def scan(
    states: Sequence[torch.Tensor], sequences: Sequence[torch.Tensor], body: Body, reverse: bool
) -> list[torch.Tensor]:
    """Runs `body` on the states and each step of the sequences. Returns the last states, then the stacked results."""
    rows = []
    for step in range(len(sequences[0]))[:: -1 if reverse else 1]:
        results = run(body.graph, [*(x.float() for x in states), *(x[step].float() for x in sequences)])
        states = results[: len(states)]
        rows.append(results[len(states) :])
    return [*states, *(torch.stack(column) for column in zip(*rows[:: -1 if reverse else 1], strict=True))]


@dataclass(frozen=True, eq=False)
class Fused:
    """clamp(op(...) × scale + shift). Scale and shift are f64 vectors along `axis`, or of one element."""

    op: Any
    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    axis: int = 0
    clamp: tuple[float, float] = (-math.inf, math.inf)

    @property
    def __name__(self) -> str:
        return f"fused_{op_name(self.op)}"

    @property
    def clamps(self) -> bool:
        return self.clamp != (-math.inf, math.inf)

    def __call__(self, /, **kwargs: Any) -> torch.Tensor:
        y = self.op(**kwargs)
        if self.scale is not None and self.shift is not None:
            shape = (-1,) + (1,) * (y.ndim - 1 - self.axis) if len(self.scale) > 1 else ()
            y = torch.addcmul(self.shift.view(shape).to(y.dtype), y, self.scale.view(shape).to(y.dtype))
        return y.clamp(*self.clamp) if self.clamps else y


@dataclass(frozen=True, eq=False)
class Pointwise:
    """A function of one tensor: as the nodes that the user wrote, and as a formula for the device."""

    graph: fx.Graph
    steps: tuple[Step, ...]

    @property
    def __name__(self) -> str:
        return "pointwise"

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return run(self.graph, [x])[0]


@dataclass(frozen=True, eq=False)
class OutOfPlace:
    """An op that only comes in a mutating form, run on copies. It returns the new values of the `written` arguments."""

    op: Any
    written: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return op_name(self.op)

    @property
    def tags(self) -> Any:
        return self.op.tags

    def __call__(self, /, **kwargs: Any) -> list[torch.Tensor]:
        copies = {name: kwargs[name].clone() for name in self.written}
        self.op(**{**kwargs, **copies})
        return list(copies.values())
