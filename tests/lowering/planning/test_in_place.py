"""Plans for one RAM: right on the device, with no copies, and inside the budget."""

import re

import numpy as np
import pytest

from tests import graphs, stateful
from tests.graph_maker import GraphMaker
from tests.lowering.planning.test_states import wired
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import STACK_BYTES, Target
from torch_tpu.lowering.planning import plan

M4 = Target.preset("cortex-m4")


def assert_right(executable):
    inputs = graphs.random_inputs(executable.graph)
    results = Device(executable).run(inputs, checked=True)
    for got, want in zip(results, reference.run(executable.graph, inputs), strict=True):
        np.testing.assert_array_equal(got, want)


def mobilenet_start():
    """The layers of MobileNetV1 0.25 that need the most memory."""
    maker = GraphMaker()
    x = maker.conv(maker.input((1, 96, 96, 3)), 8, (3, 3), stride=2)
    for channels, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        x = maker.conv(maker.conv(x, x.shape[-1], (3, 3), stride=stride, groups=x.shape[-1]), channels, (1, 1))
    return maker.finish([x])


@pytest.mark.parametrize("seed", range(4))
def test_the_smallest_plan_of_any_graph_is_right(seed):
    graph = graphs.random_graph(seed)
    quick, small = (plan(graph, M4, objective=objective) for objective in ("cycles", "memory"))
    assert small.stats.arena_bytes <= quick.stats.arena_bytes
    assert_right(quick)
    assert_right(small)


@pytest.mark.parametrize("seed", range(4))
def test_states_keep_their_places(seed):
    graph = wired(seed)
    stateful.assert_follows_reference(plan(graph, M4, objective="memory"), stateful.random_feeds(graph))


def test_with_room_each_layer_is_one_command_and_nothing_is_copied():
    executable = plan(mobilenet_start(), M4)
    assert [type(command) for command in executable.commands] == [Compute] * 9
    assert executable.stats.arena_bytes == 48 * 48 * (8 + 16)


def test_a_budget_below_the_largest_tensor_is_met_in_bands():
    executable = plan(mobilenet_start(), M4.with_local_memory("32 KiB"))
    assert executable.stats.arena_bytes + STACK_BYTES <= 32 * 1024 < 48 * 48 * 16
    assert_right(executable)


@pytest.mark.parametrize("graph", [mobilenet_start, lambda: graphs.unet(16, 16, width=4, levels=2)])
def test_a_refusal_names_a_size_that_is_enough(graph):
    with pytest.raises(TpuError, match=r"of ram memory.*has 1,600\. The most is needed at .*model\.py:1") as error:
        plan(graph(), M4.with_local_memory(1600))
    needed = int(re.search(r"needs ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert plan(graph(), M4.with_local_memory(needed)).stats.arena_bytes + STACK_BYTES <= needed
    assert needed < plan(graph(), M4).stats.arena_bytes + STACK_BYTES
