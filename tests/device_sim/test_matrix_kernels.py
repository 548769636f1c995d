"""Convolutions, pools and matrix products equal the reference, on every CPU path and for every storage."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.device_sim.hand_plan import EVERY_PATH, assert_matches_reference, half_up, hand_plan
from tests.graph_maker import BF16, F16, I16, U8, GraphMaker
from tests.graphs import random_inputs
from torch_tpu.device_sim.codegen.isa import PATHS
from torch_tpu.device_sim.kernels.windowed import winograd
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.tensors import F32, DType, TensorType

U8_FROM_ZERO = dataclasses.replace(U8, zero_point=0)
I16_OFF_CENTRE = dataclasses.replace(I16, zero_point=-20000)
I12_OFF_CENTRE = TensorType(DType.I16, 0.01, 700, 0, 4095)
I64 = TensorType.plain(DType.I64)

GEOMETRIES = [
    ((3, 37), 70, {}),
    ((2, 3, 2, 3, 2, 5), 3, {}),
    ((1, 20, 23, 3), 64, {"kernel": (7, 7), "stride": 2}),
    ((2, 13, 11, 32), 116, {"kernel": (3, 3)}),
    ((1, 25, 25, 16), 16, {"kernel": (3, 3)}),
    ((1, 9, 9, 20), 48, {"kernel": (1, 1), "stride": 2}),
    ((1, 5, 5, 16), 16, {"kernel": (1, 1), "padding": (2, 1)}),
    ((2, 6, 7, 18), 17, {"kernel": (3, 2), "dilation": (5, 2), "padding": (6, 1)}),
    ((2, 40, 48), 72, {"kernel": (5,), "stride": 3, "groups": 3}),
    ((1, 6, 6, 32), 64, {"kernel": (3, 3), "groups": 2}),
    ((1, 6, 6, 5), 10, {"kernel": (3, 3), "groups": 5}),
    ((2, 2, 4, 5, 6, 4), 8, {"kernel": (3, 2, 3), "stride": (1, 2, 1)}),
    ((2, 11, 12, 40), 40, {"kernel": (3, 3), "groups": 40}),
    ((1, 30, 21), 21, {"kernel": (4,), "stride": 2, "dilation": 2, "groups": 21}),
]


def convolutions(kind, weight):
    maker = GraphMaker(1)
    layers = [
        maker.conv(maker.input(shape, kind), channels, weight=weight, **more) for shape, channels, more in GEOMETRIES
    ]
    return half_up(maker.finish(layers))


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize(
    ("kind", "weight"), [(U8, DType.I8), (U8_FROM_ZERO, DType.I8), (U8, DType.I4), (I16, DType.I8), (F32, DType.F32)]
)
def test_convolutions_on_every_path(kind, weight, isa):
    graph = convolutions(kind, weight)
    for seed in (None, 0):
        tolerance = 2e-6 if kind is F32 else None
        assert_matches_reference(hand_plan(graph, seed), random_inputs(graph), isa=isa, threads=3, tolerance=tolerance)


@pytest.mark.parametrize(
    ("kind", "weight", "tolerance"),
    [
        (U8, DType.I16, None),
        (I16, DType.I4, None),
        (I16, DType.I16, None),
        (I16_OFF_CENTRE, DType.I8, None),
        (I16_OFF_CENTRE, DType.I16, None),
        (I12_OFF_CENTRE, DType.I8, None),
        (BF16, DType.BF16, 2**-7),
        (F16, DType.F32, 2**-10),
        (F32, DType.F16, 2e-6),
    ],
)
def test_convolutions_in_other_storages(kind, weight, tolerance):
    graph = convolutions(kind, weight)
    assert_matches_reference(hand_plan(graph, 1), random_inputs(graph), threads=2, tolerance=tolerance)


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize(("weight", "kind"), [(DType.I8, U8), (DType.I4, I16), (DType.I8, F32)])
def test_depthwise_for_any_count_of_taps_and_panels(weight, kind, isa):
    maker, layers = GraphMaker(11), []
    for channels, kernel in [(64, (3, 3)), (183, (3, 3)), (96, (5, 5)), (32, (1, 1))] + (kind is U8) * [
        (117, (2, 2)),
        (48, (2, 3)),
        (80, (1, 3)),
    ]:
        x = maker.input((1, 7, 19, channels), U8)
        layers.append(maker.conv(x, channels, kernel, groups=channels, weight=weight, kind=kind))
    graph = half_up(maker.finish(layers))
    for seed in (None, 0):
        assert_matches_reference(hand_plan(graph, seed), random_inputs(graph), isa=isa, threads=2)


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize("kind", [I16, I12_OFF_CENTRE])
def test_depthwise_of_sixteen_bits_for_any_count_of_taps_and_panels(kind, isa):
    maker = GraphMaker(13)
    sizes = [(64, (3, 3)), (183, (3, 3)), (96, (5, 5)), (117, (2, 2)), (48, (2, 3)), (80, (1, 3))]
    layers = [maker.conv(maker.input((1, 7, 19, n), kind), n, kernel, groups=n, kind=U8) for n, kernel in sizes]
    graph = half_up(maker.finish(layers))
    assert_matches_reference(hand_plan(graph, 0), random_inputs(graph), isa=isa, threads=2)


@pytest.mark.parametrize("isa", [path for path in EVERY_PATH if path.startswith("avx512")])
@pytest.mark.parametrize(("kind", "relu"), [(U8, False), (U8, True), (U8_FROM_ZERO, True), (I16, False)])
def test_tiles_that_are_finished_in_registers_for_any_count_of_pixels_and_panels(kind, relu, isa):
    maker = GraphMaker(14)
    layers = [
        maker.conv(maker.input((1, pixels, 24), U8), channels, (taps,), kind=kind, relu=relu)
        for pixels, channels, taps in itertools.product((47, 48, 49, 95, 97, 301), (16, 112), (1, 3))
    ]
    graph = half_up(maker.finish(layers))
    for threads in (1, 7):
        assert_matches_reference(hand_plan(graph), random_inputs(graph), isa=isa, threads=threads)


@pytest.mark.parametrize("kind", [U8, I16, F32])
def test_few_channels_at_every_border(kind):
    maker, layers = GraphMaker(12), []
    for channels, width, taps, stride, gap, pad in itertools.product((1, 13), (1, 12), (2, 5), (1, 3), (1, 2), (0, 9)):
        if width + 2 * pad > (taps - 1) * gap:
            geometry = {"stride": (1, stride), "dilation": (1, gap), "padding": (1, pad)}
            layers.append(maker.conv(maker.input((2, 3, width, channels), kind), 5, (2, taps), **geometry))
    graph = half_up(maker.finish(layers))
    for seed in (None, 0):
        tolerance = 2e-6 if kind is F32 else None
        assert_matches_reference(hand_plan(graph, seed), random_inputs(graph), tolerance=tolerance)


def exact_sums(maker, op_type, inputs, shape, **fields):
    end = Requant(np.ones((1, 1), np.int32), np.zeros(1, np.int64), np.zeros(1, np.int32), "half_up", DType.I64.limits)
    y = maker.emit(op_type, inputs, maker.tensor(shape, I64), epilogue=end, **fields)
    graph = maker.finish([y])
    return dataclasses.replace(graph, outputs=(dataclasses.replace(graph.outputs[0], dtype="int64"),))


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize(
    ("kind", "weight", "depth"),
    [
        *((U8_FROM_ZERO, DType.I8, depth) for depth in (65793, 65794)),
        (dataclasses.replace(U8, zero_point=128), DType.I8, 131071),
        *((I16, DType.I8, depth) for depth in (511, 512, 1999)),
        (I16, DType.I16, 9),
    ],
)
def test_the_largest_sums_neither_saturate_nor_wrap(kind, weight, depth, isa):
    maker, (low, high) = GraphMaker(), weight.limits
    weights = np.repeat(np.array([[low], [high]], weight.numpy), depth, 1)
    constant = maker.tensor(weights.shape, TensorType.plain(weight), weights)
    graph = exact_sums(maker, ops.Conv, [maker.input((2, depth), kind)], (2, 2), weight=constant)
    x = np.repeat(np.array([[kind.qmin], [kind.qmax]], np.int32), depth, 1)
    assert_matches_reference(hand_plan(graph), [x], isa=isa)


@pytest.mark.parametrize("depth", [1, 2, 3, 64, 255, 256, 257, 700])
@pytest.mark.parametrize(("left", "right"), [(I16, I16), (I16, U8_FROM_ZERO), (U8_FROM_ZERO, I16)])
def test_the_largest_matrix_products_are_exact(left, right, depth):
    maker = GraphMaker()
    inputs = [maker.input((3, depth), kind) for kind in (left, right)]
    graph = exact_sums(maker, ops.MatMul, inputs, (3, 3), transposed=True)
    arrays = [np.repeat(np.array([[kind.qmin], [kind.qmax], [255]], np.int32), depth, 1) for kind in (left, right)]
    assert_matches_reference(hand_plan(graph), arrays)


def products(left, right):
    maker, layers = GraphMaker(2), []
    for batch, other, rows, depth, columns in [
        ((), (), 1, 1, 1),
        ((2, 3), (1, 3), 13, 35, 70),
        ((2,), (2,), 50, 300, 9),
    ]:
        a = maker.input((*batch, rows, depth), left)
        layers.append(maker.matmul(a, maker.input((*other, depth, columns), right)))
        layers.append(maker.matmul(a, maker.input((*other, columns, depth), right), transposed=True))
    return half_up(maker.finish(layers))


@pytest.mark.parametrize("isa", EVERY_PATH)
@pytest.mark.parametrize(("left", "right"), [(U8, U8), (I16, U8), (I16, I16)])
def test_matrix_products_on_every_path(left, right, isa):
    graph = products(left, right)
    assert_matches_reference(hand_plan(graph, 2), random_inputs(graph), isa=isa, threads=2)


@pytest.mark.parametrize(
    ("left", "right", "tolerance"),
    [
        (U8, I16, None),
        (I16_OFF_CENTRE, I12_OFF_CENTRE, None),
        (U8, I16_OFF_CENTRE, None),
        (F32, BF16, 2e-6),
        (F16, F32, 2**-10),
    ],
)
def test_matrix_products_in_other_storages(left, right, tolerance):
    graph = products(left, right)
    assert_matches_reference(hand_plan(graph, 3), random_inputs(graph), tolerance=tolerance)


@pytest.mark.parametrize("kind", [U8, I16_OFF_CENTRE, TensorType(DType.I32, 1.0, 5, -(2**30), 2**30), F32, F16])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_pools(kind, mode):
    maker = GraphMaker(3)
    x = maker.input((2, 9, 10, 19), kind)
    layers = [maker.pool(x, mode, (3, 3), 2, padding=1), maker.pool(x, mode, (2,), dilation=3, padding=5)]
    graph = half_up(maker.finish([*layers, maker.pool(x, mode, (2, 9, 10))]))
    tolerance = {F32: 1e-6, F16: 2**-10}.get(kind) if mode == "sum" else None
    assert_matches_reference(hand_plan(graph, 4), random_inputs(graph), tolerance=tolerance)


def test_nan_and_infinity_reach_only_the_outputs_that_see_them():
    maker = GraphMaker(4, floats=True)
    x = maker.input((1, 9, 9, 5), F32)
    layers = [maker.conv(x, 7, (3, 3), relu=True), maker.conv(x, 5, (3, 3), groups=5), maker.pool(x, "max", (2, 2))]
    graph = maker.finish([*layers, maker.matmul(x, maker.constant((1, 1, 5, 3), F32))])
    (array,) = random_inputs(graph)
    array[0, 1, 1, 0], array[0, 7, 7, 4], array[0, 1, 7, 2] = np.nan, np.inf, -np.inf
    assert_matches_reference(hand_plan(graph, 5), [array], tolerance=2e-6)


def conv_with_weights(maker, x, weights, groups=1):
    """The exact sums of a convolution that keeps its image's size."""
    kernel = weights.shape[1:-1]
    constant = maker.tensor(weights.shape, TensorType.plain(DType.I8), weights.astype(np.int8))
    geometry = {"stride": (1, 1), "dilation": (1, 1), "padding": tuple(n // 2 for n in kernel), "groups": groups}
    return exact_sums(maker, ops.Conv, [x], (*x.shape[:-1], len(weights)), weight=constant, kernel=kernel, **geometry)


@pytest.mark.parametrize(("channels", "patched"), [(112, True), (116, False)])
def test_winograd_is_exact_up_to_its_limit_and_unused_past_it(channels, patched):
    """The signs are those that make the transformed inputs and weights largest."""
    maker, signs = GraphMaker(), np.array([1, -1, 1])
    taps = [np.full((3, 3), -128), np.full((3, 3), 127), np.where(np.outer(signs, signs) > 0, -128, 127)]
    weights = np.repeat(np.array(taps)[..., None], channels, -1)
    graph = conv_with_weights(maker, maker.input((3, 12, 12, channels), U8_FROM_ZERO), weights)
    assert winograd.suits(graph.ops[0], PATHS["avx2"]) == patched
    stripes = np.resize([1, 1, -1, -1], 12)
    images = np.array([np.ones((12, 12)), np.outer(stripes, stripes) > 0, np.outer(stripes, stripes) < 0]) * 255
    assert_matches_reference(hand_plan(graph), [np.repeat(images[..., None], channels, -1).astype(np.int32)])


@pytest.mark.parametrize("isa", [None, "portable"])
def test_winograd_at_ragged_edges_and_with_any_channels(isa):
    maker, layers = GraphMaker(13), []
    for shape, channels, more in [
        ((1, 7, 7, 148), 20, {}),
        ((3, 9, 14, 20), 35, {"padding": (0, 3)}),
        ((1, 41, 37, 16), 16, {}),
        ((2, 2, 11, 10, 40), 12, {"groups": 2, "kind": I16}),
    ]:
        layers.append(maker.conv(maker.input(shape, U8), channels, (3, 3), **more))
    graph = half_up(maker.finish(layers))
    assert all(winograd.suits(op, PATHS["avx2"]) for op in graph.ops)
    for seed in (None, 0):
        assert_matches_reference(hand_plan(graph, seed), random_inputs(graph), isa=isa, threads=3)


@pytest.mark.parametrize("zero_point", [0, 255])
@pytest.mark.parametrize("kernel", [(1, 31), (3, 11)])
def test_depthwise_sums_of_every_weight_and_extreme_inputs(kernel, zero_point):
    maker, weights = GraphMaker(), np.broadcast_to(np.arange(-128, 128).reshape(-1, 1, 1, 1), (256, *kernel, 1))
    x = maker.input((2, 3, 31, 256), dataclasses.replace(U8, zero_point=zero_point))
    images = np.broadcast_to(np.array([0, 255], np.int32).reshape(2, 1, 1, 1), x.shape)
    assert_matches_reference(hand_plan(conv_with_weights(maker, x, weights, groups=256)), [images])
