"""Each sample's class, from a label file, the list of samples, an .npz file, or folder and file names."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from torch_tpu.cli.lists import Line, canonical, lines_of, rows_of, split_file, unquoted
from torch_tpu.cli.samples import Sample, Samples
from torch_tpu.diagnostics.dumps import read_npy
from torch_tpu.ir.errors import TpuError

_INDEX = re.compile(r"\+?([0-9]{1,9})(?:\.0*)?")
_CLASS_HEADING = re.compile(r"(?:class|classes|labels?)(?:[ _]?names?)?|names?", re.IGNORECASE)
_NAME_AND_LABEL = re.compile(r"(.*?[^\s,;|])[\s,;|]+([^\s,;|]+)")


class Labels(NamedTuple):
    """`places` say where each class was read, and `origin` where they all come from."""

    classes: list[int]
    places: list[str]
    origin: str


def read_class_names(path: Path | None) -> list[str]:
    """Line N names class N, counting from zero and leaving out blank lines and a heading."""
    names = [
        unquoted(line.text.strip(" \t,;\ufeff\x1a")) for line in (lines_of(path, "list of classes") if path else ())
    ]
    return names[1:] if names and _CLASS_HEADING.fullmatch(names[0]) else names


def find_labels(samples: Samples, path: Path | None, class_names: Sequence[str]) -> Labels | None:
    items, root = samples.items, samples.source.path
    lines: list[Line | None]
    if path is not None:
        lines, origin = list(_from_file(path, samples)), str(path)
    elif any(sample.label for sample in items):
        lines, origin = [sample.label for sample in items], str(root)
    elif samples.stored_label(items[0]) is not None:
        stored = ((samples.stored_label(sample), str(sample)) for sample in items)
        lines, origin = [None if n is None else Line(str(n), place) for n, place in stored], "the arrays named labels"
    elif root.is_dir() and len(folders := {_folder(path, root) for path, _ in samples.source.files}) > 1:
        lines, origin = [Line(_folder(s.path, root), str(s.path)) for s in items], "the folders' names"
        if not class_names and not all(map(_INDEX.fullmatch, folders)):
            every = (each.name for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))
            class_names, origin = sorted(every), "the folders, numbered in sorted order"
    elif all(sample.row is None and sample.path.stem.isdecimal() for sample in items):
        lines, origin = [Line(s.path.stem, str(s.path)) for s in items], "the files' names"
    else:
        return None
    numbers = _numbering(class_names)
    found = [_required(line, sample, origin) for line, sample in zip(lines, items, strict=True)]
    return Labels([_class_of(line, numbers) for line in found], [line.place for line in found], origin)


def _from_file(path: Path, samples: Samples) -> Sequence[Line | None]:
    """Lines hold a class each, in the samples' order, or a file's name and then its class."""
    if path.suffix.lower() == ".npy":
        lines = [Line(str(n), f"{path}, item {i}") for i, n in enumerate(read_npy(path).ravel().tolist())]
    else:
        lines = rows_of(path, "label list")
    stems = {sample.path.stem for sample in samples.items}
    named = [split_file(line) or _split_stem(line, stems) for line in lines]
    if not any(named):
        if len(lines) < len(samples) or (len(lines) > len(samples) and not samples.is_limited):
            raise TpuError(f"{path} has {len(lines):,} labels for {len(samples):,} samples. Give one for each.")
        return [line._replace(text=unquoted(line.text)) for line in lines[: len(samples)]]
    by_name: dict[tuple[str, ...], Line] = {}
    for line, parts in zip(lines, named, strict=True):
        name, label = parts or _split_stem(line, None) or (line.text, None)
        if label is None:
            raise TpuError(f"{line.place}: {line.text!r:.80} is not a file's name and then its class. Give both.")
        key = _key(PurePosixPath(name.replace("\\", "/")), has_suffix=bool(split_file(line)))
        if by_name.setdefault(key, label).text != label.text:
            raise TpuError(f"{line.place}: {name!r:.80} already has the label {by_name[key].text!r:.40}. Keep one.")
    return [_named(sample, by_name) for sample in samples.items]


def _split_stem(line: Line, stems: set[str] | None) -> tuple[str, Line] | None:
    match = _NAME_AND_LABEL.fullmatch(line.text)
    if match and (stems is None or unquoted(match[1]) in stems):
        return unquoted(match[1]), line._replace(text=unquoted(match[2]))
    return None


def _key(path: PurePosixPath | Path, has_suffix: bool = True) -> tuple[str, ...]:
    return tuple(map(canonical, (*path.parts[:-1], path.stem if has_suffix else path.name)))


def _named(sample: Sample, by_name: dict[tuple[str, ...], Line]) -> Line | None:
    """The label whose path is the longest end of the sample's own."""
    key = _key(sample.path.absolute())
    return next((by_name[key[start:]] for start in range(len(key)) if key[start:] in by_name), None)


def _folder(path: Path, root: Path) -> str:
    parts = path.relative_to(root).parts
    return parts[0] if len(parts) > 1 else ""


def _numbering(names: Sequence[str]) -> dict[str, int | None]:
    """A class answers to its whole name, and to its first word, as in ImageNet's "n01440764 tench". None is for two."""
    numbers: dict[str, int | None] = {}
    names = list(map(canonical, names))
    for keys in ([re.split(r"[\s,:]", name)[0] for name in names], names):
        own: dict[str, int | None] = {}
        for number, key in enumerate(keys):
            own[key] = None if key in own else number
        numbers |= own
    return numbers


def _required(line: Line | None, sample: Sample, origin: str) -> Line:
    if line is None:
        raise TpuError(f"{sample.path} has no label in {origin}. Give it one, or remove the sample.")
    return line


def _class_of(line: Line, numbers: dict[str, int | None]) -> int:
    line = line._replace(text=canonical(line.text))
    if (number := numbers.get(line.text)) is not None:
        return number
    if line.text not in numbers and (match := _INDEX.fullmatch(line.text)):
        return int(match[1])
    cause = "names two classes" if line.text in numbers else "is not a class"
    raise TpuError(f"{line.place}: {line.text!r:.80} {cause}. Give a number from 0, or a name from --classes.")
