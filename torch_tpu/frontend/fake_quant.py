"""The one op by which imported models state their trained quantisers."""

import torch


@torch.library.custom_op("torch_tpu::fake_quant", mutates_args=())
def fake_quant(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, qmin: int, qmax: int, rounding: str
) -> torch.Tensor:
    """Snaps `x` to the grid scale × (q − zero_point), for q in [qmin, qmax].

    `scale` and `zero_point` are constants that broadcast against `x`. `rounding` is "half_even", "floor", or "sign"
    for a bipolar quantiser, whose q is −1 below zero and otherwise 1.
    """
    if rounding == "sign":
        return torch.where(x >= 0, 1.0, -1.0).to(x.dtype) * scale
    steps = {"half_even": torch.round, "floor": torch.floor}[rounding](x / scale)
    return ((steps + zero_point).clamp(qmin, qmax) - zero_point) * scale


@fake_quant.register_fake
def _result_type(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, qmin: int, qmax: int, rounding: str
) -> torch.Tensor:
    return x / scale
