"""The plain modules that take the place of PyTorch's quantisers and quantised layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic import quantized as fused
from torch.nn import functional as F

from torch_tpu.fx_ir.fake_quant import fake_quant
from torch_tpu.importers.pytorch.ops import block_shape
from torch_tpu.importers.pytorch.refusals import dynamic_scales, other_format, refusal
from torch_tpu.importers.pytorch.stand_in import StandIn
from torch_tpu.ir.errors import TpuError

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_WITH_RELU = (fused.ConvReLU1d, fused.ConvReLU2d, fused.ConvReLU3d, fused.ConvAddReLU2d, fused.LinearReLU)


class FakeQuantiser(nn.Module):
    """A `FakeQuantize` with the scales that it has now. It observes nothing."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, path: str, source: Any) -> None:
        super().__init__()
        observer = source.activation_post_process
        if getattr(observer, "is_dynamic", False):
            raise dynamic_scales(path)
        if source.dtype.is_floating_point:
            raise other_format(path, source.dtype)
        if _is_unset(source):
            raise TpuError(
                f"{path}: this quantiser has seen no data, so it has no scale. Run the model in eager first."
            )
        self.qmin, self.qmax = observer.quant_min, observer.quant_max
        self.axis = source.ch_axis if source.scale.numel() > 1 else None
        zero_point = source.zero_point.detach()
        if isinstance(source.zero_point, nn.Parameter):  # it was learnt as a float
            zero_point = zero_point.round().clamp(self.qmin, self.qmax).int()
        self.register_buffer("scale", source.scale.detach().clone())
        self.register_buffer("zero_point", zero_point.clone())

    def forward(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, self.qmin, self.qmax)
        return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, self.axis, self.qmin, self.qmax)


def _is_unset(source: Any) -> bool:
    """Whether a `FakeQuantize` has observed nothing, and nobody has given it a scale."""
    least = getattr(source.activation_post_process, "min_val", torch.zeros(1))
    return source.scale is None or bool(least.isinf().all() and (source.scale == 1).all())


class Quantiser(nn.Module):
    """A converted `QuantStub`."""

    def __init__(self, source: nnq.Quantize) -> None:
        super().__init__()
        self.grid = float(source.scale), int(source.zero_point), source.dtype

    def forward(self, x: Tensor) -> StandIn:
        if x.is_quantized:
            raise TpuError("A QuantStub was given a quantised tensor. Pass the model floats.")
        return StandIn(x, *self.grid)


def hold_weight(module: nn.Module, values: Tensor, scale: Tensor, zero_point: Tensor, bounds: tuple[int, int]) -> None:
    """Gives `module` what `held_weight` reads. It has no child for that, so that its layer keeps the module's name."""
    for name, tensor in (("values", values), ("scale", scale), ("zero_point", zero_point)):
        module.register_buffer(f"weight_{name}", tensor.detach().float())
    vars(module)["weight_bounds"] = bounds


def held_weight(module: Any) -> Tensor:
    qmin, qmax = module.weight_bounds
    return fake_quant(
        module.weight_values, module.weight_scale, module.weight_zero_point, qmin, qmax, "shifted_half_even"
    )


def _hold_quantised(module: nn.Module, weight: Tensor) -> None:
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
    else:
        shape = [-1, *[1] * (weight.ndim - 1 - weight.q_per_channel_axis())]
        scale, zero_point = weight.q_per_channel_scales().view(shape), weight.q_per_channel_zero_points().view(shape)
    bounds = {torch.qint8: (-128, 127), torch.quint8: (0, 255), torch.quint4x2: (0, 15)}[weight.dtype]
    hold_weight(module, weight.dequantize(), scale, zero_point, bounds)


class Embedding(nn.Module):
    def __init__(self, source: nnq.Embedding) -> None:
        super().__init__()
        _hold_quantised(self, source.weight())

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, held_weight(self))


class PReLU(nn.Module):
    slopes: Tensor

    def __init__(self, source: nnq.PReLU) -> None:
        super().__init__()
        self.grid = float(source.scale), int(source.zero_point)
        self.register_buffer("slopes", source.weight.dequantize())

    def forward(self, x: StandIn) -> StandIn:
        return x.regridded(F.prelu(x.value, self.slopes), *self.grid)


