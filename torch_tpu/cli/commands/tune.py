"""`torch-tpu tune`: the best method, scheme and precisions, as a config."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from torch_tpu.cli import output
from torch_tpu.cli.options import CompileOptions, ModelName, ModelOptions, SampleOptions, output_option
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError, suggestion

if TYPE_CHECKING:
    from torch_tpu.cli.compiling import Compiling

_GOAL = 0.99


class Trial(NamedTuple):
    """The figures are those of the worst output."""

    method: str
    scheme: str
    overrides: dict[str, str]
    cosine: float
    sqnr_db: float
    cycles: int


def tune(
    name: ModelName,
    path: Annotated[Path, output_option("The config to write, .json or .toml. Its table goes beside it.")],
    model: ModelOptions,
    data: SampleOptions,
    compiling: CompileOptions,
    min_cosine: Annotated[
        float | None,
        typer.Option(metavar="X", min=0, max=1, help="Find the cheapest mix of precisions whose outputs reach this."),
    ] = None,
    mix: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="The precisions to mix, as int8,int16. All the target's by default."),
    ] = None,
    score: Annotated[int, typer.Option(metavar="N", min=1, help="How many of --samples each trial runs.")] = 32,
    max_trials: Annotated[int, typer.Option(metavar="N", min=1, help="The most mixes of precisions to try.")] = 64,
) -> Result:
    """Tries calibration methods, schemes and mixes of precisions, and writes the best as a config.

    --method and --scheme take a comma-separated list of those to try. Without --min-cosine, precisions are mixed only
    if the best trial is below 0.99. Exits with 1 if no mix reaches the goal.
    """
    from dataclasses import replace

    from torch_tpu.cli.job import Job
    from torch_tpu.compiler.config_file import write_config
    from torch_tpu.quant.calibration.ranges import METHODS
    from torch_tpu.quant.scales import SCHEMES

    methods, schemes = _listed("--method", compiling.method, METHODS), _listed("--scheme", compiling.scheme, SCHEMES)
    subject = Job(name, data, model, replace(compiling, method=None, scheme=None)).model
    precisions, trials = _listed("--mix", mix, subject.policy.target.precisions), _Trials(subject, score)
    for method in output.progress(methods, "Trying methods", len(methods)):
        trials.run(method, schemes[0])
    for scheme in output.progress(schemes[1:], "Trying schemes", len(schemes) - 1):
        trials.run(trials.best.method, scheme)
    best, goal, failure = trials.best, _GOAL if min_cosine is None else min_cosine, None
    if min_cosine is not None or best.cosine < goal:
        batches = [subject.batch_for_tuning(batch.arrays) for batch in trials.batches]
        try:
            with output.working("Mixing precisions"):
                best = trials.mix(best, batches, goal, precisions, max_trials)
        except TpuError as error:
            failure = str(error)
    table = path.with_name(f"{path.stem}.table.json")
    trials.table.with_method(best.method).save(table)
    chosen = {"scheme": best.scheme, "overrides": best.overrides, "calibration": table}
    write_config(path, {**subject.options, **chosen})
    rows = [
        (t.method, t.scheme, len(t.overrides), f"{t.cosine:.6f}", f"{t.sqnr_db:.1f}", t.cycles, "best" * (t is best))
        for t in trials.done
    ]
    text = [output.table(("method", "scheme", "overrides", "cosine", "SQNR dB", "cycles", ""), rows), ""]
    text += [f"Wrote {path} and {table}.", *([f"FAILED: {failure}"] if failure else [])]
    facts = {"config": path, "table": table, "best": best, "trials": trials.done, "goal": goal, "failure": failure}
    return Result(facts, text, passed=failure is None)


def _listed(flag: str, text: str | None, known: Any) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(","))) if text else list(known)
    for name in names:
        if name not in known:
            raise TpuError(f"{flag} {name} is unknown. {suggestion(name, known)}")
    return names


class _Trials:
    """The samples are observed once. Each trial chooses its ranges from those statistics."""

    def __init__(self, subject: "Compiling", count: int) -> None:
        samples = subject.samples
        self.subject, self.done = subject, list[Trial]()
        self.batches = list(islice(samples.batches(), -(-count // samples.batch_size)))
        self.table = subject.table or subject.calibrate(subject.calibration_samples)
        self.expected = self._outputs(on_device=False)

    @property
    def best(self) -> Trial:
        return max(self.done, key=lambda trial: trial.sqnr_db)

    def run(self, method: str, scheme: str) -> Trial:
        self._choose(method, scheme)
        return self._measure(method, scheme, dict(self.subject.policy.overrides))

    def mix(self, start: Trial, batches: list[Any], goal: float, precisions: list[str], max_trials: int) -> Trial:
        import torch_tpu

        self._choose(start.method, start.scheme)
        overrides = torch_tpu.search_precision(
            self.subject.compiled,
            batches,
            min_cosine=goal,
            precisions=precisions,
            progress=False,
            max_trials=max_trials,
        )
        return self._measure(start.method, start.scheme, overrides)

    def _choose(self, method: str, scheme: str) -> None:
        self.subject.configure(calibration=self.table.with_method(method)._contents, scheme=scheme)

    def _measure(self, method: str, scheme: str, overrides: dict[str, str]) -> Trial:
        import torch_tpu
        from torch_tpu.diagnostics.similarity import similarity

        compiled, (args, kwargs) = self.subject.compiled, self.subject.example()
        actual = self._outputs(on_device=True)
        found = [similarity("", want, got) for want, got in zip(self.expected, actual, strict=True)]
        cycles = sum(program.stats.cycles for program in torch_tpu.explain(compiled, *args, **kwargs).programs)
        figures = min(each.cosine for each in found), min(each.sqnr_db for each in found)
        self.done.append(Trial(method, scheme, overrides, *figures, cycles))
        return self.done[-1]

    def _outputs(self, on_device: bool) -> list[Any]:
        """Each output's values for all the samples, without the rows that only fill a batch."""
        import numpy as np

        samples, runs = self.subject.samples, []
        for arrays, indices in self.batches:
            results = self.subject.results(arrays, on_device=on_device)
            runs.append(
                [y[: len(indices)] if y.shape[:1] == (samples.batch_size,) and samples.has_rows else y for y in results]
            )
        return [np.concatenate(parts, axis=None) for parts in zip(*runs, strict=True)]
