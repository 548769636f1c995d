"""Ops that combine whole axes or rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.ops.base import MATRIX_INPUTS, Op, Reads, Rules, broadcasts, follow, same_storage
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import DType

SOFTMAX_BITS = 22  # fraction bits of a Softmax term
NORM_BITS = 16  # fraction bits of a Norm term
EXP2_BITS = 15  # fraction bits of the exponent inside Softmax
EXP2_CUBIC = (22663, 7576, 1297)  # 2^−f ≈ 1 − f (a − f (b − f c)) on [0, 1), with EXP2_BITS fraction bits


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Op, kind="matmul"):
    """[..., M, K] × [..., K, N], or × [..., N, K] if `transposed`. Batch axes broadcast."""

    transposed: bool = False
    arity = (2, 2)
    reads = Reads.PRODUCTS

    @property
    def terms(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return self.inputs[0].shape[-1]

    @property
    def macs(self) -> int:
        return self.output.size * self.depth

    def reach(self, index: int) -> tuple[Reach, ...]:
        rank = len(self.output.shape)
        batch = follow(self.inputs[index].shape[:-2], self.output.shape)
        if index == 0:
            return (*batch, Reach(rank - 2), WHOLE)
        return (*batch, Reach(rank - 1), WHOLE) if self.transposed else (*batch, WHOLE, Reach(rank - 1))

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.depth * self.inputs[0].type.magnitude * self.inputs[1].type.magnitude]

    def rules(self) -> Rules:
        a, b, out = self.inputs[0].shape, self.inputs[1].shape, self.output.shape
        yield len(a) == len(b) == len(out) >= 2 and broadcasts([a[:-2], b[:-2]], out[:-2]), "batch axes broadcast"
        yield a[-2] == out[-2] and b[-2:] == (a[-1], out[-1])[:: -1 if self.transposed else 1], "the matrices fit"
        yield all(x.dtype.is_float or x.dtype in MATRIX_INPUTS for x in self.inputs), "integer inputs are U8 or I16"

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [self.depth * math.prod(sizes)]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [steps[0] * steps[1]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Op, kind="reduce"):
    """Shrinks consecutive `axes` to size 1 by "sum", "max", "min", "argmax" or "argmin" (the first, flattened)."""

    mode: str
    axes: tuple[int, ...]
    reads_wide = True

    @property
    def terms(self) -> int:
        return int(self.mode == "sum")

    @property
    def depth(self) -> int:
        return math.prod(self.inputs[0].shape[axis] for axis in self.axes)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.depth * self.inputs[0].type.magnitude]

    def rules(self) -> Rules:
        x, axes = self.inputs[0], self.axes
        yield self.mode in ("sum", "max", "min", "argmax", "argmin"), "the mode is known"
        yield bool(axes) and axes == tuple(range(len(x.shape)))[axes[0] : axes[0] + len(axes)], "axes are consecutive"
        yield self.output.shape == tuple(1 if i in axes else n for i, n in enumerate(x.shape)), "the axes shrink to 1"
        if self.mode in ("max", "min"):
            yield same_storage(x, self.output)
        yield not self.mode.startswith("arg") or self.output.dtype is DType.I32, "positions are I32"

    @property
    def reads(self) -> Reads:  # type: ignore[override]
        return Reads.SUMS if self.mode == "sum" else Reads.FINE

    @property
    def passes_values(self) -> bool:
        return self.mode in ("max", "min")

    @property
    def reads_channels(self) -> bool:
        return self.mode == "sum" and len(self.output.shape) - 1 not in self.axes

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [self.depth * sizes[0]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(Op, kind="sort"):
    """The positions of each row's values in sorted order, or of as many of the first as the output holds.

    Of equal values the earlier comes first, and NaN is the greatest.
    """

    descending: bool = False
    reads_wide = True

    @property
    def whole_axes(self) -> tuple[int, ...]:
        return (len(self.output.shape) - 1,)

    @property
    def depth(self) -> int:
        """The comparisons for each output, with a heap."""
        count = self.output.shape[-1]
        return -(-self.inputs[0].shape[-1] // count) * 2 * count.bit_length()

    def rules(self) -> Rules:
        x, out = self.inputs[0], self.output
        yield x.shape[:-1] == out.shape[:-1] and out.shape[-1] <= x.shape[-1], "each row keeps some of its positions"
        yield x.dtype is not DType.I64 and not x.type.per_channel, "the input has one scale and at most 32 bits"
        yield out.dtype is DType.I32, "positions are I32"


@dataclass(frozen=True, eq=False, kw_only=True)
class RowWise(Op):
    """Works on whole rows of the last axis."""

    @property
    def terms(self) -> int:
        return 1

    @property
    def whole_axes(self) -> tuple[int, ...]:
        return (len(self.output.shape) - 1,)

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].shape == self.output.shape, "the shape is kept"


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(RowWise, kind="softmax"):
    """The term is softmax(x), and exactly 0 where the optional BOOL input is false, in a row with none true too.

    In integers, min(row max − x, exp_limit) × exp_multiplier >> exp_rshift is the base-2 exponent.
    """

    exp_multiplier: int = 0
    exp_rshift: int = 0
    exp_limit: int = 0
    gives_shares = True
    arity = (1, 2)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [1 << SOFTMAX_BITS]

    def rules(self) -> Rules:
        yield from super().rules()
        yield all(mask.dtype is DType.BOOL for mask in self.inputs[1:]), "the mask is BOOL"
        yield self.inputs[0].dtype.is_float or self.inputs[0].dtype in MATRIX_INPUTS, "integer inputs are U8 or I16"
        yield 0 <= self.exp_limit < 2**16 and 0 <= self.exp_rshift < 32, "the exponent's limit and shift are in range"
        yield 0 <= self.exp_multiplier * max(self.exp_limit, 1) < 2**31, "the exponent fits 32 bits"

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [1.0]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [0.5**SOFTMAX_BITS]


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(RowWise, kind="norm"):
    """The term is (x − mean) / √(variance + eps); without `centre` the mean counts as 0, which is RMSNorm.

    In integers, `int_eps` is eps × (row length / scale)². A row with a value past `limit` is first divided by the least
    2^s that brings it within, rounding half up, and then `int_eps` counts as max(int_eps >> 2s, 1).
    """

    centre: bool
    eps: float
    int_eps: int = 1
    reads = Reads.ROWS
    reads_wide = True

    @property
    def finest_step(self) -> float:
        return self.output.shape[-1] * math.sqrt(self.eps) / 2**29  # with a finer one, `int_eps` would not fit

    @property
    def limit(self) -> int:
        """The greatest magnitude with which a row's sum fits 31 bits."""
        return 2**30 // self.output.shape[-1]

    def term_bounds(self) -> list[int | np.ndarray]:
        return [math.isqrt(self.output.shape[-1]) + 2 << NORM_BITS]

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].type.magnitude <= 2**30 and self.limit > 0, "values and the row's length fit 31 bits"
        yield 1 <= self.int_eps <= 2**60 and self.eps >= 0, "eps is in range"

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [math.sqrt(self.output.shape[-1])]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [0.5**NORM_BITS]
