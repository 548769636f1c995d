"""`torch-tpu bench`: time, memory and modelled cycles."""

import re
import resource
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions, SampleOptions, SourceName
from torch_tpu.cli.output import Result


def bench(
    name: SourceName,
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Timed runs.")] = 20,
    warmup: Annotated[int, typer.Option(metavar="N", min=0, help="Untimed runs before them.")] = 3,
) -> Result:
    """Times the simulator, beside eager for a model, with peak memory and modelled cycles.

    Without samples it runs on noise. OMP_NUM_THREADS sets the threads.
    """
    from torch_tpu.cli import summaries
    from torch_tpu.cli.job import Job
    from torch_tpu.ir.formats.text import size_text
    from torch_tpu.program import run_arrays, thread_count

    job = Job(name, data, model, compiling, ports)
    program, arrays = job.program, job.arrays()
    calls: dict[str, Callable[[], Any]] = {"device": lambda: run_arrays(program, arrays)}
    if not job.is_saved:
        arguments = job.model.example()
        calls["eager"] = lambda: job.model.eager(arguments)
    times = {title: _timed(call, title, warmup, repeats) for title, call in calls.items()}
    stats, peak, memories = program.stats, _peak_bytes(), summaries.memories([program])
    facts = {"repeats": repeats, "threads": thread_count(), "milliseconds": times, "peak_host_bytes": peak}
    facts |= {"memories": memories, "cycles": stats.cycles, "roofline_cycles": stats.roofline_cycles}
    shown = {
        "runs": f"{repeats:,}, on {thread_count()} threads",
        "peak host memory": f"{size_text(peak)}, for the whole process",
        "device memory": summaries.memories_text(memories),
        "modelled cycles": f"{stats.cycles:,} (roofline {stats.roofline_cycles:,})",
    }
    rows = [(title, *(f"{ms:.3f}" for ms in figures.values())) for title, figures in times.items()]
    return Result(facts, [output.table(("ms a run", *times["device"]), rows), "", output.pairs(shown)])


def _timed(call: Callable[[], Any], title: str, warmup: int, repeats: int) -> dict[str, float]:
    """No progress bar runs meanwhile, since its thread would be timed too."""
    with output.working(f"Warming up {title}"):
        for _ in range(warmup):
            call()
    ms = []
    for _ in range(repeats):
        start = perf_counter()
        call()
        ms.append(1e3 * (perf_counter() - start))
    figures = {"mean": statistics.fmean(ms), "median": statistics.median(ms), "min": min(ms), "max": max(ms)}
    return figures | {"deviation": statistics.stdev(ms) if repeats > 1 else 0.0}


def _peak_bytes() -> int:
    """On Linux, getrusage would count the peak of the process that started this one."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
