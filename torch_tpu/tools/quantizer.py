"""`Quantizer`: tells torchao's PT2E to put its quantisers where the device rounds."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from torch_tpu.compiler.options import parse_options
from torch_tpu.fx_ir.graph import aten, op_of
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.precisions import PRECISIONS
from torch_tpu.ir.tensors import DType
from torch_tpu.quant.weights.integers import BITS, limits_of
from torch_tpu.tools.rounding_sites import Group, rounding_sites

_HAS_TORCHAO = importlib.util.find_spec("torchao") is not None
if _HAS_TORCHAO or TYPE_CHECKING:
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantizer as specs
    from torchao.quantization.pt2e.quantizer import Quantizer as _Base
else:
    _Base = object

# The place of each op's weight among its arguments, and the weight's axis of output channels if it may have scales.
_WEIGHTS: dict[Any, tuple[int, int | None]] = {
    **dict.fromkeys((aten.linear, aten.conv1d, aten.conv2d, aten.conv3d), (1, 0)),
    **dict.fromkeys((aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d), (1, 1)),
    **dict.fromkeys((aten.matmul, aten.mm), (1, 1)),
    aten.addmm: (2, 1),
    aten.embedding: (0, None),
}


class Quantizer(_Base):
    """A quantiser for torchao's `prepare_qat_pt2e` and `prepare_pt2e`. Its arguments are as the options of that name.

    The model that `convert_pt2e` then gives compiles for the same target with no calibration.
    """

    def __init__(self, target: Any = "edge", precision: str = "int8", overrides: Mapping[str, str] | None = None):
        if not _HAS_TORCHAO:
            raise TpuError('The Quantizer needs torchao. In the torch_tpu folder, run: pip install ".[torchao]"')
        self._policy = parse_options({"target": target, "precision": precision, "overrides": overrides}).policy
        if precision not in PRECISIONS:
            raise TpuError(f"The Quantizer has no data to choose by, so {precision!r} is no precision. Pass 'int8'.")

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        sites = rounding_sites(model, self._policy)
        for group in sites.results:
            first, *others = sorted(group.nodes)
            _annotation(first).output_qspec = _group_spec(group)
            for node in others:
                _annotation(node).output_qspec = specs.SharedQuantizationSpec(first)
        for node in {**sites.operands, **sites.weights}:
            place, axis = _WEIGHTS.get(op_of(node), (0, None))
            weight = node.args[place] if node in sites.weights and op_of(node) in _WEIGHTS else None
            operand = _activation_spec(sites.operands[node]) if node in sites.operands else None
            # torchao finds a convolution's weight as the second entry, so the input has one even with no quantiser.
            inputs = dict.fromkeys(_activations(node), operand)
            if isinstance(weight, fx.Node):
                inputs[weight] = _weight_spec(sites.weights[node], axis)
            _annotation(node).input_qspec_map = inputs
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """`annotate` has compiled the graph for the target, and so refused what it lacks."""


def _annotation(node: fx.Node) -> Any:
    return node.meta.setdefault("quantization_annotation", specs.QuantizationAnnotation(_annotated=True))


def _activations(node: fx.Node) -> list[fx.Node]:
    """The node's float inputs that follow from the model's."""
    floats = (x for x in node.all_input_nodes if torch.is_tensor(y := x.meta.get("val")) and y.is_floating_point())
    return [x for x in floats if _follows_input(x)]


def _follows_input(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (source := pending.pop()).op == "placeholder":
            return True
        fresh = [x for x in source.all_input_nodes if x not in seen]
        seen.update(fresh)
        pending += fresh
    return False


def _group_spec(group: Group) -> Any:
    if kind := group.fixed:
        dtype = torch.uint8 if kind.dtype is DType.U8 else torch.int16
        grid = kind.scale, kind.zero_point, kind.qmin, kind.qmax
        return specs.FixedQParamsQuantizationSpec(dtype, *grid, torch.per_tensor_affine)
    return _activation_spec(group.dtype, shared=len(group.nodes) > 1)


def _activation_spec(dtype: DType, shared: bool = False) -> Any:
    """A moving average would clip the widest of the tensors that share a grid, and 16 bits gain nothing by clipping."""
    observer = pt2e.MinMaxObserver if shared or dtype is DType.I16 else pt2e.MovingAverageMinMaxObserver
    quantiser = pt2e.FakeQuantize.with_args(observer=observer)
    if dtype is DType.I16:
        return specs.QuantizationSpec(torch.int16, quantiser, -32767, 32767, torch.per_tensor_symmetric)
    return specs.QuantizationSpec(torch.uint8, quantiser, 0, 255, torch.per_tensor_affine)


def _weight_spec(storage: DType, axis: int | None) -> Any:
    """Its scales follow the weights as they are now."""
    dtype, limits = torch.int16 if storage is DType.I16 else torch.int8, limits_of(BITS[storage])
    if axis is None:
        quantiser = pt2e.FakeQuantize.with_args(observer=pt2e.MovingAverageMinMaxObserver, averaging_constant=1)
        return specs.QuantizationSpec(dtype, quantiser, *limits, torch.per_tensor_symmetric)
    quantiser = pt2e.FakeQuantize.with_args(
        observer=pt2e.MovingAveragePerChannelMinMaxObserver, averaging_constant=1, ch_axis=axis
    )
    return specs.QuantizationSpec(dtype, quantiser, *limits, torch.per_channel_symmetric, axis)
