"""What rounding needs to know of one convolution's data: how its inputs vary together, and with its output's error.

The sums have a fixed size, however many rows are added.
"""

import math

import numpy as np
import torch

from torch_tpu.ir.ops import Conv

MAX_WIDTH = 4608  # inputs whose covariance is kept whole; more are cut into blocks that count as independent
_MAX_ENTRIES = 2**26  # of all the blocks of one group
_PANEL = 576  # columns of the covariance that one product fills


def patches(op: Conv, x: np.ndarray, rows: np.ndarray, zero_point: int = 0) -> torch.Tensor:
    """The inputs that some output positions read, as f32 [groups, rows, depth], less the zero point."""
    rank = len(op.kernel)
    sizes, positions = x.shape[-rank - 1 : -1], op.output.shape[-rank - 1 : -1]
    sample, *at = np.unravel_index(rows, (math.prod(x.shape[: -rank - 1]), *positions))
    taps = np.indices(op.kernel).reshape(rank, math.prod(op.kernel))
    index, inside = sample[:, None], np.ones((len(rows), 1), bool)
    for axis, size in enumerate(sizes):
        place = at[axis][:, None] * op.stride[axis] + taps[axis] * op.dilation[axis] - op.padding[axis]
        index, inside = index * size + place.clip(0, size - 1), inside & (place >= 0) & (place < size)
    read = x.reshape(-1, x.shape[-1]).take(index, 0)
    read[~inside] = zero_point
    grouped = torch.from_numpy(read).view(*index.shape, op.groups, -1).permute(2, 0, 1, 3).flatten(2).float()
    return grouped.sub_(zero_point) if zero_point else grouped


class Moments:
    """Inputs are [groups, rows, depth] and errors [groups, rows, outputs]. Results have an axis of blocks after groups.

    Rows come in two folds that share no sample, so that what one says of the errors can be checked on the other.
    """

    def __init__(self, groups: int, depth: int, outputs: int) -> None:
        self.depth, self.count = depth, 0
        self.blocks = -(-depth // min(MAX_WIDTH, max(_MAX_ENTRIES // depth, 1)))
        self.width = -(-depth // self.blocks)
        self._origin: torch.Tensor | None = None  # near the mean, so that f32 sums lose nothing to cancellation
        self._counts = torch.zeros(2, 1, 1, 1)
        self._inputs, self._errors = torch.zeros(2, groups, 1, depth), torch.zeros(2, groups, 1, outputs)
        self._squares = torch.zeros(groups * self.blocks, self.width, self.width)
        self._products = torch.zeros(2, groups, outputs, depth)

    def blocked(self, x: torch.Tensor) -> torch.Tensor:
        """From [groups, n, depth] to [groups, blocks, n, width], padded with zeros."""
        spare = self.blocks * self.width - self.depth
        padded = torch.nn.functional.pad(x, (0, spare)) if spare else x
        return padded.unflatten(-1, (self.blocks, self.width)).transpose(1, 2)

    def joined(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `blocked`."""
        return x.transpose(1, 2).flatten(2)[..., : self.depth]

    def add(self, fold: int, inputs: torch.Tensor, errors: torch.Tensor) -> None:
        if self._origin is None:
            self._origin = inputs.mean(1, keepdim=True)
        inputs = inputs - self._origin
        self.count += inputs.shape[1]
        self._counts[fold] += inputs.shape[1]
        self._inputs[fold] += inputs.sum(1, keepdim=True)
        self._errors[fold] += errors.sum(1, keepdim=True)
        self._products[fold].baddbmm_(errors.mT, inputs)
        x = self.blocked(inputs).flatten(0, 1)
        for start in range(0, self.width, _PANEL):  # only the lower triangle, which halves the work
            self._squares[:, start:, start : start + _PANEL].baddbmm_(x[..., start:].mT, x[..., start : start + _PANEL])

    @property
    def input_mean(self) -> torch.Tensor:
        assert self._origin is not None
        return self._origin + self._inputs.sum(0) / self.count

    @property
    def error_mean(self) -> torch.Tensor:
        return self._errors.sum(0) / self.count

    def covariance(self) -> torch.Tensor:
        """[groups, blocks, width, width]"""
        mean = self.blocked(self._inputs.sum(0) / self.count)
        whole = self._squares.tril().add_(self._squares.tril(-1).mT).unflatten(0, mean.shape[:2])
        return whole.div_(self.count).addcmul_(mean.mT, mean, value=-1)

    def error_covariances(self) -> list[torch.Tensor]:
        """Each fold's part of the covariance of errors and inputs, as [groups, blocks, outputs, width]."""
        centred = self._products - self._errors.mT * self._inputs / self._counts.clamp(min=1)
        return [self.blocked(part / self.count) for part in centred]
