"""Where a program's cycles, traffic and host time go, by layer; as CSV, and as a Perfetto trace."""

import csv
import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.device_sim.timeline import Timeline, timeline
from torch_tpu.diagnostics.spreadsheet import csv_text, unguarded
from torch_tpu.diagnostics.time_use import spent_by
from torch_tpu.ir.commands import Command, Compute, Repeat
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, read_text, write_atomically
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.graph import Scan

MAX_CSV_BYTES = 2**26
MAX_TRACE_EVENTS = 500_000


class Row(NamedTuple):
    """One layer, which may be several ops. `cycles` sums over the rows to the program's.

    It is `compute_cycles` plus `stall_cycles`, in which compute stood idle for this layer's copies. `utilisation` is
    its MACs over what the chip could do in that time. Host times are the simulator's, over `runs` runs.
    """

    layer: str
    kind: str
    macs: int
    cycles: int
    compute_cycles: int
    stall_cycles: int
    dma_cycles: int
    dma_bytes: int
    ddr_bytes: int
    utilisation: float
    runs: int = 0
    host_ms: float = 0.0
    host_min_ms: float = 0.0
    host_max_ms: float = 0.0


_MODELLED = Row._fields.index("runs")


def modelled_rows(executable: Executable, times: Timeline | None = None) -> list[Row]:
    """The cost model's figures, which need no run."""
    times = times or timeline(executable)
    kinds: dict[str, dict[str, None]] = defaultdict(dict)
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for op in (*executable.graph.walk(), *executable.ops):
        kinds[op.name][op.kind] = None
    for op in executable.graph.ops:
        for part, rounds in [(inner, op.steps) for inner in op.body.ops] if isinstance(op, Scan) else [(op, 1)]:
            sums[part.name]["macs"] += part.macs * rounds
    columns = (_layer_names(executable), times.rounds.tolist(), times.traffic.tolist())
    for command, name, rounds, traffic in zip(executable.commands, *columns, strict=True):
        sums[name].update(bytes=_moved(command) * rounds, ddr=traffic * rounds)
    rows, spent = [], spent_by(executable, times, [op.name for op in executable.ops])
    for name, kind in kinds.items():
        own, time = sums[name], spent[name]
        cycles = time.cycles, time.compute, time.stalls.total(), time.dma.total()
        use = round(own["macs"] / (time.cycles * executable.target.macs_per_cycle), 4) if time.cycles else 0.0
        rows.append(Row(name, "+".join(kind), own["macs"], *cycles, own["bytes"], own["ddr"], use))
    return rows


def profile(executable: Executable, arrays: Sequence[np.ndarray], *, runs: int = 5) -> list[Row]:
    """The modelled figures, with the host's time for each layer on one thread, after one run to warm up."""
    from torch_tpu.device_sim.device import Device

    if runs < 1:
        raise TpuError(f"A profile cannot have {runs} runs. Ask for at least one.")
    rows, device = modelled_rows(executable), Device(executable)
    position = {row.layer: i for i, row in enumerate(rows)}
    row_of = np.array([position[name] for name in _layer_names(executable)], np.intp)
    device.run(arrays)
    ms = 1e3 * np.array([np.bincount(row_of, device.trace(arrays).seconds, len(rows)) for _ in range(runs)])
    return [
        row._replace(runs=runs, host_ms=float(t.mean()), host_min_ms=float(t.min()), host_max_ms=float(t.max()))
        for row, t in zip(rows, ms.T, strict=True)
    ]


def merge(profiles: Sequence[Sequence[Row]]) -> list[Row]:
    """Several profiles of one program, as if all their runs had been made together."""
    if len({tuple(row[1:_MODELLED] for row in rows) for rows in profiles}) != 1:
        raise TpuError("These profiles' layers or modelled cycles differ. Merge runs of one program on one target.")
    merged = []
    for same in zip(*profiles, strict=True):
        timed = [row for row in same if row.runs] or list(same)
        runs = sum(row.runs for row in timed)
        mean = sum(row.host_ms * row.runs for row in timed) / max(runs, 1)
        least, most = min(row.host_min_ms for row in timed), max(row.host_max_ms for row in timed)
        merged.append(same[0]._replace(runs=runs, host_ms=mean, host_min_ms=least, host_max_ms=most))
    return merged


