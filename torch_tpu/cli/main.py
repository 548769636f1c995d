"""The `torch-tpu` program: its commands, in the order in which a user meets them."""

from typing import Annotated

import typer

from torch_tpu.cli.command import register
from torch_tpu.cli.commands import (
    bench,
    calibrate,
    check,
    compare,
    compile,
    dump,
    evaluate,
    export,
    golden,
    inspect,
    profile,
    report,
    run,
    table,
    tensors,
    tune,
)
from torch_tpu.cli.options import MODELS

_ABOUT = f"""Takes a model file and some samples to a verified program for a simulated integer tensor processor.

A MODEL is {MODELS}. A PROGRAM is a file that `compile` wrote.
Exit codes: 0 done, 1 a check failed, 2 bad input, 3 a fault of ours."""


def _group(about: str) -> typer.Typer:
    return typer.Typer(
        help=about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _group(_ABOUT)
register(app, "Compile", check=check.check, calibrate=calibrate.calibrate, compile=compile.compile, run=run.run)
register(app, "Accuracy", compare=compare.compare, eval=evaluate.evaluate, tune=tune.tune, table=table.table)
register(app, "Time and memory", inspect=inspect.inspect, bench=bench.bench, profile=profile.profile)
register(app, "Time and memory", report=report.report)
register(app, "Bring-up", export=export.export, dump=dump.dump, golden=golden.golden)

_tensors = _group("Reads npz dumps, golden folders and raw memory images.")
register(_tensors, None, list=tensors.list_, show=tensors.show, compare=tensors.compare, extract=tensors.extract)
register(_tensors, None, **{"to-bin": tensors.to_bin})
app.add_typer(_tensors, name="tensors", rich_help_panel="Bring-up")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"torch-tpu {version('torch-tpu-sim')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="torch-tpu")
