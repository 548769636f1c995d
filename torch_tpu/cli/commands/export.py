"""`torch-tpu export`: a program as C or ONNX."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, Index, ModelOptions, PortOptions, SampleOptions, SourceName
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError


def export(
    name: SourceName,
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    ports: PortOptions,
    c: Annotated[Path | None, typer.Option("--c", metavar="FOLDER", help="Write C99 with a self-test.")] = None,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a quantise/dequantise model.")] = None,
    index: Index = 0,
) -> Result:
    """Writes a program as a C folder, or as ONNX. The C self-test uses a sample, or noise if there is none."""
    from torch_tpu.cli.job import Job
    from torch_tpu.exporters.c.source import write_c

    if c is None and onnx is None:
        raise TpuError("Nothing is to be written. Give --c FOLDER, --onnx FILE, or both.")
    job, text = Job(name, data, model, compiling, ports), []
    program, facts = job.program, dict[str, Any]()
    if c is not None:
        arrays = job.arrays(index)
        with output.working("Writing C"):
            footprint = write_c(c, job.executable, arrays)
        sizes = ("flash_bytes", "ram_bytes", "weight_bytes", "uses_float")
        facts["c"] = {"folder": c, **{key: getattr(footprint, key) for key in sizes}}
        text += [str(footprint), f"Wrote {c}. Build it and run its self-test with `make test` there."]
    if onnx is not None:
        facts["onnx"] = program.to_onnx(onnx)
        text.append(f"Wrote {onnx}.")
    return Result(facts, text)