def write_csv(path: PathLike, rows: Sequence[Row]) -> None:
    rounded = ([round(cell, 6) if isinstance(cell, float) else cell for cell in row] for row in rows)
    write_atomically(path, csv_text(Row._fields, rounded))


def read_csv(path: PathLike) -> list[Row]:
    reader = csv.reader(io.StringIO(read_text(path, "profile", MAX_CSV_BYTES)))
    readers: list[Any] = [unguarded if kind is str else kind for kind in Row.__annotations__.values()]
    try:
        lines = filter(any, reader)
        if next(lines, None) != list(Row._fields):
            raise ValueError("the header is not a profile's")
        rows = []
        for cells in lines:
            if len(cells) != len(readers):
                raise ValueError(f"there are {len(cells)} columns, not {len(readers)}")
            if not cells[1].strip():
                raise ValueError(f"{cells[0]!r:.40} has no kind of op, so it is no layer; remove any row of totals")
            rows.append(Row(*(read(cell) for read, cell in zip(readers, cells, strict=True))))
            if not all(0 <= number < 2**63 for number in rows[-1][2:]):  # type: ignore[operator]
                raise ValueError("a figure is negative or too large")
    except (ValueError, csv.Error) as error:
        raise TpuError(f"{path}, line {max(reader.line_num, 1)}: {error}. Give a CSV that `profile` wrote.") from None
    return rows


def write_trace(path: PathLike, executable: Executable) -> None:
    """A track for each engine, in the JSON that ui.perfetto.dev opens. One cycle is shown as one nanosecond.

    Where loops would make over MAX_TRACE_EVENTS events, each shows its first rounds, and one slice for the rest.
    """
    times, names = timeline(executable), _layer_names(executable)
    looped = int((times.rounds > 1).sum())
    most_rounds = max(MAX_TRACE_EVENTS // max(looped, 1), 1) if times.rounds.sum() > MAX_TRACE_EVENTS else math.inf
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": executable.target.name}}
    ]
    for track, name in enumerate((*times.engine_names, "loops"), 1):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}})

    def add(name: str, kind: str, track: int, start: int, cycles: int, **details: int) -> None:
        when = {"ts": start / 1000, "dur": cycles / 1000}
        events.append({"ph": "X", "name": name, "cat": kind, "pid": 1, "tid": track + 1, **when, "args": details})

    columns = (column.tolist() for column in (times.engine, times.start, times.end, times.rounds, times.period))
    for index, (command, engine, start, end, rounds, period) in enumerate(
        zip(executable.commands, *columns, strict=True)
    ):
        if isinstance(command, Repeat):
            period, shown = int(times.period[index + 1]) if command.length else 0, int(min(command.rounds, most_rounds))
            add(names[index], "repeat", len(times.engine_names), start, period * shown, rounds=shown)
            if rest := command.rounds - shown:
                add(f"{rest} more rounds", "repeat", len(times.engine_names), start + period * shown, period * rest)
            continue
        kind = executable.ops[command.op].kind if isinstance(command, Compute) else "dma"
        for turn in range(int(min(rounds, most_rounds))):
            add(names[index], kind, engine, start + turn * period, end - start, command=index, bytes=_moved(command))
    write_atomically(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":")))


def _layer_names(executable: Executable) -> list[str]:
    return [executable.ops[command.op].name for command in executable.commands]


def _moved(command: Command) -> int:
    """A gather's indices count, but not the rows that it leaves in the table."""
    views = () if isinstance(command, Compute) else views_of(command)[1:]
    return sum(math.prod(view.shape) * view.itemsize for view in views)
