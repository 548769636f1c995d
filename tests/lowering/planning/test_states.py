"""States and scatters in a plan: any wiring follows the reference, and a cache is written in place."""

import dataclasses

import pytest

from tests import graphs, stateful
from tests.graph_maker import GraphMaker
from tests.lowering.planning.checks import EDGE, checked_plan
from torch_tpu.device_sim import hazards
from torch_tpu.ir.commands import Repeat, ScatterRows
from torch_tpu.ir.errors import VerifyError
from torch_tpu.ir.graph import Scan
from torch_tpu.lowering.planning import plan


def wired(seed):
    """All tensors have one shape, so that any can be a state's new value, a result or a scatter's base."""
    maker = GraphMaker(seed)
    size = maker.pick(3, 8, 24)
    shape = (size, size, maker.pick(1, 5, 16))
    olds = [maker.input(shape) for _ in range(maker.int(1, 3))]
    values = [*olds, maker.input(shape), maker.constant(shape)]

    def scattered(m, base, other):
        axis, count = m.int(0, 2), m.int(1, 3)
        part = (*shape[:axis], count, *shape[axis + 1 :])
        update = m.strided(other, (0, 1, 2), (0, 0, 0), tuple(int(i != axis) for i in range(3)), part)
        update = m.input(part) if m is maker and m.chance(0.5) else update
        at = (m.input if m is maker else m.constant)((count,), stateful.below(shape[axis]))
        return stateful.scatter(m, base, at, update, axis)

    def scanned(x, other):
        body = maker.body()
        carry, step = body.input(shape), body.input(shape)
        graph = body.finish([scattered(body, body.pick(carry, step), body.add(carry, step))])
        rows = maker.strided(maker.reshape(other, (1, *shape)), (0, 1, 2, 3), (0,) * 4, (0, 1, 1, 1), (2, *shape))
        return maker.emit(Scan, (x, rows), maker.tensor(shape, x.type), body=graph, carries=1)

    def scattered_flat(x, _):
        flat, at = maker.reshape(x, (size * size, shape[2])), maker.input((2,), stateful.below(size * size))
        return maker.reshape(stateful.scatter(maker, flat, at, maker.input((2, shape[2])), 0), shape)

    def shifted(x, other):
        return maker.strided(maker.concat([x, other], 0), (0, 1, 2), (1, 0, 0), (1, 1, 1), shape)

    steps = (
        maker.add,
        shifted,
        scanned,
        scattered_flat,
        lambda x, _: maker.permute(x, (1, 0, 2)),
        lambda x, _: maker.conv(x, shape[2], (3,)),
        *[lambda x, other: scattered(maker, x, other)] * 3,
    )
    for _ in range(maker.int(0, 6)):
        values.append(maker.pick(*steps)(maker.pick(*values), maker.pick(*values)))
    return stateful.finish(maker, [maker.pick(*values)], [(old, maker.pick(*values, values[-1])) for old in olds])


@pytest.mark.parametrize("seed", range(60))
def test_any_wiring_of_states_follows_the_reference(seed):
    graph = wired(seed)
    executable = plan(graph, graphs.random_target(seed), keep_all=seed % 5 == 0)
    stateful.assert_follows_reference(executable, stateful.random_feeds(graph))


def test_a_cache_is_written_in_place():
    small, large = (plan(stateful.cache(size), EDGE) for size in (64, 4096))
    extra = (4096 - 64) * 8
    assert large.stats.arena_bytes - small.stats.arena_bytes == extra
    assert large.stats.ddr_bytes - small.stats.ddr_bytes == extra  # the maximum reads it once
    assert sum(isinstance(command, ScatterRows) for command in large.commands) == 1


def test_the_last_of_equal_positions_wins_on_any_number_of_threads():
    maker = GraphMaker()
    base, update = maker.input((64, 9, 700)), maker.input((64, 40, 700))
    graph = maker.finish([stateful.scatter(maker, base, maker.input((40,), stateful.below(9)), update, 1)])
    stateful.assert_follows_reference(plan(graph, EDGE), stateful.random_feeds(graph, 1), threads=3)


def test_a_state_with_two_addresses_is_refused():
    e = plan(stateful.delay_line(), EDGE)
    moved = dataclasses.replace(e, output_addresses=(e.output_addresses[0], e.input_addresses[0]))
    with pytest.raises(VerifyError, match="takes the place"):
        hazards.check(moved)


@pytest.mark.parametrize("local", [3000, 6000, 2**20])
def test_a_carry_is_computed_over_its_old_value_but_never_before_a_neighbour_has_read_it(local):
    maker = GraphMaker()
    body, shape = maker.body(), (1, 16, 16, 4)
    old, step = body.input(shape), body.input(shape)
    graph = body.finish([body.add(body.conv(body.conv(old, 16, (3, 3)), 4, (3, 3)), step)])
    inputs = maker.input(shape), maker.input((3, *shape))
    result = maker.emit(Scan, inputs, maker.tensor(shape, old.type), body=graph, carries=1)
    executable = checked_plan(maker.finish([result]), EDGE, local)
    (loop,) = (index for index, command in enumerate(executable.commands) if isinstance(command, Repeat))
    in_loop = executable.commands[loop + 1 :][: executable.commands[loop].length]
    assert not any(isinstance(executable.ops[command.op], Scan) for command in in_loop)