class Product(nn.Module):
    """A converted convolution or linear layer, with what was fused into it."""

    bias: Tensor | None

    def __init__(self, path: str, source: Any) -> None:
        super().__init__()
        self.path, self.grid = path, (float(source.scale), int(source.zero_point))
        _hold_quantised(self, source.weight())
        self.register_buffer("bias", None if source.bias() is None else source.bias().detach())
        self.function, self.geometry, self.reflected = _product_of(source)
        self.activation = _activation_of(source)

    def forward(self, x: Any, addend: StandIn | None = None) -> StandIn:
        if not isinstance(x, StandIn):
            raise refusal(self.path, "its input does not come from a QuantStub", "Put one before it")
        value = F.pad(x.value, self.reflected, "reflect") if self.reflected else x.value
        y = self.function(value, held_weight(self), self.bias, *self.geometry)
        y = y if addend is None else y + addend.value
        return x.regridded(self.activation(y) if self.activation else y, *self.grid)


def _product_of(source: Any) -> tuple[Any, tuple[Any, ...], list[int]]:
    """The float function, its arguments after the bias, and any padding that is reflected first."""
    if isinstance(source, nnq.Linear):
        return F.linear, (), []
    rank = len(source.kernel_size)
    stride, padding, dilation = (tuple(sizes[:rank]) for sizes in (source.stride, source.padding, source.dilation))
    if source.transposed:
        return _TRANSPOSED[rank - 1], (stride, padding, tuple(source.output_padding), source.groups, dilation), []
    if source.padding_mode == "zeros":
        return _CONVOLUTIONS[rank - 1], (stride, padding, dilation, source.groups), []
    return _CONVOLUTIONS[rank - 1], (stride, 0, dilation, source.groups), [n for n in padding[::-1] for _ in range(2)]


def _activation_of(source: Any) -> Any:
    if isinstance(source, fused.LinearLeakyReLU):
        return functools.partial(F.leaky_relu, negative_slope=source.negative_slope)
    if isinstance(source, fused.LinearTanh):
        return torch.tanh
    return torch.relu if isinstance(source, _WITH_RELU) else None


def unpack_weight(path: str, module: nn.Module) -> None:
    """Turns a module's `weight`, one of torchao's tensors, into a property that rounds plain floats to its grid."""
    weight: Any = module._parameters.pop("weight")
    if getattr(weight, "qdata", weight).dtype != torch.int8 or weight.qdata.shape != weight.shape:
        raise other_format(path, f"torchao's {type(weight).__name__}")
    input_scale = getattr(weight, "act_quant_scale", None)
    rounds_input = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
    if rounds_input and input_scale is None:
        raise dynamic_scales(path)
    bits = int(str(getattr(weight, "target_dtype", torch.int8)).removeprefix("torch.int"))
    bounds = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    shape = block_shape(path, weight.shape, weight.block_size, *bounds)
    scale = weight.scale.float().reshape(shape)
    zero_point = torch.zeros(shape) if weight.zero_point is None else weight.zero_point.float().reshape(shape)
    hold_weight(module, (weight.qdata - zero_point) * scale, scale, zero_point, bounds)
    vars(module)["weight_dtype"] = weight.dtype
    module.__class__ = _with_held_weight(type(module))  # type: ignore[arg-type]
    if getattr(weight, "act_pre_scale", None) is not None:
        module.register_buffer("input_factors", weight.act_pre_scale)
        module.register_forward_pre_hook(_scale_input)
    if input_scale is not None:
        if input_scale.numel() > 1:
            raise refusal(path, "its input has a scale for each row", "Quantise the input per tensor")
        zero = 0 if weight.act_quant_zero_point is None else int(weight.act_quant_zero_point)
        most = 64 if weight.act_quant_kwargs.reduce_range else 128
        vars(module)["input_grid"] = float(input_scale), zero, -most, most - 1
        module.register_forward_pre_hook(_round_input)


@functools.cache
def _with_held_weight(kind: type) -> type:
    weight = property(lambda module: held_weight(module).to(module.weight_dtype))
    return type(kind.__name__, (kind,), {"weight": weight, "__module__": kind.__module__})


def _scale_input(module: Any, args: tuple[Tensor]) -> Tensor:
    return args[0] * module.input_factors


def _round_input(module: Any, args: tuple[Tensor]) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(args[0], *module.input_grid)
