"""Tables, norms and arithmetic on 32-bit tensors: the reference is near the real function, and the kernels equal it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.device_sim.hand_plan import EVERY_PATH, assert_matches_reference, hand_plan
from tests.device_sim.test_vector_kernels import finish
from tests.graph_maker import I16, U8, GraphMaker
from tests.graphs import random_inputs
from torch_tpu.device_sim import reference
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.errors import VerifyError
from torch_tpu.ir.tensors import F32, INDEX, DType, Tensor, TensorType

I30 = TensorType(DType.I32, 2.0**-20, 0, -(2**30), 2**30)
I22 = TensorType(DType.I32, 0.001, 0, -(2**22), 2**22)


def every_size(kind, shape, seed=0):
    """Values whose exponents are spread evenly, with the ends of the range and the powers of two among them."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 32, shape)
    edges = [sign * 2**n + near for n in range(32) for sign in (1, -1) for near in (-1, 0, 1)]
    values.flat[: len(edges)] = edges
    return values.clip(kind.qmin, kind.qmax)


def looked_up(function, x, source, step, spacing, bits):
    table = np.rint(function(ops.table_points(source, spacing, bits).astype(np.float64)) / step).astype(np.int32)
    tensors = {"inputs": (Tensor("x", x.shape, source),), "outputs": (Tensor("y", x.shape, INDEX),)}
    op = ops.Lookup(table=table, spacing=spacing, mantissa_bits=bits, **tensors)
    return reference.run_op(op, [x.astype(np.int32)])[0] * step


@pytest.mark.parametrize(("function", "step"), [(np.log, 2**-20), (np.sqrt, 2**-15), (lambda x: 1 / x, 2**-30)])
def test_a_table_by_octaves_follows_a_curve_over_thirty_bits(function, step):
    source = replace(I30, qmin=1)
    x = every_size(source, (4000,))
    # Interpolation errs by at most an eighth of the squared gap times the second derivative.
    np.testing.assert_allclose(looked_up(function, x, source, step, "log", 5), function(x), 2**-10 / 4, step)


def test_small_inputs_of_either_sign_have_entries_of_their_own():
    x = np.arange(-128, 129)
    np.testing.assert_array_equal(looked_up(lambda x: x % 7, x, I30, 1, "log", 6), x % 7)


def test_a_phase_wraps():
    x, radians = every_size(INDEX, (4000,)), 2 * np.pi / ops.TURN
    found = looked_up(lambda q: np.sin(q * radians), x, INDEX, 2**-20, "turn", 9)
    np.testing.assert_allclose(found, np.sin(x * radians), 0, (2 * np.pi / 512) ** 2 / 8 + 2**-20)


def tables(maker, x, spacing, bits):
    entries = len(ops.table_points(x.type, spacing, bits))
    return [
        maker.emit(
            ops.Lookup, [x], y, table=maker.constant((entries,), y.type).data, spacing=spacing, mantissa_bits=bits
        )
        for y in (maker.tensor(x.shape, kind) for kind in (U8, I16, INDEX))
    ]


def wide_tables():
    """A graph of every kind of table, and inputs for it."""
    maker = GraphMaker(3)
    kinds = (INDEX, replace(I30, qmin=0), replace(I30, qmin=-700, qmax=-3), I16, U8)
    whole, positive, negative, short, byte = (maker.input((5, 77), kind) for kind in kinds)
    outputs = [*tables(maker, whole, "log", 0), *tables(maker, whole, "log", 5), *tables(maker, whole, "turn", 8)]
    outputs += [*tables(maker, positive, "log", 3), *tables(maker, negative, "log", 12)]
    outputs += [*tables(maker, short, "even", 9), *tables(maker, byte, "even", 0)]
    return finish(maker, outputs), [every_size(kind, (5, 77)) for kind in kinds]


def unchanged(kind):
    zero = np.zeros(1, np.int32)
    return Requant(zero[None] + 1, zero.astype(np.int64), zero, "half_up", (kind.qmin, kind.qmax))


def wide_norms(length=77):
    """A graph of norms, and an input each of whose rows has a size of its own."""
    maker = GraphMaker(4)
    x = maker.input((31, length), I30)
    end = unchanged(INDEX)
    outputs = [
        maker.emit(ops.Norm, [x], maker.tensor(x.shape, INDEX), centre=centre, eps=0, int_eps=eps, epilogue=end)
        for centre, eps in ((True, 1), (False, 2**56))
    ]
    rows = maker.rng.integers(-(2**30), 2**30 + 1, x.shape) >> np.arange(31)[:, None]
    rows[0, :2], rows[5, 0], rows[6, 0] = (-(2**30), 2**30), 2**30 // length * 2, 2**30 // length * 2 + 1
    return finish(maker, outputs), [rows]


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize("make", [wide_tables, wide_norms])
def test_the_kernels_equal_the_reference(make, isa):
    graph, inputs = make()
    assert_matches_reference(hand_plan(graph), inputs, isa=isa)


@pytest.mark.parametrize("length", [3, 576])
def test_a_norm_keeps_quiet_rows_beside_loud_ones(length):
    graph, (rows,) = wide_norms(length)
    centred, plain = (y / 2**ops.NORM_BITS for y in reference.run(graph, [rows]))
    deviation, x = rows - rows.mean(1, keepdims=True), rows.astype(np.float64)
    np.testing.assert_allclose(centred, deviation / np.sqrt(x.var(1, keepdims=True) + 1 / length**2), 0, 2**-14)
    np.testing.assert_allclose(plain, x / np.sqrt((x * x).mean(1, keepdims=True) + 2**56 / length**2), 0, 2**-14)


def test_a_table_of_the_wrong_length_or_spacing_is_refused():
    for kind, spacing, entries in ((I30, "log", 100), (I30, "even", 257), (I16, "turn", 257), (I30, "turn", 300)):
        maker = GraphMaker()
        y = maker.tensor((4,), I16)
        maker.emit(ops.Lookup, [maker.input((4,), kind)], y, table=np.zeros(entries, np.int16), spacing=spacing)
        with pytest.raises(VerifyError, match=r"table fits|spacing suits"):
            maker.finish([y])


def test_other_ops_and_float_ports_take_scaled_wide_tensors():
    maker = GraphMaker(7)
    a, b = (maker.input((2, 6, 7, 21), I22, "float32") for _ in range(2))
    outputs = [maker.mul(a, b), maker.add(a, b), maker.select(maker.pairwise("lt", a, b), a, b)]
    outputs += [maker.emit(ops.Div, [a, b], maker.tensor(a.shape, I30), lshift=24, epilogue=unchanged(I30))]
    outputs += [maker.reduce(a, mode, (1, 2)) for mode in ("sum", "max", "argmin")]
    outputs += [maker.pool(a, mode, (2, 2)) for mode in ("sum", "max")]
    outputs += [maker.pairwise("max", a, b), maker.resample(a, 1, 4, 2), maker.convert(a, F32)]
    graph = maker.finish(outputs)
    assert_matches_reference(hand_plan(graph), [1500 * x for x in random_inputs(graph)])
