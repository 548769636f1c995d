"""Each sample's class, from a label file, the list of samples, an .npz file, or folder and file names."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from torch_tpu.cli import output
from torch_tpu.cli.lists import Line, canonical, every_line, rows_of, split_file, unquoted
from torch_tpu.cli.samples import Sample, Samples
from torch_tpu.diagnostics.dumps import read_npy
from torch_tpu.ir.errors import TpuError

_NUMBER = re.compile(r"\+?[0-9]{1,9}(\.[0-9]*)?(e[-+][0-9]{2})?", re.IGNORECASE)  # np.savetxt writes 3.000e+00
_NAME_AND_LABEL = re.compile(r"(.*?[^\s,;|])[\s,;|]+([^\s,;|]+)")


class Labels(NamedTuple):
    """`origin` says where the classes come from."""

    classes: list[int]
    origin: str


def find_labels(samples: Samples, path: Path | None, class_names: Sequence[str], class_count: int) -> Labels | None:
    items, root = samples.items, samples.source.path
    lines: Sequence[Line | None]
    if path is not None:
        lines, origin = _from_file(path, samples, class_names), str(path)
    elif any(sample.label for sample in items):
        lines, origin = [sample.label for sample in items], str(root)
    elif samples.stored_labels(items[0].path)[0] is not None:
        stored = {file: _stored(samples, file) for file in dict.fromkeys(sample.path for sample in items)}
        lines, origin = [stored[sample.path][sample.row or 0] for sample in items], "the arrays named labels"
    elif root.is_dir() and len(folders := {_folder(path, root) for path, _ in samples.source.files}) > 1:
        lines, origin = [Line(_folder(s.path, root), str(s.path)) for s in items], "the folders' names"
        if not class_names and None in map(_whole_number, folders):
            class_names, origin = _sorted_folders(root, class_count), "the folders, numbered in sorted order"
    elif all(sample.row is None and sample.path.stem.isdecimal() for sample in items):
        lines, origin = [Line(s.path.stem, str(s.path)) for s in items], "the files' names"
    else:
        return None
    numbers = _numbering(class_names)
    found = [_required(line, sample, origin) for line, sample in zip(lines, items, strict=True)]
    return Labels([_class_of(line, numbers, class_count) for line in found], origin)


def _sorted_folders(root: Path, class_count: int) -> list[str]:
    names = sorted(each.name for each in root.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))
    if len(names) < class_count:
        output.note(
            f"note: {root} has {len(names):,} folders for {class_count:,} classes, so their order may not be the "
            "model's. Name every class with --classes."
        )
    return names


def _stored(samples: Samples, path: Path) -> Sequence[Line | None]:
    array, count = samples.stored_labels(path)
    if array is None:
        return [None] * count
    if len(lines := _from_array(array, path, count)) != count:
        raise TpuError(f"{path} has {len(lines):,} labels for {count:,} samples. Give one for each.")
    return lines


def _from_array(array: np.ndarray, path: Path, sample_count: int) -> list[Line]:
    """Holds a class for each sample, in any shape, or else a one-hot row for each."""
    if array.size != sample_count and array.ndim > 1 and array.shape[-1] > 1:
        if np.isin(array, (0, 1)).all() and (array.sum(-1) == 1).all():
            array = array.argmax(-1)
        elif array.size != array.shape[-1]:
            raise TpuError(
                f"{path} holds labels of the shape {list(array.shape)}, whose rows are not one-hot. "
                "Give one class for each sample."
            )
    return [Line(str(n), f"{path}, item {i}") for i, n in enumerate(array.ravel().tolist())]


def _from_file(path: Path, samples: Samples, class_names: Sequence[str]) -> Sequence[Line | None]:
    """Lines hold a class each, in the samples' order, or a file's name and then its class."""
    if path.suffix.lower() == ".npy":
        lines = _from_array(read_npy(path), path, samples.count_without_limit)
    else:
        every = every_line(path, "label list")
        lines, literal = rows_of(every), rows_of(every, set(class_names))  # a class may look like a comment
        if len(literal) > len(lines) and len(lines) != samples.count_without_limit:
            lines = literal
        stems = {sample.path.stem for sample in samples.items}
        if any(line.file or split_file(line) or _split_stem(line, stems) for line in lines):
            return _by_name(lines, samples)
        rows = [re.split(r"[\s,;|]+", line.text) for line in lines]
        if rows and all(len(row) == len(rows[0]) > 1 and all(map(_NUMBER.fullmatch, row)) for row in rows):
            lines = _from_array(np.array(rows, float), path, samples.count_without_limit)
    if len(lines) < len(samples) or (len(lines) > len(samples) and not samples.is_limited):
        raise TpuError(f"{path} has {len(lines):,} labels for {len(samples):,} samples. Give one for each.")
    return [line._replace(text=unquoted(line.text)) for line in lines[: len(samples)]]


def _by_name(lines: Sequence[Line], samples: Samples) -> list[Line | None]:
    by_name: dict[tuple[str, ...], Line] = {}
    for line in lines:
        name, label = split_file(line) or _split_stem(line, None) or (line.text, None)
        if label is None:
            raise TpuError(f"{line.place}: {name!r:.80} is not a file's name and then its class. Give both.")
        key = _key(PurePosixPath(name.replace("\\", "/")), has_suffix=bool(split_file(line)))
        if by_name.setdefault(key, label).text != label.text:
            raise TpuError(f"{line.place}: {name!r:.80} already has the label {by_name[key].text!r:.40}. Keep one.")
    return [_named(sample, by_name) for sample in samples.items]


def _split_stem(line: Line, stems: set[str] | None) -> tuple[str, Line] | None:
    if line.file:
        return line.file, line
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


def _whole_number(text: str) -> int | None:
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def _class_of(line: Line, numbers: dict[str, int | None], class_count: int) -> int:
    text = canonical(line.text)
    whole = _whole_number(text)
    name = text if text in numbers or whole is None else str(whole)
    if (number := numbers.get(name, whole)) is None:
        cause = "names two classes" if name in numbers else "is not a class"
        raise TpuError(f"{line.place}: {text!r:.80} {cause}. Give a number from 0, or a name from --classes.")
    if number >= class_count:
        raise TpuError(
            f"{line.place}: there is no class {number}, as the model scores {class_count}. "
            "Number the classes from 0, or give other --labels."
        )
    return number
