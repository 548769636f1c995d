"""The timeline, against times worked out by hand."""

from tests.device_sim.test_hazards import copies_only, dense
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.ir.commands import Dma, Repeat


def copy(memory, nbytes, *waits):
    """Takes 64 cycles, and one for each byte."""
    return Dma(dense(memory, 16, nbytes), dense(memory + 1, 16, nbytes), 0, waits)


def test_engines_overlap_and_wait():
    times = timeline(copies_only([copy(0, 36), copy(0, 16), copy(1, 6, 0), copy(1, 6, 1)]))
    assert (times.start.tolist(), times.end.tolist()) == ([0, 100, 100, 180], [100, 180, 170, 250])
    assert (times.engine.tolist(), times.stall.tolist()) == ([0, 0, 1, 1], [0, 0, 100, 10])
    assert (times.cycles, times.ddr_bytes) == (250, 52)


def test_a_loop_drains_the_engines_around_each_round():
    times = timeline(copies_only([copy(0, 36), Repeat(3, 2, 0), copy(1, 6), copy(0, 16), copy(1, 6)]))
    assert times.start.tolist() == [0, 100, 100, 100, 340] and times.finish.tolist() == [100, 100, 330, 340, 410]
    assert (times.cycles, times.ddr_bytes, times.busy.tolist()) == (410, 84, [100, 0, 210, 240, 70])


def test_no_commands():
    assert timeline(copies_only([])).cycles == 0
