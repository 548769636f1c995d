"""One self-contained HTML page about a program: a verdict on its error, and its ranges, time and memory."""

import base64
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from torch_tpu.device_sim.timeline import Timeline, timeline
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.diagnostics.memory_use import memory_use
from torch_tpu.diagnostics.profile import modelled_rows
from torch_tpu.diagnostics.report_names import Names
from torch_tpu.diagnostics.report_ranges import extremes, histograms
from torch_tpu.diagnostics.time_use import WORK, spent_by, work_of
from torch_tpu.diagnostics.verdict import verdict_on
from torch_tpu.ir import ops
from torch_tpu.ir.commands import DDR, Compute, Repeat
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, write_atomically
from torch_tpu.ir.formats.text import shape_text, size_text
from torch_tpu.ir.precisions import precision_of
from torch_tpu.quant.calibration.table import CalibrationTable

_FILES = Path(__file__).with_name("report_files")
_SCRIPTS = ("charts.js", "errors.js", "time.js", "ranges.js", "tables.js")


def write_report(
    path: PathLike, executable: Executable, comparison: Any = None, table: Any = None, name: str = ""
) -> None:
    """`table` is a `CalibrationTable`, and `name` the model's. The page says how to get what is missing."""
    if comparison is not None and not isinstance(comparison, Comparison):
        raise TpuError(f"comparison is a {type(comparison).__name__}. Pass what torch_tpu.compare returns.")
    if table is not None and not isinstance(table, CalibrationTable):
        raise TpuError(f"table is a {type(table).__name__}. Pass the table that torch_tpu.calibrate yields.")
    times, names = timeline(executable), Names(executable, comparison, table)
    comparison = comparison and names.renamed(comparison)
    verdict = comparison and verdict_on(comparison, executable.target.precisions, extremes(table))
    drawn = [{"layer": names.number(names.of_key(key)), **each} for key, each in histograms(table, comparison)]
    widened = None if table is None else [(names.of_key(each.key), each) for each in table._contents.widenings]
    measured = {*names.numbered, *(layer.name for layer in (comparison.layers if comparison else ()))}
    rows, groups = _rows(executable, times, names, comparison, measured), list(_groups(executable, times, names))
    memories = [_memory(executable, times, names, index) for index in reversed(range(len(executable.memory_bytes)))]
    data = {
        "cycles": max(times.cycles, 1),
        "engines": times.engine_names,
        "work": WORK,
        "commands": _commands(executable, times, names),
        "groups": [group["span"] for group in groups],
        "memories": [memory["chart"] for memory in memories],
        "errors": [_error(layer, names) for layer in comparison.layers] if comparison else [],
        "culprits": [names.number(culprit.layer.name) for culprit in verdict.culprits] if verdict else [],
        "trouble": bool(verdict) and verdict.grade == "bad",
        "histograms": drawn,
    }
    page = _render(
        name=name,
        executable=executable,
        comparison=comparison,
        verdict=verdict,
        run=spent_by(executable, times, [None] * len(executable.ops))[None],
        readers=_readers(comparison),
        widened=widened,
        rows=rows,
        groups=groups,
        memories=memories,
        names=names,
        data=data,
    )
    write_atomically(path, page.encode(errors="backslashreplace"))


