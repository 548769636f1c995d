"""The op set. Each op states its rules, the input that an output tile needs, and how large its terms can be.

An arithmetic op has float inputs and an `Affine` epilogue, or integer inputs and a `Requant`. Integer inputs count as
q − zero_point, so padding counts as 0. Float ops compute in f32, whatever their storage. `device_sim/reference.py` is
the specification of each op's arithmetic.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from torch_tpu.ir.epilogue import Epilogue, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import Box, DType, Shape, Tensor

Rules = Iterator[tuple[bool, str]]
KINDS: dict[str, type["Op"]] = {}

SOFTMAX_BITS = 22  # fraction bits of a Softmax term
NORM_BITS = 16  # fraction bits of a Norm term
EXP2_BITS = 15  # fraction bits of the exponent inside Softmax
EXP2_CUBIC = (22663, 7576, 1297)  # 2^−f ≈ 1 − f (a − f (b − f c)) on [0, 1), with EXP2_BITS fraction bits
_MATRIX_INPUTS = (DType.U8, DType.I16)


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """`name` is the user's layer, and `source` their line. Unless an op says otherwise, its inputs broadcast."""

    name: str = ""
    source: str = ""
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    epilogue: Epilogue | None = None

    kind: ClassVar[str]
    arity: ClassVar[tuple[int, int]] = (1, 1)

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            KINDS[kind] = cls

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def multiplier(self) -> np.ndarray | None:
        """One for each channel; an op with two terms has a row for each."""
        if not isinstance(self.epilogue, Requant):
            return None
        return self.epilogue.multiplier[0] if self.terms == 1 else self.epilogue.multiplier

    @property
    def rshift(self) -> np.ndarray | None:
        return self.epilogue.rshift if isinstance(self.epilogue, Requant) else None

    @property
    def terms(self) -> int:
        """How many terms the op gives its epilogue; 0 if it has none."""
        return 0

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """Output axes that a tile must cover whole."""
        return ()

    @property
    def depth(self) -> int:
        """How many products or inputs are combined into each output."""
        return 1

    @property
    def macs(self) -> int:
        return 0

    def reach(self, index: int) -> tuple[Reach, ...]:
        """For each axis of input `index`, the part that an output tile needs."""
        return _follow(self.inputs[index].shape, self.output.shape)

    def window(self, index: int, box: Box) -> Box:
        """The box of input `index` that the output tile `box` needs."""
        pairs = zip(self.reach(index), self.inputs[index].shape, strict=True)
        return tuple(reach.span(box[reach.axis or 0], size) for reach, size in pairs)

    def term_bounds(self) -> list[int | np.ndarray]:
        """The greatest magnitude of each integer term, for all channels or for each."""
        return [x.type.magnitude for x in self.inputs[: self.terms]]

    def rules(self) -> Rules:
        """Pairs of a condition and what it demands. The verifier stops at the first that fails."""
        yield _broadcasts([x.shape for x in self.inputs], self.output.shape), "inputs broadcast to the output"


def _follow(shape: Shape, out: Shape) -> tuple[Reach, ...]:
    return tuple(Reach(axis) if size == out[axis] else WHOLE for axis, size in enumerate(shape))


def _broadcasts(shapes: list[Shape], out: Shape) -> bool:
    return all(len(s) == len(out) and all(a in (1, b) for a, b in zip(s, out, strict=True)) for s in shapes)


