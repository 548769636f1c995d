"""`torch-tpu calibrate`: a table of ranges from samples."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli.options import CompileOptions, ModelName, ModelOptions, SampleOptions, output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError


def calibrate(
    name: ModelName,
    path: Annotated[Path, output_option("The table to write.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    refine: Annotated[
        bool, typer.Option("--refine", help="Also learn the weights' rounding, for the precision given.")
    ] = False,
) -> Result | None:
    """Records every tensor's range over the samples, as a table. Under torchrun the ranks share the samples."""
    import torch_tpu
    from torch_tpu.cli import ranks
    from torch_tpu.cli.job import Job

    if compiling.calibration:
        raise TpuError("calibrate writes a table and reads none. Name the new one with --output.")
    compiling = replace(compiling, calibrate_on=compiling.calibrate_on or (data.samples if compiling.config else None))
    with ranks.joined():
        subject = Job(name, data, model, compiling).model
        samples = subject.samples if compiling.calibrate_on in (None, data.samples) else subject.calibration_samples
        assert samples is not None
        table = subject.calibrate(samples)
        if ranks.share()[0]:
            return None
    if refine:
        batches = [subject.batch_for_tuning(batch.arrays) for batch in samples.batches()]
        table = torch_tpu.refine(subject.compiled, batches)
    table.save(path)
    method = compiling.method or "auto"
    facts = {"table": path, "tensors": len(table), "samples": len(samples), "method": method, "refined": refine}
    return Result(facts, [f"Wrote {path}: {len(table):,} tensors' ranges from {len(samples):,} samples, by {method}."])
