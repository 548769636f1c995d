"""Where the report says that cycles and bytes go, against the commands themselves."""

from itertools import combinations

import pytest

from tests.planned import planned_cnn, random_executable
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.diagnostics.memory_use import memory_use
from torch_tpu.diagnostics.time_use import spent_by
from torch_tpu.ir.commands import Compute


@pytest.mark.parametrize("seed", range(16))
def test_no_buffer_covers_another_and_the_peak_is_the_most_in_use(seed):
    executable = random_executable(seed, length=14)
    times = timeline(executable)
    for memory in range(len(executable.memory_bytes)):
        use = memory_use(executable, times, memory)
        for a, b in combinations(use.tenancies, 2):
            apart = a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
            assert apart or a.end <= b.start or b.end <= a.start
        live = [sum(b.nbytes for b in use.tenancies if b.start <= a.start < b.end) for a in use.tenancies]
        assert max(live, default=0) == use.peak_bytes <= use.highest


def test_tensors_that_share_a_buffer_each_hold_it_when_they_are_computed():
    executable = planned_cnn()
    times, local = timeline(executable), len(executable.memory_bytes) - 1
    tenancies = memory_use(executable, times, local).tenancies
    for command, end in zip(executable.commands, times.end, strict=True):
        if isinstance(command, Compute):
            place = command.output.offset
            (holder,) = (t for t in tenancies if t.start < end <= t.end and t.offset <= place < t.offset + t.nbytes)
            assert holder.name == executable.ops[command.op].output.name
    places = [(p.offset, p.nbytes, p.first, p.last) for p in executable.placements if p.memory == local]
    assert len(set(places)) < len(places)


@pytest.mark.parametrize("seed", range(16))
def test_a_stall_is_charged_to_copies_that_ran_during_it(seed):
    executable = random_executable(seed, length=14)
    spent = spent_by(executable, timeline(executable), range(len(executable.ops))).values()
    assert sum(each.cycles for each in spent) == executable.stats.cycles
    assert all(each.stalls.total() <= each.dma.total() for each in spent)
