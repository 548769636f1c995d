"""Finds, by trying them, `overrides` that bring a failing model's outputs nearer to eager's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_tpu.backend.session import Session
from torch_tpu.diagnostics.comparison import Layer
from torch_tpu.diagnostics.similarity import Similarity
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.precisions import LADDER
from torch_tpu.tools.batches import Arguments, quiet_call
from torch_tpu.tools.comparison import compare_outputs
from torch_tpu.tools.trials import trying

_CULPRITS = (1, 4)  # how many of the worst layers are widened together
_LEAST_GAIN = 1.0  # dB, for a remedy that does not pass


class Remedy(NamedTuple):
    """`overrides` go after the model's own."""

    overrides: dict[str, str]
    outputs: list[Similarity]


def find_remedy(
    session: Session,
    arguments: Arguments,
    expected: Any,
    blame: Sequence[Layer],
    outputs: list[Similarity],
    passes: Callable[[list[Similarity]], bool],
) -> Remedy | None:
    """The smallest change whose outputs pass, or else the one that gains most, if any does."""
    policy, best, to_beat = session.settings.policy, None, _worst(outputs) + _LEAST_GAIN
    for overrides in _candidates(blame, policy.target.precisions):
        try:
            with trying(session, (*policy.overrides, *overrides.items())):
                found = compare_outputs(expected, quiet_call(session, arguments)[1])
        except TpuError:  # the target cannot hold this mix, or no table covers it
            continue
        if passes(found):
            return Remedy(overrides, found)
        if _worst(found) > to_beat:
            best, to_beat = Remedy(overrides, found), _worst(found) + _LEAST_GAIN
    return best


def _worst(outputs: list[Similarity]) -> float:
    return min(y.sqnr_db for y in outputs)


def _candidates(blame: Sequence[Layer], offered: Sequence[str]) -> Iterator[dict[str, str]]:
    """A layer alone mends its weights. Its readers decide the type of its output, so mending that takes them too."""
    tried: list[dict[str, str]] = [{}]
    wider = LADDER[LADDER.index(blame[0].precision) + 1 :] if blame and blame[0].precision in LADDER else ()
    for count in _CULPRITS:
        own = [layer.name for layer in blame[:count] if layer.kind != "input"]
        readers = [name for layer in blame[:count] for name in layer.neighbours]
        for precision in filter(offered.__contains__, wider):
            for overrides in (dict.fromkeys(own, precision), dict.fromkeys((*own, *readers), precision)):
                if overrides not in tried:
                    tried.append(overrides)
                    yield overrides
