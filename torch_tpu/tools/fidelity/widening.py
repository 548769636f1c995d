"""Widens tensors and weights, most gain for a cycle first, until the integer graphs reach the goal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_tpu.compiler.options import Settings
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.tensors import DType
from torch_tpu.quant.calibration.contents import Widening, strongest
from torch_tpu.quant.types.limits import Limits
from torch_tpu.quant.weights.integers import WeightCache
from torch_tpu.tools.fidelity.cycles import layer_cycles
from torch_tpu.tools.fidelity.replay import Replay, Verdict, verdict_of

_MOST_TRIALS = 6
# A model that misses the goal is fragile, and the few samples are ones that calibration saw. So its loss, which is one
# less the cosine, is brought this many times below the goal's: at any price, and then where it is cheap.
_SAFE_MARGIN, _CHEAP_MARGIN = 2.0, 30.0
_CHEAP = 0.5  # the share of the noise that must go, for each share of the cycles that it adds
_CHEAP_FOR_WEIGHTS = 4.0  # they cost memory too
_LEAST_GAIN = 1.25  # by which a dearer trial must divide the loss to be kept


class Loss(NamedTuple):
    """A `share` of the outputs' noise, and the share of the cycles that mending it would add."""

    widening: Widening
    layer: Layer
    price: float

    @property
    def worth(self) -> float:
        return self.widening.share / self.price


class Outcome(NamedTuple):
    """`culprit` is where most of the loss arises, if the goal is missed."""

    widenings: tuple[Widening, ...]
    verdict: Verdict
    culprit: Loss | None = None


def with_widenings(settings: Settings, widenings: tuple[Widening, ...]) -> Settings:
    assert settings.policy.calibration is not None
    table = replace(settings.policy.calibration, widenings=widenings)
    return replace(settings, policy=replace(settings.policy, calibration=table))


def widen(replays: list[Replay], settings: Settings, cache: WeightCache, goal: float) -> Outcome:
    """Raises if the graphs cannot be compiled even before any widening."""
    allowed = 1 - goal
    best = latest = Outcome((), verdict_of(replays, settings, cache))
    if best.verdict.cosine >= goal:
        return best
    for _ in range(_MOST_TRIALS):
        losses = _losses(replays, with_widenings(settings, latest.widenings))
        if best is latest:
            best = latest = latest._replace(culprit=max(losses, key=lambda loss: loss.widening.share, default=None))
        mendable = [loss for loss in losses if _may_widen(loss, settings, latest.widenings)]
        if not (chosen := _chosen(mendable, 1 - latest.verdict.cosine, allowed)):
            break
        widenings = strongest((*latest.widenings, *chosen))
        try:
            latest = Outcome(widenings, verdict_of(replays, with_widenings(settings, widenings), cache), best.culprit)
        except TpuError:  # the target's memory cannot hold a tile of the wider tensors
            break
        reaches = latest.verdict.cosine >= goal > best.verdict.cosine
        if reaches or (1 - latest.verdict.cosine) * _LEAST_GAIN < 1 - best.verdict.cosine:
            best = latest
        elif best.verdict.cosine >= goal:
            break
        if 1 - best.verdict.cosine < allowed / _CHEAP_MARGIN * _LEAST_GAIN:
            break
    return best


def _losses(replays: list[Replay], settings: Settings) -> list[Loss]:
    """Of the roundings of one tensor only the coarsest can be mended next."""
    policy, replays = settings.policy, list({replay.start: replay for replay in reversed(replays)}.values())
    found = [pair for replay in replays for pair in replay.noises(policy)]
    noise = sum(power for _, power in found) or 1.0
    cycles = (
        sum(
            count
            for replay in replays
            for stage in replay.stages
            for _, count in layer_cycles(stage.graph, policy.target)
        )
        or 1.0
    )
    losses: dict[tuple[str, bool], Loss] = {}
    for rounding, power in sorted(found, key=lambda pair: pair[0].bits):
        widening, layer, price = losses.get(rounding.name) or Loss(
            Widening(*rounding.name, rounding.bits, 0.0), rounding.layer, 0.0
        )
        if rounding.bits == widening.bits:
            widening = widening._replace(share=widening.share + power / noise)
            losses[rounding.name] = Loss(widening, layer, price + rounding.cycles / cycles)
    return list(losses.values())


def _may_widen(loss: Loss, settings: Settings, done: Sequence[Widening]) -> bool:
    limits, asked = Limits.of(settings.policy.target), loss.widening
    needed = DType.I32 if asked.of_weights or asked.bits > 16 else DType.I16
    is_new = not any(each[:2] == asked[:2] and each.bits >= asked.bits for each in done)
    return is_new and needed in limits.storages and settings.policy.is_free(loss.layer)


def _chosen(losses: list[Loss], loss: float, allowed: float) -> list[Widening]:
    """`loss` is the measured one, which the estimates only share out."""
    chosen, left, cycles = [], 1.0, 1.0
    for each in sorted(
        losses, key=lambda each: -each.worth / (_CHEAP_FOR_WEIGHTS / _CHEAP if each.widening.of_weights else 1)
    ):
        bar = _CHEAP_FOR_WEIGHTS if each.widening.of_weights else _CHEAP
        is_cheap = left * loss > allowed / _CHEAP_MARGIN and each.worth * cycles > bar * left
        if each.widening.share and (is_cheap or left * loss > allowed / _SAFE_MARGIN):
            chosen.append(each.widening._replace(share=float(f"{each.widening.share:.2g}")))
            left, cycles = left - each.widening.share, cycles + each.price
    return chosen