def _same_storage(*tensors: Tensor) -> tuple[bool, str]:
    return len({(t.dtype, t.type.zero_point) for t in tensors}) == 1, "values keep their storage and zero point"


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

    @cached_property
    def _weight_sums(self) -> np.ndarray:
        assert self.weight.data is not None
        return np.abs(self.weight.data.reshape(self.weight.shape[0], -1), dtype=np.int32).sum(1, dtype=np.int64)

    def _channel_reach(self) -> Reach:
        if self.groups == 1:
            return WHOLE
        width = self.weight.shape[-1]
        return Reach(len(self.output.shape) - 1, width, 0, width, self.weight.shape[0] // self.groups)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self._weight_sums * self.inputs[0].type.magnitude]

    def rules(self) -> Rules:
        yield from super().rules()
        x, channels = self.inputs[0], self.output.shape[-1]
        yield self.groups > 0 and x.shape[-1] % self.groups == channels % self.groups == 0, "groups divide channels"
        yield self.weight.data is not None and self.weight.type.zero_point == 0, "the weight is a plain constant"
        yield self.weight.shape == (channels, *self.kernel, x.shape[-1] // self.groups), "the weight's shape fits"
        integer = x.dtype in _MATRIX_INPUTS and self.weight.dtype in (DType.I4, DType.I8, DType.I16)
        yield integer or (x.dtype.is_float and self.weight.dtype.is_float), "the weight's storage suits the input's"


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Windowed, kind="pool"):
    """The "sum" or "max" of each window. Padding never wins a max: an empty window gives qmin, or −inf."""

    mode: str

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
            yield _same_storage(self.inputs[0], self.output)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Op, kind="matmul"):
    """[..., M, K] × [..., K, N], or × [..., N, K] if `transposed`. Batch axes broadcast."""

    transposed: bool = False
    arity = (2, 2)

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
        batch = _follow(self.inputs[index].shape[:-2], self.output.shape)
        if index == 0:
            return (*batch, Reach(rank - 2), WHOLE)
        return (*batch, Reach(rank - 1), WHOLE) if self.transposed else (*batch, WHOLE, Reach(rank - 1))

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.depth * self.inputs[0].type.magnitude * self.inputs[1].type.magnitude]

    def rules(self) -> Rules:
        a, b, out = self.inputs[0].shape, self.inputs[1].shape, self.output.shape
        yield len(a) == len(b) == len(out) >= 2 and _broadcasts([a[:-2], b[:-2]], out[:-2]), "batch axes broadcast"
        yield a[-2] == out[-2] and b[-2:] == (a[-1], out[-1])[:: -1 if self.transposed else 1], "the matrices fit"
        yield all(x.dtype.is_float or x.dtype in _MATRIX_INPUTS for x in self.inputs), "integer inputs are U8 or I16"


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Op, kind="reduce"):
    """Shrinks consecutive `axes` to size 1 by "sum", "max", "min", "argmax" or "argmin" (the first, flattened)."""

    mode: str
    axes: tuple[int, ...]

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
            yield _same_storage(x, self.output)
        yield not self.mode.startswith("arg") or self.output.dtype is DType.I32, "positions are I32"


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Op, kind="resample"):
    """Output p on `axis` is Σ weights[p, t] × x[indices[p, t]]; without weights, the max of those inputs."""

    axis: int
    indices: np.ndarray  # i32 [positions, taps]
    weights: np.ndarray | None = None  # the same shape: f32, or i32 for an integer input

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
            yield _same_storage(x, self.output)
        else:
            storage = np.float32 if x.dtype.is_float else np.int32
            yield self.weights.shape == indices.shape and self.weights.dtype == storage, "each index has its weight"
            yield self.epilogue is not None and self.epilogue.channels == 1, "all channels share the epilogue"


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedSum(Op, kind="weighted_sum"):
    """Each input is a term, so the epilogue adds, subtracts, scales, clamps, requantises and normalises."""

    arity = (1, 2)

    @property
    def terms(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mul(Op, kind="mul"):
    """The term is a × b."""

    arity = (2, 2)

    @property
    def terms(self) -> int:
        return 1

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.inputs[0].type.magnitude * self.inputs[1].type.magnitude]


@dataclass(frozen=True, eq=False, kw_only=True)
class Div(Op, kind="div"):
    """The term is a / b. In integers it is a × 2^lshift / b rounded towards zero, and a divisor of 0 counts as 1."""

    lshift: int = 0
    arity = (2, 2)

    @property
    def terms(self) -> int:
        return 1

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.inputs[0].type.magnitude << self.lshift]

    def rules(self) -> Rules:
        yield from super().rules()
        yield 0 <= self.lshift <= 32, "lshift is 0 to 32"


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairwise(Op, kind="pairwise"):
    """ "max" or "min" of two inputs of one storage; or "eq", "ne", "lt" or "le" of any two floats or integers."""

    function: str
    arity = (2, 2)

    def rules(self) -> Rules:
        yield from super().rules()
        if self.function in ("max", "min"):
            yield _same_storage(*self.inputs, self.output)
        else:
            yield self.function in ("eq", "ne", "lt", "le"), "the function is known"
            yield self.inputs[0].dtype.is_float == self.inputs[1].dtype.is_float, "both are floats, or neither"
            yield self.output.dtype is DType.BOOL, "a comparison gives BOOL"


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Op, kind="select"):
    """The second input where the first is true, else the third."""

    arity = (3, 3)

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].dtype is DType.BOOL, "the condition is BOOL"
        yield _same_storage(*self.inputs[1:], self.output)


