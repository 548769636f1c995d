"""One self-contained HTML page about a program: its error, ranges, time and memory."""

import base64
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from torch_tpu.device_sim.timeline import Timeline, timeline
from torch_tpu.diagnostics.profile import modelled_rows
from torch_tpu.ir.commands import DDR, Compute, Dma, Repeat
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, write_atomically
from torch_tpu.ir.formats.text import shape_text, size_text

HISTOGRAM_BARS = 64
_FILES = Path(__file__).with_name("report_files")
_LOAD, _STORE, _COMPUTE = range(3)


def write_report(
    path: PathLike, executable: Executable, comparison: Any = None, table: Any = None, name: str = ""
) -> None:
    """`comparison` is a `Comparison` and `table` a `CalibrationTable`. The page says what is missing without them."""
    if comparison is not None and not hasattr(comparison, "layers"):
        raise TpuError(f"comparison is a {type(comparison).__name__}. Pass what torch_tpu.compare returns.")
    if table is not None and not hasattr(table, "_distributions"):
        raise TpuError(f"table is a {type(table).__name__}. Pass the table that torch_tpu.calibrate yields.")
    times = timeline(executable)
    rows, names = modelled_rows(executable, times), _Names()
    groups = list(_groups(executable, times))
    data = {
        "cycles": max(times.cycles, 1),
        "engines": times.engine_names,
        "commands": _commands(executable, times, names),
        "groups": [[group["start"], group["start"] + group["cycles"]] for group in groups],
        "memories": list(_memories(executable, times, names)),
        "errors": [_error(layer) for layer in comparison.layers] if comparison is not None else [],
        "histograms": [_histogram(*each) for each in table._distributions()] if table is not None else [],
        "names": list(names),
    }
    script = (_FILES / "report.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(size=size_text, shape=shape_text, count="{:,}".format, percent="{:.1%}".format)
    page = environment.get_template("report.html.jinja").render(
        executable=executable,
        stats=executable.stats,
        comparison=comparison,
        rows=rows,
        groups=groups,
        data=data,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=(_FILES / "report.css").read_text(encoding="utf-8"),
    )
    write_atomically(path, page.encode(errors="backslashreplace"))


class _Names(dict[str, int]):
    """Numbers each name as it is first asked for."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))


def _commands(executable: Executable, times: Timeline, names: _Names) -> list[list[int]]:
    """Rows of index, engine, sort, name, start, cycles, rounds and period."""
    columns = (times.engine, times.start, times.end - times.start, times.rounds, times.period)
    rows = []
    for index, (command, (engine, *when)) in enumerate(
        zip(executable.commands, np.array(columns).T.tolist(), strict=True)
    ):
        if not isinstance(command, Repeat):
            outwards = isinstance(command, Dma) and command.target.memory <= command.source.memory
            sort = _COMPUTE if isinstance(command, Compute) else _STORE if outwards else _LOAD
            rows.append([index, engine, sort, names[executable.ops[command.op].name], *when])
    return rows


def _span(times: Timeline, finish: np.ndarray, first: int, last: int) -> tuple[int, int]:
    """From command `first`'s start to command `last`'s end. Beyond the list means the run's own start or end."""
    count = len(times.start)
    start = int(times.start[first]) if 0 <= first < count else 0 if first < 0 else times.cycles
    return start, max(int(finish[last]) if 0 <= last < count else 0 if last < 0 else times.cycles, start)


def _groups(executable: Executable, times: Timeline) -> Iterator[dict[str, Any]]:
    finish, traffic = times.finish, times.traffic * times.rounds
    for group in executable.groups:
        commands = slice(max(group.first, 0), group.last + 1)
        start, end = _span(times, finish, group.first, group.last)
        yield {
            "layers": list(dict.fromkeys(executable.ops[op].name for op in group.ops)),
            "slices": group.slices,
            "start": start,
            "cycles": int(finish[commands].max(initial=end)) - start,
            "commands": len(finish[commands]),
            "ddr_bytes": int(traffic[commands].sum()),
        }


def _memories(executable: Executable, times: Timeline, names: _Names) -> Iterator[dict[str, Any]]:
    """Innermost first. A buffer is its name, offset, bytes, start and end. DDR shows only its arena."""
    finish = times.finish
    for index, memory in reversed(list(enumerate(executable.target.memories))):
        base = executable.constant_bytes if index == DDR else 0
        buffers = [
            [names[p.name], p.offset, p.nbytes, *_span(times, finish, p.first, p.last)]
            for p in executable.placements
            if p.memory == index and p.offset >= base
        ]
        used = executable.memory_bytes[index] - base
        title = f"{memory.name} arena" if index == DDR else memory.name
        note = (
            f"{size_text(used)} after {size_text(base)} of constants"
            if index == DDR
            else f"{size_text(used)} of {size_text(memory.size)}"
        )
        yield {"title": title, "note": note, "base": base, "bytes": used, "buffers": buffers}


def _error(layer: Any) -> list[Any]:
    """JSON has no infinity, so figures that are not finite go as text."""
    figures = map(float, (layer.sqnr_db, layer.cosine, layer.euclidean, layer.share))
    return [layer.name, *(round(x, 6) if math.isfinite(x) else repr(x) for x in figures)]


def _histogram(name: str, edges: np.ndarray, counts: np.ndarray, clip: tuple[float, float]) -> dict[str, Any]:
    """Redraws the bins as a few bars, over the values seen and the clip points."""
    edges, seen = np.asarray(edges, np.float64), np.flatnonzero(counts)
    low, high = (edges[seen[0]], edges[seen[-1] + 1]) if len(seen) else clip
    low, high = float(min(low, clip[0])), float(max(high, clip[1]))
    total = np.append(0, np.cumsum(counts, dtype=np.float64))
    bars = np.diff(np.interp(np.linspace(low, high, HISTOGRAM_BARS + 1), edges, total))
    centres = (edges[1:] + edges[:-1]) / 2
    margin = np.diff(edges) / 2
    outside = (centres + margin <= clip[0]) | (centres - margin > clip[1])
    clipped = float(np.asarray(counts)[outside].sum() / max(total[-1], 1))
    heights = np.ceil(99 * np.log1p(bars) / max(np.log1p(bars.max()), 1e-9)).astype(int).tolist()
    return {"name": name, "range": [low, high], "clip": [*map(float, clip)], "clipped": clipped, "bars": heights}
