"""Notices that a call is plainly unlike those of calibration, in its inputs or in the model's Python numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_tpu.backend.dynamo_graph import Captured
from torch_tpu.backend.eager_semantics import Runner
from torch_tpu.fx_ir.graph import inputs_of, is_f32, layer_of
from torch_tpu.quant.calibration.contents import Contents
from torch_tpu.quant.calibration.observer import Observation

_GLANCED = 256  # values of each input that every call reads; all are read only when those look wrong
_MOST_OUTSIDE = 0.1  # of an input's values may lie further from the calibrated range than half its width
_QUIET = 1 / 32  # of calibration's peak: an input below it has three of its eight bits left
_RARE = 0.03  # the share of calibration's values below which so quiet an input is unlike them all
_LEAST_VALUES = 8  # fewer may be small by chance
_REMEDY = "Prepare inputs as for calibration, or calibrate again on inputs like these."


class _Watched(NamedTuple):
    """An input is ordinary if all of it lies between `low` and `high`, and some of it beyond `quiet`."""

    place: int
    name: str
    seen: Observation
    low: float
    high: float
    quiet: float

    def complaint(self, x: torch.Tensor) -> str | None:
        values = x.numpy().ravel("K")
        glanced = values[:: len(values) // _GLANCED | 1].copy()
        least, most = glanced.item(glanced.argmin()), glanced.item(glanced.argmax())  # min and max are slower to enter
        if self.low <= least and most <= self.high and max(most, -least) >= self.quiet:
            return None
        least, most = float(values.min()), float(values.max())
        if np.count_nonzero((values < np.float64(self.low)) | (values > np.float64(self.high))) > _MOST_OUTSIDE * len(
            values
        ):
            effect = "so much of it is clipped"
        elif max(most, -least) < self.quiet and np.count_nonzero(values) >= _LEAST_VALUES and self._is_rare(values):
            effect = "so most of its detail is rounded away"
        else:
            return None
        return (
            f"the input {self.name} spans {least:.3g} to {most:.3g}, and calibration saw {self.seen.minimum:.3g} to "
            f"{self.seen.maximum:.3g}, {effect}. {_REMEDY}"
        )

    def _is_rare(self, values: np.ndarray) -> bool:
        """A pause in a recording is quiet too, but then calibration has seen such."""
        if (histogram := self.seen.histogram) is None:
            return True
        as_quiet = np.abs(histogram.centres) <= np.abs(values).max() + histogram.width / 2
        return histogram.counts[as_quiet].sum() < _RARE * histogram.counts.sum()


class InputWatch:
    """For the float inputs of one graph that have `names`, by position. It goes quiet once it has spoken."""

    def __init__(self, captured: Captured, names: dict[int, str], table: Contents, say: Callable[[str], None]) -> None:
        self._say, self._watched = say, list[_Watched]()
        trace = captured.trace
        for place, (position, node) in enumerate(zip(trace.positions, inputs_of(trace.graph), strict=True)):
            layer, is_state = layer_of(node), "carried" in node.meta or position in trace.mutated
            entry = table.entries.get(layer.key)
            if position in names and is_f32(node) and entry and not entry.seen.infinite and not is_state:
                low, high = min(entry.seen.minimum, 0.0), max(entry.seen.maximum, 0.0)
                limits = low - (high - low) / 2, high + (high - low) / 2, max(high, -low) * _QUIET
                self._watched.append(_Watched(place, names[position] or layer.name, entry.seen, *limits))

    def run(self, runner: Runner, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for watched in self._watched:
            if inputs[watched.place].numel() and (complaint := watched.complaint(inputs[watched.place])):
                self._watched = []
                self._say(complaint)
                break
        return runner(inputs)


def changed_attributes(now: Mapping[str, float], table: Contents) -> Iterator[str]:
    """A complaint for each number that a graph was traced with, and that had one other value in calibration."""
    for name, value in now.items():
        if (before := table.attributes.get(name)) is not None and before != value:
            yield (
                f"{name} is {value:g}, and was {before:g} during calibration. The graph holds it as a constant, so the "
                "ranges after it may no longer fit. Calibrate again, with every value that it will take."
            )
