"""The calibration table."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.files import PathLike, read_text, write_atomically
from torch_tpu.quant.calibration import table_file, tpu_mlir
from torch_tpu.quant.calibration.contents import Contents, Entry, merge_attributes, merge_observations, strongest
from torch_tpu.quant.calibration.histogram import HALF
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import METHODS

MAX_TABLE_BYTES = 512 * 2**20


class CalibrationTable:
    """The ranges of a model's tensors, with the statistics that they were chosen from and the result of `refine`.

    One comes from `calibrate` or `CalibrationTable.load`, and goes into `options={"calibration": table}`.
    """

    def __init__(self, contents: Contents | Callable[[], Contents]) -> None:
        self._source = contents

    @property
    def _contents(self) -> Contents:
        """Inside a `calibrate` block, what has been seen so far."""
        return self._source if isinstance(self._source, Contents) else self._source()

    def save(self, path: PathLike) -> None:
        """Writes the table as JSON. A failure leaves any earlier file whole."""
        text = self._text()
        if len(text) > MAX_TABLE_BYTES:
            raise TpuError(
                f"This table takes {len(text):,} bytes, and the limit for its file is {MAX_TABLE_BYTES:,}. "
                "Save the exported program, which holds the refined weights too."
            )
        write_atomically(_checked(path), text)

    def save_tpu_mlir(self, path: PathLike) -> None:
        """Writes `name threshold min max` lines, as TPU-MLIR does. They hold no statistics and no refined weights."""
        write_atomically(_checked(path), tpu_mlir.render(self._contents))

    @staticmethod
    def load(path: PathLike) -> "CalibrationTable":
        """Reads a file that `save` wrote, or one in TPU-MLIR's text form."""
        text = read_text(_checked(path), "calibration table", MAX_TABLE_BYTES)
        parse = table_file.parse if text.lstrip().startswith("{") else tpu_mlir.parse
        return CalibrationTable(parse(text, str(path)))

    def merge(self, *others: "CalibrationTable") -> "CalibrationTable":
        """A new, unrefined table, as if one calibration had seen the data of all. It uses this table's method."""
        own, observations, attributes = self._contents, dict[str, Observation](), dict[str, float | None]()
        for table in (self, *others):
            merge_observations(observations, {key: entry.seen for key, entry in self._akin(table).entries.items()})
            merge_attributes(attributes, table._contents.attributes)
        widenings = strongest(each for table in (self, *others) for each in table._contents.widenings)
        merged = Contents.of(observations, own.method, own.model, own.weights)
        origins = {name: key for table in (*others, self) for name, key in table._contents.origins.items()}
        return CalibrationTable(replace(merged, widenings=widenings, origins=origins, attributes=attributes))

    def with_method(self, method: str) -> "CalibrationTable":
        """A new, unrefined table, with ranges that another method chooses from the same statistics."""
        if not isinstance(method, str) or method not in METHODS:
            raise TpuError(f"Unknown calibration method: {method!r}. {suggestion(method, METHODS)}")
        return CalibrationTable(replace(self._contents, method=method)).merge()

    def with_ranges(self, other: "CalibrationTable") -> "CalibrationTable":
        """A new, unrefined table, with this one's statistics, and the other's ranges wherever its names can be placed.

        They may be keys, module paths, or TPU-MLIR's names for the tensors of an ONNX file.
        """
        own, theirs = self._contents, self._akin(other).entries
        keys = tpu_mlir.matching_keys(theirs, own.entries, own.origins)
        lost = [name for name in theirs if name not in keys]
        if not keys:
            raise TpuError(
                f"No name in the other table, such as {lost[0]!r}, is one of this table's tensors or modules. "
                "Print this table to see its names, and use those."
            )
        if lost:
            listed = ", ".join(map(repr, lost[:5])) + (f" and {len(lost) - 5} more" if len(lost) > 5 else "")
            warnings.warn(
                f"torch_tpu: this table has no tensor for {listed}, so those ranges are unused.", stacklevel=2
            )
        taken = {key: Entry(theirs[name].range, own.entries[key].seen) for name, key in keys.items()}
        return CalibrationTable(replace(own, entries={**own.entries, **taken}, refinements={}))

    def _akin(self, other: object) -> Contents:
        if not isinstance(other, CalibrationTable):
            raise TpuError(f"A {type(other).__name__} is no calibration table. Pass a CalibrationTable.")
        if self._contents.model and other._contents.model not in ("", self._contents.model):
            raise TpuError("These calibration tables come from different models. Use tables of one model.")
        return other._contents

    def _distributions(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, tuple[float, float]]]:
        """For each tensor with a histogram: its key, the edges and counts of the occupied bins, and its range."""
        for key, (chosen, seen) in self._contents.entries.items():
            if seen.histogram and len(used := np.flatnonzero(seen.histogram.counts)):
                edges = (np.arange(used[0], used[-1] + 2) - HALF) * seen.histogram.width
                yield key, edges, seen.histogram.counts[used[0] : used[-1] + 1], (chosen.low, chosen.high)

    def _text(self) -> str:
        return table_file.render(self._contents)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CalibrationTable) and (self is other or self._text() == other._text())

    __hash__ = None  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> "CalibrationTable":
        return CalibrationTable(self._contents)

    def __repr__(self) -> str:
        contents = self._contents
        refined = f", {len(contents.refinements)} layers refined" if contents.refinements else ""
        return f"<CalibrationTable of {len(self)} tensors, method {contents.method!r}{refined}>"

    def __str__(self) -> str:
        entries = self._contents.entries
        width = max(map(len, entries), default=0)
        lines = [f"{'tensor':<{width}} {'low':>11} {'high':>11} {'min':>11} {'max':>11}"]
        for key, (chosen, seen) in entries.items():
            figures = (chosen.low, chosen.high, seen.minimum, seen.maximum)
            lines.append(f"{key:<{width}} " + " ".join(f"{figure:>11.5g}" for figure in figures))
        return "\n".join(lines)


def _checked(path: PathLike) -> PathLike:
    if not isinstance(path, str | os.PathLike):
        raise TpuError(f"A {type(path).__name__} is no path. Pass the path of the calibration table's file.")
    return path
