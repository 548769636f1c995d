"""The modules that take the place of Brevitas's quantisers in a converted copy."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_tpu.fx_ir.fake_quant import fake_quant
from torch_tpu.importers.brevitas.stand_in import StandIn, plain
from torch_tpu.ir.errors import TpuError


@dataclass(frozen=True, eq=False)
class Grid:
    """The values scale × (q − zero_point) that a quantiser can give, and how it rounds to them."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    bits: int
    qmin: int
    qmax: int
    rounding: str

    def snap(self, x: torch.Tensor) -> torch.Tensor:
        return fake_quant(x, self.scale, self.zero_point, self.qmin, self.qmax, self.rounding)

    def equals(self, other: "Grid") -> bool:
        return (
            (self.qmin, self.qmax, self.rounding) == (other.qmin, other.qmax, other.rounding)
            and torch.equal(self.scale, other.scale)
            and torch.equal(self.zero_point, other.zero_point)
        )


class Disabled(nn.Module):
    """A quantiser that is switched off. It may still hold an activation function."""

    is_quant_enabled = False
    requires_quant_input = False

    def __init__(self, activation: nn.Module | None = None, keeps_grid: bool = True) -> None:
        super().__init__()
        self.activation = activation
        self.keeps_grid = keeps_grid

    def forward(self, x: Any, *context: Any) -> Any:
        if self.activation is None:
            return x
        result = self.activation(plain(x))
        return x.set(result) if self.keeps_grid and isinstance(x, StandIn) else result


class Unreached(nn.Module):
    """A quantiser that the example call did not run, so that its scale is unknown."""

    is_quant_enabled = True
    requires_quant_input = False

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def forward(self, *args: Any) -> Any:
        raise TpuError(
            f"{self.path}: this quantiser did not run on the example that the model was converted with. "
            "Call from_brevitas with an example that takes this branch."
        )


class Quantiser(nn.Module):
    """An activation function, if any, and then a trained grid.

    `chosen` holds weights that nearest rounding does not give, such as learnt roundings; they replace the input.
    """

    is_quant_enabled = True
    requires_quant_input = False
    step: torch.Tensor
    origin: torch.Tensor
    width: torch.Tensor
    chosen: torch.Tensor | None

    def __init__(self, grid: Grid, activation: nn.Module | None = None, chosen: torch.Tensor | None = None) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("step", grid.scale)
        self.register_buffer("origin", grid.zero_point)
        self.register_buffer("width", grid.scale.new_tensor(grid.bits))
        self.register_buffer("chosen", chosen)
        self.bits, self.qmin, self.qmax, self.rounding = grid.bits, grid.qmin, grid.qmax, grid.rounding
        self.is_signed = grid.qmin < 0

    def scale(self) -> torch.Tensor:
        return self.step

    def zero_point(self) -> torch.Tensor:
        return self.origin

    def bit_width(self) -> torch.Tensor:
        return self.width

    def snap(self, x: torch.Tensor) -> torch.Tensor:
        if self.chosen is not None:
            x = self.chosen
        if self.activation is not None:
            x = self.activation(x)
        return fake_quant(x, self.step, self.origin, self.qmin, self.qmax, self.rounding)

    def forward(self, x: Any, *context: Any) -> Any:
        return StandIn(self.snap(plain(x)), self)

    def extra_repr(self) -> str:
        return f"[{self.qmin}, {self.qmax}], {self.rounding}"


class BareQuantiser(Quantiser):
    """A quantiser of `brevitas.core` that the model calls itself, and that answers with a tuple."""

    def forward(self, x: Any, *context: Any) -> Any:
        return self.snap(plain(x)), self.step, self.origin, self.width


class WindowCheck:
    """Refuses an image size other than the first, where the size decided a scale."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.window: int | None = None

    def __call__(self, x: Any) -> None:
        window = x.window if isinstance(x, StandIn) else 1
        if self.window is None:
            self.window = window
        elif window != self.window:
            raise TpuError(
                f"{self.path}: Brevitas derives this scale from the size of an adaptive pool's window, and the model "
                "was converted at another size. Call from_brevitas again with an input of this size."
            )


class Truncation(Quantiser):
    """Drops the low bits of an accumulator."""

    def __init__(self, grid: Grid, path: str) -> None:
        super().__init__(grid)
        self.check = WindowCheck(path)

    def forward(self, x: Any, *context: Any) -> Any:
        self.check(x)
        return StandIn(self.snap(plain(x)), self)


class Bias(nn.Module):
    """A quantised bias, as the float constant that it stands for."""

    is_quant_enabled = True
    value: torch.Tensor

    def __init__(self, value: torch.Tensor, path: str, follows_input: bool) -> None:
        super().__init__()
        self.register_buffer("value", value)
        self.check = WindowCheck(path) if follows_input else None

    def forward(self, bias: torch.Tensor, x: Any = None, weight: Any = None) -> StandIn:
        if self.check is not None:
            self.check(x)
        return StandIn(self.value)


class RoundedUpsample(Quantiser):
    """Interpolates, then rounds back to the input's grid."""

    def __init__(self, grid: Grid, layer: Any, path: str) -> None:
        super().__init__(grid)
        self.settings = (layer.size, layer.scale_factor, layer.mode, layer.align_corners)
        self.return_quant_tensor = layer.return_quant_tensor
        self.check = WindowCheck(path)

    def forward(self, input: Any, *context: Any) -> Any:
        self.check(input)
        result = self.snap(F.interpolate(plain(input), *self.settings))
        return StandIn(result, self) if self.return_quant_tensor else result
