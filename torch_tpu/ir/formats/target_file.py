"""The TOML of a target file. Every error gives its line."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.files import PathLike, read_text

MAX_BYTES = 16 * 1024


class FieldError(TpuError):
    """A bad value for `field`, which lets a file's reader find the line."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class TargetFile:
    def __init__(self, path: PathLike) -> None:
        self._path, self._text = path, read_text(path, "target file", MAX_BYTES)
        try:
            self.settings = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise TpuError(f"{path} is not valid TOML: {error}. Correct it there.") from None

    @contextmanager
    def within(self, *keys: str) -> Iterator[None]:
        """Gives a `FieldError` from the block the line of its field, in the table that `keys` name."""
        try:
            yield
        except FieldError as error:
            raise TpuError(f"{self._path}, line {_line_of(self._text, (*keys, error.field))}: {error}") from None


def check_keys(table: dict[str, Any], known: Sequence[str], required: Sequence[str], top: Sequence[str] = ()) -> None:
    """`top` are the keys that belong before any table."""
    for key in table:
        if key not in known:
            remedy = "Move it above the first table." if key in top else suggestion(key, known)
            raise FieldError(f"{key!r:.80} is no setting here. {remedy}", key)
    if missing := [key for key in required if key not in table]:
        raise FieldError(f'Nothing sets {" or ".join(missing)}. Add that, or start the file with preset = "edge".')


def _line_of(text: str, wanted: tuple[str, ...]) -> int:
    """The first line whose dotted key shares the longest start with `wanted`. tomllib keeps no positions."""
    section: list[str] = []
    depth, best = 0, 1
    for number, line in enumerate(text.split("\n"), 1):
        header = line.lstrip().startswith("[")
        keys = [key.strip(" \t\"'") for key in re.split(r"[\]=#]", line.lstrip("[ \t"))[0].split(".")]
        if header:
            section = keys
        pairs = list(zip(keys if header else section + keys, wanted, strict=False))
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        if shared > depth and keys != [""]:
            depth, best = shared, number
    return best
