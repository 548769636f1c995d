"""`torch-tpu eval`: a classifier's accuracy, in float and quantised."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelOptions, SampleOptions, SourceName
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError

if TYPE_CHECKING:
    import numpy as np

    from torch_tpu.cli.job import Job
    from torch_tpu.cli.labels import Labels
    from torch_tpu.cli.samples import Samples

# The samples in the form that one side takes, and its class scores for a batch of them.
Side = tuple["Samples", Callable[[list["np.ndarray"]], "np.ndarray"]]
_TOP = 5


def _option(metavar: str, about: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=about, show_default=False, **more)


def evaluate(
    name: SourceName,
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    program: Annotated[Path | None, _option("FILE", "Score this program beside the model, and compile none.")] = None,
    labels: Annotated[Path | None, _option("FILE", "Lines of `class`, or of `file class`; or an .npy file.")] = None,
    classes: Annotated[Path | None, _option("FILE", "Class names, if labels are names: lines, CSV or JSON.")] = None,
    max_drop: Annotated[float | None, _option("POINTS", "Exit with 1 if top-1 falls by more.")] = None,
    min_agreement: Annotated[
        float | None, _option("PERCENT", "Exit with 1 if fewer top classes equal float's.", min=0, max=100)
    ] = None,
) -> Result | None:
    """Top-1 and top-5 of the float model beside the quantised one. Under torchrun the ranks share the samples.

    Without --labels, classes come from the list of samples, an .npz file's `labels`, or folder or file names.
    """
    from torch_tpu.cli import ranks
    from torch_tpu.cli.classes import read_class_names
    from torch_tpu.cli.job import Job
    from torch_tpu.cli.labels import find_labels
    from torch_tpu.cli.scores import class_scores

    job = Job(name, data, model, compiling)
    if program and (job.is_saved or compiling != CompileOptions()):
        raise TpuError(
            "--program is compiled already, and goes beside its model. Drop it, or the options for compiling."
        )
    if job.is_saved and (max_drop is not None or min_agreement is not None):
        raise TpuError("A drop or an agreement needs the float model. Give the model, and this file as --program.")
    with ranks.joined():
        sides = _sides(job, program)
        samples, predict = next(iter(sides.values()))
        width = class_scores(predict(samples.batch().arrays), samples.batch_size).shape[1]
        truth = find_labels(samples, labels, read_class_names(classes, width), width)
        if truth is None and (job.is_saved or max_drop is not None):
            raise TpuError(f"The samples in {data.samples} have no labels. Give them with --labels.")
        if not job.is_saved and not program:
            job.model.ensure_ranges()  # on every rank, even one with no sample to score
        best: dict[str, dict[int, list[int]]] = {}
        for title, side in sides.items():
            shares = ranks.gathered(_best_classes(title, side))
            best[title] = {index: top for share in shares for index, top in share.items()}
        rank, count = ranks.share()
    return None if rank else _scored(best, truth, count, max_drop, min_agreement)


def _sides(job: "Job", saved: Path | None) -> dict[str, Side]:
    from torch_tpu.cli.job import open_program
    from torch_tpu.cli.scores import first_output

    sides: dict[str, Side] = {}
    if not job.is_saved:
        sides["float"] = job.model.samples, lambda x: job.model.results(x, on_device=False)[0]
    if job.is_saved or saved:
        program = open_program(saved) if saved else job.program
        sides["quantised"] = job.program_samples(program), partial(first_output, program)
    elif job.model.needs_ranges and not job.model.flags.calibrate_on:
        raise TpuError(
            "Calibrating on the samples being scored would flatter the result. "
            "Give other samples with --calibrate-on, a table with --calibration, or a --program."
        )
    else:
        sides["quantised"] = job.model.samples, lambda x: job.model.results(x, on_device=True)[0]
    return sides


def _best_classes(title: str, side: Side) -> dict[int, list[int]]:
    """For this rank's samples."""
    from torch_tpu.cli import ranks
    from torch_tpu.cli.feed import shown_batches
    from torch_tpu.cli.scores import best_classes, class_scores

    (samples, predict), best = side, dict[int, list[int]]()
    for arrays, indices in shown_batches(samples, f"Scoring {title}", *ranks.share()):
        scores = class_scores(predict(arrays), samples.batch_size)
        best.update(zip(indices, best_classes(scores, _TOP).tolist(), strict=False))
    return best


def _scored(
    best: dict[str, dict[int, list[int]]],
    truth: "Labels | None",
    ranks: int,
    max_drop: float | None,
    min_agreement: float | None,
) -> Result:
    count, text, failures = len(best["quantised"]), [], []
    facts: dict[str, Any] = {"samples": count, "ranks": ranks, "labels": truth and truth.origin}
    if truth:
        for title, tops in best.items():
            hits = {k: sum(truth.classes[index] in top[:k] for index, top in tops.items()) for k in (1, _TOP)}
            facts[title] = {f"top{k}": 100 * hit / count for k, hit in hits.items()}
        if "float" in best:
            facts["drop"] = {key: round(facts["float"][key] - facts["quantised"][key], 9) for key in facts["float"]}
        rows = [(title, *map("{:.2f}".format, facts[title].values())) for title in (*best, "drop") if title in facts]
        text += [output.table(("", "top-1 %", "top-5 %"), rows), ""]
    text.append(f"{count:,} samples, " + (f"with labels from {truth.origin}." if truth else "with no labels."))
    if "float" in best:
        same = sum(top[0] == best["float"][index][0] for index, top in best["quantised"].items())
        facts["agreement"] = 100 * same / count
        text.append(f"The top class equals float's on {facts['agreement']:.2f} % of them.")
    if max_drop is not None and not facts["drop"]["top1"] <= max_drop:
        failures.append(f"FAILED: top-1 falls by more than {max_drop:g} points.")
    if min_agreement is not None and not facts["agreement"] >= min_agreement:
        failures.append(f"FAILED: the agreement is below {min_agreement:g} %.")
    return Result(facts, text + failures, passed=not failures)
