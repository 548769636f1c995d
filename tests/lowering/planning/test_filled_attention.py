"""Attention over a cache: the same integers at any fill, for a cost that follows the fill."""

import dataclasses

import numpy as np
import pytest

from tests import graphs, stateful
from tests.graph_maker import I16, U8, GraphMaker
from tests.lowering.planning.checks import EDGE, MCU, TINY
from torch_tpu.device_sim import hazards
from torch_tpu.device_sim.device import Device
from torch_tpu.ir import cost, ops
from torch_tpu.ir.commands import Repeat
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.errors import VerifyError
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import BOOL, F32
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program, executable_of, load

WIDTH = 16


def repeated(maker, cache, how):
    """Two heads as six."""
    size = cache.shape[2]
    if how == "table":
        y = maker.tensor((1, 6, size, WIDTH), cache.type)
        return maker.emit(ops.Resample, (cache,), y, axis=1, indices=np.arange(6, dtype=np.int32)[:, None] // 3)
    wide = (1, 2, 3, size, WIDTH)
    spread = maker.strided(
        maker.reshape(cache, (1, 2, 1, size, WIDTH)), (0, 1, 2, 3, 4), (0,) * 5, (1, 1, 0, 1, 1), wide
    )
    return maker.reshape(spread, (1, 6, size, WIDTH))


def decoder(size, rows=1, how="views", kind=U8, stored=None, leaks=False, layers=1):
    """Its arguments are queries, a new row, its position, and a mask. With `leaks`, masked weights are not 0."""
    maker, pairs = GraphMaker(), []
    x, row = maker.input((1, 6 if how else 2, rows, WIDTH), kind), maker.input((1, 2, 1, WIDTH), stored or kind)
    at, mask = maker.input((1,), stateful.below(size)), maker.input((1, 1, rows, size), BOOL)
    for _ in range(layers):
        olds = [maker.input((1, 2, size, WIDTH), row.type) for _ in range(2)]
        news = [stateful.scatter(maker, old, at, row, 2) for old in olds]
        keys, values = (maker.convert(repeated(maker, new, how) if how else new, kind) for new in news)
        scores = maker.matmul(x, keys, transposed=True)
        maker.ops[-1] = same_for_all_positions(maker.ops[-1])
        weights = maker.softmax(scores, mask)
        if not leaks:
            name = "offset" if isinstance(end := maker.ops[-1].epilogue, Requant) else "shift"
            end = dataclasses.replace(end, **{name: 0 * getattr(end, name)})
            maker.ops[-1] = dataclasses.replace(maker.ops[-1], epilogue=end)
        x, pairs = maker.matmul(weights, values), [*pairs, *zip(olds, news, strict=True)]
    return stateful.finish(maker, [x], pairs)


def same_for_all_positions(op):
    firsts = {name: x[..., :1] for name, x in vars(op.epilogue).items() if isinstance(x, np.ndarray)}
    return dataclasses.replace(op, epilogue=dataclasses.replace(op.epilogue, **firsts))


def feed(graph, filled):
    """The mask has holes, and only its first row reaches the last filled position."""
    x, row, at, mask = graphs.random_inputs(graph, filled)[:4]
    mask[..., max(filled - 1, 0) :] = 0
    mask[0, 0, 0, filled - 1] = filled > 0
    return [x, row, np.full_like(at, max(filled - 1, 0)), mask]


def loops(executable):
    return [command for command in executable.commands if isinstance(command, Repeat)]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (EDGE, {}),
        (EDGE, {"how": "", "kind": I16, "layers": 2}),
        (MCU, {"how": "table", "stored": I16, "rows": 3}),
        (TINY.with_local_memory(3000), {"rows": 17}),
        (TINY.with_local_memory(3000), {"how": "table", "rows": 17, "stored": I16}),
        (Target.preset("cortex-m4"), {"layers": 2}),
    ],
)
def test_every_fill_gives_the_references_integers(target, options):
    graph = decoder(300, **options)
    executable = plan(graph, target)
    assert len(loops(executable)) == 3 * options.get("layers", 1)
    stateful.assert_follows_reference(executable, [feed(graph, n) for n in (0, 1, 64, 65, 300, 128, 129, 2)])


def test_threads_agree_on_the_length():
    graph = decoder(2048, rows=24, how="")
    stateful.assert_follows_reference(plan(graph, EDGE), [feed(graph, n) for n in (700, 3, 2048)], threads=3)


def test_floats_agree_with_the_whole_cache():
    graph = decoder(300, kind=F32)
    arrays = graph.first_inputs(feed(graph, 70))
    cut, whole = (Device(plan(graph, EDGE, keep_all=keep)).run(arrays, checked=True)[0] for keep in (False, True))
    np.testing.assert_allclose(cut, whole, atol=1e-5)


def test_weights_that_are_not_zero_past_the_mask_read_the_whole_cache():
    graph = decoder(300, leaks=True)
    executable = plan(graph, EDGE)
    assert not loops(executable)
    stateful.assert_follows_reference(executable, [feed(graph, 5)])


def traffic(executable, filled):
    """Of the commands that really run."""
    seconds = Device(executable).trace(executable.graph.first_inputs(feed(executable.graph, filled))).seconds
    return sum(cost.ddr_bytes(command) for command, spent in zip(executable.commands, seconds, strict=True) if spent)


def test_traffic_follows_the_fill_and_stats_state_a_full_cache():
    executable, position_bytes = plan(decoder(4096), EDGE), 2 * 2 * WIDTH
    mask_bytes = 4 * 4096
    for filled in (40, 500, 1025):
        assert traffic(executable, filled) <= 2 * filled * position_bytes + mask_bytes
    assert traffic(executable, 4096) == executable.stats.ddr_bytes <= 4096 * position_bytes + mask_bytes


def test_the_loops_survive_a_file_and_are_checked(tmp_path):
    executable = plan(decoder(300), EDGE)
    Program(executable).save(tmp_path / "p.tpu")
    assert executable_of(load(tmp_path / "p.tpu")).commands == executable.commands
    first = loops(executable)[0]
    outside = first._replace(count_at=first.count_at._replace(offset=executable.memory_bytes[0] + 3 & -4))
    commands = tuple(outside if command is first else command for command in executable.commands)
    with pytest.raises(VerifyError, match="inside their memory"):
        hazards.check(dataclasses.replace(executable, commands=commands))
