"""A program's figures are what its commands cost, and the search's estimate is close to them."""

import collections
import math
from dataclasses import replace

import pytest

from tests import graphs
from tests.graph_maker import GraphMaker
from tests.lowering.planning.checks import EDGE, TINY
from torch_tpu.device_sim import hazards
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.ir import cost
from torch_tpu.ir.commands import Compute, GatherRows, Repeat
from torch_tpu.ir.errors import VerifyError
from torch_tpu.lowering.planning import plan
from torch_tpu.lowering.planning.bufferise import build_job
from torch_tpu.lowering.planning.grouping import Search
from torch_tpu.lowering.planning.regions import Room


def test_one_layer_costs_what_the_manual_says():
    maker = GraphMaker()
    stats = plan(maker.finish([maker.conv(maker.input((8, 64)), 48)]), EDGE).stats
    weights, x, y = 48 * 64 + 3 * 208, 8 * 64, 8 * 48  # 13 bytes of requantisation a channel, in panels of 16
    assert (stats.macs, stats.weight_bytes, stats.ddr_bytes) == (8 * 64 * 48, weights, weights + x + y)
    assert stats.cycles == 4 * 64 + (weights + x + y) // 16 + 8 * 64 * 64 // 1024  # 48 channels fill 64 lanes
    assert stats.roofline_cycles == (weights + x + y) // 16


def unrolled(commands):
    """Stretches of command indices, between which every engine drains."""
    stretches, index = [[]], 0
    while index < len(commands):
        if isinstance(loop := commands[index], Repeat):
            stretches += [list(range(index + 1, index + 1 + loop.length))] * loop.rounds + [[]]
            index += loop.length
        else:
            stretches[-1].append(index)
        index += 1
    return stretches


def run_engines(executable):
    """Cycles and traffic, from engines that each start their next command when they are idle and its waits are over."""
    commands, target, now, traffic = executable.commands, executable.target, 0, 0
    for stretch in unrolled(commands):
        queues, running, unfinished = collections.defaultdict(collections.deque), {}, set(stretch)
        for index in stretch:
            queues[cost.engine(commands[index], target)].append(index)
        while unfinished:
            for engine, queue in queues.items():
                if queue and engine not in running and unfinished.isdisjoint(commands[queue[0]].waits):
                    running[engine] = now + cost.command_cycles(commands[queue[0]], executable.ops, target)
            engine = min(running, key=running.get)
            now, index = running.pop(engine), queues[engine].popleft()
            unfinished.remove(index)
            if not isinstance(command := commands[index], Compute):
                moved = math.prod(command.target.shape) * command.target.itemsize
                traffic += moved * [command[0].memory, command.target.memory].count(0)
                traffic += 4 * math.prod(command.indices.shape) if isinstance(command, GatherRows) else 0
    return now, traffic


@pytest.mark.parametrize("seed", range(16))
def test_figures_equal_a_simulation_of_the_engines(seed):
    graph = graphs.random_graph(seed, kinds=("scan", "gather", "conv") if seed % 2 else None)
    executable = plan(graph, graphs.random_target(seed))
    stats, counted = executable.stats, timeline(executable)
    assert (stats.cycles, stats.ddr_bytes) == (counted.cycles, counted.ddr_bytes) == run_engines(executable)
    assert stats.cycles >= stats.roofline_cycles and stats.arena_bytes >= stats.arena_lower_bound


@pytest.mark.parametrize("figure", ["cycles", "ddr_bytes"])
def test_the_device_refuses_figures_that_it_does_not_count(figure):
    executable = plan(graphs.random_graph(0), EDGE)
    stats = replace(executable.stats, **{figure: getattr(executable.stats, figure) - 1})
    with pytest.raises(VerifyError, match="the device counts"):
        hazards.check(replace(executable, stats=stats))


@pytest.mark.parametrize("target", [EDGE, TINY], ids=["edge", "tiny"])
@pytest.mark.parametrize(
    "make",
    [lambda: graphs.resnet(18), lambda: graphs.unet(224, 224), lambda: graphs.transformer(1, 256, 384, 6)],
    ids=["resnet", "unet", "transformer"],
)
def test_the_estimate_holds(make, target):
    graph = make()
    estimate = Search(build_job(graph, Room.of(target), False), target, "cycles").run().estimate
    counted = timeline(plan(graph, target))
    assert estimate.cycles == pytest.approx(counted.cycles, rel=0.05)
    assert estimate.ddr_bytes == pytest.approx(counted.ddr_bytes, rel=0.01)


def test_resnet_50_stays_near_the_roofline():
    stats = plan(graphs.resnet(50), EDGE).stats
    assert stats.cycles <= 1.2 * stats.roofline_cycles and stats.ddr_bytes <= 1.2 * stats.weight_bytes
    assert stats.arena_bytes <= 1.05 * stats.arena_lower_bound
