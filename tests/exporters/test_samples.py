"""Noise for a self-test never makes a healthy program fail."""

import pytest

from tests.graph_maker import GraphMaker
from torch_tpu.device_sim import reference
from torch_tpu.exporters.samples import noise
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import INDEX
from torch_tpu.lowering.builder import exact_sum, integer_type


@pytest.mark.parametrize(("factor", "offset", "values"), [(1, 0, {*range(8)}), (5, -3, {1}), (9, 0, {0})])
def test_ids_are_as_varied_as_the_positions_computed_from_them_allow(factor, offset, values):
    maker = GraphMaker()
    ids, end = maker.input((200,), integer_type(-99, 99)), exact_sum([factor], offset, INDEX)
    positions = maker.emit(ops.WeightedSum, (ids,), maker.tensor(ids.shape, INDEX), epilogue=end)
    graph = maker.finish([maker.gather(maker.constant((8, 3)), positions)])
    reference.run(graph, arrays := noise(graph))
    assert set(arrays[0]) == values
