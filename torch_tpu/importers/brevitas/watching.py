"""Reads each quantiser's grid while Brevitas itself runs, and refuses those that no fixed integer grid reproduces."""

import math
from dataclasses import replace
from typing import Any

import torch
from brevitas import nn as qnn
from brevitas import proxy
from brevitas.core import quant as core
from brevitas.nn.mixin.base import QuantRecurrentLayerMixin
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas.proxy.runtime_quant import DynamicActQuantProxyFromInjector
from brevitas.quant_tensor import IntQuantTensor, _unpack_quant_tensor
from torch import nn

from torch_tpu.importers.brevitas.frozen import (
    BareQuantiser,
    Bias,
    Disabled,
    Grid,
    Quantiser,
    RoundedUpsample,
    Truncation,
    Unreached,
)
from torch_tpu.ir.errors import TpuError

MAX_BITS = 16
_ROUNDINGS = {"RoundSte": "half_even", "FloorSte": "floor"}
_UPSAMPLES = (qnn.QuantUpsample, qnn.QuantUpsamplingBilinear2d)
_BIPOLAR = (core.BinaryQuant, core.ClampedBinaryQuant)
_BARE = (core.RescalingIntQuant, core.TernaryQuant, *_BIPOLAR)
_USE_INTEGERS = "Use an integer quantiser with a fixed scale per tensor or per channel"


class Watcher:
    """A forward hook on one quantiser. After the example has run, `freeze` gives the module that replaces it."""

    def __init__(self, path: str, module: Any) -> None:
        self.path = path or type(module).__name__
        self.module = module
        self.grid: Grid | None = None

    def refusal(self, what: str, remedy: str = _USE_INTEGERS) -> TpuError:
        injector = getattr(self.module, "quant_injector", None)
        name = injector.__name__ if injector is not None else type(self.module).__name__
        return TpuError(f"{self.path} ({name}): {what}. {remedy}.")

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.see((*args, *kwargs.values())[0], result)

    def see(self, x: Any, result: Any) -> None:
        raise NotImplementedError

    def freeze(self, owner: nn.Module | None) -> nn.Module:
        return Unreached(self.path) if self.grid is None else self.replacement(self.grid)

    def replacement(self, grid: Grid) -> nn.Module:
        raise NotImplementedError

    def keep(self, grid: Grid) -> None:
        if self.grid is not None and not self.grid.equals(grid):
            raise self.refusal(
                "its scale changes from one call to the next, which is not supported",
                "Use a static quantiser, and give each use of a pool or upsample a module of its own",
            )
        self.grid = grid

    def read_grid(self, quantiser: Any, scale: torch.Tensor, zero_point: torch.Tensor, width: torch.Tensor) -> Grid:
        """The grid of one call, with positive scales and nearest rounding."""
        if width.numel() != 1 or float(width) != round(float(width)) or not 1 <= float(width) <= MAX_BITS:
            raise self.refusal(f"a width of {width.tolist()} bits is not supported", f"Use 1 to {MAX_BITS} bits")
        if not (scale.isfinite().all() and scale.ne(0).all() and zero_point.isfinite().all()):
            raise self.refusal("its scale is zero or not finite", "Train or calibrate the model in Brevitas first")
        scale, zero_point, bits = scale.detach().clone(), zero_point.detach().to(scale, copy=True), int(width)
        if isinstance(quantiser, _BIPOLAR):
            return Grid(scale.abs(), zero_point, 1, -1, 1, "sign")
        if isinstance(quantiser, core.TernaryQuant):
            return Grid(scale.abs(), zero_point, 2, -1, 1, "half_even")
        limits = _first_with(quantiser, "min_int")
        if limits is not None:
            qmin, qmax = int(limits.min_int(width)), int(limits.max_int(width))
        else:
            qmin, qmax = _full_range(bits, bool(getattr(self.module, "is_signed", True)))
        if (scale < 0).any():  # mirroring the integers gives the same values with a positive scale
            mirrored = torch.where(scale < 0, qmin + qmax - zero_point, zero_point)
            return Grid(scale.abs(), mirrored, bits, qmin, qmax, "half_even")
        return Grid(scale, zero_point, bits, qmin, qmax, "shifted_half_even" if zero_point.any() else "half_even")

    def with_rounding_of(self, quantiser: Any, grid: Grid) -> Grid:
        holder = _first_with(getattr(quantiser, "int_quant", quantiser), "float_to_int_impl", deep=False)
        if isinstance(quantiser, core.TernaryQuant) and quantiser.threshold != 0.5:
            raise self.refusal(
                f"a ternary threshold of {quantiser.threshold} is not supported on activations", "Use 0.5"
            )
        name = "RoundSte" if holder is None else type(holder.float_to_int_impl).__name__
        if name not in _ROUNDINGS:
            raise self.refusal(f"rounding by {name} is not supported on activations", "Use ROUND or FLOOR")
        return replace(grid, rounding="floor") if _ROUNDINGS[name] == "floor" else grid

    def require_whole_zero_point(self, grid: Grid) -> Grid:
        whole = grid.zero_point.round()
        if (grid.zero_point - whole).abs().max() > 1e-3:
            raise self.refusal("a fractional zero point is not supported", "Set quantize_zero_point=True")
        return replace(grid, zero_point=whole)

    def require_match(self, grid: Grid, x: torch.Tensor, expected: torch.Tensor) -> None:
        if not _reproduces(grid, x, expected):
            raise self.refusal("its outputs are not those of rounding to its own scale and zero point")


