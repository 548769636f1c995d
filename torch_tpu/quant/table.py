"""The calibration table."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike, read_text, write_atomically
from torch_tpu.quant.histogram import HALF
from torch_tpu.quant.observer import Observation
from torch_tpu.quant.ranges import Range, choose_range

MAX_TABLE_BYTES = 256 * 2**20


class Entry(NamedTuple):
    range: Range
    seen: Observation


@dataclass(frozen=True)
class Contents:
    """`model` is a digest of the weights' names and shapes, and `weights` of their values; empty means unknown."""

    entries: Mapping[str, Entry]
    method: str
    model: str = ""
    weights: str = ""
    refinements: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(observations: Mapping[str, Observation], method: str, model: str, weights: str) -> "Contents":
        entries = {key: Entry(choose_range(seen, method), seen) for key, seen in observations.items()}
        return Contents(entries, method, model, weights)


def merge_observations(into: dict[str, Observation], more: Mapping[str, Observation]) -> None:
    for key, seen in more.items():
        into[key] = into[key].merged(seen) if key in into else seen


class CalibrationTable:
    """The ranges of a model's tensors, with the statistics that they were chosen from.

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
        write_atomically(path, self._text())

    @staticmethod
    def load(path: PathLike) -> "CalibrationTable":
        from torch_tpu.quant import table_file

        return CalibrationTable(table_file.parse(read_text(path, "calibration table", MAX_TABLE_BYTES), str(path)))

    def merge(self, *others: "CalibrationTable") -> "CalibrationTable":
        """A new table, as if one calibration had seen the data of all. Ranges are chosen again, by this table's method."""
        own, observations = self._contents, dict[str, Observation]()
        for table in (self, *others):
            if not isinstance(table, CalibrationTable):
                raise TpuError(f"Cannot merge a {type(table).__name__}. Pass a CalibrationTable.")
            if own.model and table._contents.model not in ("", own.model):
                raise TpuError("These calibration tables come from different models. Merge tables of one model.")
            merge_observations(observations, {key: entry.seen for key, entry in table._contents.entries.items()})
        return CalibrationTable(Contents.of(observations, own.method, own.model, own.weights))

    def _distributions(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, tuple[float, float]]]:
        """For each tensor with a histogram: its key, the edges and counts of the occupied bins, and its range."""
        for key, (chosen, seen) in self._contents.entries.items():
            if seen.histogram and len(used := np.flatnonzero(seen.histogram.counts)):
                edges = (np.arange(used[0], used[-1] + 2) - HALF) * seen.histogram.width
                yield key, edges, seen.histogram.counts[used[0] : used[-1] + 1], (chosen.low, chosen.high)

    def _text(self) -> str:
        from torch_tpu.quant import table_file

        return table_file.render(self._contents)

    def __len__(self) -> int:
        return len(self._contents.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CalibrationTable) and (self is other or self._text() == other._text())

    __hash__ = None  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> "CalibrationTable":
        return CalibrationTable(self._contents)

    def __repr__(self) -> str:
        return f"<CalibrationTable of {len(self)} tensors, method {self._contents.method!r}>"

    def __str__(self) -> str:
        entries = self._contents.entries
        width = max(map(len, entries), default=0)
        lines = [f"{'tensor':<{width}} {'low':>11} {'high':>11} {'min':>11} {'max':>11}"]
        for key, (chosen, seen) in entries.items():
            figures = (chosen.low, chosen.high, seen.minimum, seen.maximum)
            lines.append(f"{key:<{width}} " + " ".join(f"{figure:>11.5g}" for figure in figures))
        return "\n".join(lines)
