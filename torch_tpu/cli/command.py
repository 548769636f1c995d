"""Makes a command of a function: spreads its option groups, adds `--json`, prints its result and sets the exit code."""

import dataclasses
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from torch_tpu.cli import output
from torch_tpu.cli.output import Result
from torch_tpu.ir.errors import TpuError

FAILED, BAD_INPUT, FAULT, INTERRUPTED = 1, 2, 3, 130
_OUTPUT_FILES = ("path", "onnx", "tflite", "tosa", "trace", "memory_image")  # parameters, by name
_SOURCES = ("name", "dump", "weights", "samples", "calibrate_on", "calibration", "program", "raw_input")
_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of text.")]


def register(app: typer.Typer, panel: str | None, /, **commands: Callable[..., Result | None]) -> None:
    for name, function in commands.items():
        app.command(name, rich_help_panel=panel, no_args_is_help=True)(_command(function))


def _command(function: Callable[..., Result | None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields, which several commands share."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    parameters = [p for name, p in own.items() if name not in groups]
    parameters += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    parameters.append(inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON))

    def command(as_json: bool, **values: Any) -> None:
        def work() -> Result | None:
            _check_outputs(values)
            for name, group in groups.items():
                values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            return function(**values)

        raise typer.Exit(_perform(work, as_json))

    command.__doc__ = function.__doc__
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    command.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    return command


def _check_outputs(values: Mapping[str, Any]) -> None:
    """Refuses, before any work, a file that could not be written or that would replace the model or the samples."""
    sources = [values[key] for key in _SOURCES if isinstance(values.get(key), str | Path)]
    taken = {
        os.path.realpath(path) for source in sources for path in (source, str(source).rpartition(":")[0] or source)
    }
    for path in filter(None, map(values.get, _OUTPUT_FILES)):
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            cause = "it is a folder" if os.path.isdir(path) else f"there is no folder {path.parent}"
            raise TpuError(f"Cannot write {path}: {cause}. Choose a file in a folder that exists.")
        if os.path.realpath(path) in taken:
            raise TpuError(f"Writing {path} would overwrite another of this command's files. Choose a new name.")
        taken.add(os.path.realpath(path))


def _perform(work: Callable[[], Result | None], as_json: bool) -> int:
    """Standard output carries the result alone, whatever the user's model prints."""
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
            result = work()
    except KeyboardInterrupt:
        return _refuse("Interrupted.", INTERRUPTED, as_json)
    except TpuError as error:
        return _refuse(str(error), BAD_INPUT, as_json)
    except Exception as error:
        output.note(traceback.format_exc())
        return _refuse(f"This is a fault in torch_tpu ({type(error).__name__}). Please report it.", FAULT, as_json)
    if result is None:
        return 0
    try:
        output.show(result, as_json)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if result.passed else FAILED


def _refuse(message: str, code: int, as_json: bool) -> int:
    output.note(f"error: {message}")
    if as_json:
        output.show(Result({"error": message}, [], passed=False), as_json)
    return code