FORMULA_ARITY = {
    "const": 0,
    **dict.fromkeys(("abs", "floor", "round", "sqrt", "exp", "log", "sin", "cos"), 1),
    **dict.fromkeys(("tanh", "erf", "sigmoid", "softplus"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "max", "min", "eq", "lt", "le"), 2),
    "select": 3,
}
MAX_FORMULA_STEPS = 64


@dataclass(frozen=True)
class Step:
    """One line of a formula. Argument 0 is the input, and argument n the result of the n-th step."""

    function: str
    args: tuple[int, ...] = ()
    value: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Formula(Op, kind="formula"):
    """Any function of one float: the result of the last step. Comparisons give 0 or 1; round is half to even."""

    steps: tuple[Step, ...]

    @property
    def depth(self) -> int:
        return len(self.steps)

    def rules(self) -> Rules:
        yield self.inputs[0].shape == self.output.shape, "the shape is kept"
        yield self.inputs[0].dtype.is_float and self.output.dtype.is_float, "input and output are floats"
        yield 0 < len(self.steps) <= MAX_FORMULA_STEPS, f"there are 1 to {MAX_FORMULA_STEPS} steps"
        for count, step in enumerate(self.steps):
            yield FORMULA_ARITY.get(step.function) == len(step.args), "each step is a known function"
            yield all(0 <= arg <= count for arg in step.args), "steps use earlier results"


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Op, kind="lookup"):
    """Any function of one integer, as a table of stored outputs.

    U8 indexes 256 entries. I16 indexes 2^k + 1 entries by the top k bits of q + 32768, and interpolates by the rest,
    rounding half up.
    """

    table: np.ndarray

    def rules(self) -> Rules:
        x, out, table = self.inputs[0], self.output, self.table
        yield x.shape == out.shape, "the shape is kept"
        yield x.dtype in _MATRIX_INPUTS and out.dtype in _MATRIX_INPUTS, "input and output are U8 or I16"
        sizes = [256] if x.dtype is DType.U8 else [2**k + 1 for k in range(8, 17)]
        yield table.ndim == 1 and len(table) in sizes and table.dtype == out.dtype.numpy, "the table fits the types"
        yield out.type.qmin <= table.min() and table.max() <= out.type.qmax, "entries are in the output's range"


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
    arity = (1, 2)

    def term_bounds(self) -> list[int | np.ndarray]:
        return [1 << SOFTMAX_BITS]

    def rules(self) -> Rules:
        yield from super().rules()
        yield all(mask.dtype is DType.BOOL for mask in self.inputs[1:]), "the mask is BOOL"
        yield self.inputs[0].dtype.is_float or self.inputs[0].dtype in _MATRIX_INPUTS, "integer inputs are U8 or I16"
        yield 0 <= self.exp_limit < 2**16 and 0 <= self.exp_rshift < 32, "the exponent's limit and shift are in range"
        yield 0 <= self.exp_multiplier * max(self.exp_limit, 1) < 2**31, "the exponent fits 32 bits"


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(RowWise, kind="norm"):
    """The term is (x − mean) / √(variance + eps); without `centre` the mean counts as 0, which is RMSNorm.

    In integers, `int_eps` is eps × (row length / scale)².
    """

    centre: bool
    eps: float
    int_eps: int = 1

    def term_bounds(self) -> list[int | np.ndarray]:
        return [math.isqrt(self.output.shape[-1]) + 2 << NORM_BITS]

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.output.shape[-1] * self.inputs[0].type.magnitude <= 2**30, "a row's sum fits 31 bits"
        yield 1 <= self.int_eps <= 2**60 and self.eps >= 0, "eps is in range"


