"""`torch-tpu golden`: golden vectors for bring-up."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions, SampleOptions, SourceName, output_option
from torch_tpu.cli.output import Result


def golden(
    name: SourceName,
    folder: Annotated[Path, output_option("The folder to write.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="The most runs to record.")] = 4,
    own_plan: Annotated[
        bool, typer.Option("--own-plan", help="Keep the program's plan, in place of one that keeps every tensor.")
    ] = False,
) -> Result:
    """Writes golden vectors for each layer, with the weights, weight.bin, cmdbuf.bin and the neuron map."""
    from torch_tpu.cli.job import Job
    from torch_tpu.exporters.golden import write_golden

    job = Job(name, data, model, compiling, ports)
    samples = job.program_samples()
    count = min(count, samples.batch_count)
    batches = output.progress((batch.arrays for batch in islice(samples.batches(), count)), "Recording", count)
    write_golden(folder, job.executable, batches, keep_all=not own_plan)
    return Result({"folder": folder, "samples": count}, [f"Wrote {folder}, with {count} samples."])
