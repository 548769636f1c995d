"""Multipliers against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_tpu.device_sim.reference import shift_round
from torch_tpu.ir.epilogue import UNBOUNDED
from torch_tpu.ir.tensors import DType, TensorType
from torch_tpu.quant.multipliers import RatioError, requant

OUT = TensorType(DType.I16, 1.0, 0, -32767, 32767)


@given(st.floats(-40, 8), st.sampled_from([-1, 1]), st.integers(1, 44), st.floats(-3e4, 3e4), st.floats(-1, 1))
def test_no_sum_overflows_and_every_result_in_range_is_the_nearest(exponent, sign, bits, shift, share):
    factor, bound = sign * 2.0**exponent, 2**bits
    end = requant(np.array([[factor]]), np.array([shift]), UNBOUNDED, [bound], OUT, "half_up")
    multiplier, offset, rshift = int(end.multiplier[0, 0]), int(end.offset[0]), int(end.rshift[0])
    assert abs(multiplier) * bound + abs(offset) < 2**62
    term = round(share * min(bound, 3e4 / abs(factor)))
    exact = term * Fraction(factor) + Fraction(shift)
    slack = Fraction(abs(term) + 1, 2 ** (rshift + 1))  # the multiplier's own rounding
    assert abs(Fraction(term * multiplier + offset, 2**rshift) - exact) <= slack
    assert slack < 0.01 or bits > 36


@pytest.mark.parametrize("factor", [1e12, np.inf, np.nan])
def test_a_factor_that_no_multiplier_holds_is_refused(factor):
    with pytest.raises(RatioError):
        requant(np.array([[factor]]), np.zeros(1), UNBOUNDED, [255], OUT, "half_up")


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("half_up", [3, -2, 2, -1]), ("half_away", [3, -3, 2, -2]), ("half_even", [2, -2, 2, -2])],
)
def test_ties(rounding, expected):
    assert shift_round(np.array([5, -5, 3, -3]), np.array(1), rounding).tolist() == expected