class ActivationWatcher(Watcher):
    """Hooks the quantiser inside the proxy, which sees the activation function's result."""

    def see(self, x: torch.Tensor, result: Any) -> None:
        value, *fields = result
        quantiser = self.quantiser()
        grid = self.require_whole_zero_point(self.with_rounding_of(quantiser, self.read_grid(quantiser, *fields)))
        self.keep(grid)
        self.require_match(grid, x, value)

    def quantiser(self) -> Any:
        return self.module.fused_activation_quant_proxy.tensor_quant

    def replacement(self, grid: Grid) -> nn.Module:
        activation = _activation_of(self.module)
        clamps_anyway = type(activation) is nn.ReLU and bool((grid.zero_point <= grid.qmin).all())
        return Quantiser(grid, None if clamps_anyway else activation)


class BareWatcher(ActivationWatcher):
    def quantiser(self) -> Any:
        return self.module

    def replacement(self, grid: Grid) -> nn.Module:
        return BareQuantiser(grid)


class WeightWatcher(Watcher):
    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module)
        self.first: torch.Tensor | None = None
        self.is_nearest = True
        self.is_constant = True

    def see(self, x: torch.Tensor, result: IntQuantTensor) -> None:
        grid = self.read_grid(self.module.tensor_quant, result.scale, result.zero_point, result.bit_width)
        grid = self.require_whole_zero_point(grid)
        self.keep(grid)
        self.require_match(grid, result.value, result.value)
        self.first = result.value.detach() if self.first is None else self.first
        self.is_constant &= torch.equal(self.first, result.value)
        self.is_nearest &= _reproduces(grid, x, result.value, ties=False)
        if not self.is_nearest and not self.is_constant:
            raise self.refusal(
                "it does not round to nearest, and gives other weights on each call", "Give each layer its own"
            )

    def replacement(self, grid: Grid) -> nn.Module:
        return Quantiser(grid, chosen=None if self.is_nearest else self.first)


class BiasWatcher(Watcher):
    """Layers may share a bias quantiser, so results are kept by the parameter that they came from."""

    def __init__(self, path: str, module: Any) -> None:
        super().__init__(path, module)
        self.values: dict[int | None, torch.Tensor] = {}

    def see(self, x: torch.Tensor, result: Any) -> None:
        value = _unpack_quant_tensor(result).detach().clone()
        if not torch.equal(self.values.setdefault(id(x) if isinstance(x, nn.Parameter) else None, value), value):
            raise self.refusal(
                "the layer is called on inputs of different scales, so it has no one quantised bias",
                "Give the layer an input_quant, or use a float bias",
            )

    def freeze(self, owner: nn.Module | None) -> nn.Module:
        value = self.values.get(id(getattr(owner, "bias", None)))
        if value is None and len(self.values) == 1 and len(self.module.tracked_module_list) == 1:
            (value,) = self.values.values()
        if value is None:
            return Unreached(self.path)
        return Bias(value, self.path, self.module.requires_input_scale)


class TruncationWatcher(Watcher):
    def see(self, x: IntQuantTensor, result: IntQuantTensor) -> None:
        quantiser = self.module.tensor_quant
        grid = self.read_grid(None, result.scale, result.zero_point, result.bit_width)
        qmin, qmax = (int(limit(result.bit_width, x.signed)) for limit in (quantiser.min_int, quantiser.max_int))
        grid = self.with_rounding_of(quantiser, replace(grid, qmin=qmin, qmax=qmax))
        shift = math.log2(float((result.scale / x.scale).max()))
        if shift == round(shift):
            grid = replace(grid, rounding=f"{grid.rounding}>>{round(shift)}")
        self.keep(grid)
        self.require_match(grid, x.value, result.value)

    def replacement(self, grid: Grid) -> nn.Module:
        return Truncation(grid, self.path)


