"""Proves, without running them, that an executable's commands are safe in every order that their waits allow."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.device_sim import shadow
from torch_tpu.device_sim.command_rules import REMEDY, Broken, CommandRules, check_tables, command_error
from torch_tpu.device_sim.timeline import timeline
from torch_tpu.ir import cost
from torch_tpu.ir.commands import DDR, ELEMENTWISE, Command, Compute, Dma, Repeat, ScatterRows, View
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.graph import Port
from torch_tpu.ir.target import MAX_MEMORY_BYTES
from torch_tpu.ir.tensors import Shape, Span

# Limits on contiguous runs of bytes, which bound the check's memory and its time.
MAX_RUNS_HELD = 2**24
MAX_RUNS = 2**27
RUNS_AT_ONCE = 4096
_SPACING = 2 * MAX_MEMORY_BYTES  # between the memories, in the one address space


def check(executable: Executable) -> None:
    """Raises `VerifyError`, naming the command, unless all of this holds.

    Views are aligned, in bounds and match their ops. Constants are never written, and nothing is read before it is.
    Compute finds its own parameters where it looks for them. Two commands on different engines that touch one byte, one
    of them writing, are ordered by waits. Every output is written. The cycles and traffic in `stats`, if it states any,
    are what the device counts.
    """
    check_tables(executable)
    rules, trace = CommandRules(executable), _Trace(executable)
    trace.add_host(shadow.WRITE, executable.graph.inputs, executable.input_addresses)
    rounds = loop_end = 0
    for index, command in enumerate(executable.commands):
        if index == loop_end:
            rounds = 0
            trace.end_loop()
        try:
            parameters = rules.check(index, command, rounds)
        except Broken as broken:
            raise command_error(executable, index, str(broken)) from None
        trace.add(command, parameters)
        if isinstance(command, Repeat):
            rounds, loop_end = command.rounds, index + 1 + command.length
    trace.add_host(shadow.READ, executable.graph.outputs, executable.output_addresses)
    try:
        trace.replay()
    except shadow.Fault as fault:
        place = f"{executable.target.memories[fault.address // _SPACING].name}+{fault.address % _SPACING:#x}"
        if fault.command > len(executable.commands):
            raise VerifyError(f"No command writes the output at {place}. {REMEDY}") from None
        raise command_error(
            executable, fault.command - 1, fault.rule.format(other=fault.other - 1, place=place)
        ) from None
    _check_counts(executable)


def _check_counts(executable: Executable) -> None:
    stated = executable.stats.cycles, executable.stats.ddr_bytes
    if any(stated) and stated != ((counted := timeline(executable)).cycles, counted.ddr_bytes):
        raise VerifyError(
            f"The program states {stated[0]:,} cycles and {stated[1]:,} bytes of traffic, but the device counts "
            f"{counted.cycles:,} and {counted.ddr_bytes:,}. {REMEDY}"
        )


def _limit(amount: int, most: int) -> None:
    if amount > most:
        raise TpuError(
            "The program's commands touch too many separate ranges to verify. Export it for a smaller batch."
        )


class _Trace:
    """What each row touches. Row 0 uploads the inputs, row i + 1 is command i, and the last downloads the outputs.

    A block is the rows between two drains. A pattern is a range of `_offsets`, with a run of one length at each.
    """

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._engines: list[int] = []
        self._clocks: list[list[int]] = []
        self._latest = [[-1] * cost.engine_count(executable.target)] * cost.engine_count(executable.target)
        self._blocks: list[tuple[int, int]] = []  # the runs of all earlier rows, counted once; and rounds
        self._accesses: list[tuple[int, ...]] = []
        self._patterns: dict[tuple[Shape, tuple[int, ...], int], tuple[int, int, int]] = {}
        self._offsets: list[np.ndarray] = []
        self._doubtful: dict[View, None] | None = None  # what the present loop copies to, if it has a count
        self._offset_count = self._listed_runs = self._unrolled_runs = 0

    def drain(self, rounds: int) -> None:
        _limit(rounds, MAX_RUNS)
        self._blocks.append((self._listed_runs, rounds))

    def end_loop(self) -> None:
        """A loop with a count may not run, so nothing that it copied can pass for parameters afterwards."""
        for view in self._doubtful or ():
            self.drain(1)
            self._touch(shadow.WRITE, view)
        self._doubtful = None
        self.drain(1)

    def add_host(self, mode: int, ports: Sequence[Port], addresses: Sequence[int]) -> None:
        self.drain(1)
        for port, address in zip(ports, addresses, strict=True):
            self._touch(mode, View(DDR, address, (port.tensor.nbytes,), (1,), 1))
        self._finish_row(0, ())

    def add(self, command: Command, parameters: Span) -> None:
        e = self._executable
        if isinstance(command, Repeat):
            if command.count_at:
                self.drain(1)
                self._touch(shadow.READ, command.count_at)
                self._doubtful = {}
            self._finish_row(0, ())
            return self.drain(command.rounds)
        *read, written = views_of(command)
        if self._doubtful is not None and isinstance(command, Dma):
            self._doubtful[written] = None
        if isinstance(command, Compute):
            elementwise = isinstance(e.ops[command.op], ELEMENTWISE)
            for view in read:
                in_place = elementwise and view.offset == written.offset and _same_walk(view, written)
                self._touch(shadow.READ_IN_PLACE if in_place else shadow.READ, view)
            if nbytes := parameters[1] - parameters[0]:
                block = View(written.memory, command.parameters, (nbytes,), (1,), 1)
                self._touch(shadow.READ_PARAMETERS, block, parameters[0])
        else:
            whole = isinstance(command, Dma) and self._pattern(written)[1] == 1 and _same_walk(read[0], written)
            for view in read:
                self._touch(shadow.READ_TO_COPY if whole else shadow.READ, view)
            if isinstance(command, ScatterRows):  # what it does not write must be there already
                self._touch(shadow.READ_IN_PLACE, written)
        self._touch(shadow.WRITE, written)
        self._finish_row(cost.engine(command, e.target), command.waits)

    def replay(self) -> None:
        if not self._accesses:
            return
        record = shadow.Shadow(self._executable.constant_bytes, np.array(self._engines), np.array(self._clocks))
        offsets = np.concatenate(self._offsets)
        first_run, row, mode, address, step, pattern, length, constant = np.array(self._accesses, np.int64).T.copy()
        block_first, rounds = np.array(self._blocks, np.int64).T
        block_runs = np.diff(block_first, append=self._listed_runs)
        block_start, epoch = (np.cumsum(n) - n for n in (block_runs * rounds, rounds))
        done = 0
        while done < self._unrolled_runs:
            position = np.arange(done, min(done + max(RUNS_AT_ONCE, record.segments), self._unrolled_runs))
            block = np.searchsorted(block_start, position, "right") - 1
            turn, listed = np.divmod(position - block_start[block], block_runs[block])
            listed += block_first[block]
            i = np.searchsorted(first_run, listed, "right") - 1
            low = address[i] + turn * step[i] + offsets[pattern[i] + listed - first_run[i]]
            stamp = (epoch[block] + turn) * len(self._engines) + row[i]
            done += record.replay(shadow.Runs(low, low + length[i], stamp, mode[i], constant[i]))
            _limit(record.segments, MAX_RUNS_HELD)
            _limit(record.work, 4 * MAX_RUNS)

    def _finish_row(self, engine: int, waits: tuple[int, ...]) -> None:
        known = self._latest[engine]
        clock = list(map(max, known, *(self._clocks[wait + 1] for wait in waits))) if waits else known.copy()
        clock[engine] = len(self._engines)
        self._latest[engine] = clock
        self._clocks.append(clock)
        self._engines.append(engine)
        _limit(self._unrolled_runs, MAX_RUNS)

    def _touch(self, mode: int, view: View, constant: int = 0) -> None:
        first, count, length = self._pattern(view)
        address = view.memory * _SPACING + view.offset
        self._accesses.append(
            (self._listed_runs, len(self._engines), mode, address, view.step, first, length, constant)
        )
        self._listed_runs += count
        self._unrolled_runs += count * self._blocks[-1][1]

    def _pattern(self, view: View) -> tuple[int, int, int]:
        """Where the view's runs start in the list of offsets, how many there are, and their length."""
        key = view.shape, view.strides, view.itemsize
        if key not in self._patterns:
            length, outer = view.itemsize, []
            for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
                if stride <= length:
                    length += stride * (size - 1)
                elif size > 1:
                    outer.append((stride, size))
            count = math.prod(size for _, size in outer)
            _limit(self._offset_count + count, MAX_RUNS_HELD)
            offsets = np.zeros(1, np.int64)
            for stride, size in outer:
                offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
            self._patterns[key] = self._offset_count, count, length
            self._offsets.append(offsets)
            self._offset_count += count
        return self._patterns[key]


def _same_walk(a: View, b: View) -> bool:
    """Whether each element lies equally far into both views."""
    if a.shape != b.shape or a.itemsize != b.itemsize:
        return False
    return a.strides == b.strides or all(
        n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )
