"""What a command prints. Results go to standard output; notes and progress go to standard error."""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from torch_tpu.diagnostics.text_table import text_table

T = TypeVar("T")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FIGURE = re.compile(r"[-+]?(\d[\d,.]*(e[-+]?\d+)?|inf|nan)( ?(%|dB|ms|[KMG]?i?B))?|")


class Result(NamedTuple):
    """The same facts for a program and for a person. A result that has not `passed` sets exit code 1."""

    data: Mapping[str, Any]
    text: Sequence[str]
    passed: bool = True


def show(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"ok": result.passed, **_plain(result.data)}, indent=2, allow_nan=False))
    else:
        _write("\n".join(result.text), sys.stdout)
    sys.stdout.flush()


def note(message: str) -> None:
    _write(message, sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Figures align to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    return text_table([header, *cells], [all(_FIGURE.fullmatch(row[i]) for row in cells) for i in range(len(header))])


def pairs(facts: Mapping[str, object]) -> str:
    return text_table([(label, _cell(value)) for label, value in facts.items()], [False, False])


def progress(items: Iterable[T], what: str, total: int) -> Iterator[T]:
    """A bar on a terminal, and nothing in a log."""
    with _display(counting=True) as bar:
        yield from bar.track(items, total, description=what)


@contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner and a clock, for a step whose length is not known."""
    with _display(counting=False) as bar:
        bar.add_task(what, total=None)
        yield


_displays: list[Any] = []


@contextmanager
def _display(counting: bool) -> Iterator[Any]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    counts = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()) if counting else ()
    columns = (bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), *counts)
    hidden = bool(_displays) or not console.is_terminal or os.environ.get("RANK", "0") != "0"
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=console, transient=True, disable=hidden) as bar:
        _displays.append(bar)
        try:
            yield bar
        finally:
            _displays.remove(bar)


def _cell(value: object) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return _escaped(text).replace("\n", "\\n").replace("\t", "\\t")


def _escaped(text: str) -> str:
    """Names come from users' files, so nothing in them may steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _write(text: str, stream: Any) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(_escaped(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so those go as text."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
