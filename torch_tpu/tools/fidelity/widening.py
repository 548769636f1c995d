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
from torch_tpu.quant.weights.cache import WeightCache
from torch_tpu.tools.fidelity.cycles import layer_cycles
from torch_tpu.tools.fidelity.replay import Replay, Verdict, verdict_of

_MOST_TRIALS = 6
# A model that misses the goal is fragile, and the few samples are ones that calibration saw. So its loss is brought
# this many times below the goal's: at any price, and then where it is cheap.
_SAFE_MARGIN, _CHEAP_MARGIN = 2.0, 20.0
_CHEAP = 0.5  # the share of the noise that must go, for each share of the cycles that it adds
_BUDGET = 0.8  # of the cycles that 16 bits for every tensor would add; past that nothing is cheap
_SLIGHT = 0.1  # of the mean share: to mend less is not worth a line in the table
_LEAST_GAIN = 1.1  # by which a dearer trial must divide the loss to be kept


class Loss(NamedTuple):
    """A `share` of the outputs' noise, and the cycles that mending it would add. `names` are its `Rounding`'s."""

    widening: Widening
    layer: Layer
    names: tuple[str, ...]
    price: float

    @property
    def worth(self) -> float:
        return self.widening.share / self.price


class Outcome(NamedTuple):
    """`culprit` is where most of the loss arises, if the goal is missed."""

    widenings: tuple[Widening, ...]
    verdict: Verdict
    culprit: Loss | None = None


class _Account:
    """The estimated `cycles` of the graphs as they are widened, and the `most` that cheap widenings may bring."""

    def __init__(self, cycles: float, losses: Sequence[Loss]) -> None:
        to_int16 = (each.price for each in losses if each.widening.bits == 16 and not each.widening.of_weights)
        self.cycles, self.most = cycles, cycles + _BUDGET * sum(to_int16)

    def choose(self, losses: list[Loss], loss: float, allowed: float) -> list[Widening]:
        """`loss` is the measured one, which the estimates only share out."""
        chosen, left = [], 1.0
        for each in sorted(losses, key=lambda each: -each.worth):
            is_cheap = each.worth * self.cycles > _CHEAP * left and self.cycles + each.price <= self.most
            is_due = left * loss > allowed / (_CHEAP_MARGIN if is_cheap else _SAFE_MARGIN)
            if is_due and each.widening.share * len(losses) > _SLIGHT * left:
                chosen.append(each.widening._replace(share=float(f"{each.widening.share:.2g}")))
                left -= each.widening.share
                self.cycles += each.price
        return chosen


def widen(replays: list[Replay], settings: Settings, cache: WeightCache, goal: float) -> Outcome:
    """Raises if the graphs cannot be compiled even before any widening."""
    allowed, account = 1 - goal, None
    best = latest = Outcome((), verdict_of(replays, settings, cache))
    if best.verdict.loss <= allowed:
        return best
    probed = list({replay.start: replay for replay in reversed(replays)}.values())
    for trial in range(_MOST_TRIALS):
        losses, estimate = _losses(probed, _with(settings, latest.widenings))
        if best is latest:
            best = latest = latest._replace(culprit=max(losses, key=lambda loss: loss.widening.share, default=None))
        account = account or _Account(_cycles(probed, settings), losses)
        mendable = [loss for loss in losses if _may_widen(loss, settings, latest.widenings)]
        # After a trial that fell short, a few overrated sources must not hide the rest again.
        fell_short = trial > 0 and latest.verdict.loss > allowed
        chosen = account.choose(mendable, max(latest.verdict.loss, estimate * fell_short), allowed)
        if latest.verdict.loss > allowed and (not chosen or trial == _MOST_TRIALS // 2):
            chosen += _all_to_16_bits(probed, settings, latest.widenings)
        if not chosen:
            break
        widenings = strongest((*latest.widenings, *chosen))
        try:
            latest = Outcome(widenings, verdict_of(replays, _with(settings, widenings), cache), best.culprit)
        except TpuError:  # the target's memory cannot hold a tile of the wider tensors
            break
        if latest.verdict.loss <= allowed < best.verdict.loss or latest.verdict.loss * _LEAST_GAIN < best.verdict.loss:
            best = latest
        elif best.verdict.loss <= allowed:
            break
        if best.verdict.loss < 2 * allowed / _CHEAP_MARGIN:  # near enough not to pay for another trial
            break
    return best


def _all_to_16_bits(replays: list[Replay], settings: Settings, done: Sequence[Widening]) -> list[Widening]:
    """The last resort, for a loss that the estimates do not find."""
    if DType.I16 not in Limits.of(settings.policy.target).storages:
        return []
    keys = {key for replay in replays for key in replay.narrow_keys(settings.policy)}
    return [Widening(key, False, 16, 0.0) for key in keys - {each.key for each in done if not each.of_weights}]


def _with(settings: Settings, widenings: tuple[Widening, ...]) -> Settings:
    assert settings.policy.calibration is not None
    table = replace(settings.policy.calibration, widenings=widenings)
    return replace(settings, policy=replace(settings.policy, calibration=table))


def _cycles(replays: list[Replay], settings: Settings) -> float:
    graphs = (stage.graph for replay in replays for stage in replay.stages)
    return sum(count for graph in graphs for _, count in layer_cycles(graph, settings.policy.target))


def _losses(replays: list[Replay], settings: Settings) -> tuple[list[Loss], float]:
    """With the loss that they are estimated to make. Of one tensor's roundings only the coarsest can be mended next."""
    found = [pair for replay in replays for pair in replay.noises(settings.policy)]
    noise = sum(power for _, power in found) or 1.0
    losses: dict[tuple[str, bool], Loss] = {}
    for rounding, power in sorted(found, key=lambda pair: pair[0].bits):
        fresh = Loss(Widening(*rounding.name, rounding.bits, 0.0), rounding.layer, rounding.names, 0.0)
        widening, layer, names, price = losses.get(rounding.name, fresh)
        if rounding.bits == widening.bits:
            widening = widening._replace(share=widening.share + power / noise)
            losses[rounding.name] = Loss(widening, layer, names, price + rounding.cycles)
    return list(losses.values()), noise / 2


def _may_widen(loss: Loss, settings: Settings, done: Sequence[Widening]) -> bool:
    limits, asked = Limits.of(settings.policy.target), loss.widening
    needed = DType.I32 if asked.of_weights or asked.bits > 16 else DType.I16
    is_new = not any(each[:2] == asked[:2] and each.bits >= asked.bits for each in done)
    return is_new and needed in limits.storages and settings.policy.is_free(loss.layer)
