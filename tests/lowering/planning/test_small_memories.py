"""On a target with a middle memory, a program takes only the RAM that it uses."""

import pytest

from tests import graphs
from tests.graph_maker import GraphMaker
from tests.lowering.planning.checks import MCU, checked_plan


def ram(executable):
    return sum(executable.memory_bytes) - executable.constant_bytes


def padded_twice():
    maker = GraphMaker()
    x = maker.concat([maker.input((1, 8, 8, 1)), maker.constant((1, 1, 8, 1))], 1)
    return maker.finish([maker.conv(maker.concat([x, maker.constant((1, 9, 1, 1))], 2), 4, (4, 4), padding=(1, 1))])


@pytest.mark.parametrize("graph", [padded_twice(), *map(graphs.random_graph, range(6))])
def test_the_middle_memory_has_no_hole(graph):
    executable, top = checked_plan(graph, MCU), 0
    for offset, nbytes in sorted((p.offset, p.nbytes) for p in executable.placements if p.memory == 1):
        assert offset < top + 64
        top = max(top, offset + nbytes)
    assert executable.memory_bytes[1] == top


def test_the_objective_memory_lowers_the_sum_of_all_memories():
    graph = graphs.resnet(18, 16, width=16, classes=10)
    quick, small = (checked_plan(graph, MCU, objective=objective) for objective in ("cycles", "memory"))
    assert ram(small) < ram(quick) / 4 and small.stats.arena_bytes <= quick.stats.arena_bytes and small.target == MCU
