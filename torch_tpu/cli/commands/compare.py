"""`torch-tpu compare`: every stage against the one before."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, Index, ModelName, ModelOptions, SampleOptions
from torch_tpu.cli.output import Result

if TYPE_CHECKING:
    from torch_tpu.diagnostics.similarity import Similarity
    from torch_tpu.tools.divergence import Step

_OWNERS = {
    "eager": "The ONNX importer reads this node differently from ONNX Runtime. Please report it.",
    "traced": "Tracing changed the result. Check that the model is deterministic in eval mode, then please report it.",
    "folded": "Folding and fusing changed the result. Please report it.",
    "reference": "Quantisation loses too much. Use more samples, `torch-tpu tune`, or --override for the worst layers.",
    "device": "The simulated device differs from its specification. Please report it.",
}
_BLAMED = 5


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
    blame: Annotated[bool, typer.Option("--blame", help="Also rank the layers by their effect on the output.")] = False,
    skip_onnx: Annotated[bool, typer.Option("--skip-onnx", help="Do not start from ONNX Runtime.")] = False,
) -> Result:
    """Holds each stage to the one before, layer by layer, and names the first that diverges.

    The stages are ONNX Runtime (for an .onnx file), eager, the traced and folded graphs, the reference and the device.
    Exits with 1 if one diverges.
    """
    import torch_tpu
    from torch_tpu.cli.job import Job
    from torch_tpu.tools.divergence import steps

    subject = Job(name, data, model, compiling).model
    sample, stages = subject.samples.items[subject.samples.batch(index).indices[0]], subject.stages(index)
    with output.working("Running every stage"):
        found = list(steps(stages, stages.onnx_path is not None and not skip_onnx, min_cosine, min_euclidean))
    first = next((step for step in found if step.diverges), None)
    on_host = [str(op) for op in stages.call[0].host_ops]
    facts: dict[str, Any] = {
        "sample": str(sample),
        "first_divergence": first and {"stage": first.stage, "layer": first.culprit},
        "bit_exact": not found[-1].diverges,
        "host_ops": on_host,
        "stages": found,
    }
    text = [
        _layer_table(found, stages.traced.layers.values()),
        "",
        _stage_table(found),
        "",
        *(f"On the host: {op}" for op in on_host),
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
            is_equal = cell is not None and step.stage == "device" and cell.sqnr_db == float("inf")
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
        rows.append((step.stage, step.against, f"{step.cosine:.6f}", f"{step.euclidean:.4f}", floors, verdict))
    return output.table(("stage", "against", "cosine", "euclidean", "floors", ""), rows)