def _render(**values: Any) -> str:
    script = "\n".join((_FILES / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(size=size_text, shape=shape_text, count="{:,}".format, percent="{:.1%}".format)
    return environment.get_template("report.html.jinja").render(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=(_FILES / "report.css").read_text(encoding="utf-8"),
        **values,
    )


def _rows(
    executable: Executable, times: Timeline, names: Names, comparison: Comparison | None, measured: set[str]
) -> list[dict[str, Any]]:
    """The layers in running order, after the states and those inputs that are `measured`."""
    graph, figures = executable.graph, defaultdict[str, Counter[str]](Counter)
    ports = {port.name: "input" for port in graph.arguments if port.name in measured}
    ports |= {state.name: "state" for state in graph.states}
    kinds: dict[str, list[str]] = {name: [] for name in ports}
    for row in modelled_rows(executable, times):
        kinds.setdefault(names.of_op(row.layer), []).extend(row.kind.split("+"))
        figures[names.of_op(row.layer)].update(macs=row.macs, ddr_bytes=row.ddr_bytes)
    by_work = sorted(graph.walk(), key=lambda op: op.macs)
    precisions = {names.of_op(op.name): precision_of(op) for op in by_work if not isinstance(op, ops.Movement)}
    sources = {names.of_op(op.name): op.source for op in by_work}
    errors = {layer.name: layer for layer in reversed(comparison.layers)} if comparison else {}
    spent = spent_by(executable, times, [names.of_op(op.name) for op in executable.ops])
    return [
        {
            "number": names.number(name),
            "name": name,
            "kind": ports.get(name) or "+".join(dict.fromkeys(kind)),
            "precision": errors[name].precision if name in errors else precisions.get(name, ""),
            "source": sources.get(name, ""),
            "error": errors.get(name),
            "macs": figures[name]["macs"],
            "ddr_bytes": figures[name]["ddr_bytes"],
            "spent": spent[name],
        }
        for name, kind in kinds.items()
    ]


def _readers(comparison: Comparison | None) -> dict[str, Layer | None]:
    """The first layer that reads each layer. An input has no source line, and its reader has."""
    layers = {layer.name: layer for layer in comparison.layers} if comparison else {}
    return {name: next(filter(None, map(layers.get, layer.neighbours)), None) for name, layer in layers.items()}


def _commands(executable: Executable, times: Timeline, names: Names) -> list[list[int]]:
    """Rows of index, engine, work, layer, start, cycles, rounds and period."""
    layers, work = [names.number(names.of_op(op.name)) for op in executable.ops], work_of(executable)
    columns = np.array((times.engine, times.start, times.end - times.start, times.rounds, times.period)).T.tolist()
    return [
        [index, engine, WORK.index(work[index]), layers[command.op], *when]
        for index, (command, (engine, *when)) in enumerate(zip(executable.commands, columns, strict=True))
        if not isinstance(command, Repeat)
    ]


def _groups(executable: Executable, times: Timeline, names: Names) -> Iterator[dict[str, Any]]:
    """A group has the cycles of its layers. The ops of no group, which only copy, come last as one."""
    homes = {op: number for number, group in enumerate(executable.groups) for op in group.ops}
    labels = [homes.get(op, len(executable.groups)) for op in range(len(executable.ops))]
    spent, finish, traffic = spent_by(executable, times, labels), times.finish, times.traffic * times.rounds
    members = defaultdict(list)
    for index, command in enumerate(executable.commands):
        members[labels[command.op]].append(index)
    for number, indices in sorted(members.items()):
        computes = [index for index in indices if isinstance(executable.commands[index], Compute)]
        own = sorted({executable.commands[index].op for index in indices})
        layers = list(dict.fromkeys(names.of_op(executable.ops[op].name) for op in own))
        yield {
            "slices": executable.groups[number].slices if computes else None,
            "layers": layers,
            "numbers": list(map(names.number, layers)),
            "span": [int(times.start[computes].min()), int(finish[computes].max())] if computes else None,
            "spent": spent[number],
            "commands": len(indices),
            "ddr_bytes": int(traffic[indices].sum()),
        }


def _memory(executable: Executable, times: Timeline, names: Names, index: int) -> dict[str, Any]:
    """A buffer in the chart is its layer, role, offset, bytes, start and end, and the layers that view it."""
    use, memory = memory_use(executable, times, index), executable.target.memories[index]
    buffers = [
        [
            names.number(names.of_tensor(each.name)),
            names.role_of(each.name),
            *(each.offset, each.nbytes, each.start, each.end),
            sorted({names.number(names.of_tensor(view)) for view in each.views}),
        ]
        for each in sorted(use.tenancies, key=lambda each: (each.start, each.offset))
    ]
    return {
        "title": f"{memory.name} arena" if index == DDR else memory.name,
        "size": memory.size,
        "use": use,
        "live": [(names.of_tensor(each.name), names.role_of(each.name), each.nbytes) for each in use.at_peak],
        "chart": {"base": use.base, "bytes": use.highest, "peak": [use.peak_cycle, use.peak_bytes], "buffers": buffers},
    }


def _error(layer: Layer, names: Names) -> list[Any]:
    """JSON has no infinity, so figures that are not finite go as text."""
    figures = map(float, (layer.sqnr_db, layer.cosine, layer.euclidean, layer.share, layer.clipped))
    return [names.number(layer.name), *(round(x, 6) if math.isfinite(x) else repr(x) for x in figures)]
