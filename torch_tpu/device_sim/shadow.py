"""A record of who last wrote and read each byte, against which reads and writes are replayed many at a time.

All memories are laid end to end in one address space. The record is kept by segments, ranges with one history, so the
work follows the number of contiguous runs and not the number of bytes. A batch of runs cuts the segments into cells;
sorting its touches by cell, then by time, puts each beside the ones that it can conflict with.

A stamp is epoch × commands + index, where each drain of the engines begins an epoch.
"""

from typing import NamedTuple

import numpy as np

Array = np.ndarray

# What a run does. An input that the output overwrites in place is read without leaving a trace. A contiguous copy is
# a READ_TO_COPY, and straight after it a WRITE.
READ, READ_IN_PLACE, READ_PARAMETERS, READ_TO_COPY, WRITE = range(5)

# The rows of the record; each engine's last read follows. For a copy of a constant, ORIGIN is that constant's address
# minus the copy's.
WRITER, ORIGIN, READERS = range(3)
NEVER, NO_ORIGIN = -1, 1 << 62
TOUCHES_AT_ONCE = 2**18


class Runs(NamedTuple):
    """Ranges of bytes, in the commands' order. `constant` is the DDR address that parameters must come from."""

    low: Array
    high: Array
    stamp: Array
    mode: Array
    constant: Array


class Fault(Exception):
    """`rule` has places for `{other}`, a command, and for `{place}`."""

    def __init__(self, rule: str, command: int, other: int, address: int) -> None:
        self.rule, self.command, self.other, self.address = rule, command, other, address


class Shadow:
    """`clocks[i, e]` is the last command of engine e that has surely finished by the time that command i has."""

    def __init__(self, constant_bytes: int, engines: Array, clocks: Array) -> None:
        self._engines, self._clocks = engines, clocks
        self._starts = np.array([-1, constant_bytes], np.int64)
        self._record = np.full((READERS + clocks.shape[1], 2), NEVER, np.int64)
        self._record[:READERS] = (0, NEVER), (0, NO_ORIGIN)
        self.work = 0

    @property
    def segments(self) -> int:
        return len(self._starts)

    def replay(self, runs: Runs) -> int:
        """Replays as many of the runs as suit one batch, and returns how many. Raises `Fault`."""
        edges = np.sort(np.concatenate([self._starts, runs.low, runs.high]))
        edges = edges[np.append(True, edges[1:] != edges[:-1])]
        first = np.searchsorted(edges, runs.low)
        widths = np.searchsorted(edges, runs.high) - first
        ends = np.cumsum(widths)
        count = max(int(np.searchsorted(ends, max(TOUCHES_AT_ONCE, 4 * len(edges)))), 2)
        count = min(count, len(ends))
        count -= int(runs.mode[count - 1] == READ_TO_COPY)
        run = np.repeat(np.arange(count), widths[:count])
        keys = np.sort((np.arange(len(run)) + (first - ends + widths)[run]) << 32 | run)
        record = self._record[:, np.searchsorted(self._starts, edges, "right") - 1]
        self._apply(runs, keys >> 32, keys & 0xFFFFFFFF, edges, record)
        differs = np.append(True, (record[:, 1:] != record[:, :-1]).any(0))
        self._starts, self._record = edges[differs], record[:, differs]
        self.work += len(keys) + len(edges)
        return count

    def _apply(self, runs: Runs, cell: Array, run: Array, edges: Array, record: Array) -> None:
        """Checks the touches (`cell`, `run`), and brings `record` up to date."""
        stamp, mode = runs.stamp[run], runs.mode[run]
        writes = mode == WRITE
        write_at = np.append(np.flatnonzero(writes), len(run) - 1)  # the extra entry stands for "none"
        write_cell = np.append(cell[writes], -1)
        through = np.cumsum(writes)
        before = through - writes - 1
        follows_write, precedes_write = write_cell[before] == cell, write_cell[through] == cell
        writer_run = run[write_at[before]]
        writer = np.where(follows_write, runs.stamp[writer_run], record[WRITER, cell])

        origins = np.full(len(runs.low) + 1, NO_ORIGIN)

        def origin_at(touches: Array) -> Array:
            return np.where(follows_write[touches], origins[writer_run[touches]], record[ORIGIN, cell[touches]])

        sources = np.flatnonzero(mode == READ_TO_COPY)
        for _ in range(self._clocks.shape[1] - 1):  # a constant moves inwards by one memory a copy
            least, most = np.full(len(runs.low), NO_ORIGIN), np.full(len(runs.low), -NO_ORIGIN)
            np.minimum.at(least, run[sources], seen := origin_at(sources))
            np.maximum.at(most, run[sources], seen)
            copies = np.flatnonzero((least == most) & (most != NO_ORIGIN))
            origins[copies + 1] = least[copies] + runs.low[copies] - runs.low[copies + 1]

        faults: list[tuple[int, str, int, int]] = []

        def forbid(rule: str, touches: Array, others: Array) -> None:
            if len(touches):
                worst = np.argmin(run[touches])
                faults.append((run[touches[worst]], rule, others[worst], edges[cell[touches[worst]]]))

        def demand_order(earlier: Array, touches: Array) -> None:
            same, loose = earlier == stamp[touches], self._unordered(earlier, stamp[touches])
            forbid("it does not write what it reads, at {place}", touches[same], earlier[same])
            forbid("a wait orders it after command {other}, which also touches {place}", touches[loose], earlier[loose])

        unwritten = np.flatnonzero((writer == NEVER) & ~writes)
        forbid("bytes are written before they are read, at {place}", unwritten, unwritten)
        demand_order(writer, np.arange(len(run)))
        traced = ~writes & (mode != READ_IN_PLACE)
        overwritten = traced & precedes_write
        demand_order(stamp[overwritten], write_at[through[overwritten]])
        first_writes = np.flatnonzero(writes & ~follows_write)
        for readers in record[READERS:]:
            demand_order(readers[cell[first_writes]], first_writes)
        needed = np.flatnonzero(mode == READ_PARAMETERS)
        wrong = needed[origin_at(needed) != (runs.constant - runs.low)[run[needed]]]
        forbid("its own parameters have been loaded, at {place}", wrong, wrong)
        count = len(self._engines)
        if faults:
            at, rule, other, address = min(faults, key=lambda fault: fault[0])
            raise Fault(rule, int(runs.stamp[at]) % count, int(other) % count, int(address))

        last = writes & ~precedes_write
        record[WRITER, cell[last]], record[ORIGIN, cell[last]] = stamp[last], origins[run[last]]
        record[READERS:, cell[last]] = NEVER
        standing = traced & ~precedes_write
        np.maximum.at(record, (READERS + self._engines[stamp[standing] % count], cell[standing]), stamp[standing])

    def _unordered(self, earlier: Array, later: Array) -> Array:
        (epoch, index), (later_epoch, later_index) = (np.divmod(s, len(self._engines)) for s in (earlier, later))
        return (epoch == later_epoch) & (self._clocks[later_index, self._engines[index]] < index)
