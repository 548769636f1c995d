"""Samples on disk, read a batch at a time in the shapes that a model or program takes."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torch_tpu.cli import images, lists, output
from torch_tpu.cli.images import Preprocessing
from torch_tpu.cli.inputs import Input, fits, with_shape
from torch_tpu.cli.lists import Line
from torch_tpu.device_sim.reference import quantise
from torch_tpu.diagnostics.dumps import read_npy, read_npz
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import FLOAT_PORTS

LABELS_KEY = "labels"
_SKIPPED = (".", "__MACOSX")
_NO_SAMPLES = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".md",
    ".yaml",
    ".db",
    ".ini",
)  # nobody expects these to be read


class Sample(NamedTuple):
    """`row` counts the samples within a file of arrays. `label` is from the list that named the file."""

    path: Path
    row: int | None
    label: Line | None

    def __str__(self) -> str:
        return self.path.name if self.row is None else f"{self.path.name}[{self.row}]"


class Batch(NamedTuple):
    """An array for each input. Its first rows are the samples numbered `indices`; any others only fill the shape."""

    arrays: list[np.ndarray]
    indices: range


class SampleFiles:
    """The files that a path stands for."""

    def __init__(self, path: Path, preprocessing: Preprocessing) -> None:
        self.path, self.preprocessing = path, preprocessing
        self.files: list[tuple[Path, Line | None]]
        if path.is_dir():
            self.files = [(file, None) for file in _files_in(path)]
        elif not path.exists():
            raise TpuError(f"There are no samples at {path}: it does not exist. Check the path.")
        elif path.suffix.lower() in lists.SAMPLE_SUFFIXES:
            self.files = [(path, None)]
        else:
            self.files = lists.read_sample_list(path)
        if not self.files:
            raise TpuError(f"{path} holds no samples. Give images, .npy or .npz files.")

    def inputs_for(self, inputs: Sequence[Input], optional: Sequence[str] = ()) -> list[Input]:
        """The inputs, with the sizes and dtypes that they leave open taken from the first file."""
        first, found = self.files[0][0], list(inputs)
        if _is_image(first):
            x = _only(found, first)
            return with_shape(found, x.name, self.preprocessing.shape_for(x, first))
        arrays = _read(first)
        found += [Input(name) for name in optional if name in arrays and name not in {x.name for x in inputs}]
        for index, array in enumerate(_by_input(arrays, found, first)):
            x = found[index]
            found[index] = x._replace(dtype=x.dtype or ("float32" if array.dtype.kind == "f" else array.dtype.name))
            if not x.is_fixed:
                found = with_shape(found, x.name, _shape_from(array, x, first))
        return found


class Samples:
    """Where the inputs share a first axis, a sample is one row of it. Otherwise a sample is a whole call."""

    def __init__(self, source: SampleFiles, inputs: Sequence[Input], limit: int | None = None) -> None:
        self.source, self.inputs = source, inputs
        self._arrays = functools.lru_cache(2)(self._load)
        self.has_images = any(_is_image(path) for path, _ in source.files)
        firsts = {x.sizes[:1] for x in inputs}
        self.has_rows = len(firsts) == 1 and () not in firsts and not (self.has_images and len(inputs[0].sizes) == 3)
        self.batch_size = inputs[0].sizes[0] if self.has_rows else 1
        self.items = list(itertools.islice(self._items(), limit))
        self.is_limited = len(self.items) == limit

    def __len__(self) -> int:
        return len(self.items)

    @property
    def batch_count(self) -> int:
        return -(-len(self) // self.batch_size)

    def batch(self, start: int = 0) -> Batch:
        """A short last batch is filled up with the first samples."""
        if start >= len(self):
            raise TpuError(f"There is no sample {start} in {self.source.path}. Choose from 0 to {len(self) - 1}.")
        rows = [self._values(self.items[index % len(self)]) for index in range(start, start + self.batch_size)]
        arrays = [np.stack(each).reshape(x.sizes) for x, each in zip(self.inputs, zip(*rows, strict=True), strict=True)]
        return Batch(arrays, range(start, min(start + self.batch_size, len(self))))

    def batches(self, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        return map(self.batch, range(0, len(self), self.batch_size)[rank::ranks])

    def stored_labels(self, path: Path) -> tuple[np.ndarray | None, int]:
        """The labels that an .npz file holds, and the number of samples beside them."""
        if _is_image(path):
            return None, 1
        stacks, labels = self._arrays(path)
        return labels, len(stacks[0])

    @functools.cached_property
    def count_without_limit(self) -> int:
        return sum(1 for _ in self._items()) if self.is_limited else len(self)

    def _items(self) -> Iterator[Sample]:
        for path, label in self.source.files:
            count = 1 if _is_image(path) else len(self._arrays(path)[0][0])
            yield from (Sample(path, None if count == 1 else row, label) for row in range(count))

    def _values(self, sample: Sample) -> list[np.ndarray]:
        if _is_image(sample.path):
            x = _only(self.inputs, sample.path)
            return [_cast(self.source.preprocessing.load(sample.path, x), x, sample.path)]
        stacks = zip(self.inputs, self._arrays(sample.path)[0], strict=True)
        return [_cast(stack[sample.row or 0], x, sample.path) for x, stack in stacks]

    def _load(self, path: Path) -> tuple[list[np.ndarray], np.ndarray | None]:
        arrays, stacks = _read(path), []
        for x, array in zip(self.inputs, _by_input(arrays, self.inputs, path), strict=True):
            one = x.sizes[1:] if self.has_rows else x.sizes
            extra = array.ndim - len(one)
            if array.shape[max(extra, 0) :] != one or extra > 1 + self.has_rows or not array.size:
                raise _misfit(array, x, path)
            stacks.append(array.reshape(-1, *one))
        if len(counts := {len(stack) for stack in stacks}) > 1:
            raise TpuError(f"{path} holds {min(counts)} samples of one input and {max(counts)} of another. Match them.")
        return stacks, arrays.get(LABELS_KEY)


def _files_in(folder: Path) -> list[Path]:
    """Subfolders too, in natural order, so that 2.jpg comes before 10.jpg. Images win over arrays beside them."""
    every = list(_walk(folder, []))
    used = list(filter(_is_image, every)) or [file for file in every if file.suffix.lower() in lists.SAMPLE_SUFFIXES]
    if others := sorted(file for file in set(every).difference(used) if file.suffix.lower() not in _NO_SAMPLES):
        output.note(f"note: {len(others):,} files in {folder} are not read as samples, such as {others[0]}.")
    return sorted(used, key=_natural)


def _walk(folder: Path, outer: list[Path]) -> Iterator[Path]:
    """Follows links, except those that lead back to a folder around them."""
    if any(path.is_relative_to(folder.resolve()) for path in outer):
        return output.note(f"note: {folder} is skipped, since it links to a folder that holds it.")
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(_SKIPPED)]
    except OSError as error:
        raise TpuError(f"Cannot read the folder {folder}: {error.strerror}. Move it out of the samples.") from error
    for path in entries:
        yield from _walk(path, [*outer, folder.resolve()]) if path.is_dir() else [path]


def _natural(path: Path) -> tuple[list[list[str | int]], Path]:
    parts = (re.split(r"([0-9]+)", part) for part in path.with_suffix("").parts)
    return [[int(word) if index % 2 else word for index, word in enumerate(words)] for words in parts], path


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def _only(inputs: Sequence[Input], path: Path) -> Input:
    if len(inputs) != 1:
        names = ", ".join(x.name for x in inputs)
        raise TpuError(f"The model takes {names}, and {path} fills only one. Give an .npz file with those names.")
    return inputs[0]


def _read(path: Path) -> dict[str, np.ndarray]:
    return {"": read_npy(path)} if path.suffix.lower() == ".npy" else read_npz(path)


def _by_input(arrays: dict[str, np.ndarray], inputs: Sequence[Input], path: Path) -> list[np.ndarray]:
    """By name; or in order, where there is no doubt."""
    if all(x.name in arrays for x in inputs):
        return [arrays[x.name] for x in inputs]
    names = [name for name in arrays if name != LABELS_KEY]
    if len(names) == len(inputs) and (len(names) == 1 or names == [f"arr_{i}" for i in range(len(names))]):
        return [arrays[name] for name in names]
    if "" in arrays:
        _only(inputs, path)
    raise TpuError(
        f"{path} holds {', '.join(arrays) or 'nothing'}, and the model takes {', '.join(x.name for x in inputs)}. "
        "Name the arrays after the inputs."
    )


def _shape_from(array: np.ndarray, x: Input, path: Path) -> tuple[int, ...]:
    """An open first axis is a batch of one."""
    rank = array.ndim if x.shape is None else len(x.shape)
    first = x.shape[0] if x.shape and isinstance(x.shape[0], int) else 1
    shape = (first, *array.shape[max(array.ndim - rank + 1, 0) :]) if rank else ()
    if not fits(x, shape) or not array.size:
        raise _misfit(array, x, path)
    return shape


def _misfit(array: np.ndarray, x: Input, path: Path) -> TpuError:
    return TpuError(
        f"{path} has the shape {list(array.shape)}, which does not fit the input {x}. "
        "Save samples of that shape, stacked along the first axis."
    )


def _cast(array: np.ndarray, x: Input, path: Path) -> np.ndarray:
    """NumPy has no bfloat16, so floats of every width travel as float32. An integer input quantises real values."""
    if x.grid is not None and array.dtype.kind == "f":
        if np.isnan(array).any():
            raise TpuError(f"{path} holds NaN, which the input {x} cannot. Drop or repair that sample.")
        return quantise(array, x.grid).astype(x.dtype)
    if x.dtype in FLOAT_PORTS:
        if array.dtype == np.uint8:
            raise TpuError(
                f"{path} holds uint8, and the input {x} takes floats. --mean and --std apply to image files only: "
                "normalise the array and save it as float32."
            )
        return array.astype(np.float32)
    with np.errstate(invalid="ignore"):
        cast = array.astype(x.dtype)
    if not np.array_equal(cast, array):
        raise TpuError(f"{path} holds values that the input {x} cannot. Save the samples as {x.dtype}.")
    return cast
