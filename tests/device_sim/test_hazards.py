"""The hazard check, against a slow check that follows every byte and every chain of waits."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.graph_maker import U8, GraphMaker
from torch_tpu.device_sim import hazards, shadow
from torch_tpu.ir.commands import Compute, Dma, Repeat, View
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.executable import Constant, Executable, Stats
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.target import Memory, Target
from torch_tpu.ir.tensors import Tensor

CHIP = Target("chip", (Memory("ddr", 2**32, 1), Memory("middle", 4096, 1), Memory("local", 4096, 1)), 4, 16)
STATS = Stats(*[0] * len(dataclasses.fields(Stats)))


def copies_only(commands, given=96, steps=3, sizes=(256, 256, 256)):
    """DDR holds 16 constant bytes, then `given` of input. Op 0 is a scan, for loops to name."""
    x = Tensor("x", (given,), U8)
    scan = Scan(name="loop", inputs=(Tensor("s", (steps, 1), U8),), body=Graph((), (), ()), carries=0)
    graph = Graph((Port("x", x, x.shape, (0,)),), (), ())
    return Executable(graph, CHIP, (scan,), tuple(commands), (), 16, sizes, (16,), (), (), (), STATS)


def addresses(view, turn):
    grid = itertools.product(*map(range, view.shape), range(view.itemsize))
    return {(view.memory, view.offset + turn * view.step + int(np.dot(i, (*view.strides, 1)))) for i in grid}


def first_fault(commands):
    """The index of the first unsafe command, or None."""
    segments, index = [[]], 0
    while index < len(commands):
        if isinstance(loop := commands[index], Repeat):
            body = range(index + 1, index + 1 + loop.length)
            segments += [[(i, turn) for i in body] for turn in range(loop.rounds)] + [[]]
            index += loop.length
        else:
            segments[-1].append((index, 0))
        index += 1
    written = {(0, address) for address in range(16 + 96)}
    for segment in segments:
        done = {}
        for i, turn in segment:
            source, target, _, waits = commands[i]
            reads, writes, engine = addresses(source, turn), addresses(target, turn), min(source.memory, target.memory)
            after = {j for j in done if j in waits or done[j][0] == engine}
            after |= {k for j in after for k in done[j][1]}
            clash = any(j not in after and (w & (reads | writes) or r & writes) for j, (_, _, r, w) in done.items())
            if clash or reads & writes or not reads <= written:
                return i
            done[i] = engine, after, reads, writes
            written |= writes
    return None


def random_copy(rng, index, looping):
    itemsize, shape = int(rng.choice([1, 2])), tuple(rng.integers(1, 5, 2).tolist())
    source = int(rng.integers(3))
    target = int(np.clip(source + rng.choice([-1, 0, 1, 1]), 0, 2))

    def view(memory, least):
        inner = itemsize * int(rng.choice([1, 1, 2]))
        strides = (inner * shape[1] + itemsize * int(rng.choice([0, 0, 3])), inner)
        offset = least + itemsize * int(rng.integers(0, 16))
        return View(memory, offset, shape, strides, itemsize, 2 * int(rng.integers(0, 3)) * looping)

    waits = tuple(i for i in range(max(index - 6, 0), index) if rng.random() < 0.3)
    return Dma(view(source, 0), view(target, 16 * (target == 0)), 0, waits)


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_a_check_of_every_byte(seed, monkeypatch):
    """Grows a safe list by random copies, and judges each candidate both ways. Batches are cut at every size."""
    monkeypatch.setattr(hazards, "RUNS_AT_ONCE", (3, 17, 4096)[seed % 3])
    monkeypatch.setattr(shadow, "TOUCHES_AT_ONCE", (1, 2**18)[seed % 2])
    rng, commands, verdicts = np.random.default_rng(seed), [], set()
    for _ in range(90):
        if rng.random() < 0.1:
            extra = [Repeat(3, 2, 0), *(random_copy(rng, len(commands) + i, True) for i in (1, 2))]
        else:
            extra = [random_copy(rng, len(commands), False)]
        fault = first_fault(commands + extra)
        verdicts.add(fault is None)
        if fault is None:
            commands += extra
            hazards.check(copies_only(commands))
        else:
            with pytest.raises(VerifyError, match=f"^Command {fault} "):
                hazards.check(copies_only(commands + extra))
    assert verdicts == {True, False}


def dense(memory, offset, *shape):
    return View(memory, offset, shape, tuple(int(np.prod(shape[i + 1 :])) for i in range(len(shape))), 1)


def test_interleaved_parts_need_no_wait_until_they_share_a_byte():
    def parts(second):
        return copies_only(
            [
                Dma(dense(0, 16, 8, 3), dense(1, 128, 8, 3), 0),
                Dma(dense(1, 128, 8, 3), dense(2, 0, 8, 3), 0, (0,)),
                Dma(dense(0, 16, 8, 3), View(1, 0, (8, 3), (6, 1), 1), 0),
                Dma(dense(2, 0, 8, 3), View(1, second, (8, 3), (6, 1), 1), 0),
            ]
        )

    hazards.check(parts(3))
    with pytest.raises(VerifyError, match=r"Command 3 .* after command 2, .* middle\+0x2"):
        hazards.check(parts(2))


def linear_layer():
    """Loads a 4×8 input and 32 channels of weights through the middle memory, and computes it in two tiles."""
    maker = GraphMaker(0, False)
    graph = maker.finish([maker.conv(maker.input((4, 8), U8), 32, kind=U8)])
    size = parameter_layout(graph.ops[0]).nbytes
    x = dense(2, 2048, 4, 8)
    commands = (
        Dma(dense(0, 0, size), dense(1, 0, size), 0),
        Dma(dense(0, size, 32), dense(1, size, 32), 0),
        Dma(dense(1, 0, size), dense(2, 0, size), 0, (1,)),
        Dma(dense(1, size, 4, 8), x, 0),
        Compute(0, (0, 0), (x,), View(2, 3072, (4, 16), (32, 1), 1), 0, (3,)),
        Compute(0, (0, 16), (x,), View(2, 3088, (4, 16), (32, 1), 1), size // 2),
        Dma(dense(2, 3072, 128), dense(1, 2048, 128), 0, (5,)),
        Dma(dense(1, 2048, 128), dense(0, size + 32, 128), 0, (6,)),
    )
    constants = (Constant(0, size, graph.ops[0]),)
    sizes = (size + 160, 4096, 4096)
    return Executable(graph, CHIP, graph.ops, commands, constants, size, sizes, (size,), (size + 32,), (), (), STATS)


def changed(executable, index, **fields):
    commands = list(executable.commands)
    commands[index] = commands[index]._replace(**fields)
    return dataclasses.replace(executable, commands=tuple(commands))


@pytest.mark.parametrize(
    ("index", "fields", "rule"),
    [
        (4, {"waits": ()}, "a wait orders it after command"),
        (4, {"waits": (4,)}, "earlier commands"),
        (6, {"waits": (4,)}, "after command 5"),
        (5, {"parameters": 0}, "its own parameters"),
        (5, {"parameters": 8}, "16-byte aligned"),
        (5, {"parameters": 4080}, "inside local memory"),
        (5, {"origin": (0, 8)}, "starts at a block"),
        (5, {"origin": (1, 16)}, "inside the output"),
        (5, {"origin": (0,)}, "rank"),
        (5, {"op": 1}, "one of the program's ops"),
        (5, {"inputs": ()}, "a view for each input"),
        (5, {"inputs": (dense(2, 2048, 4, 7),)}, "window"),
        (5, {"inputs": (dense(2, 2056, 4, 8),)}, "written before"),
        (5, {"inputs": (dense(1, 0, 4, 8),)}, "are local"),
        (5, {"inputs": (View(2, 2048, (4, 8), (16, 2), 2),)}, "itemsize"),
        (5, {"inputs": (View(2, 2048, (4, 8), (1, 4), 1),)}, "contiguous"),
        (5, {"output": dense(2, 2040, 4, 16)}, "does not write what it reads"),
        (5, {"output": dense(2, 4040, 4, 16)}, "inside their memory"),
        (5, {"output": View(2, 3088, (4, 16), (8, 1), 1)}, "each byte once"),
        (7, {"target": dense(0, 0, 128)}, "constants are never written"),
        (7, {"source": dense(2, 3072, 128)}, "neighbouring"),
        (7, {"source": dense(1, 2048, 127)}, "keeps its shape"),
        (7, {"source": dense(1, -1, 128)}, "inside their memory"),
        (7, {"source": dense(3, 0, 128)}, "inside their memory"),
        (7, {"source": View(1, 2176, (128,), (-1,), 1)}, "not negative"),
        (7, {"source": View(1, 2049, (64,), (2,), 2)}, "multiples of the itemsize"),
        (7, {"source": View(1, 2048, (128,), (1,), 1, 4)}, "only in a loop"),
    ],
)
def test_each_broken_command_is_named(index, fields, rule):
    executable = linear_layer()
    hazards.check(executable)
    with pytest.raises(VerifyError, match=f"Command {index} .*{rule}"):
        hazards.check(changed(executable, index, **fields))


def test_an_output_must_be_written():
    executable = linear_layer()
    with pytest.raises(VerifyError, match="No command writes the output"):
        hazards.check(dataclasses.replace(executable, commands=executable.commands[:-1]))


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_bytes": (2**33, 4096, 4096)},
        {"memory_bytes": (4096, 4096)},
        {"constant_bytes": 16},
        {"input_addresses": (0,)},
        {"input_addresses": ()},
        {"output_addresses": (2**20,)},
        {"output_addresses": (-1,)},
    ],
)
def test_tables_are_checked(fields):
    with pytest.raises(VerifyError, match="memory plan"):
        hazards.check(dataclasses.replace(linear_layer(), **fields))


def test_a_loop_stays_in_bounds_in_its_last_round():
    def loop(step, rounds=3):
        return copies_only([Repeat(rounds, 1, 0), Dma(dense(0, 16, 8), View(1, 48, (8,), (1,), 1, step), 0)])

    hazards.check(loop(100))
    hazards.check(loop(-24))
    for broken in (loop(101), loop(-25), loop(0, rounds=4), loop(0, rounds=0)):
        with pytest.raises(VerifyError):
            hazards.check(broken)


def test_absurd_work_is_refused_before_it_is_done():
    scattered = Dma(View(0, 16, (2**29,), (0,), 1), View(0, 1024, (2**29,), (2,), 1), 0)
    endless = [Repeat(2**31 - 1, 1, 0), Dma(dense(0, 16, 8), dense(1, 0, 8), 0)]
    for commands in ([scattered], endless):
        with pytest.raises(TpuError, match="too many"):
            hazards.check(copies_only(commands, steps=2**31 - 1, sizes=(2**32, 256, 256)))
