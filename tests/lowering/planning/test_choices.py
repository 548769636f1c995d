"""The search finds the plan that a person would, on graphs small enough to reason about."""

import math

import pytest

from tests import graphs
from tests.graph_maker import U8, GraphMaker
from tests.lowering.planning.checks import (
    EDGE,
    MCU,
    TINY,
    activation_traffic,
    assert_correct,
    checked_plan,
    computed,
    copies,
)
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.ir.commands import Compute, Repeat
from torch_tpu.ir.formats import program_file
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.target import Memory, Target
from torch_tpu.lowering.planning.pipeline import plan, plan_by_layer


def convolutions(shape, *widths, kernel=(3, 3)):
    maker = GraphMaker()
    x = maker.input(shape)
    for width in widths:
        x = maker.conv(x, width, kernel)
    return maker.finish([x])


def test_tensors_that_fit_never_leave_local_memory():
    executable = checked_plan(graphs.resnet(18, size=32, width=16, classes=10), EDGE)
    assert activation_traffic(executable) == 0 and len(copies(executable, 1, 0)) == 1


def test_a_residual_block_too_large_to_fit_is_one_group():
    maker = GraphMaker()
    x = maker.input((1, 64, 32, 16))
    graph = maker.finish([maker.add(maker.conv(maker.conv(x, 16, (3, 3)), 16, (3, 3)), x)])
    executable = checked_plan(graph, TINY, "24 KiB", objective="traffic")
    assert [group.ops for group in executable.groups] == [(0, 1, 2)] and executable.groups[0].slices[1] > 1
    assert activation_traffic(executable) == 0


def test_halo_rows_are_kept_where_computing_them_again_would_cost_more():
    graph = convolutions((1, 60, 24, 32), 32, 32)
    executable = checked_plan(graph, TINY, "36 KiB")
    assert len(executable.groups) == 1 and copies(executable, 1, 1)
    assert computed(executable, graph.ops[0]) == graph.ops[0].output.size


@pytest.mark.parametrize(
    ("shape", "width", "kernel", "axis"),
    [
        ((40, 4, 4, 16), 16, (3, 3), 0),
        ((1, 90, 8, 16), 16, (3, 3), 1),
        ((1, 4, 900, 16), 16, (3, 3), 2),
        ((2, 64), 800, (), 1),
    ],
    ids=["batch", "rows", "columns", "channels"],
)
def test_any_axis_is_sliced(shape, width, kernel, axis):
    assert checked_plan(convolutions(shape, width, kernel=kernel), TINY, "12 KiB").groups[0].slices[axis] > 1


@pytest.mark.parametrize(("rows", "width"), [(2000, 32), (32, 2000)], ids=["weights stay", "weights stream"])
def test_the_loop_order_moves_the_larger_operand_once(rows, width):
    executable = checked_plan(convolutions((rows, 64), width, kernel=()), TINY, "16 KiB")
    assert math.prod(executable.groups[0].slices) > 8 and activation_traffic(executable) == 0


def test_transfers_hide_behind_compute():
    executable = plan(convolutions((1, 128, 64, 32), 32), TINY.with_local_memory("64 KiB"))
    times = timeline(executable)
    moving, computing = (times.busy[times.engine == engine].sum() for engine in (0, 2))
    assert moving > 0.4 * computing and executable.stats.cycles < 1.05 * computing


def test_a_store_in_the_middle_of_a_group_does_not_hold_up_the_next_load():
    maker = GraphMaker()
    y = maker.conv(maker.input((1, 128, 64, 32)), 32, (3, 3))
    executable = plan(maker.finish([y, maker.pool(y, "max", (2, 2), stride=2)]), TINY.with_local_memory("96 KiB"))
    times = timeline(executable)
    assert len(executable.groups) == 1 and executable.stats.cycles < 1.08 * times.busy[times.engine == 2].sum()


def test_a_layer_that_reads_and_extends_one_concat_still_overlaps_its_transfers():
    maker = GraphMaker()
    y = maker.conv(maker.input((1, 128, 64, 4)), 32, (1, 1))
    z = maker.conv(maker.concat([y, maker.conv(y, 32, (3, 3))], 3), 4, (1, 1))
    executable = plan_by_layer(maker.finish([z]), TINY.with_local_memory("64 KiB"))
    assert_correct(executable)
    times, span = timeline(executable), slice(executable.groups[1].first, executable.groups[1].last + 1)
    computing = times.engine[span] == 2
    assert computing.sum() > 8 and not times.stall[span][computing][1:].any()


def test_the_next_layers_weights_load_while_this_one_computes():
    executable = plan(convolutions((1, 12, 12, 64), 64, 64, 64), EDGE)
    times = timeline(executable)
    computes = [index for index, command in enumerate(executable.commands) if isinstance(command, Compute)]
    assert len(executable.groups) == 3 and not times.stall[computes[1:]].any()


