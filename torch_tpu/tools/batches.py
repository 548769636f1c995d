"""From the user's batches to calls of their model, and the progress bar that a pass over them shows."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from torch_tpu.backend.module_paths import parameter_names
from torch_tpu.backend.session import Session
from torch_tpu.ir.errors import TpuError
from torch_tpu.tools.inspection import Arguments, quiet_call

__all__ = ["Arguments", "arguments_of", "progress_bar", "quiet_call", "require_calibrated"]
_FORMS = "A batch is a tensor, a tuple of positional arguments, or a dict of keyword arguments."


def arguments_of(session: Session, batches: Any) -> Iterator[Arguments]:
    """Items of a tuple beyond those that the model takes, such as a loader's labels, are left out."""
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TpuError(f"batches is a {type(batches).__name__}. Pass a list of batches, or a loader. {_FORMS}")
    most, number = _most_positional(session), 0
    for number, batch in enumerate(batches, 1):
        if isinstance(batch, Mapping):
            yield (), dict(batch)
        elif isinstance(batch, torch.Tensor | tuple | list):
            yield ((batch,) if isinstance(batch, torch.Tensor) else tuple(batch[:most])), {}
        else:
            raise TpuError(f"Batch {number} is a {type(batch).__name__}. {_FORMS}")
    if not number:
        raise TpuError("There is no batch. Pass at least one; an iterator that has been read already has none left.")


def _most_positional(session: Session) -> int | None:
    function = session.eager if session.root is None else session.root.forward
    try:
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    except (TypeError, ValueError):
        return None
    return None if inspect.Parameter.VAR_POSITIONAL in kinds else len(parameter_names(function))


def require_calibrated(session: Session, tool: str) -> None:
    if session.collector:
        raise TpuError(f"The model is being calibrated. Leave the calibrate block before calling {tool}.")
    if session.settings.policy.calibration is None:
        raise TpuError(
            f"{tool} needs a calibrated model. Run it inside `with torch_tpu.calibrate(compiled):` first, "
            "or pass options={'calibration': table}."
        )


def progress_bar(shown: bool | None) -> Progress:
    """On stderr. By default it shows only in a terminal or a notebook."""
    console = Console(stderr=True)
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        disable=not (console.is_terminal or console.is_jupyter if shown is None else shown),
    )
