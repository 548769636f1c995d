"""`torch-tpu inspect`: the text of any stage."""

import enum
from typing import Annotated, Any

import typer

from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions, SampleOptions, SourceName
from torch_tpu.cli.output import Result


class Stage(enum.StrEnum):
    SUMMARY = "summary"
    TRACED = "traced"
    FOLDED = "folded"
    OPS = "ops"
    PLAN = "plan"
    COMMANDS = "commands"
    NEURON_MAP = "neuron-map"


def inspect(
    name: SourceName,
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    stage: Annotated[Stage, typer.Option(help="What to print. `traced` and `folded` need a model.")] = Stage.SUMMARY,
) -> Result:
    """Prints a stage: a float graph, the op graph, the plan, the commands, or the neuron map of DDR."""
    from torch_tpu.cli import summaries
    from torch_tpu.cli.job import Job
    from torch_tpu.ir.formats import text
    from torch_tpu.ir.neuron_map import neuron_map

    job = Job(name, data, model, compiling, ports)
    if stage in (Stage.TRACED, Stage.FOLDED):
        lines = job.model.stages(calibrated=False).text(stage).splitlines()
        return Result({"stage": stage, "lines": lines}, lines)
    executable = job.executable
    if stage is Stage.SUMMARY:
        return Result(summaries.program_data(job.program), [summaries.program_text(job.program)])
    if stage is Stage.NEURON_MAP:
        entries: list[dict[str, Any]] = [
            {"name": e.name, "layer": e.layer, "role": e.role, "address": e.offset, "bytes": e.nbytes, "kept": e.kept}
            | {"dtype": e.tensor and e.tensor.dtype.value, "shape": e.tensor and e.tensor.shape}
            for e in neuron_map(executable)
        ]
        return Result({"stage": stage, "entries": entries}, [text.neuron_map_text(executable)])
    writers = {Stage.OPS: text.program_text, Stage.PLAN: text.plan_text, Stage.COMMANDS: text.commands_text}
    lines = writers[stage](executable).splitlines()
    return Result({"stage": stage, "lines": lines}, lines)
