"""Pads fold into the windows that read them, and only where that changes no result."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import graphs
from tests.graph_maker import U8, GraphMaker
from tests.harness import Model, check, kinds, without_dynamo
from torch_tpu.device_sim import reference
from torch_tpu.lowering.fold_pads import fold_pads


def conv():
    return nn.Conv2d(2, 2, 1)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: nn.Conv2d(1, 4, 4, padding="same"), (1, 1, 8, 8)),
        (lambda: nn.Sequential(conv(), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 4, 3, 2)), (1, 2, 8, 8)),
        (lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(3, 3, 3, dilation=2, groups=3)), (2, 3, 9)),
        (lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.AvgPool2d(3, 2)), (1, 2, 8, 8)),
        (lambda: Model(lambda _, x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-math.inf), 3, 2)), (1, 2, 8, 8)),
        (
            lambda: nn.Sequential(conv(), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, 2), conv()),
            (1, 2, 8, 8),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_causal_and_tensorflow_padding_leave_no_copy(model, shape):
    assert "concat" not in kinds(check(model().eval(), torch.randn(shape), compiler=without_dynamo))


def padded(maker, x, axis, value):
    block = maker.constant((*x.shape[:axis], 2, *x.shape[axis + 1 :]), x.type)
    block.data[:] = value
    return maker.concat([block, x, block], axis)


def test_only_what_a_window_takes_for_padding_is_folded():
    maker = GraphMaker()
    x, zero = maker.input((2, 6, 3)), U8.zero_point
    shared = padded(maker, x, 1, zero)
    folding = [maker.conv(shared, 4, (3,), stride=2), maker.pool(padded(maker, x, 1, U8.qmin), "max", (3,))]
    staying = [
        maker.pool(shared, "max", (3,)),
        maker.conv(padded(maker, x, 1, zero + 1), 4, (3,)),
        maker.conv(padded(maker, x, 0, zero), 4, (3,)),
        maker.conv(padded(maker, x, 2, zero), 4, (3,)),
        maker.conv(maker.concat([x, x], 1), 4, (3,)),
    ]
    graph = maker.finish(folding + staying)
    folded, inputs = fold_pads(graph), graphs.random_inputs(graph)
    assert [op.output for op in folded.ops if op.kind != "concat" and op.inputs[0] is x] == folding
    assert len(folded.ops) == len(graph.ops) - 1
    for got, want in zip(reference.run(folded, inputs), reference.run(graph, inputs), strict=True):
        np.testing.assert_array_equal(got, want)
