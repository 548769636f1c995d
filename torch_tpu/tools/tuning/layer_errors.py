"""One layer that `refine` rounds, and the error of its outputs on the inputs that the quantised model gives it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from torch_tpu.device_sim import reference
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.multipliers import requant
from torch_tpu.quant.weights.integers import Refinement, folded_rows
from torch_tpu.quant.weights.moments import patches

_CHUNK = 2**22  # elements of the patches that are gathered at once
_MOST_BOOST = 2.0  # a longer step than this on a clamped error could raise it


class Pair(NamedTuple):
    """One batch of a tensor, in float and as the quantised model stores it."""

    exact: np.ndarray
    stored: np.ndarray
    type: TensorType


class Shortcut(NamedTuple):
    """A tensor that is added to a layer's output. One unit of it is `worth` so much in the layer's real accumulators.

    The sum is clamped at `limits`, [2, outputs] in those units.
    """

    tensor: Tensor
    worth: np.ndarray
    limits: np.ndarray


def shortcut_of(op: ops.Conv, readers: Sequence[ops.Op]) -> Shortcut | None:
    """A layer that is only added to another tensor can make up for that tensor's error too."""
    if len(readers) != 1 or not isinstance(add := readers[0], ops.WeightedSum) or len(add.inputs) != 2:
        return None
    own, end, sum_end = add.inputs.index(op.output), op.epilogue, add.epilogue
    assert isinstance(end, Affine) and isinstance(sum_end, Affine)
    other, gain, theirs = add.inputs[1 - own], end.scale[0] * sum_end.scale[own], sum_end.scale[1 - own]
    if end.clamp != UNBOUNDED or other.shape != op.output.shape or not gain.all() or (abs(gain) < abs(theirs)).any():
        return None
    return Shortcut(other, theirs / gain, _limits(sum_end.clamp, gain, sum_end.shift + end.shift * sum_end.scale[own]))


def _limits(clamp: tuple[float, float], gain: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The least and greatest x at which gain × x + shift is inside the clamp."""
    return np.sort((np.array(clamp)[:, None] - shift) / np.where(gain == 0, 1, gain), 0)


class RefinedLayer(NamedTuple):
    """`means` are those of the input's channels, in calibration."""

    key: str
    real: ops.Conv
    integer: ops.Conv
    shortcut: Shortcut | None
    means: np.ndarray | None

    @property
    def bits(self) -> int:
        return 4 if self.integer.weight.dtype is DType.I4 else 8

    @property
    def unit(self) -> float:
        """The real value of one step of the input, unless that is folded into the weights."""
        scale = self.integer.inputs[0].type.scale
        return 1.0 if isinstance(scale, tuple) else scale

    def by_input(self, values: ArrayLike) -> torch.Tensor:
        """From one value, or one for each channel, to [groups, 1, depth]."""
        channels = torch.tensor(values, dtype=torch.float32).expand(self.real.inputs[0].shape[-1])
        return channels.reshape(self.real.groups, 1, -1).repeat(1, 1, math.prod(self.real.kernel))

    def weights(self) -> np.ndarray:
        kind = self.integer.inputs[0].type
        return folded_rows(self.real.weight, self.real.groups, np.array(kind.scale) if kind.per_channel else None)

    def with_weights(self, refinement: Refinement) -> ops.Conv:
        weight, correction = refinement.weight(self.integer.weight)
        op, end, before = replace(self.integer, weight=weight), self.real.epilogue, self.integer.epilogue
        assert isinstance(end, Affine) and isinstance(before, Requant)
        factors, shift = np.array(weight.type.scale) * self.unit * end.scale, end.shift + correction * end.scale[0]
        epilogue = requant(factors, shift, end.clamp, op.term_bounds(), op.output.type, before.rounding)
        return replace(op, epilogue=epilogue)

    def chosen_rows(self, share: float, random: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
        """Some of a batch's output positions, in chunks, each with the half of the batch that it is from.

        The halves share no sample. A batch of one sample is all second half.
        """
        shape, chunk = self.real.output.shape, max(_CHUNK // (self.real.groups * self.real.depth), 64)
        positions, middle = math.prod(shape[:-1]), shape[0] // 2 * math.prod(shape[1:-1])
        chosen = np.sort(random.permutation(positions)[: math.ceil(share * positions)])
        for half, rows in enumerate((chosen[chosen < middle], chosen[chosen >= middle])):
            for start in range(0, len(rows), chunk):
                yield half, rows[start : start + chunk]

    def sample(
        self, weights: torch.Tensor, rows: np.ndarray, given: Pair, added: Pair | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The inputs at these positions, in steps, and what the float weights' outputs then lack.

        An error that a ReLU hides is none. The rest is boosted, since a fit spreads it over the hidden positions too.
        """
        op, end = self.real, self.real.epilogue
        assert isinstance(end, Affine)
        seen = patches(op, given.stored, rows, given.type.zero_point)
        wanted = patches(op, given.exact, rows).div_(self.by_input(given.type.scale)) @ weights.mT
        found, limits = seen @ weights.mT, _limits(end.clamp, end.scale[0], end.shift)
        if not wanted.sum().isfinite():
            raise TpuError(f"{op.name}: its input holds NaN or infinity. Drop or repair that batch.")
        if self.shortcut and added:
            exact, stored = _real_rows(added, rows)
            wanted += self._by_output(exact * self.shortcut.worth)
            found += self._by_output(stored * self.shortcut.worth)
            limits = self.shortcut.limits
        low, high = self._by_output(limits).split(1, 1)
        shown = ((wanted > low) & (wanted < high)).float().mean(1, keepdim=True)
        return seen, wanted.clamp_(low, high).sub_(found.clamp_(low, high)).mul_(shown.rsqrt().clamp(max=_MOST_BOOST))

    def _by_output(self, real: np.ndarray) -> torch.Tensor:
        """From real accumulators, [n, outputs], to [groups, n, outputs of a group] in steps of the input."""
        steps = torch.from_numpy(real / self.unit).float().expand(-1, self.real.output.shape[-1])
        return steps.unflatten(1, (self.real.groups, -1)).transpose(0, 1)


def _real_rows(pair: Pair, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both within the type's range, which leaves out, on purpose, values that the sum would clamp."""
    kind, (exact, stored) = pair.type, (x.reshape(-1, x.shape[-1])[rows] for x in pair[:2])
    if not kind.dtype.is_float:
        exact = exact.clip(*((q - kind.zero_point) * np.array(kind.scale, np.float32) for q in (kind.qmin, kind.qmax)))
    return exact, reference.dequantise(stored, kind)
