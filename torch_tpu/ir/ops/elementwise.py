"""Ops in which each output depends on one position of the inputs."""

from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.ops.base import MATRIX_INPUTS, Op, Rules, same_storage
from torch_tpu.ir.tensors import DType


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
            yield same_storage(*self.inputs, self.output)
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
        yield same_storage(*self.inputs[1:], self.output)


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
        yield x.dtype in MATRIX_INPUTS and out.dtype in MATRIX_INPUTS, "input and output are U8 or I16"
        sizes = [256] if x.dtype is DType.U8 else [2**k + 1 for k in range(8, 17)]
        yield table.ndim == 1 and len(table) in sizes and table.dtype == out.dtype.numpy, "the table fits the types"
        yield out.type.qmin <= table.min() and table.max() <= out.type.qmax, "entries are in the output's range"


@dataclass(frozen=True, eq=False, kw_only=True)
class Convert(Op, kind="convert"):
    """Casts a float, quantises it, or dequantises an integer, in f32 with the scale rounded to f32.

    Quantising is clamp(round_half_even(x / scale) + zero_point), and takes NaN to the zero point.
    """

    def rules(self) -> Rules:
        yield self.inputs[0].shape == self.output.shape, "the shape is kept"
        yield self.inputs[0].dtype.is_float or self.output.dtype.is_float, "one side is a float"
        yield DType.I64 not in (self.inputs[0].dtype, self.output.dtype), "neither side is I64"
