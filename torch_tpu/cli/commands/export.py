"""`torch-tpu export`: a program as C, ONNX, TFLite or TOSA."""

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
    prefix: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Starts the C model's files and symbols: `model`.")
    ] = None,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a quantise/dequantise model.")] = None,
    tflite: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an integer TFLite model.")] = None,
    tosa: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a TOSA graph.")] = None,
    index: Index = 0,
) -> Result:
    """Writes a program as a C folder, or as an ONNX, TFLite or TOSA file.

    The C self-test uses a sample, or noise if there is none. TFLite and TOSA need a target such as ethos-u55.
    """
    from torch_tpu.cli.job import Job
    from torch_tpu.exporters.c.source import write_c

    if not (c or onnx or tflite or tosa):
        raise TpuError("Nothing is to be written. Give --c FOLDER, or a FILE with --onnx, --tflite or --tosa.")
    if prefix is not None and c is None:
        raise TpuError("--name names a model in C. Give its folder with --c.")
    job, text = Job(name, data, model, compiling, ports), []
    program, facts = job.program, dict[str, Any]()
    files = {"tflite": (tflite, program.to_tflite), "tosa": (tosa, program.to_tosa), "onnx": (onnx, program.to_onnx)}
    for kind, (path, write) in files.items():
        if path is not None:
            facts[kind] = write(path)
            text.append(f"Wrote {path}.")
    if c is not None:
        arrays = job.arrays(index)
        with output.working("Writing C"):
            footprint = write_c(c, job.executable, arrays, "model" if prefix is None else prefix)
        sizes = ("flash_bytes", "ram_bytes", "weight_bytes", "uses_float")
        facts["c"] = {"folder": c, **{key: getattr(footprint, key) for key in sizes}}
        text += [str(footprint), f"Wrote {c}. Build it and run its self-test with `make test` there."]
    return Result(facts, text)
