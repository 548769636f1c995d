"""The command loop, which each thread of a call runs.

The launches are cut into phases, whose launches may run side by side, and each phase into parts. A thread takes the
part with its own number, and any other that is still free after a short wait. So a thread that starts late, or has lost
its core, holds the others up only while it is inside a part. A phase starts when all earlier parts are done.
"""

import time
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.primitives import pause
from torch_tpu.device_sim.codegen.values import I32, I64, Value, Variable

LINE = 16  # words: counters that different threads write lie this far apart
DONE, FAULT, CLAIMS = 0, LINE, 2 * LINE  # indices in a call's state; there is a claim for each part
CANCELLED = 2**62  # as the count of parts done, it lets every thread out
UNFINISHED = 1

_SPINS_BEFORE_TAKING = 24
_SPINS_BEFORE_YIELDING = 400
_SPINS_BEFORE_SLEEPING = 1500
_SLEEP_MICROSECONDS = 50


class Stretch(NamedTuple):
    """Phases that run `rounds` times. Ranges, here and below, are byte offsets in the table."""

    first: Word
    last: Word
    rounds: Word


class Phase(NamedTuple):
    first: Word
    last: Word
    most_parts: Word
    work: Word


class Entry(NamedTuple):
    """One launch. Its record is at `offset` in `region`."""

    kernel: Word
    region: Word
    offset: Word
    most_parts: Word


class Frame(NamedTuple):
    """The addresses and sizes of one call. The table starts with its stretches, and its entries start at `entries`."""

    table: Word
    stretches_end: Word
    entries: Word
    bases: Word
    scratch: Word
    scratch_bytes: Word
    threads: Word
    nanoseconds: Word  # 0, or a counter for each entry


ENTRY_BYTES = WORD * len(Entry._fields)


def command_loop(k: Builder) -> None:
    """Takes (frame, state, thread, budget). Returns UNFINISHED, to be called again, once it has done `budget` of work.

    The state's FAULT is 0, or the number of the first entry that found a fault, minus CANCELLED.
    """
    frame_address, state, thread, budget = k.arguments[:4]
    frame = Reader(k, frame_address).take(Frame)
    turn, goal, left = k.variable(0), k.variable(0), k.variable(budget)
    for stretch_offset in k.range(0, frame.stretches_end, WORD * len(Stretch._fields)):
        stretch = Reader(k, frame.table + stretch_offset).take(Stretch)
        for round_number in k.range(stretch.rounds):
            for phase_offset in k.range(stretch.first, stretch.last, WORD * len(Phase._fields)):
                phase = Reader(k, frame.table + phase_offset).take(Phase)
                with k.when(left < 0, likely=False):
                    k.code.ret(I64(UNFINISHED))
                turn.set(turn + 1)
                goal.set(goal + phase.most_parts.min(frame.threads))
                _share_phase(k, frame, phase, state, thread, (turn.get(), goal.get(), round_number), left)


def _share_phase(
    k: Builder, frame: Frame, phase: Phase, state: Value, thread: Value, clock: tuple[Value, ...], left: Variable
) -> None:
    (turn, goal, round_number), parts, spins = clock, phase.most_parts.min(frame.threads), k.variable(0)

    def read(address: Value) -> Value:
        return Value(k.code, k.code.load_atomic(k.pointer(address, I64), "acquire", WORD, typ=I64))

    with k.repeat(lambda: read(state + DONE * WORD) < goal):
        part = (spins < _SPINS_BEFORE_TAKING).select(thread, (thread + spins) % parts)
        claim, mine = state + (CLAIMS + part * LINE) * WORD, k.variable(0)
        with k.when((part < parts) & (spins.equals(0) | (spins >= _SPINS_BEFORE_TAKING))), k.when(read(claim) < turn):
            mine.set(Value(k.code, k.code.atomic_rmw("max", k.pointer(claim, I64), turn.ir, "acq_rel")) < turn)
        with k.either(mine.differs(0)) as (work, wait):
            with work:
                _run_part(k, frame, phase, state, part, round_number)
                k.code.atomic_rmw("add", k.pointer(state + DONE * WORD, I64), I64(1), "acq_rel")
                left.set(left - phase.work)
            with wait:
                pause(k)
                with k.when(spins > _SPINS_BEFORE_YIELDING):
                    k.call("sched_yield", I32)
                with k.when(spins > _SPINS_BEFORE_SLEEPING):
                    k.call("usleep", I32, k.constant(_SLEEP_MICROSECONDS, I32))
        spins.set(spins + 1)


def _run_part(k: Builder, frame: Frame, phase: Phase, state: Value, part: Value, round_number: Value) -> None:
    for offset in k.range(phase.first, phase.last, ENTRY_BYTES):
        entry = Reader(k, frame.table + offset).take(Entry)
        parts, number = entry.most_parts.min(frame.threads), (offset - frame.entries) // ENTRY_BYTES
        with k.when(part < parts):
            record, scratch = (
                k.load(frame.bases + entry.region * WORD) + entry.offset,
                frame.scratch + part * frame.scratch_bytes,
            )
            start = _now(k, frame)
            with k.when(k.invoke(entry.kernel, record, frame.bases, scratch, part, parts, round_number).differs(0)):
                k.code.atomic_rmw("min", k.pointer(state + FAULT * WORD, I64), (number - CANCELLED).ir, "monotonic")
            with k.when(frame.nanoseconds.differs(0)):
                counter = k.pointer(frame.nanoseconds + number * WORD, I64)
                k.code.atomic_rmw("add", counter, (_now(k, frame) - start).ir, "monotonic")


def _now(k: Builder, frame: Frame) -> Value:
    """Nanoseconds, if the call is timed."""
    result, moment = k.variable(0), k.stack(2 * WORD)
    with k.when(frame.nanoseconds.differs(0)):
        k.call("clock_gettime", I32, k.constant(time.CLOCK_MONOTONIC, I32), moment)
        result.set(k.load(moment) * 10**9 + k.load(moment + WORD))
    return result.get()
