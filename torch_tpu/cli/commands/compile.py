"""`torch-tpu compile`: a model to a program file."""

from pathlib import Path
from typing import Annotated

import typer

from torch_tpu.cli.options import CompileOptions, ModelName, ModelOptions, PortOptions, SampleOptions, output_option
from torch_tpu.cli.output import Result


def compile(
    name: ModelName,
    path: Annotated[Path, output_option("The program to write, such as net.tpu.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    keep_all: Annotated[
        bool, typer.Option("--keep-all", help="Give every tensor a DDR range of its own, for memory dumps.")
    ] = False,
) -> Result:
    """Compiles a model to one program file. With no table, it calibrates on the samples first."""
    from torch_tpu.cli import summaries
    from torch_tpu.cli.job import Job
    from torch_tpu.diagnostics.dumps import with_keep_all
    from torch_tpu.program import executable_of, with_executable

    program = Job(name, data, model, compiling, ports).model.export(ports)
    if keep_all:
        program = with_executable(program, with_keep_all(executable_of(program)))
    program.save(path)
    facts = {"program": path, **summaries.program_data(program)}
    return Result(facts, [summaries.program_text(program), "", f"Wrote {path}."])