def test_attention_never_holds_its_score_matrix():
    maker = GraphMaker()
    q, k, v = (maker.input((1, 2, 256, 16)) for _ in range(3))
    graph = maker.finish([maker.matmul(maker.softmax(maker.matmul(q, k, transposed=True)), v)])
    executable = checked_plan(graph, TINY, "32 KiB")
    assert activation_traffic(executable) == 0 and executable.stats.arena_bytes < 256 * 256


def recurrence(steps):
    maker = GraphMaker()
    inner = maker.body()
    state = inner.input((2, 32))
    y = inner.unary(inner.add(inner.conv(inner.input((2, 16)), 32), inner.conv(state, 32)))
    results = maker.tensor((2, 32), U8), maker.tensor((steps, 2, 32), U8)
    operands = maker.input((2, 32)), maker.input((steps, 2, 16))
    maker.emit(Scan, operands, *results, body=inner.finish([y, y]), carries=1)
    return maker.finish(results)


def recurrent_layer(steps, batch_first, inputs=16, shows_terms=False):
    """As the front end gives one: a linear layer over all steps, then a scan."""
    maker = GraphMaker()
    terms = maker.conv(maker.unary(maker.input((2, steps, inputs) if batch_first else (steps, 2, inputs))), 32)
    inner = maker.body()
    y = inner.unary(inner.add(inner.conv(inner.input((2, 32)), 32), inner.input((2, 32))))
    results = maker.tensor((2, 32), U8), maker.tensor((steps, 2, 32), U8)
    operands = maker.input((2, 32)), maker.permute(terms, (1, 0, 2)) if batch_first else terms
    maker.emit(Scan, operands, *results, body=inner.finish([y, y]), carries=1, reverse=batch_first)
    return maker.finish([*results, terms] if shows_terms else results)


@pytest.mark.parametrize("target", [TINY, MCU], ids=["tiny", "mcu"])
def test_a_scan_is_one_loop_that_loads_its_weights_once(target):
    short, long = (checked_plan(recurrence(steps), target) for steps in (4, 400))
    assert short.stats.commands == long.stats.commands and activation_traffic(long) == 0
    assert [command.rounds for command in long.commands if isinstance(command, Repeat)] == [400]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("target", [TINY, MCU], ids=["tiny", "mcu"])
def test_a_long_sequence_of_input_terms_is_made_inside_the_loop(target, batch_first, tmp_path):
    short, long = (checked_plan(recurrent_layer(steps, batch_first), target, "16 KiB") for steps in (10, 1000))
    assert long.stats.commands <= short.stats.commands and activation_traffic(long) == 0
    program_file.write(tmp_path / "long.tpu", long)
    assert_correct(program_file.read(tmp_path / "long.tpu").executable)


def test_each_steps_row_loads_under_the_recurrent_product():
    executable = checked_plan(recurrent_layer(1000, False), TINY, "16 KiB")
    times = timeline(executable)
    steps = [n for n, command in enumerate(executable.commands) if isinstance(command, Compute) and times.rounds[n] > 1]
    assert len(steps) > 3 and not times.stall[steps].any()


def test_input_terms_stay_outside_the_loop_if_something_else_reads_them():
    graph = recurrent_layer(300, True, shows_terms=True)
    assert set(checked_plan(graph, TINY, "16 KiB").ops) == set(graph.walk())


def test_input_terms_stay_outside_the_loop_if_their_weights_would_load_at_each_step():
    graph = recurrent_layer(300, True, inputs=500)
    assert set(checked_plan(graph, TINY, "16 KiB").ops) == set(graph.walk())


def pixel_shuffle(channels, tail, order, inputs=8):
    maker = GraphMaker()
    y = maker.reshape(maker.conv(maker.input((2, 6, 5, inputs)), 4 * channels, (1, 1)), (2, 6, 5, *tail))
    return maker, maker.reshape(maker.permute(y, order), (2, 12, 10, channels))


@pytest.mark.parametrize("target", [TINY, MCU], ids=["tiny", "mcu"])
@pytest.mark.parametrize(
    ("inputs", "local"), [(8, "64 KiB"), (8, "4 KiB"), (120, "4 KiB")], ids=["whole", "rows", "channels"]
)
@pytest.mark.parametrize(("tail", "order"), [((2, 2, 21), (0, 1, 3, 2, 4, 5)), ((21, 2, 2), (0, 1, 4, 2, 5, 3))])
def test_a_pixel_shuffle_is_part_of_the_store(tail, order, inputs, local, target):
    maker, y = pixel_shuffle(21, tail, order, inputs)
    executable = checked_plan(maker.finish([y]), target, local)
    assert {executable.ops[command.op].kind for command in executable.commands} == {"conv"}
    assert inputs == 8 or executable.groups[0].slices[-1] > 1


