"""The three of TFLite's integer routines that no other op computes exactly."""

from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.ops.base import MATRIX_INPUTS, Op, Rules
from torch_tpu.ir.tensors import DType

SUM_INTEGER_BITS = 12  # of the sum of a row's exponentials, which has 19 fraction bits
NEWTON_START = (1515870810, -1010580540)  # 48/17 and −32/17, with 29 fraction bits: the first guess at a reciprocal


def _sigmoid_knots() -> np.ndarray:
    """sigmoid(i / 24) in 16 fraction bits, raised by half the greatest error of the chords between the knots."""
    s = 1 / (1 + np.exp(-np.arange(255) / 24))
    curvature = s * (1 - s) * (1 - 2 * s)
    return np.append(np.rint(2**16 * (s - curvature / 24**2 / 16)), 2**16 - 1).astype(np.int32)


SIGMOID_KNOTS = _sigmoid_knots()


@dataclass(frozen=True, eq=False, kw_only=True)
class StagedSum(Op, kind="staged_sum"):
    """TFLite's add. The term sums or subtracts each input × 2^lshift × factor / 2^shift, rounded as `double`."""

    factors: tuple[int, ...]
    shifts: tuple[int, ...]
    lshift: int = 0
    subtract: bool = False
    arity = (2, 2)

    @property
    def terms(self) -> int:
        return 1

    def term_bounds(self) -> list[int | np.ndarray]:
        stages = zip(self.inputs, self.factors, self.shifts, strict=True)
        return [sum(((x.type.magnitude << self.lshift) * factor >> shift) + 1 for x, factor, shift in stages)]

    def rules(self) -> Rules:
        yield from super().rules()
        yield all(x.dtype in MATRIX_INPUTS for x in self.inputs), "inputs are U8 or I16"
        yield len(self.factors) == len(self.shifts) == 2, "each input has a factor and a shift"
        yield all(0 <= factor < 2**31 for factor in self.factors), "factors have 31 bits"
        yield all(1 <= shift <= 62 for shift in self.shifts), "shifts are 1 to 62"
        yield 0 <= self.lshift <= 20 and all(x.type.magnitude << self.lshift < 2**31 for x in self.inputs), "inputs fit"
        yield np.max(self.term_bounds()[0]) < 2**31, "the term fits 32 bits"


@dataclass(frozen=True, eq=False, kw_only=True)
class TfliteSoftmax(Op, kind="tflite_softmax"):
    """TFLite's softmax of each row of bytes, in 256ths.

    `exponentials[d]`, with 31 fraction bits, is the weight of a value d steps below its row's maximum. `beta` is the
    factor on the logits that they were made with.
    """

    exponentials: np.ndarray
    beta: float = 1.0

    @property
    def whole_axes(self) -> tuple[int, ...]:
        return (len(self.output.shape) - 1,)

    @property
    def depth(self) -> int:
        return 8  # passes over a row, as for Softmax

    def rules(self) -> Rules:
        x, out, table = self.inputs[0], self.output, self.exponentials
        yield x.shape == out.shape, "the shape is kept"
        yield x.dtype is out.dtype is DType.U8 and (out.type.qmin, out.type.qmax) == (0, 255), "both sides are bytes"
        yield table.shape == (256,) and table.dtype == np.int32, "there are 256 exponentials of 32 bits"
        yield table.min() >= 0 and table[0] == 2**31 - 1, "exponentials are not negative, and start from one"


@dataclass(frozen=True, eq=False, kw_only=True)
class Logistic(Op, kind="logistic"):
    """TFLite's 16-bit "sigmoid" or "tanh", with 15 fraction bits.

    x × gain / 2^shift, rounded half up, is the argument in steps of 1 / (3 × 2^12). It interpolates SIGMOID_KNOTS.
    """

    function: str
    gain: int
    shift: int

    @property
    def fraction_bits(self) -> int:
        """Of a position between two knots. As tanh(x) is 2 sigmoid(2x) − 1, its knots are twice as close."""
        return 9 if self.function == "sigmoid" else 8

    def rules(self) -> Rules:
        x, out = self.inputs[0], self.output
        yield x.shape == out.shape, "the shape is kept"
        yield x.dtype is out.dtype is DType.I16 and x.type.zero_point == 0, "both sides are symmetric I16"
        yield (out.type.qmin, out.type.qmax) == DType.I16.limits, "the output has its whole range"
        yield self.function in ("sigmoid", "tanh"), "the function is known"
        yield 0 <= self.gain < 2**15 and 0 <= self.shift <= 31, "the gain has 15 bits, and the shift is 0 to 31"
