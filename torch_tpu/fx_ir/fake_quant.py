"""The ops by which imported models state their trained quantisers."""

import torch
from torch import fx

from torch_tpu.fx_ir.graph import arguments, constant_of, op_of


@torch.library.custom_op("torch_tpu::fake_quant", mutates_args=())
def fake_quant(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, qmin: int, qmax: int, rounding: str
) -> torch.Tensor:
    """Snaps `x` to the grid scale × (q − zero_point), for q in [qmin, qmax].

    `scale` and `zero_point` are constants that broadcast against `x`. `rounding` is one of:

    - "half_even": rounds x / scale, then adds the zero point, as ONNX does.
    - "shifted_half_even": adds the zero point first, as Brevitas does. Ties differ when the zero point is odd.
    - "floor".
    - "sign": a bipolar quantiser, whose q is −1 below zero and otherwise 1.

    A suffix ">>n" marks a truncation: `x` is a multiple of scale / 2ⁿ up to float error, which must not decide a tie.
    """
    if rounding == "sign":
        return torch.where(x >= 0, 1.0, -1.0).to(x.dtype) * scale
    mode, _, shift = rounding.partition(">>")
    to_integer = {"half_even": torch.round, "shifted_half_even": torch.round, "floor": torch.floor}[mode]
    before, after = (0, zero_point) if mode == "half_even" else (zero_point, 0)
    steps = x / scale + before
    if shift:
        steps = torch.round(steps * 2.0 ** int(shift)) / 2.0 ** int(shift)
    return ((to_integer(steps) + after).clamp(qmin, qmax) - zero_point) * scale


@fake_quant.register_fake
def _result_type(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, qmin: int, qmax: int, rounding: str
) -> torch.Tensor:
    return x / scale


@torch.library.custom_op("torch_tpu::to_integers", mutates_args=())
def to_integers(steps: torch.Tensor, qmin: int, qmax: int, dtype: torch.dtype) -> torch.Tensor:
    """The nearest integers in [qmin, qmax], for a model that returns a quantised tensor as integers."""
    return steps.round().clamp(qmin, qmax).to(dtype)


@to_integers.register_fake
def _integer_type(steps: torch.Tensor, qmin: int, qmax: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(steps, dtype=dtype)


FAKE_QUANT = fake_quant._opoverload.overloadpacket
TO_INTEGERS = to_integers._opoverload.overloadpacket


def real_range(node: fx.Node, margin: int = 0) -> tuple[float, float] | None:
    """What a `fake_quant` node can give in any channel, widened by `margin` steps. None if its grid is computed."""
    args = arguments(node)
    scale, zero_point = constant_of(args["scale"]), constant_of(args["zero_point"])
    if scale is None or zero_point is None:
        return None
    low, high = (args["qmin"] - margin - zero_point) * scale, (args["qmax"] + margin - zero_point) * scale
    return float(low.min()), float(high.max())


def is_trained(graph: fx.Graph) -> bool:
    return any(op_of(node) is FAKE_QUANT for node in graph.nodes)