def test_a_pixel_shuffle_may_feed_a_layer_while_its_input_is_an_output():
    maker, y = pixel_shuffle(5, (2, 2, 5), (0, 1, 3, 2, 4, 5))
    z = maker.conv(y, 4, (3, 3))
    assert activation_traffic(checked_plan(maker.finish([z]), TINY)) == 0
    checked_plan(maker.finish([z, maker.ops[0].output]), TINY)


def test_concat_split_and_views_cost_no_command():
    maker = GraphMaker()
    x = maker.input((1, 8, 8, 32))
    y = maker.conv(x, 32, (1, 1))
    left, right = (maker.strided(y, (0, 1, 2, 3), (0, 0, 0, start), (1,) * 4, (1, 8, 8, 16)) for start in (0, 16))
    joined = maker.concat([maker.conv(left, 24, (3, 3)), maker.conv(right, 8, (3, 3))], 3)
    viewed = maker.reshape(maker.permute(joined, (0, 2, 1, 3)), (8, 8, 32))
    executable = checked_plan(maker.finish([maker.conv(viewed, 4)]), EDGE)
    assert {executable.ops[command.op].kind for command in executable.commands} == {"conv"}
    assert activation_traffic(executable) == 0 and not copies(executable, 1, 1)


def test_growing_concats_share_one_buffer():
    maker = GraphMaker()
    parts = [maker.conv(maker.input((1, 8, 8, 4)), 16, (1, 1))]
    for _ in range(4):
        parts.append(maker.conv(maker.concat(parts, 3), 16, (3, 3)))
    executable = checked_plan(maker.finish([maker.conv(maker.concat(parts, 3), 4, (1, 1))]), EDGE)
    assert {executable.ops[command.op].kind for command in executable.commands} == {"conv"}


def test_elementwise_ops_work_in_place():
    maker = GraphMaker()
    y = maker.unary(maker.unary(maker.conv(maker.input((1, 8, 8, 4)), 32, (1, 1))))
    executable = checked_plan(maker.finish([maker.conv(y, 4, (1, 1))]), EDGE)
    tables = [c for c in executable.commands if isinstance(c, Compute) and executable.ops[c.op].kind == "lookup"]
    assert len(tables) == 2 and all(command.inputs[0] == command.output for command in tables)


@pytest.mark.parametrize("target", [TINY, MCU], ids=["tiny", "mcu"])
def test_a_product_too_large_for_local_memory_is_stored_over_its_input(target):
    maker = GraphMaker()
    x = maker.conv(maker.input((1, 64, 64, 2)), 32, (1, 1))
    y = maker.mul(x, maker.reduce(x, "max", (1, 2)))
    graph = maker.finish([maker.conv(maker.reshape(y, (4096, 32)), 2)])
    places = checked_plan(graph, target, "32 KiB").placements
    homes = [[(p.memory, p.offset) for p in places if p.name == each.name and p.strides] for each in (x, y)]
    assert len(homes[0]) == 1 and homes[0] == homes[1]


def test_each_objective_wins_on_its_own_measure():
    graph = graphs.resnet(50, size=64, width=8, classes=10)
    cycles, traffic, memory = (
        checked_plan(graph, TINY, "12 KiB", objective=objective).stats for objective in ("cycles", "traffic", "memory")
    )
    assert cycles.cycles < traffic.cycles and traffic.ddr_bytes < min(cycles.ddr_bytes, memory.ddr_bytes)
    assert memory.arena_bytes < cycles.arena_bytes


def test_the_middle_memory_holds_what_local_memory_cannot():
    graph = graphs.unet(32, 32, width=16, levels=2)
    with_middle = checked_plan(graph, MCU, "12 KiB")
    without = plan(graph, Target("two", (MCU.memories[0], with_middle.target.local), MCU.lanes, MCU.macs_per_cycle))
    stored = [
        sum(math.prod(c.target.shape) * c.target.itemsize for c in copies(e, 1, 0)) for e in (with_middle, without)
    ]
    assert stored[0] == graph.outputs[0].tensor.nbytes < stored[1]
    assert with_middle.stats.cycles < without.stats.cycles


@pytest.mark.parametrize("sizes", [(8192, 8192), (6000, 16384), (40000, 8192), (65536, 20000, 8192)])
def test_inner_memories_of_any_size_and_number(sizes):
    memories = (Memory("ddr", 2**24, 1), *(Memory(f"m{i}", size, 8) for i, size in enumerate(sizes)))
    checked_plan(graphs.unet(24, 24, width=8, levels=2), Target("chip", memories, 8, 64))
