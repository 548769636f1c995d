"""For any graph, target and options, the plan computes what the reference does, and always the same way."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests import graphs
from tests.graph_maker import U8, GraphMaker
from tests.lowering.planning.checks import EDGE, MCU, TINY, assert_correct, checked_plan
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import OBJECTIVES
from torch_tpu.ir.graph import Graph
from torch_tpu.lowering.planning import grouping, plan
from torch_tpu.lowering.planning.pipeline import plan_by_layer
from torch_tpu.lowering.planning.rewrites import sinking


@pytest.mark.parametrize("seed", range(48))
def test_random_integer_graphs_on_random_small_targets(seed):
    checked_plan(graphs.random_graph(seed), graphs.random_target(seed), objective=OBJECTIVES[max(seed % 6 - 3, 0)])


@pytest.mark.parametrize("seed", range(100, 124))
def test_long_chains_of_windows_and_views(seed):
    kinds = ("conv", "residual", "pool", "resample", "unary", "concat", "strided", "reshape")[: 5 + seed % 2 * 3]
    checked_plan(graphs.random_graph(seed, length=10, kinds=kinds), graphs.random_target(seed))


@pytest.mark.parametrize("seed", range(500, 524))
def test_shuffles_and_scans_among_views(seed):
    kinds = ("conv", "unary", "shuffle", "shuffle", "scan", "concat", "strided")
    checked_plan(graphs.random_graph(seed, kinds=kinds), graphs.random_target(seed), objective=OBJECTIVES[seed % 3])


def test_moving_all_that_can_move_into_scans_keeps_every_bit(monkeypatch):
    monkeypatch.setattr(sinking, "CROWDING", 0)
    moved = 0
    for seed in range(600, 624):
        graph = graphs.random_graph(seed, kinds=("unary", "convert", "weighted_sum", "reshape", "strided", "scan"))
        moved += set(checked_plan(graph, TINY).ops) != set(graph.walk())
    assert moved >= 5


@pytest.mark.parametrize("seed", range(200, 208))
def test_random_float_graphs(seed):
    assert_correct(plan(graphs.random_graph(seed, floats=True), graphs.random_target(seed)), tolerance=3e-2)


NETWORKS = {
    "resnet": lambda: graphs.resnet(18, size=32, batch=2, width=8, classes=10),
    "unet": lambda: graphs.unet(24, 40, width=8, levels=2),
    "transformer": lambda: graphs.transformer(1, tokens=40, width=32, heads=2, vocabulary=50),
}


@pytest.mark.parametrize("local", [4096, 7001, 12288, 24000, 65536])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_size_of_local_memory_gives_the_same_bits(name, local):
    assert checked_plan(NETWORKS[name](), TINY, local).stats.local_peak_bytes <= local


@pytest.mark.parametrize("name", NETWORKS)
def test_layer_by_layer_is_correct_and_costs_more(name):
    graph, target = NETWORKS[name](), TINY.with_local_memory("24 KiB")
    baseline, ours = plan_by_layer(graph, target), plan(graph, target)
    assert_correct(baseline)
    assert {len(group.ops) for group in baseline.groups} == {1}
    assert ours.stats.cycles < baseline.stats.cycles and ours.stats.ddr_bytes < baseline.stats.ddr_bytes


@pytest.mark.parametrize("seed", range(300, 304))
def test_keep_all_leaves_every_tensor_in_ddr(seed):
    graph = graphs.random_graph(seed)
    executable, arrays = checked_plan(graph, graphs.random_target(seed), keep_all=True), graphs.random_inputs(graph)
    ddr, places = Device(executable).trace(arrays).ddr, {p.name: p for p in executable.placements if p.memory == 0}
    for y in (op.output for op in graph.ops):
        port = replace(graph.outputs[0], tensor=y, shape=y.shape, order=tuple(range(len(y.shape))))
        port = replace(port, dtype="float32" if y.dtype.is_float else "int32")
        found = np.frombuffer(ddr, y.dtype.numpy, y.size, places[y.name].offset).reshape(y.shape)
        np.testing.assert_array_equal(found, reference.run(replace(graph, outputs=(port,)), arrays)[0])


def test_outputs_that_are_inputs_constants_or_repeats():
    maker = GraphMaker()
    x, unused = maker.input((4, 8)), maker.input((3,))
    y = maker.unary(x)
    assert unused and checked_plan(maker.finish([y, x, y, maker.constant((5,))]), EDGE).stats.commands == 4
    assert checked_plan(Graph((maker.inputs[0],), (), (maker.inputs[0],)), MCU).stats.cycles == 0


def _deep(kind):
    """One op, whose smallest tile is far larger than 2 KiB."""
    maker = GraphMaker(3)
    build = {
        "linear": lambda: maker.conv(maker.input((3, 1000)), 20),
        "grouped": lambda: maker.conv(maker.input((1, 5, 400)), 32, (3,), groups=2),
        "taps": lambda: maker.conv(maker.input((1, 20, 20, 4)), 16, (11, 11), stride=3),
        "pool": lambda: maker.pool(maker.input((1, 70, 70, 2)), "max", (70, 70)),
        "matmul": lambda: maker.matmul(maker.input((2, 3000)), maker.input((3000, 3))),
        "sum": lambda: maker.reduce(maker.input((1, 60, 70, 3)), "sum", (1, 2)),
        "argmax": lambda: maker.reduce(maker.input((2, 5000)), "argmax", (1,)),
    }
    return maker.finish([build[kind]()])


@pytest.mark.parametrize("kind", ["linear", "grouped", "taps", "pool", "matmul", "sum", "argmax"])
def test_a_reduction_too_deep_for_local_memory_is_sliced_and_keeps_every_bit(kind):
    assert len(checked_plan(_deep(kind), TINY, 2048).ops) > 1


@pytest.mark.parametrize("target", [TINY, MCU], ids=["two levels", "three levels"])
@pytest.mark.parametrize("seed", range(400, 404))
def test_too_little_local_memory_names_a_size_that_is_enough(seed, target):
    graph = graphs.random_graph(seed, length=4, kinds=("conv", "softmax", "norm", "unary"))
    with pytest.raises(TpuError, match=rf"model.py:1\) needs .* of {target.local.name} memory .* has 32\.") as error:
        plan(graph, target.with_local_memory(32))
    checked_plan(graph, target, int(re.search(r"needs ([\d,]+) bytes", str(error.value))[1].replace(",", "")))


def test_too_little_ddr_is_refused_only_if_no_plan_fits():
    graph, target = graphs.resnet(50, size=64, width=8, classes=10), TINY.with_local_memory("12 KiB")
    quickest, least = (plan(graph, target, objective=aim).memory_bytes[0] for aim in ("cycles", "memory"))

    def with_ddr(size):
        return replace(target, memories=(replace(target.memories[0], size=size), target.local))

    assert plan(graph, with_ddr(least)).memory_bytes[0] == least < quickest
    with pytest.raises(TpuError, match=f"needs {least:,} bytes of ddr memory"):
        plan(graph, with_ddr(least - 1))


def test_too_many_commands_are_refused_before_they_are_written():
    maker = GraphMaker()
    graph = maker.finish([maker.conv(maker.input((1, 8192, 8192, 16), U8), 16, (3, 3))])
    with pytest.raises(TpuError, match=f"limit of {grouping.MAX_COMMANDS:,} commands"):
        plan(graph, TINY.with_local_memory(4096))


def test_an_unknown_objective_suggests_the_right_one():
    with pytest.raises(TpuError, match="Did you mean 'traffic'"):
        plan(graphs.random_graph(0), EDGE, objective="trafic")


def test_another_process_makes_the_same_plan():
    script = (
        "from tests import graphs; from torch_tpu.lowering.planning import plan\n"
        "for seed in range(6):\n"
        "    e = plan(graphs.random_graph(seed, length=12), graphs.random_target(seed))\n"
        "    print(e.commands, e.placements, e.groups, e.stats)"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, cwd=Path(__file__).parents[3]
        )
        for seed in "12"
    )
    assert first == second and b"Compute" in first
