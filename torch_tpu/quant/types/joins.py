"""Concatenations along the channels in which each part keeps its own scale.

A part with other readers, such as a skip connection, would otherwise be requantised once for each concatenation. Parts
that share only a zero point need no copy, if whatever reads the whole can take a scale for each channel.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.calibration.ranges import LEAST_SNR, signal_to_noise
from torch_tpu.quant.scales import narrow_type, power_of_two
from torch_tpu.quant.types.survey import Survey, takes_channels


class Joins:
    """`narrow` says whether 8 bits serve all of a tensor's readers."""

    def __init__(self, survey: Survey, narrow: Callable[[Tensor], bool]) -> None:
        self.survey, self._fits = survey, cache(self._eight_bits_hold)
        found = {op for op in survey.ops if isinstance(op, ops.Concat) and self._suits(op) and narrow(op.output)}
        width = lambda op: (op.output.shape[-1], op.name)  # noqa: E731
        self.widest = {
            x: max((user for user in survey.users[x] if user in found), key=width)
            for x in {x for op in found for x in op.inputs}
        }
        self.zero_points: dict[ops.Op, int] = {}
        for op in found:
            lead = max((self.widest[x] for x in op.inputs), key=width)
            low, high = survey.narrow_range(lead.output)
            zero = min(narrow_type(low, high, survey.policy.scheme).zero_point, 254)
            negative = any(survey.narrow_range(x)[0] < 0 for x in (*op.inputs, *lead.inputs))
            self.zero_points[op] = max(zero, 1) if low < 0 else 128 * negative

    def _suits(self, op: ops.Concat) -> bool:
        survey, y = self.survey, op.output
        return (
            op.axis == len(y.shape) - 1
            and not survey.trained
            and any(len(survey.users[x]) > 1 for x in op.inputs)
            and all(x in survey.entries and not survey.entries[x].seen.infinite for x in (*op.inputs, y))
            and all(survey.precision[user] in ("int8", "w4a8") for user in (op, *survey.users[y]))
            and all(takes_channels(user, y) for user in survey.users[y])
            and all(map(self._fits, op.inputs))
        )

    def _eight_bits_hold(self, x: Tensor) -> bool:
        histogram = self.survey.entries[x].seen.histogram
        return histogram is None or signal_to_noise(histogram, *self.survey.narrow_range(x)) >= LEAST_SNR

    def part_type(self, op: ops.Op, x: Tensor, given: TensorType) -> TensorType:
        """The type of one part: the given one if it has the right zero point, or else the finest that has."""
        zero, (low, high) = self.zero_points[op], self.survey.narrow_range(x)
        if given.dtype is DType.U8 and given.zero_point == zero:
            return given
        scale = np.float32(max(-low / max(zero, 1), high / (255 - zero), 1e-30))
        dyadic = self.survey.policy.scheme == "power_of_two"
        return TensorType(DType.U8, float(power_of_two(np.array(scale)) if dyadic else scale), zero, 0, 255)


def joined_type(parts: list[Tensor]) -> TensorType:
    scales = tuple(scale for x in parts for scale in np.broadcast_to(x.type.scale, x.shape[-1]).tolist())
    return replace(parts[0].type, scale=scales[0] if len(set(scales)) == 1 else scales)
