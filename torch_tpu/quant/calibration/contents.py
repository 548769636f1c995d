"""What a calibration table holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range, choose_range
from torch_tpu.quant.weights.integers import Refinement

MAX_TENSORS = 100_000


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
    refinements: Mapping[str, Refinement] = field(default_factory=dict)

    @staticmethod
    def of(observations: Mapping[str, Observation], method: str, model: str, weights: str) -> "Contents":
        entries = {key: Entry(choose_range(seen, method), seen) for key, seen in observations.items()}
        return Contents(entries, method, model, weights)


def merge_observations(into: dict[str, Observation], more: Mapping[str, Observation]) -> None:
    for key, seen in more.items():
        into[key] = into[key].merged(seen) if key in into else seen
