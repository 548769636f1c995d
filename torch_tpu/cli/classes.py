"""The names of a model's classes. Its count of classes decides between the ways to read a list."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_tpu.cli import output
from torch_tpu.cli.lists import Line, Record, cell, columns_of, every_line, records_of, unquoted
from torch_tpu.ir.errors import TpuError

_ROLES = {
    role: re.compile(words, re.IGNORECASE)
    for role, words in {
        "number": r"((class|label|category)[ _]?)?(id|index|idx|number)|",  # pandas leaves its index untitled
        "name": r"((class|label|category|display)[ _]?)?names?",
        "class": r"(class|classes|labels?|category)([ _]?names?)?",
    }.items()
}


def read_class_names(path: Path | None, count: int) -> list[str]:
    """The name of each of `count` classes, from JSON, from a table with headings, or from one name a line."""
    if path is None:
        return []
    lines = every_line(path, "list of classes")
    names = _from_json(lines, path)
    if names is None:
        names = _from_lines(lines, path, count)
    if len(names) != count:
        raise TpuError(
            f"{path} names {len(names):,} classes, and the model scores {count:,}. "
            "Give each class one line, in the model's order."
        )
    return names


def _from_lines(lines: Sequence[Line], path: Path, count: int) -> list[str]:
    """Comments, blank lines and a heading are left out, unless the count shows that they are classes."""
    records: list[Record] = []
    with suppress(TpuError):  # an open quote may be part of a name
        records = records_of(lines)
    columns = columns_of(records[0].cells, _ROLES) if records else {}
    column = columns.get("name", columns.get("class"))
    if column is not None and sum(map(bool, records[0].cells)) + (columns.get("number") == 0) > 1:
        return _from_table(records[1:], column, columns.get("number"), path)
    usual = [unquoted(line.text) for line, _ in records[column is not None :]]
    if len(usual) == count:
        return usual
    for literal in ([line.text for line in lines if line.text.strip()], [line.text for line in lines]):
        if len(literal) == count:
            output.note(f"note: every line of {path} is taken as a class, since that gives the model's {count:,}.")
            return [unquoted(text) or text for text in literal]
    return usual or [line.text for line in lines if line.text]


def _from_table(records: Sequence[Record], name: int, number: int | None, path: Path) -> list[str]:
    pairs = [(cell(cells, number).removesuffix(".0"), cell(cells, name)) for _, cells in records]
    if all(key.isdecimal() for key, _ in pairs):
        return _in_order(pairs, path)
    return [f"{key} {text}".strip() for key, text in pairs]  # a label may then be the id, as in "n01440764 tench"


def _from_json(lines: Sequence[Line], path: Path) -> list[str] | None:
    """A list, or an object from numbers to names or back, which may be the `id2label` of a Hugging Face config."""
    try:
        found = json.loads("\n".join(line.text for line in lines))
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json":
            raise TpuError(f"{path} is not valid JSON: {error}. Correct it there.") from None
        return None
    if isinstance(found, dict) and isinstance(found := found.get("id2label", found), dict):
        by_name = all(isinstance(value, int) for value in found.values())
        return _in_order([(str(v), k) if by_name else (k, _text(v, path)) for k, v in found.items()], path)
    return [_text(item, path) for item in found] if isinstance(found, list) else None


def _text(name: Any, path: Path) -> str:
    words = name if isinstance(name, list) else [name]
    if not all(isinstance(word, str | int) for word in words):
        raise TpuError(f"{path} holds {name!r:.80}, which is no class's name. Give a JSON list of names.")
    return " ".join(map(str, words))


def _in_order(pairs: Sequence[tuple[str, str]], path: Path) -> list[str]:
    names = {number.lstrip("0") or "0": name for number, name in pairs}
    if missing := [number for number in range(len(pairs)) if str(number) not in names]:
        raise TpuError(f"{path} has no class {missing[0]}. Number the classes from 0, as the model's outputs are.")
    return [names[str(number)] for number in range(len(pairs))]
