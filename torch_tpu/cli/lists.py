"""Text files of one item a line: lists of sample files, with or without labels."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_tpu.cli import images
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import read_text

MAX_BYTES = 2**28
SAMPLE_SUFFIXES = (*images.SUFFIXES, ".npy", ".npz")
_SEPARATORS = " \t,;|"
_NAMED_FILE = re.compile(
    rf"""["']?(?P<file>.*?(?:{"|".join(map(re.escape, SAMPLE_SUFFIXES))}))["']?(?:[\s,;|]+(?P<rest>.*))?""",
    re.IGNORECASE,
)
_HEADING = re.compile(r"(?:(?:file|image|img|path|name|sample|label|class|target|index|id)s?[\W_]*)+", re.IGNORECASE)


class Line(NamedTuple):
    """`place` is for errors, as in "labels.txt, line 3"."""

    text: str
    place: str


def lines_of(path: Path, what: str) -> Iterator[Line]:
    """Without blank lines, `#` comments, and a first line of column headings."""
    first = True
    for number, line in enumerate(read_text(path, what, MAX_BYTES).split("\n"), 1):
        text = line.strip(_SEPARATORS + "\xa0\ufeff\x1a")
        if text.strip(_SEPARATORS + '"') and not text.startswith("#") and not re.fullmatch('"?sep=.?"?', text):
            if not (first and _HEADING.fullmatch(text.strip("\"'"))):
                yield Line(text, f"{path}, line {number}")
            first = False


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def split_file(line: Line) -> tuple[str, Line | None] | None:
    """The file that a line starts with, and the label after it. The suffix ends the name, so it may hold spaces."""
    match = _NAMED_FILE.fullmatch(line.text)
    return match and (match["file"], line._replace(text=unquoted(match["rest"])) if match["rest"] else None)


def read_sample_list(path: Path) -> list[tuple[Path, Line | None]]:
    """Paths start from the list's own folder, or failing that from the current one."""
    listed = []
    for line in lines_of(path, "list of samples"):
        if (parts := split_file(line)) is None:
            raise TpuError(f"{line.place}: {line.text!r:.80} names no image, .npy or .npz file. Give one on each line.")
        name, label = parts
        places = (folder / form for folder in (path.parent, Path()) for form in (name, name.replace("\\", "/")))
        if (file := next(filter(None, map(_existing, places)), None)) is None:
            raise TpuError(f"{line.place}: there is no file {name!r:.200}. Give paths from the list's own folder.")
        listed.append((file, label))
    return listed


def _existing(path: Path) -> Path | None:
    """A list made on Windows may spell a suffix in another case than the file does."""
    try:
        spellings = (path, path.with_suffix(path.suffix.lower()), path.with_suffix(path.suffix.upper()))
        return next((file for file in spellings if file.is_file()), None)
    except (OSError, ValueError):
        return None
