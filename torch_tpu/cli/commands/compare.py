"""`torch-tpu compare`: every stage against the one before."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, Index, ModelName, ModelOptions, SampleOptions
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError

if TYPE_CHECKING:
    from torch_tpu.cli.job import Job
    from torch_tpu.diagnostics.similarity import Similarity
    from torch_tpu.tools.divergence import Step

_OWNERS = {
    "eager": "The ONNX importer reads this node differently from ONNX Runtime. Please report it.",
    "traced": "Tracing changed the result. Check that the model is deterministic in eval mode, then please report it.",
    "folded": "Folding and fusing changed the result. Please report it.",
    "reference": "Quantisation loses too much. Use more samples, `torch-tpu tune`, or --override for the worst layers.",
    "device": "The simulated device differs from its specification. Please report it.",
    "tflite-micro": "The file is not this program. Export it again with these options. If it still differs, report it.",
}
_BLAMED = 5
_OTHER_RUNTIMES = "LiteRT's default XNNPACK kernels give other integers, and nothing here has been run on an Ethos-U."


def _floor(what: str) -> Any:
    return typer.Option(metavar="X", min=-1, max=1, help=f"The least {what} of a quantised output.", show_default=False)


def compare(
    name: ModelName,
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    index: Index = 0,
    min_cosine: Annotated[float | None, _floor("cosine")] = None,
    min_euclidean: Annotated[float | None, _floor("euclidean similarity")] = None,
    min_centred_cosine: Annotated[float | None, _floor("centred cosine")] = None,
    blame: Annotated[bool, typer.Option("--blame", help="Also rank the layers by their effect on the output.")] = False,
    skip_onnx: Annotated[bool, typer.Option("--skip-onnx", help="Do not start from ONNX Runtime.")] = False,
    file: Annotated[
        Path | None, typer.Option("--tflite", metavar="FILE", help="Run this exported file in TFLite-Micro.")
    ] = None,
) -> Result:
    """Holds each stage to the one before, layer by layer, and names the first that diverges.

    The stages are ONNX Runtime (for an .onnx file), eager, the traced and folded graphs, the reference and the device.
    TFLite-Micro comes last, if it is installed, for an int8 .tflite file or a target with TFLite's arithmetic.
    Exits with 1 if one diverges.
    """
    import torch_tpu
    from torch_tpu.cli.job import Job
    from torch_tpu.tools.divergence import steps

    job = Job(name, data, model, compiling)
    subject, floors = job.model, (min_cosine, min_euclidean, min_centred_cosine)
    sample, stages = subject.samples.items[subject.samples.batch(index).indices[0]], subject.stages(index)
    with output.working("Running every stage"):
        found = list(steps(stages, stages.onnx_path is not None and not skip_onnx, floors))
        bit_exact, (last, note) = not found[-1].diverges, _in_micro(job, file, index, stages.is_trained)
        found += last
    first = next((step for step in found if step.diverges), None)
    on_host = [str(op) for op in stages.call[0].host_ops]
    facts: dict[str, Any] = {
        "sample": str(sample),
        "first_divergence": first and {"stage": first.stage, "layer": first.culprit},
        "bit_exact": bit_exact,
        "host_ops": on_host,
        "stages": found,
    }
    text = [
        _layer_table(found, stages.traced.layers.values()),
        "",
        _stage_table(found),
        "",
        *(f"On the host: {op}" for op in on_host),
        *[note] * bool(note),
    ]
    if blame or (first and first.stage == "reference"):
        with output.working("Ranking the layers"):
            worst = torch_tpu.compare(subject.compiled, *stages.args, **stages.kwargs).blame
        facts["blame"] = worst
        rows = [(x.name, x.precision, f"{x.share:.0%}", f"{x.clipped:.2%}") for x in worst[:_BLAMED]]
        text += [output.table(("worst layers", "precision", "share of the error", "clipped"), rows), ""]
    if first:
        text += [f"The first stage that diverges is {first.stage}, at {first.culprit}.", _OWNERS[first.stage]]
    elif not stages.programs:
        return Result(facts, [*text, "Nothing ran on the device. `torch-tpu check` says why."], passed=False)
    else:
        text.append(f"No stage diverges on {sample}.")
    return Result(facts, text, passed=first is None)


def _in_micro(job: "Job", file: Path | None, index: int, is_trained: bool) -> tuple[list["Step"], str]:
    """The last stage, if there is one, and a note on it. With no file, it runs the model's own or a new export."""
    from torch_tpu.exporters.tflite.writer import tflite_bytes
    from torch_tpu.importers.tflite.reading import read_content
    from torch_tpu.tools.divergence import micro_step
    from torch_tpu.tools.tflite_micro import is_installed

    is_own = is_trained and job.name.lower().endswith(".tflite")
    if not (file or is_own or job.model.stages(index).session.settings.policy.target.arithmetic == "tflite"):
        return [], ""
    if not is_installed():
        return [], 'TFLite-Micro did not run. Install it with: pip install tflite-micro ".[tflite]"'
    try:
        executable, name = job.executable, str(file or (job.name if is_own else "the export"))
        content = read_content(name) if file or is_own else tflite_bytes(executable.graph, executable.target)
        return [micro_step(content, name, executable.graph, job.first_inputs(index))], _OTHER_RUNTIMES
    except TpuError as error:
        if file:
            raise
        return [], f"TFLite-Micro did not run. {error}"


def _layer_table(found: Sequence["Step"], running_order: Iterable[str]) -> str:
    """Each cell is a cosine with the stage before. A layer that a stage has fused away is blank there."""
    shown, order = [step for step in found if step.layers], list(dict.fromkeys(running_order))
    columns = [_worst_by_name(step.layers) for step in shown]
    for column in columns:
        position, known, added = -1, {name: i for i, name in enumerate(order)}, dict[int, list[str]]()
        for name in column:
            position = known.get(name, position)
            added.setdefault(position, []).extend([] if name in known else [name])
        order = [*added.get(-1, ()), *(each for i, name in enumerate(order) for each in (name, *added.get(i, ())))]
    header, rows = ["layer"], [[name] for name in order if any(name in column for column in columns)]
    for step, column in zip(shown, columns, strict=True):
        header += [step.stage, *["SQNR dB"] * (step.stage == "reference")]
        for row in rows:
            cell = column.get(row[0])
            is_equal = cell is not None and step.floors is None and cell.sqnr_db == float("inf")
            row.append("" if cell is None else "equal" if is_equal else f"{cell.cosine:.6f}")
            row += ["" if cell is None else f"{cell.sqnr_db:.1f}"] * (step.stage == "reference")
    return output.table(header, rows)


def _worst_by_name(layers: Sequence["Similarity"]) -> dict[str, "Similarity"]:
    worst: dict[str, Similarity] = {}
    for layer in layers:
        worst[layer.name] = min(worst.get(layer.name, layer), layer, key=lambda each: each.sqnr_db)
    return worst


def _stage_table(found: Sequence["Step"]) -> str:
    rows = []
    for step in found:
        floors = "{:g}, {:g}".format(*step.floors) if step.floors else "equal integers"
        verdict = f"DIVERGES at {step.culprit}" if step.diverges else "agrees"
        centred = ""
        if step.centred_cosine is not None:
            centred, floors = f"{step.centred_cosine:.4f} at {step.part}", f"{floors}, {step.centred_floor:g}"
        rows.append((step.stage, step.against, f"{step.cosine:.6f}", f"{step.euclidean:.4f}", centred, floors, verdict))
    return output.table(("stage", "against", "cosine", "euclidean", "centred", "floors", ""), rows)
