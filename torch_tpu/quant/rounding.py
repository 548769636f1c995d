"""Second-order weight rounding: the integers whose outputs, on the quantised model's inputs, are nearest to float's.

The weights are first fitted by least squares, so that they undo what they can of earlier layers' error. Then they are
rounded one input at a time, as in GPTQ, with each rounding error made up for by the inputs that are still to come.
"""

import os
from typing import NamedTuple

import torch

from torch_tpu.quant.moments import Moments
from torch_tpu.quant.weights import limits_of

K = dict(d0=0.01, d1=0.1, flat=0.5, sweeps=1, refit=1, fit=1.0)
_CLIPS = torch.linspace(1, 0.3, 15)  # fractions of a row's largest weight
_NEAR_CLIP = (0.9, 1.0, 1.1, 1.25)  # multiples of the scale that nearest rounding likes best, each tried in full
_STRIP = 64  # inputs rounded between two matrix products
_MAX_ELEMENTS = 2**24  # of the weights that are rounded side by side


class Rounded(NamedTuple):
    """[groups, outputs, depth] integers, and for each output its scale and the mean error that is left."""

    integers: torch.Tensor
    scales: torch.Tensor
    mean_error: torch.Tensor


def round_weights(weights: torch.Tensor, moments: Moments, bits: int, dyadic: bool) -> Rounded:
    """`weights` are [groups, outputs, depth]."""
    covariance = moments.covariance()
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    order = variance.argsort(stable=True).unsqueeze(-2)  # rounding runs backwards, so the loudest inputs go first
    covariance = covariance.take_along_dim(order, -1).take_along_dim(order.mT, -2)
    factor = _damped_factor(covariance, moments.width / moments.count)
    explained = moments.error_covariance().take_along_dim(order, -1) / moments.blocks
    targets = moments.blocked(weights).take_along_dim(order, -1) + K["fit"] * torch.cholesky_solve(explained.mT, factor).mT
    step = max(_MAX_ELEMENTS // (len(_NEAR_CLIP) * len(weights) * moments.depth), 1)
    parts = [_round_rows(rows, covariance, factor, bits, dyadic) for rows in targets.split(step, 2)]
    integers, scales = (torch.cat(part, 2) for part in zip(*parts, strict=True))
    integers, scales = moments.joined(integers.take_along_dim(order.argsort(), -1)), scales[:, 0]
    left = moments.error_mean.mT + (weights - integers * scales) @ moments.input_mean.mT
    return Rounded(integers, scales[..., 0], left[..., 0])


def _damped_factor(covariance: torch.Tensor, inputs_per_row: float) -> torch.Tensor:
    """Damps the covariance in place, and gives its Cholesky factor. The fewer the rows, the less they are trusted."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    diagonal.clamp_(min=0)
    prior = (1 - K["flat"]) * diagonal + K["flat"] * diagonal.mean(-1, keepdim=True) + 1 / 12
    damping = K["d0"] + K["d1"] * inputs_per_row
    while True:
        diagonal += damping * prior
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed.any():
            return factor
        damping *= 10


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
        for _ in range(K["sweeps"]):
            integers = _descended(integers, targets / scale, covariance, limits)
    if not dyadic and K["refit"]:
        weighted = integers @ covariance
        over, under = ((weighted * x).sum((1, 3), keepdim=True) for x in (targets / scale, integers))
        scale = scale * (over / under).nan_to_num(1).clamp(0.5, 2)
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
