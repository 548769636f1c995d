"""Ops that slide a window, or weigh inputs along one axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.ops.base import MATRIX_INPUTS, Op, Reads, Rules, same_storage
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import DType, Shape, Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Op):
    """Slides over the axes just before the channels; earlier axes are batch.

    `padding` comes before each axis. The output's shape sets how far the window slides, and all beyond is padding.
    """

    kernel: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    padding: Shape = ()

    def reach(self, index: int) -> tuple[Reach, ...]:
        first = len(self.output.shape) - 1 - len(self.kernel)
        geometry = enumerate(zip(self.kernel, self.stride, self.dilation, self.padding, strict=True), first)
        sliding = [Reach(axis, stride, -pad, (size - 1) * gap + 1) for axis, (size, stride, gap, pad) in geometry]
        return (*map(Reach, range(first)), *sliding, self._channel_reach())

    @property
    def sees_input(self) -> bool:
        spatial = slice(-1 - len(self.kernel), -1)
        sizes = self.inputs[0].shape[spatial], self.output.shape[spatial]
        axes = zip(*sizes, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        return all(
            any(-(outputs - 1) * stride <= tap * gap - pad < size for tap in range(taps))
            for size, outputs, taps, stride, gap, pad in axes
        )

    def _channel_reach(self) -> Reach:
        return Reach(len(self.output.shape) - 1)

    def rules(self) -> Rules:
        x, out, rank = self.inputs[0].shape, self.output.shape, len(self.kernel)
        yield len(x) == len(out) > rank and rank <= 3, "there are at most three spatial axes, then channels"
        yield len(self.stride) == len(self.dilation) == len(self.padding) == rank, "each spatial axis has its geometry"
        yield all(0 < n < 2**24 for n in (*self.kernel, *self.stride, *self.dilation)), "window sizes are positive"
        yield all(0 <= n < 2**24 for n in self.padding), "padding is not negative"
        yield x[: -rank - 1] == out[: -rank - 1], "batch axes keep their size"


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Windowed, kind="conv"):
    """Convolution over 0 (a linear layer) to 3 axes. `weight` is a constant [outputs, *kernel, inputs / groups].

    A weight has no zero point: an imported one is subtracted, and the storage widened to I16 if need be. An input's
    per-channel scales are folded into the weight's values, so that input's scale then counts as 1.
    """

    weight: Tensor
    groups: int = 1
    reads = Reads.PRODUCTS

    @property
    def terms(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def macs(self) -> int:
        return self.output.size * self.depth

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.weight.shape[0] and self.weight.shape[-1] == 1

    def _channel_reach(self) -> Reach:
        if self.groups == 1:
            return WHOLE
        width = self.weight.shape[-1]
        return Reach(len(self.output.shape) - 1, width, 0, width, self.weight.shape[0] // self.groups)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.weight.row_magnitudes * self.inputs[0].type.magnitude]

    def rules(self) -> Rules:
        yield from super().rules()
        x, channels = self.inputs[0], self.output.shape[-1]
        yield self.groups > 0 and x.shape[-1] % self.groups == channels % self.groups == 0, "groups divide channels"
        yield self.weight.data is not None and self.weight.type.zero_point == 0, "the weight is a plain constant"
        yield self.weight.shape == (channels, *self.kernel, x.shape[-1] // self.groups), "the weight's shape fits"
        integer = x.dtype in MATRIX_INPUTS and self.weight.dtype in (DType.I4, DType.I8, DType.I16)
        yield integer or (x.dtype.is_float and self.weight.dtype.is_float), "the weight's storage suits the input's"

    @property
    def matrix(self) -> Tensor:
        return self.weight

    @property
    def reads_channels(self) -> bool:
        return True

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        assert self.weight.data is not None
        return [np.abs(self.weight.data).reshape(len(self.weight.data), -1).sum(1, dtype=np.float64) * sizes[0]]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [np.array(self.weight.type.scale) * (1.0 if steps[0].ndim else steps[0])]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Windowed, kind="pool"):
    """The "sum" or "max" of each window. Padding never wins a max: an empty window gives qmin, or −inf."""

    mode: str
    reads = Reads.WINDOWS
    reads_wide = True

    @property
    def terms(self) -> int:
        return int(self.mode == "sum")

    @property
    def depth(self) -> int:
        return math.prod(self.kernel)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.depth * self.inputs[0].type.magnitude]

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.mode in ("sum", "max"), "the mode is known"
        yield self.inputs[0].shape[-1] == self.output.shape[-1], "channels keep their size"
        if self.mode == "max":
            yield same_storage(self.inputs[0], self.output)

    @property
    def passes_values(self) -> bool:
        return self.mode == "max"

    @property
    def reads_channels(self) -> bool:
        return self.mode == "sum"

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [self.depth * sizes[0]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Op, kind="resample"):
    """Output p on `axis` is Σ weights[p, t] × x[indices[p, t]]; without weights, the max of those inputs."""

    axis: int
    indices: np.ndarray  # i32 [positions, taps]
    weights: np.ndarray | None = None  # the same shape: f32, or i32 for an integer input
    reads = Reads.SUMS
    reads_wide = True
    writes_channels = False

    @property
    def terms(self) -> int:
        return int(self.weights is not None)

    @property
    def depth(self) -> int:
        return self.indices.shape[1]

    def reach(self, index: int) -> tuple[Reach, ...]:
        return tuple(Reach(i, table=self.indices if i == self.axis else None) for i in range(len(self.output.shape)))

    def term_bounds(self) -> list[int | np.ndarray]:
        assert self.weights is not None
        return [int(np.abs(self.weights, dtype=np.int64).sum(1).max()) * self.inputs[0].type.magnitude]

    def rules(self) -> Rules:
        x, indices = self.inputs[0], self.indices
        yield 0 <= self.axis < len(x.shape), "the axis exists"
        yield indices.ndim == 2 and indices.size > 0 and indices.dtype == np.int32, "indices are an i32 matrix"
        yield indices.min() >= 0 and indices.max() < x.shape[self.axis], "indices are in range"
        yield self.output.shape == (*x.shape[: self.axis], len(indices), *x.shape[self.axis + 1 :]), "shapes fit"
        if self.weights is None:
            yield same_storage(x, self.output)
        else:
            storage = np.float32 if x.dtype.is_float else np.int32
            yield self.weights.shape == indices.shape and self.weights.dtype == storage, "each index has its weight"
            yield self.epilogue is not None and self.epilogue.channels == 1, "all channels share the epilogue"

    @property
    def passes_values(self) -> bool:
        return self.weights is None

    @property
    def copies(self) -> bool:  # type: ignore[override]
        return self.weights is None and self.depth == 1

    def channel_start(self, index: int) -> int | None:
        return None if self.axis == len(self.output.shape) - 1 else 0

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        assert self.weights is not None
        return [float(np.abs(self.weights).sum(1).max()) * sizes[0]]
