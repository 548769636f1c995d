"""Ops in which each output depends on one position of the inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.ops.base import Op, Reads, Rules, same_storage
from torch_tpu.ir.tensors import DType, TensorType


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedSum(Op, kind="weighted_sum"):
    """Each input is a term, so the epilogue adds, subtracts, scales, clamps, requantises and normalises."""

    arity = (1, 2)
    reads = Reads.SUMS
    reads_wide = True

    @property
    def terms(self) -> int:
        return len(self.inputs)

    @property
    def reads_channels(self) -> bool:
        return True

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return sizes


@dataclass(frozen=True, eq=False, kw_only=True)
class Mul(Op, kind="mul"):
    """The term is a × b."""

    arity = (2, 2)
    reads = Reads.CURVES
    reads_wide = True

    @property
    def terms(self) -> int:
        return 1

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.inputs[0].type.magnitude * self.inputs[1].type.magnitude]

    def term_sizes(self, sizes: Sequence[float]) -> Sequence[float | np.ndarray]:
        return [math.prod(sizes)]

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [steps[0] * steps[1]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Div(Op, kind="div"):
    """The term is a / b. In integers it is a × 2^lshift / b rounded towards zero, and a divisor of 0 counts as 1."""

    lshift: int = 0
    arity = (2, 2)
    reads_wide = True

    @property
    def terms(self) -> int:
        return 1

    def term_bounds(self) -> list[int | np.ndarray]:
        return [self.inputs[0].type.magnitude << self.lshift]

    def rules(self) -> Rules:
        yield from super().rules()
        yield 0 <= self.lshift <= 32, "lshift is 0 to 32"

    def term_steps(self, steps: Sequence[np.ndarray]) -> Sequence[np.ndarray | float]:
        return [steps[0] / steps[1] / 2**self.lshift]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairwise(Op, kind="pairwise"):
    """ "max" or "min" of two inputs of one storage; or "eq", "ne", "lt" or "le" of any two floats or integers."""

    function: str
    arity = (2, 2)
    reads_wide = True

    def rules(self) -> Rules:
        yield from super().rules()
        if self.function in ("max", "min"):
            yield same_storage(*self.inputs, self.output)
        else:
            yield self.function in ("eq", "ne", "lt", "le"), "the function is known"
            yield self.inputs[0].dtype.is_float == self.inputs[1].dtype.is_float, "both are floats, or neither"
            yield self.output.dtype is DType.BOOL, "a comparison gives BOOL"

    @property
    def passes_values(self) -> bool:
        return self.function in ("max", "min")


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Op, kind="select"):
    """The second input where the first is true, else the third."""

    arity = (3, 3)

    def rules(self) -> Rules:
        yield from super().rules()
        yield self.inputs[0].dtype is DType.BOOL, "the condition is BOOL"
        yield same_storage(*self.inputs[1:], self.output)

    @property
    def passes_values(self) -> bool:
        return True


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
    reads = Reads.CURVES
    reads_wide = True
    writes_channels = False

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


TURN = 2**16  # stored steps in one period of a table that wraps
_TABLE_STORAGE = (DType.U8, DType.I16, DType.I32)


def table_points(kind: TensorType, spacing: str, bits: int) -> np.ndarray:
    """The stored inputs at which a `Lookup`'s entries stand. The last may lie just past the input's range.

    There are 2^bits intervals in the whole of 16 bits, or with the spacing "log" in each octave.
    """
    if spacing == "log":
        entries = np.arange(log_entry(kind.qmin, bits), log_entry(kind.qmax, bits) + 2)
        shifts = np.maximum((np.abs(entries) >> bits) - 1, 0)
        return np.sign(entries) * (np.abs(entries) - (shifts << bits) << shifts)
    if kind.dtype is DType.U8:
        return np.arange(256)
    return np.arange(0, TURN + 1, TURN >> bits) - (TURN // 2 if spacing == "even" else 0)


def log_entry(stored: int, bits: int) -> int:
    """In a table spaced by octaves, the last entry that stands at or below an input, counted from the one at 0."""
    shift = max(max(stored, ~stored).bit_length() - bits - 1, 0)
    return (stored >> shift) + (shift << bits) * (-1 if stored < 0 else 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Op, kind="lookup"):
    """Any function of one integer, as a table of stored outputs at `table_points`, by `spacing`:

    - "even": U8 indexes 256 entries, and I16 2^k + 1 entries by the top k bits of q + 32768.
    - "turn": the low 16 bits of an I32 are a fraction of a period, whose top k bits index 2^k + 1 entries.
    - "log": an I32 is indexed by its exponent and `mantissa_bits`, so below 2^(mantissa_bits + 1) each has its entry.

    Between entries it interpolates, rounding half up.
    """

    table: np.ndarray
    spacing: str = "even"
    mantissa_bits: int = 0

    @property
    def index_bits(self) -> int:
        """The `bits` of `table_points`."""
        return self.mantissa_bits if self.spacing == "log" else (len(self.table) - 1).bit_length() - 1

    def rules(self) -> Rules:
        x, out, table = self.inputs[0], self.output, self.table
        yield x.shape == out.shape, "the shape is kept"
        yield x.dtype in _TABLE_STORAGE and out.dtype in _TABLE_STORAGE, "input and output are U8, I16 or I32"
        yield self.spacing in (("log", "turn") if x.dtype is DType.I32 else ("even",)), "the spacing suits the input"
        yield table.ndim == 1 and table.dtype == out.dtype.numpy, "the table fits the types"
        least = 0 if self.spacing == "log" or x.dtype is DType.U8 else 8
        yield least <= self.index_bits <= 16, f"{least} to 16 bits index the table"
        yield len(table) == len(table_points(x.type, self.spacing, self.index_bits)), "the table fits the types"
        yield out.type.qmin <= table.min() and table.max() <= out.type.qmax, "entries are in the output's range"


@dataclass(frozen=True, eq=False, kw_only=True)
class Convert(Op, kind="convert"):
    """Casts a float, quantises it, or dequantises an integer, in f32 with the scale rounded to f32.

    Quantising is clamp(round_half_even(x / scale) + zero_point), and takes NaN to the zero point.
    """

    reads_wide = True

    def rules(self) -> Rules:
        yield self.inputs[0].shape == self.output.shape, "the shape is kept"
        yield self.inputs[0].dtype.is_float or self.output.dtype.is_float, "one side is a float"
        yield self.output.dtype is not DType.I64, "the output is not I64"
