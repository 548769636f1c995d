"""Text files of one item a line: lists of sample files, with or without labels."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from torch_tpu.cli import images
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import read_text

MAX_BYTES = 2**28
SAMPLE_SUFFIXES = (*images.SUFFIXES, ".npy", ".npz")
_SEPARATORS = " \t,;|"
_BLANKS = _SEPARATORS + "\xa0\ufeff\x1a"
_FILE_SUFFIX = re.compile("|".join(map(re.escape, SAMPLE_SUFFIXES)), re.IGNORECASE)
_NAMED_FILE = re.compile(
    rf"""["']?(?P<file>.*?(?:{_FILE_SUFFIX.pattern}))["']?(?:[\s,;|]+(?P<rest>.*))?""", re.IGNORECASE
)
_ROLES = {  # of a column, by its heading; the first that matches wins
    role: re.compile(rf"[\W_]*(?:{words})[\W_]*(?:file|name|path|id|index|idx)?s?[\W_]*", re.IGNORECASE)
    for role, words in {
        "file": "file|image|img|path|sample",
        "label": "label|class|target|category",
        "name": "name|id",
    }.items()
}


class Line(NamedTuple):
    """`place` is for errors, as in "labels.txt, line 3"."""

    text: str
    place: str


def lines_of(path: Path, what: str) -> list[Line]:
    """Without blank lines and `#` comments."""
    lines = []
    for number, line in enumerate(read_text(path, what, MAX_BYTES).split("\n"), 1):
        text = line.strip(_BLANKS)
        if text.strip(_SEPARATORS + '"') and not text.startswith("#") and not re.fullmatch('"?sep=.?"?', text):
            lines.append(Line(line, f"{path}, line {number}"))
    return lines


def rows_of(path: Path, what: str) -> list[Line]:
    """Each line's file and label. Headings may put them in any two columns."""
    lines = lines_of(path, what)
    if lines and (found := _columns(lines[0])):
        between, wanted = found
        rows = ((line, dict(enumerate(_cells(line, between)))) for line in lines[1:])
        lines = [line._replace(text="\t".join(cells.get(i, "") for i in wanted)) for line, cells in rows]
    return [line._replace(text=line.text.strip(_BLANKS)) for line in lines]


def _columns(line: Line) -> tuple[str, list[int]] | None:
    """If the line is headings: what separates the columns, and those of the file and the label."""
    between = max(",;\t| ", key=lambda mark: (mark in line.text.strip() and mark != " ", line.text.count(mark)))
    roles = {
        role: index
        for index, cell in reversed(list(enumerate(_cells(line, between))))
        for role, pattern in _ROLES.items()
        if pattern.fullmatch(cell)
    }
    if not roles or _FILE_SUFFIX.search(line.text):
        return None
    wanted = [i for i in (roles.get("file", roles.get("name")), roles.get("label")) if i is not None]
    return ("\0", [0]) if between == " " else (between, wanted)  # names hold spaces, so those lines stay whole


def _cells(line: Line, between: str) -> list[str]:
    if between == "\0":
        return [line.text]
    try:
        return [cell.strip() for cell in next(csv.reader([line.text], delimiter=between, skipinitialspace=True))]
    except csv.Error as error:
        raise TpuError(f"{line.place}: {error}. Correct it there.") from None


def canonical(name: str) -> str:
    """One spelling for names that look the same: macOS decomposes accents, and web pages have other spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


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
    for line in rows_of(path, "list of samples"):
        if (parts := split_file(line)) is None:
            raise TpuError(f"{line.place}: {line.text!r:.80} names no image, .npy or .npz file. Give one on each line.")
        name, label = parts
        forms = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
        places = (folder / form for folder in (path.parent, Path()) for form in forms)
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
