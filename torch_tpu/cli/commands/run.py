"""`torch-tpu run`: a program on samples, or a golden folder on a raw input."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelOptions, SampleOptions, output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError

if TYPE_CHECKING:
    import numpy as np

    from torch_tpu.cli.job import Job


def run(
    name: Annotated[
        str, typer.Argument(metavar="PROGRAM|GOLDEN|MODEL", help="A program, a golden folder, or a model to compile.")
    ],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    path: Annotated[Path | None, output_option("An .npz file for the outputs of all the samples.")] = None,
    top: Annotated[int | None, typer.Option(metavar="K", min=1, help="List each sample's K best classes.")] = None,
    classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names for --top: lines, CSV or JSON.")
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Reset a program's states before each batch. By default they carry on.")
    ] = False,
    raw_input: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Stored input bytes, as in a golden sample's input.bin.")
    ] = None,
    memory_image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write all of DDR after one run, in place of the outputs.")
    ] = None,
) -> Result:
    """Runs a program on samples, or replays a golden folder's weight.bin and cmdbuf.bin on a raw input."""
    from torch_tpu.cli.job import Job
    from torch_tpu.diagnostics import dumps

    job = Job(name, data, model, compiling)
    if memory_image is not None:
        if path or top or classes or (raw_input is None) == (data.samples is None):
            raise TpuError("--memory-image takes one of --raw-input and --samples, and no other output. Drop the rest.")
        return _write_image(job, raw_input, memory_image)
    if raw_input is not None:
        raise TpuError("A raw input gives a memory image. Name its file with --memory-image.")
    samples, results = job.program_samples(), _outputs(job, reset)
    facts: dict[str, Any] = {"samples": len(samples), "outputs": [dumps.summary(*item) for item in results.items()]}
    text = [output.table(dumps.Summary._fields, map(dumps.Summary.row, facts["outputs"]))]
    if top or classes:
        facts["top"] = _best(job, next(iter(results.values())), top or 5, classes)
        text = [output.table(tuple(facts["top"][0]), [tuple(row.values()) for row in facts["top"]])]
    if path is not None:
        dumps.write_npz(path, results)
        facts["file"] = path
        text += ["", f"Wrote {path}."]
    return Result(facts, text)


def _outputs(job: "Job", reset: bool) -> dict[str, "np.ndarray"]:
    """Joined along the batch axis. An output that has none gets a new first axis, for the runs."""
    import numpy as np

    from torch_tpu.cli.feed import shown_batches
    from torch_tpu.program import run_arrays

    program, samples = job.program, job.program_samples()
    runs = []
    for batch in shown_batches(samples, "Running"):
        if reset:
            program.reset()
        runs.append(run_arrays(program, batch.arrays)[: len(program.outputs)])
    joined = {}
    for port, parts in zip(program.outputs, zip(*runs, strict=True), strict=True):
        has_rows = samples.has_rows and port.shape[:1] == (samples.batch_size,)
        joined[port.name] = np.concatenate(parts)[: len(samples)] if has_rows else np.stack(parts)
    return joined


def _best(job: "Job", y: "np.ndarray", count: int, classes: Path | None) -> list[dict[str, Any]]:
    from torch_tpu.cli.classes import read_class_names
    from torch_tpu.cli.scores import best_classes, class_scores, real_output

    samples, port = job.program_samples(), job.program.outputs[0]
    scores = class_scores(
        real_output(port._replace(channel_axis=port.channel_axis + y.ndim - len(port.shape)), y), len(samples)
    )
    names = read_class_names(classes, scores.shape[1])
    return [
        {
            "sample": str(sample),
            "class": int(n),
            "score": float(row[n]),
            **({"name": names[n]} if names else {}),
        }
        for sample, row, best in zip(samples.items, scores, best_classes(scores, count), strict=True)
        for n in best
    ]


def _write_image(job: "Job", raw_input: Path | None, path: Path) -> Result:
    from torch_tpu.device_sim.reference import upload
    from torch_tpu.diagnostics import dumps
    from torch_tpu.exporters import golden
    from torch_tpu.ir.files import write_atomically

    executable, constants = job.executable, None
    if Path(job.name).is_dir():
        executable, constants = golden.read_as_edited(job.name)
    if raw_input is None:
        stored = [upload(port, x) for port, x in zip(executable.graph.inputs, job.first_inputs(), strict=True)]
    else:
        stored = dumps.read_raw_input(executable, raw_input)
    image = dumps.memory_image(executable, stored, constants)
    write_atomically(path, image.tobytes())
    held = "every tensor" if executable.keep_all else "the outputs; compile with --keep-all to keep every tensor"
    facts = {"memory_image": path, "bytes": len(image), "keep_all": executable.keep_all}
    return Result(facts, [f"Wrote {path}: {len(image):,} bytes of DDR, which hold {held}."])