class UpsampleWatcher(Watcher):
    def see(self, x: IntQuantTensor, result: Any) -> None:
        grid = self.require_whole_zero_point(self.read_grid(None, x.scale, x.zero_point, x.bit_width))
        qmin, qmax = (-1, 1) if grid.bits == 1 and x.signed else _full_range(grid.bits, x.signed)
        if self.module.mode == "bicubic":  # it overshoots, and Brevitas does not clamp
            qmin, qmax = _full_range(grid.bits + 2, signed=True)
        self.keep(replace(grid, qmin=qmin, qmax=qmax, rounding="half_even"))

    def replacement(self, grid: Grid) -> nn.Module:
        return RoundedUpsample(grid, self.module, self.path)


class DisabledWatcher(Watcher):
    def freeze(self, owner: nn.Module | None) -> nn.Module:
        return Disabled(_activation_of(self.module), getattr(self.module, "is_passthrough_act", True))


def watch(path: str, module: Any) -> Watcher | None:
    """Starts to watch `module`, if it is one that conversion replaces."""
    kind = _watcher_type(path, module)
    if kind is None:
        return None
    watcher = kind(path, module)
    if kind is not DisabledWatcher:
        hooked = watcher.quantiser() if isinstance(watcher, ActivationWatcher) else module
        hooked.register_forward_hook(watcher, with_kwargs=True)
    return watcher


def _watcher_type(path: str, module: Any) -> type[Watcher] | None:
    refusal = Watcher(path, module).refusal
    if isinstance(module, QuantRecurrentLayerMixin):
        raise refusal("Brevitas's recurrent layers are not supported", "Use torch.nn.LSTM or GRU, and calibrate")
    if isinstance(module, _UPSAMPLES) and module.mode != "nearest":
        return UpsampleWatcher
    is_proxy = isinstance(module, QuantProxyFromInjector)
    if not is_proxy and not any(base.__module__.startswith("brevitas.core.quant.") for base in type(module).__mro__):
        return None
    if is_proxy and not module.is_quant_enabled:
        return DisabledWatcher
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise refusal("TorchScript quantisers are not supported", "Load the model with BREVITAS_JIT=0")
    parts = [type(part).__name__ for part in module.modules()]
    if is_proxy and module.is_groupwise:
        raise refusal("groupwise quantisers are not supported")
    if "FloatQuant" in parts:
        raise refusal("float formats are not supported")
    if isinstance(module, DynamicActQuantProxyFromInjector):
        raise refusal("dynamic quantisers are not supported")
    if any("Stochastic" in part for part in parts):
        raise refusal("stochastic rounding is not supported", "Use ROUND or FLOOR")
    if any(getattr(part, "quant_delay_steps", 0) or getattr(part, "observer_only", False) for part in module.modules()):
        raise refusal("it is not quantising yet", "Train past quant_delay_steps, and leave calibration_mode")
    for known, watcher in (
        (proxy.ActQuantProxyFromInjector, ActivationWatcher),
        (proxy.WeightQuantProxyFromInjector, WeightWatcher),
        (proxy.BiasQuantProxyFromInjector, BiasWatcher),
        (proxy.TruncQuantProxyFromInjector, TruncationWatcher),
        (_BARE, BareWatcher),
    ):
        if isinstance(module, known):
            return watcher
    raise refusal(f"{type(module).__name__} is not supported")


def _activation_of(module: Any) -> nn.Module | None:
    fused = getattr(module, "fused_activation_quant_proxy", None)
    return None if fused is None or isinstance(fused.activation_impl, nn.Identity) else fused.activation_impl


def _first_with(module: nn.Module | None, attribute: str, deep: bool = True) -> Any:
    parts = [] if module is None else module.children() if deep else [module]
    return next((part for part in parts if hasattr(part, attribute)), None)


def _full_range(bits: int, signed: bool) -> tuple[int, int]:
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def _reproduces(grid: Grid, x: torch.Tensor, expected: torch.Tensor, ties: bool = True) -> bool:
    """Whether the grid gives `expected`. With `ties`, a value on the border of two steps may take either."""
    if x.shape != expected.shape:
        return False
    slack = grid.scale * (1e-3 if ties else 0.0)
    low, high = grid.snap(x - slack), grid.snap(x + slack)
    return not ((expected < low - grid.scale / 32) | (expected > high + grid.scale / 32)).any()
