"""Text files of one item a line: lists of sample files, with or without labels."""

import csv
import re
import unicodedata
from collections.abc import Container, Iterator, Mapping, Sequence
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
    rf"""["']?(?P<file>.*?(?:{_FILE_SUFFIX.pattern}))["']?(?:[\s,;|]+(?P<rest>.*))?""", re.IGNORECASE | re.DOTALL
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
    """`place` is for errors, as in "labels.txt, line 3". Under headings, `file` has a column of its own."""

    text: str
    place: str
    file: str = ""


class Record(NamedTuple):
    """One line, or several where a quoted cell holds a line break."""

    line: Line
    cells: list[str]


def every_line(path: Path, what: str) -> list[Line]:
    """Without the empty ones at the end."""
    texts = read_text(path, what, MAX_BYTES).rstrip("\n\x1a").split("\n")
    return [Line(text, f"{path}, line {number}") for number, text in enumerate(texts, 1)]


def records_of(lines: Sequence[Line], literal: Container[str] = ()) -> list[Record]:
    """Without blank lines and `#` comments, other than those in `literal`. The first shows what separates cells."""
    first = next((line.text.strip() for line in lines if _has_content(line.text)), "")
    between, start, records = max(",;\t|", key=first.count), 0, []

    def texts() -> Iterator[str]:
        for number, line in enumerate(lines):
            is_plain = number == start and (line.text in literal or not _has_content(line.text))
            yield "\n" if is_plain else line.text + "\n"
        if start < len(lines):
            raise csv.Error("a quote is never closed")

    reader = csv.reader(texts(), delimiter=between, skipinitialspace=True)
    try:
        for cells in reader:
            text = "\n".join(line.text for line in lines[start : reader.line_num])
            if cells or text in literal:
                line = lines[start]._replace(text=text.strip(_BLANKS) if cells else text)
                records.append(Record(line, [each.strip() for each in cells]))
            start = reader.line_num
    except csv.Error as error:
        raise TpuError(f"{lines[start].place}: {error}. Correct it there.") from None
    return records


def _has_content(line: str) -> bool:
    text = line.strip(_BLANKS)
    return bool(text.strip(_SEPARATORS + '"')) and not text.startswith("#") and not re.fullmatch('"?sep=.?"?', text)


def rows_of(lines: Sequence[Line], literal: Container[str] = ()) -> list[Line]:
    """Each record's file and label. Headings may put them in any two columns."""
    records = records_of(lines, literal)
    if not records or records[0].line.text in literal or _FILE_SUFFIX.search(records[0].line.text):
        return [record.line for record in records]
    (heading, titles), *rest = records
    if len(titles) == 1:  # names hold spaces, so lines that only spaces divide stay whole
        return [record.line for record in (rest if columns_of(unquoted(heading.text).split(), _ROLES) else records)]
    columns = columns_of(titles, _ROLES)
    file, label = columns.get("file", columns.get("name")), columns.get("label")
    if file is None and label is None:
        return [record.line for record in records]
    if file is None or label is None:
        return [line._replace(text=cell(cells, file if label is None else label)) for line, cells in rest]
    return [Line(cell(cells, label), line.place, cell(cells, file)) for line, cells in rest]


def columns_of(titles: Sequence[str], roles: Mapping[str, re.Pattern[str]]) -> dict[str, int]:
    """The first column for each role that a title names."""
    backwards = reversed(list(enumerate(titles)))
    return {role: index for index, title in backwards for role, pattern in roles.items() if pattern.fullmatch(title)}


def cell(cells: Sequence[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def canonical(name: str) -> str:
    """One spelling for names that look the same: macOS decomposes accents, and web pages have other spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def split_file(line: Line) -> tuple[str, Line | None] | None:
    """The file that a line starts with, and the label after it. The suffix ends the name, so it may hold spaces."""
    if line.file:
        return (line.file, line if line.text else None) if _NAMED_FILE.fullmatch(line.file) else None
    match = _NAMED_FILE.fullmatch(line.text)
    return match and (match["file"], line._replace(text=unquoted(match["rest"])) if match["rest"] else None)


def read_sample_list(path: Path) -> list[tuple[Path, Line | None]]:
    """Paths start from the list's own folder, or failing that from the current one."""
    listed = []
    for line in rows_of(every_line(path, "list of samples")):
        if (parts := split_file(line)) is None:
            text = line.file or line.text
            raise TpuError(f"{line.place}: {text!r:.80} names no image, .npy or .npz file. Give one on each line.")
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
