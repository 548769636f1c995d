"""Epilogues, elementwise ops, reductions and row-wise ops equal the reference, at the edges of their ranges too."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.device_sim.hand_plan import EVERY_PATH, assert_matches_reference, hand_plan
from tests.graph_maker import BF16, F16, I16, U8, GraphMaker
from tests.graphs import random_inputs
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS, UNBOUNDED, Affine, Requant
from torch_tpu.ir.tensors import BOOL, F32, INDEX, DType, TensorType

I64 = TensorType.plain(DType.I64)
I40 = TensorType(DType.I64, 1.0, -7, -(2**40), 2**40)
I24 = TensorType(DType.I32, 1.0, 9, -(2**23), 2**23)
SPECIAL = np.array(
    [0, -0.0, np.nan, np.inf, -np.inf, 1, -1, 0.5, 1.5, -2.5, 1e-40, 3e38, -3e38, 88.7, -103, 89], np.float32
)


def finish(maker, outputs):
    graph = maker.finish(outputs)
    ports = (
        tuple(p if p.is_float else dataclasses.replace(p, dtype="int64") for p in side)
        for side in (graph.inputs, graph.outputs)
    )
    return dataclasses.replace(graph, **dict(zip(("inputs", "outputs"), ports, strict=True)))


def requantise(maker, x, kind, multiplier, rshift, rounding, offset=0):
    arrays = np.broadcast_arrays(np.atleast_1d(multiplier), offset, rshift)
    clamp = UNBOUNDED if kind.dtype.is_float else (kind.qmin, kind.qmax)
    end = Requant(
        arrays[0][None].astype(np.int32), arrays[1].astype(np.int64), arrays[2].astype(np.int32), rounding, clamp
    )
    return maker.emit(ops.WeightedSum, [x], maker.tensor(x.shape, kind), epilogue=end)


@pytest.mark.parametrize("isa", [None, "portable"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_shift_rounds_ties_and_their_neighbours(rounding, isa):
    maker, shifts = GraphMaker(), np.repeat(np.arange(63), 3)
    x = maker.input((40, len(shifts)), I16)
    multiplier = 1 << np.clip(shifts - 2, 0, 30)
    offset = np.where(shifts > 32, (1 << shifts) // 2, 0) * np.where(shifts % 2, -1, 1) + np.resize(
        [-1, 0, 1], len(shifts)
    )
    outputs = [requantise(maker, x, kind, multiplier, shifts, rounding, offset) for kind in (U8, INDEX, I64)]
    graph = finish(maker, outputs)
    assert_matches_reference(hand_plan(graph), [np.broadcast_to(np.arange(-20, 20)[:, None], x.shape)], isa=isa)


@pytest.mark.parametrize(("rounding", "expected"), [("half_up", 11), ("double", 12)])
def test_two_roundings_differ_from_one(rounding, expected):
    maker = GraphMaker()
    graph = finish(maker, [requantise(maker, maker.input((1,), I16), I16, 1583594044, 40, rounding)])
    assert Device(hand_plan(graph)).run([np.array([7984])])[0] == expected


@pytest.mark.parametrize("source", [U8, I24, I40])
@pytest.mark.parametrize("target", [U8, I16, INDEX, I64, F32, BF16, F16])
def test_results_far_outside_the_output_saturate(source, target):
    maker = GraphMaker(5)
    x, bits = maker.input((9, 99), source), min(31, 60 - source.magnitude.bit_length())
    multiplier = maker.rng.integers(-(2**bits), 2**bits, 99)
    shifts = [maker.rng.integers(-64 * target.dtype.is_float, 63, 99), maker.rng.integers(32, 40, 99)]
    graph = finish(maker, [requantise(maker, x, target, multiplier, each, "half_up", 2**33) for each in shifts])
    assert_matches_reference(hand_plan(graph, 0), random_inputs(graph))


@pytest.mark.parametrize("isa", EVERY_PATH)
def test_integer_ops_on_every_path(isa):
    maker = GraphMaker(6)
    a, b, row = maker.input((3, 7, 101), U8), maker.input((3, 7, 101), I16), maker.input((3, 7, 1), U8)
    mask = maker.pairwise("lt", a, row)
    outputs = [maker.add(a, b), maker.mul(b, row), maker.div(a, row), maker.select(mask, a, row), maker.unary(a)]
    outputs += [maker.unary(b), maker.softmax(b, mask), maker.norm(b), maker.reduce(a, "argmin", (1, 2))]
    graph = finish(maker, [*outputs, maker.resample(a, 1, 11, 2)])
    assert_matches_reference(hand_plan(graph, 1), random_inputs(graph), isa=isa)


@pytest.mark.parametrize("kind", [BOOL, U8, I24, TensorType(DType.I32, 1.0, 2**30, *DType.I32.limits), I64])
def test_comparisons_and_extremes_of_any_integer(kind):
    maker = GraphMaker()
    values = np.array([kind.qmin, kind.qmax, kind.zero_point, kind.qmin + 1, kind.qmax - 1])
    a, b = maker.input((25, 2), kind), maker.input((25, 2), kind)
    outputs = [maker.pairwise(function, a, b) for function in ("max", "min", "eq", "le")]
    outputs += [maker.reduce(a, mode, (axis,)) for mode in ("min", "argmax") for axis in (0, 1)]
    pairs = np.array(list(itertools.product(values, values)))
    assert_matches_reference(hand_plan(finish(maker, outputs)), [pairs, pairs[:, ::-1]])


def test_nan_infinity_and_signed_zero_in_comparisons_and_reductions():
    maker, pairs = GraphMaker(), np.array(list(itertools.product(SPECIAL, SPECIAL)))
    a, b = maker.input(pairs.shape, F32), maker.input(pairs.shape, F32)
    outputs = [maker.pairwise(function, a, b) for function in ("max", "min", "eq", "ne", "lt", "le")]
    outputs += [
        maker.reduce(a, mode, axes) for mode in ("max", "min", "argmax", "argmin") for axes in ((0,), (1,), (0, 1))
    ]
    outputs.append(maker.resample(a, 1, 1, 2, weighted=False))
    assert_matches_reference(hand_plan(finish(maker, outputs)), [pairs, pairs[:, ::-1]])


@pytest.mark.parametrize("entries", [257, 4097, 65537])
@pytest.mark.parametrize("target", [U8, I16])
def test_lookup_of_every_16_bit_value(entries, target):
    maker = GraphMaker(7)
    x = maker.input((65536,), I16)
    y = maker.emit(ops.Lookup, [x], maker.tensor(x.shape, target), table=maker.constant((entries,), target).data)
    assert_matches_reference(hand_plan(finish(maker, [y])), [np.arange(-32768, 32768)], threads=2)


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize("target", [U8, I16])
def test_lookup_of_every_byte_in_every_lane(target, isa):
    maker = GraphMaker(7)
    x = maker.input((256, 83), U8)
    y = maker.emit(ops.Lookup, [x], maker.tensor(x.shape, target), table=maker.constant((256,), target).data)
    values = (np.arange(256)[:, None] + 37 * np.arange(83)) % 256
    for seed in (None, 0):
        assert_matches_reference(hand_plan(finish(maker, [y]), seed), [values], isa=isa)


@pytest.mark.parametrize("length", [1, 15, 197, 9000])
@pytest.mark.parametrize("kind", [U8, I16])
def test_integer_rows_that_are_flat_extreme_or_masked(kind, length):
    maker = GraphMaker(8)
    x, mask = maker.input((6, length), kind), maker.input((6, length), BOOL)
    graph = finish(maker, [maker.softmax(x), maker.softmax(x, mask), maker.norm(x), maker.norm(x, centre=False)])
    values, keep = random_inputs(graph)
    values[0], values[1], values[2], values[3, ::2], values[3, 1::2] = (
        kind.zero_point,
        kind.qmin,
        kind.qmin,
        kind.qmin,
        kind.qmax,
    )
    values[2, -1], keep[4] = kind.qmax, 0
    assert_matches_reference(hand_plan(graph, 2), [values, keep])


def test_float_rows_with_infinities_masks_and_a_large_mean():
    maker = GraphMaker(9, floats=True)
    x, mask = maker.input((7, 50), F32), maker.input((7, 50), BOOL)
    graph = finish(maker, [maker.softmax(x), maker.softmax(x, mask), maker.norm(x), maker.norm(x, centre=False)])
    values, keep = random_inputs(graph)
    values[0] += 1e5
    values[1, 3], values[2, 3], values[3, 3], values[4], keep[5] = np.nan, np.inf, -np.inf, -np.inf, 0
    assert_matches_reference(hand_plan(graph), [values, keep], tolerance=1e-6)


@pytest.mark.parametrize("function", [name for name, arity in ops.FORMULA_ARITY.items() if arity])
def test_formulas_are_within_a_few_ulps(function):
    rng, maker = np.random.default_rng(0), GraphMaker()
    values = np.concatenate(
        [SPECIAL, np.linspace(-110, 110, 5001), rng.normal(size=5000), 10 ** rng.uniform(-30, 3, 999)]
    )
    x, values = maker.input(values.shape, F32), values.astype(np.float32)
    steps = ops.Step("const", value=1.5), ops.Step(function, (0, 1, 0)[: ops.FORMULA_ARITY[function]])
    graph = finish(maker, [maker.emit(ops.Formula, [x], maker.tensor(x.shape, F32), steps=steps)])
    (found,), (wanted,) = Device(hand_plan(graph)).run([values]), reference.run(graph, [values])
    np.testing.assert_allclose(found, wanted, rtol=4 * 2.0**-23, atol=1e-38)


@pytest.mark.parametrize("kind", [F16, BF16])
def test_every_16_bit_float_and_the_values_between_them_convert_exactly(kind):
    every = np.arange(65536, dtype=np.uint16).view(kind.dtype.numpy).astype(np.float32)
    with np.errstate(all="ignore"):
        middles = np.append(every[:-1] / 2 + every[1:] / 2, np.float32(65520))
        values = np.concatenate([every, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf), SPECIAL])
    maker = GraphMaker()
    narrow = maker.emit(ops.Convert, [maker.input(values.shape, F32)], maker.tensor(values.shape, kind))
    with np.errstate(all="ignore"):
        assert_matches_reference(hand_plan(finish(maker, [narrow])), [values])


@pytest.mark.parametrize("kind", [BOOL, U8, I16, INDEX, I24])
@pytest.mark.parametrize("scale", [0.5, tuple(np.linspace(0.1, 3, 21))])
def test_quantising_rounds_half_to_even_and_saturates(kind, scale):
    maker, values = GraphMaker(), np.resize(np.append(SPECIAL, np.arange(-200, 200, dtype=np.float32) / 4), (20, 21))
    x = maker.input(values.shape, F32)
    stored = maker.emit(ops.Convert, [x], maker.tensor(x.shape, dataclasses.replace(kind, scale=scale)))
    graph = finish(maker, [stored, maker.emit(ops.Convert, [stored], maker.tensor(x.shape, F32))])
    assert_matches_reference(hand_plan(graph, 3), [values])


def test_nan_passes_through_a_clamp():
    maker = GraphMaker()
    x = maker.input(SPECIAL.shape, F32)
    end = Affine(np.ones((1, 1), np.float32), np.zeros(1, np.float32), (0.0, 6.0))
    graph = finish(maker, [maker.emit(ops.WeightedSum, [x], maker.tensor(x.shape, F32), epilogue=end)])
    assert_matches_reference(hand_plan(graph), [SPECIAL])


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize("largest", [2**31 - 2**15 - 1, 2**31 - 1])
def test_sums_of_every_two_bytes(largest, isa):
    maker, channels = GraphMaker(10), 67
    a, b = (maker.input((65536, channels), dataclasses.replace(U8, zero_point=zero)) for zero in (0, 255))
    multiplier = maker.rng.integers(-(2**31), largest, (2, channels)).astype(np.int32)
    multiplier[:, :3] = [[largest, -(2**31), 2**15], [-(2**31), largest, 2**15 - 1]]
    rshift, offset = (
        np.resize([31, 32, 16, 30, 40], channels).astype(np.int32),
        maker.rng.integers(-(2**33), 2**33, channels),
    )
    offset[2] = 0
    sums = [([a, b], multiplier, U8), ([a], multiplier[:1], I16)]
    ends = [Requant(rows, offset, rshift, "half_up", (kind.qmin + 3, kind.qmax - 2)) for _, rows, kind in sums]
    outputs = [
        maker.emit(ops.WeightedSum, xs, maker.tensor(a.shape, kind), epilogue=end)
        for (xs, _, kind), end in zip(sums, ends, strict=True)
    ]
    arrays = [np.broadcast_to(x[:, None], a.shape) for x in np.divmod(np.arange(65536), 256)]
    assert_matches_reference(hand_plan(finish(maker, outputs)), arrays, isa=isa, checked=False)
