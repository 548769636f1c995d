"""`torch-tpu report`: the HTML page."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from torch_tpu.cli import output
from torch_tpu.cli.options import (
    CompileOptions,
    Index,
    ModelOptions,
    PortOptions,
    SampleOptions,
    SourceName,
    output_option,
)
from torch_tpu.cli.output import Result


def report(
    name: SourceName,
    path: Annotated[Path, output_option("The HTML file to write.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    index: Index = 0,
) -> Result:
    """Writes one HTML page: error by layer, histograms, memory maps, the timeline and the layer groups.

    The error needs a model and --samples. A program gets histograms from --calibration.
    """
    import torch_tpu
    from torch_tpu.cli.job import Job
    from torch_tpu.program import set_report_defaults

    job, comparison = Job(name, data, model, compiling, ports), None
    if job.is_saved:
        program = Job(name, data, model, replace(compiling, calibration=None), ports).program
        table = torch_tpu.CalibrationTable.load(compiling.calibration) if compiling.calibration else None
    else:
        program, table = job.program, job.model.table
        set_report_defaults(program, table=table, compare=None)  # a comparison on noise would mislead
        if data.samples and not ports.cut_at:
            args, kwargs = job.model.example(index)
            with output.working("Comparing"):
                comparison = torch_tpu.compare(job.model.compiled, *args, **kwargs)
    program.report(path, comparison, table)
    facts = {"report": path, "has_errors": comparison is not None, "has_histograms": table is not None}
    left_out = [" The error by layer needs a model and --samples."] * (comparison is None)
    return Result(facts, ["".join([f"Wrote {path}.", *left_out])])
