"""What a calibration table holds."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range, choose_range
from torch_tpu.quant.weights.integers import Refinement

MAX_TENSORS = 100_000


class Entry(NamedTuple):
    range: Range
    seen: Observation


class Widening(NamedTuple):
    """What calibration's check learnt: the tensor `key`, or the weights that compute it, must have so many `bits`.

    `share` is the part of the output's error that came from there when it was found.
    """

    key: str
    of_weights: bool
    bits: int
    share: float


@dataclass(frozen=True)
class Contents:
    """`model` is a digest of the weights' names and shapes, and `weights` of their values; empty means unknown.

    `origins` gives the key of each tensor that an imported model's file names. `attributes` are the Python numbers
    that the model read, with None for one that had several values.
    """

    entries: Mapping[str, Entry]
    method: str
    model: str = ""
    weights: str = ""
    refinements: Mapping[str, Refinement] = field(default_factory=dict)
    widenings: tuple[Widening, ...] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, float | None] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"origins": {}, "attributes": {}} | state)  # a pickle of release 0.1 has neither

    @staticmethod
    def of(observations: Mapping[str, Observation], method: str, model: str, weights: str) -> "Contents":
        entries = {key: Entry(choose_range(seen, method), seen) for key, seen in observations.items()}
        return Contents(entries, method, model, weights)


def strongest(widenings: Iterable[Widening]) -> tuple[Widening, ...]:
    """For each tensor and each weight, the one that asks for most bits."""
    return tuple({(each.key, each.of_weights): each for each in sorted(widenings)}.values())


def merged_entry(entries: Iterable[Entry]) -> Entry:
    """Of several, one that covers them all. Their channels need not be the same, so it has none."""
    first, *others = entries
    if not others:
        return first
    lows, highs, thresholds = zip(*(entry.range for entry in (first, *others)), strict=True)
    seen = functools.reduce(Observation.merged, (entry.seen for entry in others), first.seen)
    return Entry(Range(min(lows), max(highs), max(thresholds)), replace(seen, channels=None))


def merge_observations(into: dict[str, Observation], more: Mapping[str, Observation]) -> None:
    for key, seen in more.items():
        into[key] = into[key].merged(seen) if key in into else seen


def merge_attributes(into: dict[str, float | None], more: Mapping[str, float | None]) -> None:
    for name, value in more.items():
        into[name] = value if into.get(name, value) == value else None
