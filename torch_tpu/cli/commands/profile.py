"""`torch-tpu profile`: cycles, traffic and host time by layer."""

from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions, SampleOptions, output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError


def profile(
    names: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM|MODEL|CSV...", help="What to profile, and any earlier profiles to merge."),
    ],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    path: Annotated[Path | None, output_option("A CSV file for the rows.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="A Perfetto trace of the engines.")] = None,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="Runs over which host time is measured.")] = 5,
) -> Result:
    """A row for each layer: MACs, cycles, stalls, DMA bytes, utilisation and host time."""
    from torch_tpu.cli.job import Job
    from torch_tpu.diagnostics import profile

    sources = [name for name in names if Path(name).suffix.lower() != ".csv"]
    if len(sources) > 1 or (trace and not sources):
        raise TpuError("A profile or a trace is of one program or model. Give one, and any CSV files to merge.")
    profiles = [profile.read_csv(name) for name in names if name not in sources]
    for name in sources:
        job = Job(name, data, model, compiling, ports)
        executable, arrays = job.executable, job.first_inputs()
        with output.working("Profiling"):
            profiles.append(profile.profile(executable, arrays, runs=runs))
            if trace:
                profile.write_trace(trace, executable)
    rows = profile.merge(profiles)
    if path:
        profile.write_csv(path, rows)
    figures = [(r.macs, r.cycles, r.stall_cycles, r.dma_bytes) for r in rows]
    cells: list[tuple[object, ...]] = [
        (r.layer, r.kind, *n, f"{r.utilisation:.1%}", f"{r.host_ms:.3f}") for r, n in zip(rows, figures, strict=True)
    ]
    totals = [sum(n[column] for n in figures) for column in range(4)]
    cells.append(("total", "", *totals, "", f"{sum(r.host_ms for r in rows):.3f}"))
    header = ("layer", "ops", "MACs", "cycles", "stalls", "DMA bytes", "utilisation", "host ms")
    text = [output.table(header, cells), *(f"Wrote {file}." for file in (path, trace) if file)]
    return Result({"layers": rows, "cycles": totals[1], "csv": path, "trace": trace}, text)
