"""Concatenations along the channels whose parts share a zero point, and no scale.

A part with other readers, such as a skip connection, would otherwise be requantised once for each concatenation. It
needs no copy if whatever reads the whole can take a scale for each channel.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.calibration.noise import LEAST_SNR, signal_to_noise
from torch_tpu.quant.scales import narrow_type, step_for
from torch_tpu.quant.types.constraints import NARROW, Constraints

_MOST_COARSENING = 2.5  # that a tensor's other readers may suffer, for it to join with no copy


class Joins:
    """`zero_points` has one for each such concatenation."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints, self.ranges, self.source = constraints, constraints.ranges, constraints.source
        self._fits = cache(self._eight_bits_hold)
        found = dict.fromkeys(filter(self._suits, self.source.ops))
        self._widest = {
            x: max((reader for reader in self.source.readers[x] if reader in found), key=_width)
            for x in {x for op in found for x in op.inputs}
        }
        self.zero_points = {op: self._zero_point(op) for op in found}

    def part_type(self, op: ops.Op, x: Tensor, given: TensorType) -> TensorType:
        """The type of one part: the given one if it has the right zero point, or else the finest that has."""
        zero, (low, high) = self.zero_points[op], self.ranges.chosen(x)
        if given.dtype is DType.U8 and given.zero_point == zero:
            return given
        dyadic = self.ranges.policy.scheme == "power_of_two"
        return TensorType(DType.U8, step_for(max(-low / max(zero, 1), high / (255 - zero)), 1, dyadic), zero, 0, 255)

    def suited(self, x: Tensor, own: TensorType) -> TensorType:
        """The type in which a tensor joins its widest concatenation, unless its other readers would lose too much."""
        if own.dtype is not DType.U8 or x not in self._widest:
            return own
        part = self.part_type(self._widest[x], x, own)
        alone = len(self.source.readers[x]) == 1
        return part if alone or np.max(part.scale) <= _MOST_COARSENING * np.max(own.scale) else own

    def _suits(self, op: ops.Op) -> bool:
        source, entries, y = self.source, self.ranges.entries, op.output
        readers = source.readers[y]
        return (
            op.copies
            and len(op.inputs) > 1
            and bool(op.channel_start(1))
            and self.constraints.limits.free_channels
            and not source.trained
            and self.constraints.needs[y] <= NARROW
            and y not in source.exported
            and any(len(source.readers[x]) > 1 for x in op.inputs)
            and all(x in entries and not entries[x].seen.infinite for x in (*op.inputs, y))
            and all(self.constraints.of[each].precision.activations is DType.U8 for each in (op, *readers))
            and all(reader.reads_channels for reader in readers)
            and not self.ranges.bits[y]
            and all(map(self._fits, op.inputs))
        )

    def _eight_bits_hold(self, x: Tensor) -> bool:
        histogram = self.ranges.entries[x].seen.histogram
        return histogram is None or signal_to_noise(histogram, *self.ranges.chosen(x)) >= LEAST_SNR

    def _zero_point(self, op: ops.Op) -> int:
        lead = max((self._widest[x] for x in op.inputs), key=_width)
        low, high = self.ranges.chosen(lead.output)
        zero = min(narrow_type(low, high, self.ranges.policy.scheme).zero_point, 254)
        negative = any(self.ranges.chosen(x)[0] < 0 for x in (*op.inputs, *lead.inputs))
        return max(zero, 1) if low < 0 else 128 * negative


def joined_type(parts: Sequence[Tensor], kinds: Sequence[TensorType]) -> TensorType:
    each = (np.broadcast_to(kind.scale, x.shape[-1]).tolist() for x, kind in zip(parts, kinds, strict=True))
    scales = tuple(scale for part in each for scale in part)
    return replace(kinds[0], scale=scales[0] if len(set(scales)) == 1 else scales)


def _width(op: ops.Op) -> tuple[int, str]:
    return op.output.shape[-1], op.name
