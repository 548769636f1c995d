"""Packed parameters are where the layout's description says, read here one element at a time."""

import struct

import numpy as np
import pytest

from tests.graph_maker import BF16, U8, GraphMaker
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.packing import pack_parameters, panel_layout, parameter_layout
from torch_tpu.ir.tensors import DType


def convolution(inputs, outputs, groups, weight):
    maker = GraphMaker()
    x = maker.input((1, 5, 5, inputs), BF16 if weight.is_float else U8)
    maker.conv(x, outputs, (3, 3), groups=groups, weight=weight)
    return maker.ops[0]


@pytest.mark.parametrize("weight", [DType.I4, DType.I8, DType.I16, DType.BF16])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 20, 1), (4, 5, 1), (4, 34, 2), (2, 64, 2), (19, 19, 19)])
def test_each_weight_and_factor_of_a_convolution(inputs, outputs, groups, weight):
    op = convolution(inputs, outputs, groups, weight)
    packed, panel, end = pack_parameters(op).tobytes(), panel_layout(op), op.epilogue
    assert len(packed) == parameter_layout(op).nbytes and parameter_layout(op).block_bytes % 16 == 0
    for channel, row in enumerate(op.weight.data.reshape(outputs, -1)):
        number, lane = divmod(channel % panel.width, panel.lanes)
        start, lanes = (channel // panel.width * panel.panels + number) * panel.nbytes, panel.lanes
        low, high = parameter_layout(op).span(((0, 1),) * 3 + ((channel, channel + 1),))
        assert low <= start <= high - panel.nbytes
        if isinstance(end, Requant):
            fields = [("q", 8 * lane, end.offset), ("i", 8 * lanes + 4 * lane, end.multiplier[0])]
            fields.append(("b", 12 * lanes + lane, end.rshift))
        else:
            fields = [("f", 4 * lane, end.shift), ("f", 4 * lanes + 4 * lane, end.scale[0])]
        for code, offset, values in fields:
            assert struct.unpack_from(f"<{code}", packed, start + offset) == (values[channel],)
        section = packed[start + panel.epilogue_bytes : start + panel.nbytes]
        for k, value in enumerate(row):
            element = (k // panel.run * lanes + lane) * panel.run + k % panel.run
            if weight is DType.I4:
                assert section[element // 2] >> 4 * (element % 2) & 15 == value & 15
            else:
                assert np.frombuffer(section, weight.numpy)[element] == value


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(64, 64, 1), (128, 128, 32), (96, 96, 4), (32, 32, 32)])
def test_weights_take_their_own_size_and_four_bits_take_half(inputs, outputs, groups):
    for weight, bits in ((DType.I8, 8), (DType.I4, 4)):
        op = convolution(inputs, outputs, groups, weight)
        layout = parameter_layout(op)
        sections = 2 * layout.nbytes // panel_layout(op).nbytes
        assert 0 <= layout.nbytes - (op.weight.size * bits // 8 + 13 * outputs) < 16 * sections


def test_resample_has_a_section_for_each_position():
    maker = GraphMaker()
    maker.resample(maker.input((9, 4)), 0, 5, taps=3)
    (op,) = maker.ops
    sections = pack_parameters(op).view(np.int32).reshape(5, -1)
    np.testing.assert_array_equal(sections, np.hstack([op.indices, op.weights, np.zeros((5, 2))]))
