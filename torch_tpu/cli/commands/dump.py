"""`torch-tpu dump`: every tensor of one stage."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, Index, ModelOptions, SampleOptions, SourceName, output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError


class Stage(enum.StrEnum):
    ONNX = "onnx"
    EAGER = "eager"
    TRACED = "traced"
    FOLDED = "folded"
    REFERENCE = "reference"
    DEVICE = "device"


def dump(
    name: SourceName,
    path: Annotated[Path, output_option("The .npz file to write.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    stage: Annotated[Stage, typer.Option(help="A program has only the last two.")] = Stage.DEVICE,
    real: Annotated[
        bool, typer.Option("--real", help="Dequantise. From a model, also use the names and axes of `folded`.")
    ] = False,
    index: Index = 0,
) -> Result:
    """Writes every tensor of one stage, for one batch of the samples, to an .npz file."""
    from torch_tpu.cli.job import Job
    from torch_tpu.diagnostics import dumps

    job, is_stored = Job(name, data, model, compiling), stage in (Stage.REFERENCE, Stage.DEVICE)
    if job.is_saved and is_stored:
        executable, arrays = job.executable, job.program_samples().batch(index).arrays
        arrays = executable.graph.first_inputs(arrays)
        tensors = (dumps.device_tensors if stage is Stage.DEVICE else dumps.reference_tensors)(executable, arrays)
        tensors = dumps.real_values(executable, tensors) if real else tensors
    else:
        job.model.samples.batch(index)
        stages = job.model.stages(index, calibrated=is_stored)
        if stage is Stage.ONNX and stages.onnx_path is None:
            raise TpuError(f"The onnx stage runs an .onnx file, and {name} is none. Start from --stage eager.")
        with output.working("Running"):
            tensors = stages.stored(stage, real) if is_stored else getattr(stages, stage).tensors
            if stage in (Stage.ONNX, Stage.EAGER):  # a model's last step may lie outside every module
                tensors = tensors | getattr(stages, stage).outputs
    dumps.write_npz(path, tensors)
    facts = {"file": path, "stage": stage, "tensors": list(tensors)}
    return Result(facts, [f"Wrote {path}: {len(tensors):,} tensors of the {stage} stage."])
