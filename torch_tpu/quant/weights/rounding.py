"""Second-order weight rounding: the integers whose outputs, on the quantised model's inputs, are nearest to float's.

The weights are first fitted by least squares, so that they undo what they can of earlier layers' error. Then they are
rounded one input at a time, as in GPTQ, with each rounding error made up for by the inputs that are still to come.
"""

from typing import NamedTuple

import torch

from torch_tpu.quant.weights.integers import limits_of
from torch_tpu.quant.weights.moments import Moments

_PRIOR_WEIGHT = 2.0  # rows that the prior counts for, for each input
_DAMPING = 0.01  # of each input's variance, and three times that for each input per row
_SMOOTHNESS = 0.5  # the extra weight of an error that all of a kernel's taps share, which later pooling cannot cancel
_SWEEPS = 2  # over all four-bit integers, once they are rounded
_CLIPS = torch.linspace(1, 0.3, 15)  # fractions of a row's largest weight
_NEAR_CLIP = (0.9, 1.0, 1.1, 1.25)  # multiples of the scale that nearest rounding likes best, each tried in full
_PRIOR_ROWS = 16  # that calibration's means count for, beside the rows seen here
_STRIP = 64  # inputs rounded between two matrix products
_MAX_ELEMENTS = 2**24  # of the weights that are rounded side by side


class Rounded(NamedTuple):
    """[groups, outputs, depth] integers, and for each output its scale and the mean error that is left."""

    integers: torch.Tensor
    scales: torch.Tensor
    mean_error: torch.Tensor


