"""The command loop, which each thread of a call runs.

The launches are cut into phases, whose launches may run side by side, and each phase into parts. A thread takes the
part with its own number, and any other that is still free after a short wait. So a thread that starts late, or has lost
its core, holds the others up only while it is inside a part. A phase starts when all earlier parts are done.

Nothing relies on x86's order of memory accesses. A part ends by adding to DONE with release order, and a thread reads
DONE with acquire order before it claims the next. Only read-modify-writes change DONE, so they form one release
sequence, and a thread that sees a phase's total sees all that its parts wrote. Outside a part that it has claimed, a
thread touches only the table, the frame and the state.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.primitives import pause
from torch_tpu.device_sim.codegen.values import I32, I64, Value

LINE = 16  # words: counters that different threads write lie this far apart
DONE, FAULT, CLAIMS = 0, LINE, 2 * LINE  # indices in a call's state: a claim for each part, then the counts
CANCELLED = 2**62  # as the count of parts done, it lets every thread out
UNFINISHED = 1

_SPINS_BEFORE_TAKING = 24
_SPINS_BEFORE_YIELDING = 400
_SPINS_BEFORE_SLEEPING = 1500
_SLEEP_MICROSECONDS = 50


class Stretch(NamedTuple):
    """Phases that run `rounds` times. Ranges, here and below, are byte offsets in the table.

    If `count_region` is not 0, they run fewer times where the 32-bit integer at `count_offset` in that region is less.
    """

    first: Word
    last: Word
    rounds: Word
    count_region: Word = 0
    count_offset: Word = 0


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


STRETCH_BYTES, PHASE_BYTES, ENTRY_BYTES = (WORD * len(record._fields) for record in (Stretch, Phase, Entry))


def command_loop(k: Builder) -> None:
    """Takes (frame, state, thread, budget). Returns UNFINISHED, to be called again, once it has done `budget` of work.

    The state's FAULT is 0, or the number of the first entry that found a fault, minus CANCELLED.
    """
    frame_address, state, thread, budget = k.arguments[:4]
    frame = Reader(k, frame_address).take(Frame)
    turns, left = _Turns(k, state, thread), k.variable(budget)

    def run_part(phase: Phase, round_number: Value, part: Value) -> None:
        _run_part(k, frame, phase, state, part, round_number)
        left.set(left - phase.work)

    for stretch_offset in k.range(0, frame.stretches_end, STRETCH_BYTES):
        stretch = Reader(k, frame.table + stretch_offset).take(Stretch)
        rounds = k.variable(stretch.rounds)
        with k.when(stretch.count_region.differs(0)):
            # One thread reads the count for all, since its memory may be reused before a late one gets here.
            latch = state + (CLAIMS + frame.threads * LINE + stretch_offset // STRETCH_BYTES) * WORD
            turns.share(k.constant(1), functools.partial(_latch_count, k, frame, stretch, latch))
            rounds.set(k.load(latch))
        for round_number in k.range(rounds):
            for phase_offset in k.range(stretch.first, stretch.last, PHASE_BYTES):
                phase = Reader(k, frame.table + phase_offset).take(Phase)
                with k.when(left < 0, likely=False):
                    k.code.ret(I64(UNFINISHED))
                turns.share(phase.most_parts.min(frame.threads), functools.partial(run_part, phase, round_number))


class _Turns:
    """One thread's place in a call: the turns that it has passed, and how many parts they had."""

    def __init__(self, k: Builder, state: Value, thread: Value) -> None:
        self._k, self._state, self._thread = k, state, thread
        self._turn, self._goal = k.variable(0), k.variable(0)

    def share(self, parts: Value, run: Callable[[Value], None]) -> None:
        """Runs each part on one thread or another, and waits for them all."""
        k, thread, turn, done = self._k, self._thread, self._turn, self._state + DONE * WORD
        turn.set(turn + 1)
        self._goal.set(self._goal + parts)
        spins = k.variable(0)
        with k.repeat(lambda: _read(k, done) < self._goal):
            part = (spins < _SPINS_BEFORE_TAKING).select(thread, (thread + spins) % parts)
            claim, mine = self._state + (CLAIMS + part * LINE) * WORD, k.variable(0)
            may_take = (part < parts) & (spins.equals(0) | (spins >= _SPINS_BEFORE_TAKING))
            with k.when(may_take), k.when(_read(k, claim) < turn):
                mine.set(Value(k.code, k.code.atomic_rmw("max", k.pointer(claim, I64), turn.ir, "acq_rel")) < turn)
            with k.either(mine.differs(0)) as (work, wait):
                with work:
                    run(part)
                    k.code.atomic_rmw("add", k.pointer(done, I64), I64(1), "acq_rel")
                with wait:
                    pause(k)
                    with k.when(spins > _SPINS_BEFORE_YIELDING):
                        k.call("sched_yield", I32)
                    with k.when(spins > _SPINS_BEFORE_SLEEPING):
                        k.call("usleep", I32, k.constant(_SLEEP_MICROSECONDS, I32))
            spins.set(spins + 1)


def _read(k: Builder, address: Value) -> Value:
    return Value(k.code, k.code.load_atomic(k.pointer(address, I64), "acquire", WORD, typ=I64))


def _latch_count(k: Builder, frame: Frame, stretch: Stretch, latch: Value, part: Value) -> None:
    count = k.load(k.load(frame.bases + stretch.count_region * WORD) + stretch.count_offset, I32)
    k.store(latch, count.to(I64).clamp(0, stretch.rounds))


def _run_part(k: Builder, frame: Frame, phase: Phase, state: Value, part: Value, round_number: Value) -> None:
    """Entries after one that found a fault do not run, so a failed call leaves a program's states as they were."""
    for offset in k.range(phase.first, phase.last, ENTRY_BYTES):
        entry = Reader(k, frame.table + offset).take(Entry)
        parts, number = entry.most_parts.min(frame.threads), (offset - frame.entries) // ENTRY_BYTES
        with k.when((part < parts) & (_read(k, state + FAULT * WORD) >= number - CANCELLED)):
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