@dataclass(frozen=True, eq=False, kw_only=True)
class Convert(Op, kind="convert"):
    """Casts a float, quantises it, or dequantises an integer, in f32 with the scale rounded to f32.

    Quantising is clamp(round_half_even(x / scale) + zero_point), and takes NaN to the zero point.
    """

    def rules(self) -> Rules:
        yield self.inputs[0].shape == self.output.shape, "the shape is kept"
        yield self.inputs[0].dtype.is_float or self.output.dtype.is_float, "one side is a float"
        yield DType.I64 not in (self.inputs[0].dtype, self.output.dtype), "neither side is I64"


@dataclass(frozen=True, eq=False, kw_only=True)
class Movement(Op):
    """Changes no value, so DMA does it, or an alias."""

    def rules(self) -> Rules:
        yield _same_storage(*self.inputs, self.output)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Movement, kind="reshape"):
    """The same elements in the same order. A tile follows only the leading axes that keep their size."""

    @property
    def whole_axes(self) -> tuple[int, ...]:
        pairs = list(zip(self.inputs[0].shape, self.output.shape, strict=False))
        kept = next((axis for axis, (a, b) in enumerate(pairs) if a != b), len(pairs))
        return tuple(range(kept, len(self.output.shape)))

    def reach(self, index: int) -> tuple[Reach, ...]:
        kept = len(self.output.shape) - len(self.whole_axes)
        return tuple(Reach(axis) if axis < kept else WHOLE for axis in range(len(self.inputs[0].shape)))

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].size == self.output.size, "the size is kept"


@dataclass(frozen=True, eq=False, kw_only=True)
class Strided(Movement, kind="strided"):
    """Permutes, slices and repeats: output axis j walks input axis order[j] from starts[j] by steps[j] ≥ 0."""

    order: tuple[int, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def reach(self, index: int) -> tuple[Reach, ...]:
        axes = map(self.order.index, range(len(self.order)))
        return tuple(Reach(axis, self.steps[axis], self.starts[axis]) for axis in axes)

    def rules(self) -> Rules:
        yield from super().rules()
        x, out = self.inputs[0].shape, self.output.shape
        yield sorted(self.order) == list(range(len(x))), "order is a permutation"
        yield len(self.starts) == len(self.steps) == len(out) == len(x), "each axis has a start and a step"
        for axis, start, step, size in zip(self.order, self.starts, self.steps, out, strict=True):
            yield 0 <= step < 2**31 and 0 <= start <= start + step * (size - 1) < x[axis], "it stays inside the input"


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Movement, kind="concat"):
    """Joins its inputs along `axis`. Constant padding is a concat with constants."""

    axis: int
    arity = (1, 65536)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each input starts on the axis, and then where the last one ends."""
        return (0, *np.cumsum([x.shape[self.axis] for x in self.inputs]).tolist())

    def reach(self, index: int) -> tuple[Reach, ...]:
        return tuple(Reach(i, start=-self.offsets[index] * (i == self.axis)) for i in range(len(self.output.shape)))

    def rules(self) -> Rules:
        yield from super().rules()
        out, axis = self.output.shape, self.axis
        yield 0 <= axis < len(out) and all(len(x.shape) == len(out) for x in self.inputs), "ranks agree"
        others = {(x.shape[:axis], x.shape[axis + 1 :]) for x in (*self.inputs, self.output)}
        yield len(others) == 1 and self.offsets[-1] == out[axis], "the parts fill the output"


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Movement, kind="gather"):
    """Rows of a [rows, width] table, picked by I32 indices of any shape. An index out of range is an error."""

    arity = (2, 2)

    def reach(self, index: int) -> tuple[Reach, ...]:
        last = len(self.output.shape) - 1
        return tuple(map(Reach, range(last))) if index else (WHOLE, Reach(last))

    def rules(self) -> Rules:
        table, indices = self.inputs
        yield _same_storage(table, self.output)
        yield len(table.shape) == 2 and indices.dtype is DType.I32, "the table is a matrix, and indices are I32"
        yield self.output.shape == (*indices.shape, table.shape[1]), "there is a row for each index"

    def index_error(self) -> TpuError:
        return TpuError(f"{self.name}: an index is outside the table's {self.inputs[0].shape[0]} rows. Check the ids.")