def round_weights(
    weights: torch.Tensor, moments: Moments, taps: int, usual: torch.Tensor | None, bits: int, dyadic: bool
) -> Rounded:
    """`weights` are [groups, outputs, depth], in `taps` runs of channels. `usual` is calibration's mean input."""
    covariance = moments.covariance()
    _add_prior(covariance, taps if moments.blocks == 1 else 1, moments.width / moments.count)
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    order = variance.argsort(stable=True).unsqueeze(-2)  # rounding runs backwards, so the loudest inputs go first
    covariance = covariance.take_along_dim(order, -1).take_along_dim(order.mT, -2)
    factor = _factor(covariance)
    explained = [part.take_along_dim(order, -1) / moments.blocks for part in moments.error_covariances()]
    targets = moments.blocked(weights).take_along_dim(order, -1) + _fitted_change(explained, factor)
    step = max(_MAX_ELEMENTS // (len(_NEAR_CLIP) * len(weights) * moments.depth), 1)
    parts = [_round_rows(rows, covariance, factor, bits, dyadic) for rows in targets.split(step, 2)]
    integers, scales = (torch.cat(part, 2) for part in zip(*parts, strict=True))
    integers, scales = moments.joined(integers.take_along_dim(order.argsort(), -1)), scales[:, 0]
    trust = moments.count / (moments.count + _PRIOR_ROWS)
    mean = moments.input_mean if usual is None else usual.lerp(moments.input_mean, trust)
    left = trust * moments.error_mean.mT + (weights - integers * scales) @ mean.mT
    return Rounded(integers, scales[..., 0], left[..., 0])


def _fitted_change(explained: list[torch.Tensor], factor: torch.Tensor) -> torch.Tensor:
    """The least-squares change of the weights, shrunk to the share of its gain on which both folds agree."""
    first, second = (torch.linalg.solve_triangular(factor, part.mT, upper=False) for part in explained)
    whole = first + second
    share = (4 * (first * second).sum() / whole.square().sum()).nan_to_num(0).clamp(0, 1)
    return share * torch.linalg.solve_triangular(factor.mT, whole, upper=True).mT


def _add_prior(covariance: torch.Tensor, taps: int, inputs_per_row: float) -> None:
    """Adds, in place, what other data is likely to show. The fewer the rows, the more that counts.

    A channel that was quiet here may be loud elsewhere, and will then vary across the kernel's taps as the others do.
    """
    by_tap = covariance.unflatten(-1, (taps, -1)).unflatten(-3, (taps, -1))
    within = by_tap.diagonal(dim1=-3, dim2=-1)  # [groups, blocks, taps, taps, channels]
    variance = within.diagonal(dim1=-3, dim2=-2).mean(-1).clamp(min=0)[..., None, None, :] + 1 / 12
    typical = variance.clamp(max=variance.quantile(0.95, -1, keepdim=True)).mean(-1, keepdim=True)
    shape = (within / (variance + 0.1 * typical)).sum(-1, keepdim=True)
    shape /= shape.diagonal(dim1=-3, dim2=-2).mean(-1).clamp(min=1e-6)[..., None, None]
    damping = _DAMPING * (1 + 3 * inputs_per_row) * torch.eye(taps).unsqueeze(-1)
    likely = _PRIOR_WEIGHT * inputs_per_row * shape + _SMOOTHNESS if taps > 1 else _PRIOR_WEIGHT * inputs_per_row
    within += (0.3 * variance + 0.7 * typical) * (likely + damping)


def _factor(covariance: torch.Tensor) -> torch.Tensor:
    """The Cholesky factor. Where rounding in f32 has left none, the covariance is damped in place until there is."""
    diagonal, damping = covariance.diagonal(dim1=-2, dim2=-1), 0.01
    while (found := torch.linalg.cholesky_ex(covariance)).info.any():
        diagonal += damping * diagonal.abs().amax(-1, keepdim=True)
        damping *= 10
    return found.L


def _round_rows(
    targets: torch.Tensor, covariance: torch.Tensor, factor: torch.Tensor, bits: int, dyadic: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """From [groups, blocks, outputs, width] to integers of that shape, and [groups, 1, outputs, 1] scales."""
    limits = limits_of(bits)
    scales = _candidate_scales(targets, covariance.diagonal(dim1=-2, dim2=-1).unsqueeze(-2), bits, dyadic)
    steps = torch.cat([targets / scale for scale in scales], 2)
    integers, losses = _nearest_plane(steps, factor, limits)
    losses = losses.sum(1).unflatten(1, (len(scales), -1)).movedim(1, 0)[:, :, None, :, None] * scales.double() ** 2
    best = losses.argmin(0, keepdim=True)
    scale = scales.take_along_dim(best, 0)[0]
    integers = integers.unflatten(2, (len(scales), -1)).movedim(2, 0).take_along_dim(best, 0)[0]
    if bits == 4:
        for _ in range(_SWEEPS):
            integers = _descended(integers, targets / scale, covariance, limits)
    if not dyadic:  # Least squares would shrink each output a little, and that compounds from layer to layer.
        weighted = targets @ covariance
        wanted, found = ((weighted * x).sum((1, 3), keepdim=True) for x in (targets / scale, integers))
        scale = scale * (wanted / found).nan_to_num(1).clamp(0.5, 2)
    return integers, scale


def _candidate_scales(targets: torch.Tensor, variance: torch.Tensor, bits: int, dyadic: bool) -> torch.Tensor:
    low, high = limits_of(bits)
    peaks = targets.abs().amax((1, 3), keepdim=True)
    scales = torch.where(peaks > 1e-30, peaks / high, 1.0)
    if bits == 4:
        steps = targets / scales
        losses = [
            ((steps / clip).round_().clamp_(low, high).mul_(clip).sub_(steps).square_() * variance).sum((1, 3), True)
            for clip in _CLIPS
        ]
        scales = scales * _CLIPS[torch.stack(losses).argmin(0)]
    if dyadic:
        return torch.stack([scales.log2().ceil().exp2() / divisor for divisor in (1, 2)])
    return torch.stack([scales * multiple for multiple in (_NEAR_CLIP if bits == 4 else (1.0,))])


def _nearest_plane(
    steps: torch.Tensor, factor: torch.Tensor, limits: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers near `steps`, and for each row ‖(steps − integers) × factor‖², which is its output's squared error."""
    wanted, pivots = steps.flatten(0, 1).mT.contiguous(), factor.flatten(0, 1).diagonal(dim1=-2, dim2=-1)
    pull = factor.flatten(0, 1).mT / pivots.unsqueeze(-1)
    pulled, errors = wanted.clone(), torch.empty_like(wanted)
    for end in range(wanted.shape[1], 0, -_STRIP):
        start = max(end - _STRIP, 0)
        pulled[:, start:end] += pull[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            here = pulled[:, k : k + 1]
            here += pull[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end]
            errors[:, k : k + 1] = wanted[:, k : k + 1] - here.round().clamp_(*limits)
    integers = pulled.round().clamp_(*limits)
    losses = pulled.sub_(integers).mul_(pivots.unsqueeze(-1)).square_().sum(1)
    return integers.mT.unflatten(0, steps.shape[:2]), losses.unflatten(0, steps.shape[:2])


def _descended(
    integers: torch.Tensor, steps: torch.Tensor, covariance: torch.Tensor, limits: tuple[int, int]
) -> torch.Tensor:
    """One pass that moves each integer to the best place for it, given all the others."""
    wanted, found, covariance = steps.flatten(0, 1).mT, integers.flatten(0, 1).mT.contiguous(), covariance.flatten(0, 1)
    pull = covariance / covariance.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    errors = (wanted - found).contiguous()
    for start in range(0, wanted.shape[1], _STRIP):
        strip = slice(start, start + _STRIP)
        pulled, inner = found[:, strip] + pull[:, strip] @ errors, pull[:, strip, strip]
        moves = torch.zeros_like(pulled)
        for k in range(pulled.shape[1]):
            best = (pulled[:, k : k + 1] - inner[:, k : k + 1] @ moves).round_().clamp_(*limits)
            moves[:, k : k + 1] = best - found[:, start + k : start + k + 1]
        found[:, strip] += moves
        errors[:, strip] -= moves
    return found.mT.unflatten(0, steps.shape[:2])
