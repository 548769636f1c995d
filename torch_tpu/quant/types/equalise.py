"""Per-channel scales for a tensor that weights multiply.

The producer's requantisation divides each channel by its own factor, and the weights that read it are multiplied by the
same, so the program gains no op. This is cross-layer equalisation in a CNN and outlier smoothing in a transformer.
The factors that are kept are those with the least estimated noise, from activations and weights together.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.ops import Op
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.quant.calibration.observer import Channels
from torch_tpu.quant.scales import fine_type, narrow_type, real_range
from torch_tpu.quant.weights.cache import WeightCache

_SAMPLED_ROWS = 96
_EXPONENTS = ((0.5, 0.0), (0.75, 0.0), (1.0, 0.0), (0.5, 0.5), (0.8, 0.2))  # of a channel's range, and of its weights'
_LEAST_ROOM = 1.25
_FINE_ROOM = 4.0  # more again at 16 bits, which have it to spare
_USUAL_CREST = 16.0  # peak over RMS
_ENOUGH_PEAKS = 16.0


class Estimate(NamedTuple):
    """A type, and the signal-to-noise ratios in dB that its readers' outputs would have: in all, and from it alone."""

    type: TensorType
    total: float
    activations: float


class _Reader(NamedTuple):
    """For sampled outputs of a convolution and each input that they read: its channel, and the weights on it."""

    channel: np.ndarray
    energy: np.ndarray
    peak: np.ndarray
    taps: int


def _reader(op: Op) -> _Reader:
    assert op.matrix is not None and op.matrix.data is not None
    outputs, width = op.matrix.shape[0], op.matrix.shape[-1]
    groups = op.inputs[0].shape[-1] // width
    rows = np.arange(0, outputs, 1 if groups > 1 else -(-outputs // _SAMPLED_ROWS))
    weight = np.abs(op.matrix.data[rows].reshape(len(rows), -1, width), dtype=np.float64)
    weight[~np.isfinite(weight)] = 0  # such a layer is refused when its weights are stored
    channel = (rows // (outputs // groups) * width)[:, None] + np.arange(width)
    return _Reader(channel, np.square(weight).sum(1), weight.max(1), weight.shape[1])


def _room(channels: Channels) -> np.ndarray:
    """How many times its calibrated range a channel may reach on other data.

    A high crest factor shows a long tail. If a few values of the peak's size hold all of the channel's energy, it has
    hardly fired in calibration, and its range is all but unknown.
    """
    peak = np.maximum(-channels.minimum, channels.maximum)
    crest = peak / np.sqrt(np.maximum(channels.mean_square, 1e-60))
    unknown = (_ENOUGH_PEAKS * crest**2 / channels.count) ** 2
    return _LEAST_ROOM * np.maximum(crest / _USUAL_CREST, 1) * (1 + unknown) * (1 + 16 / np.sqrt(channels.count))


def estimates(
    plain: TensorType, channels: Channels, convs: Sequence[Op], scheme: str, weight_bits: int, cache: WeightCache
) -> list[Estimate]:
    """The estimate for `plain`, the type with one scale, and then for each candidate with a scale per channel."""
    seen = channels.count, np.stack([channels.minimum, channels.maximum, channels.total, channels.squares]).tobytes()
    make = partial(_estimates, plain, channels, convs, scheme, weight_bits)
    return cache.about([op.matrix for op in convs if op.matrix], "estimates", (plain, seen, scheme, weight_bits), make)


def _estimates(
    plain: TensorType, channels: Channels, convs: Sequence[Op], scheme: str, weight_bits: int
) -> list[Estimate]:
    readers = [_reader(op) for op in convs]
    floor, ceiling = real_range(plain)
    room = _room(channels)
    low, high = np.clip(channels.minimum * room, floor, 0), np.clip(channels.maximum * room, 0, ceiling)
    variance = np.maximum(channels.mean_square - channels.mean**2, 0)
    reach, weights = np.maximum(-low, high), np.zeros(len(low))
    for reader in readers:
        np.maximum.at(weights, reader.channel, reader.peak / np.maximum(reader.peak.max(1, keepdims=True), 1e-30))

    def estimate(kind: TensorType) -> Estimate:
        step = np.broadcast_to(kind.scale, low.shape)
        rounding = np.minimum(step**2 / 12, channels.mean_square)
        shares = []
        for channel, energy, peak, taps in readers:
            signal = (energy * variance[channel]).sum(1)
            weight_step = (peak * step[channel]).max(1) / (2 ** (weight_bits - 1) - 1)
            lost = np.minimum(taps * (weight_step[:, None] / step[channel]) ** 2 / 12, energy)
            noise = np.stack([(energy * rounding[channel]).sum(1), (lost * variance[channel]).sum(1)])
            shares.append(np.minimum(noise / np.maximum(signal, 1e-300), 1)[:, signal > 0])
        own, theirs = np.concatenate([*shares, np.full((2, 1), 1e-12)], 1).mean(1)
        return Estimate(kind, float(-10 * np.log10(own + theirs)), float(-10 * np.log10(own)))

    found = [estimate(plain)]
    if reach.any() and weights.any():
        relative = np.maximum(np.where(reach > 0, reach, np.median(reach[reach > 0])) / reach.max(), 1e-4)
        for own, theirs in _EXPONENTS:
            factors = relative**own / np.maximum(weights, 1e-4) ** theirs
            if scheme == "power_of_two":
                factors = np.exp2(np.rint(np.log2(factors)))
            least, most = min(float((low / factors).min()), floor * 1e-9), float((high / factors).max())
            kind = narrow_type(least, most, scheme)
            if plain.dtype is DType.I16:
                kind = fine_type(_FINE_ROOM * max(-least, most), scheme == "power_of_two")
            found.append(estimate(replace(kind, scale=tuple((kind.scale * factors).astype(np.float32).tolist()))))
    return found
