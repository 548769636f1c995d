"""Puts a comparison into words: whether the result is good, which layers lose it, why, and what to do."""

from collections.abc import Mapping, Sequence
from enum import Enum
from operator import attrgetter
from typing import NamedTuple

from torch_tpu.diagnostics.blame import error_power
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.diagnostics.range_use import Spread
from torch_tpu.diagnostics.similarity import Similarity
from torch_tpu.ir.precisions import LADDER, PRECISIONS

GOOD, USABLE = 0.99, 0.9  # centred cosines
_CULPRITS = 3
_LEAST_SHARE = 0.15  # of the output's error, for a layer to stand out
_RUINED_DB = 15.0  # an input that its range leaves less of is no longer the user's input
_HARMLESS_DB = 35.0  # of effect on the output, as much as any int8 layer has
_HALF_DB = 3.0
_UNEXPLAINED = 100  # times the error that the effects of all layers add up to
_DEAD, _UNUSED = 0.05, 0.9
_SLACK = 1.25  # values this far past calibration's extremes are still of its kind

_CALIBRATE = """with torch_tpu.calibrate(compiled{}) as table:
    for batch in batches:  # {}
        compiled(batch)"""
_WIDEN = """options["overrides"] = options.get("overrides", {{}}) | {!r}
compiled = torch.compile(model, backend="tpu", options=options | {{"calibration": table}})"""
_REFINE = "table = torch_tpu.refine(compiled, batches)"
_SEARCH = "torch_tpu.search_precision(compiled, batches, min_cosine=0.999)"
_IN_FLOAT = 'torch_tpu.compare(torch.compile(model, backend="tpu", options={"precision": "f32"}), x)'


class Cause(Enum):
    CLIPPING = "clipping"
    UNUSED_RANGE = "unused range"
    ROUNDING = "rounding"
    WEIGHTS = "weights"


class Culprit(NamedTuple):
    layer: Layer
    cause: str


class Verdict(NamedTuple):
    """`grade` is "good", "fair" or "bad". `code` carries out the `advice`."""

    grade: str
    headline: str
    culprits: Sequence[Culprit] = ()
    advice: str = ""
    code: str = ""


def verdict_on(comparison: Comparison, offered: Sequence[str], seen: Mapping[str, tuple[float, float]]) -> Verdict:
    """`offered` are the target's precisions, and `seen` the extremes that calibration saw, by key."""
    if not comparison.bit_exact:
        headline = f"The result is wrong: the device differs from its reference at {', '.join(comparison.mismatches)}."
        return Verdict("bad", headline, advice="This is a fault in torch_tpu, not in your model. Please report it.")
    spreads, worst = comparison.spreads or {}, min(map(_likeness, comparison.outputs), default=1.0)
    ruined = list(filter(_is_ruined_input, comparison.blame))  # the layers after one only follow suit
    layers = (ruined or [layer for layer in comparison.blame if layer.share >= _LEAST_SHARE])[:_CULPRITS]
    culprits = [Culprit(layer, _explained(layer, spreads.get(layer.key))) for layer in layers]
    if ruined:
        fit = "lies outside" if _cause(ruined[0]) is Cause.CLIPPING else "is far smaller than"
        grade, headline = "bad", f"The result is unsound: {ruined[0].name} {fit} its calibrated range."
    elif worst < USABLE:
        grade, headline = "bad", "The result is wrong: the device's output is far from the float model's."
    elif worst < GOOD:
        grade, headline = "fair", "The result is near the float model's, with a loss that may show in your task."
    else:
        return Verdict("good", "The result is good: the device's output matches the float model's.")
    if not ruined and _is_unexplained(comparison):
        advice = "No layer accounts for the loss, so the model may take another path when compiled. Compare in float:"
        return Verdict(grade, headline, (), advice, _IN_FLOAT)
    if not layers:
        advice = "No layer stands out: many small errors add up. Fit the rounding to your data, then widen the rest:"
        return Verdict(grade, headline, (), advice, f"{_REFINE}\n{_SEARCH}")
    first = layers[0]
    return Verdict(grade, headline, culprits, *_remedy(first, spreads.get(first.key), seen.get(first.key), offered))


def _is_ruined_input(layer: Layer) -> bool:
    matters = layer.effect_db is not None and layer.effect_db < _HARMLESS_DB
    return layer.kind == "input" and matters and layer.added_db < _RUINED_DB and _cause(layer) is not Cause.ROUNDING


def _likeness(y: Similarity) -> float:
    """No cosine sees a wrong gain, so the cosine that noise of this SQNR would leave counts too."""
    return min(y.cosine if y.centred_cosine is None else y.centred_cosine, (1 + error_power(y.sqnr_db)) ** -0.5)


def _cause(layer: Layer) -> Cause:
    """Whichever makes up half of the error that the layer adds."""
    if layer.clipped and layer.clipping_db <= layer.added_db + _HALF_DB:
        return Cause.CLIPPING
    if layer.kind == "input" or layer.rounding_db <= layer.added_db + _HALF_DB:
        return Cause.UNUSED_RANGE if layer.unused >= _UNUSED else Cause.ROUNDING
    return Cause.WEIGHTS


def _explained(layer: Layer, spread: Spread | None) -> str:
    ranges = ""
    if spread and spread.limits:
        ranges = " Its range is {:.3g} to {:.3g}, and here it runs from {:.3g} to {:.3g}.".format(
            *spread.limits, spread.low, spread.high
        )
    match _cause(layer):
        case Cause.CLIPPING:
            return f"{layer.clipped:.1%} of its values are clipped.{ranges}"
        case Cause.UNUSED_RANGE:
            return f"Its values are so small that {layer.unused:.0%} of its range is unused.{ranges}"
        case Cause.ROUNDING if layer.dead >= _DEAD:
            return f"Its channels differ so much in size that {layer.dead:.0%} of them are rounded to a constant."
        case Cause.ROUNDING:
            return f"Its output needs finer steps: rounding it leaves {layer.rounding_db:.1f} dB."
        case Cause.WEIGHTS:
            return f"Its weights or its arithmetic are too coarse: they leave {layer.added_db:.1f} dB."


def _remedy(
    layer: Layer, spread: Spread | None, seen: tuple[float, float] | None, offered: Sequence[str]
) -> tuple[str, str]:
    cause = _cause(layer)
    was_seen = spread and seen and _SLACK * seen[0] <= spread.low and spread.high <= _SLACK * seen[1]
    if cause is Cause.CLIPPING and was_seen:
        advice = "Calibration saw such values, and its method cut them off. Calibrate again and keep them:"
        return advice, _CALIBRATE.format(', method="minmax"', "the same data as before")
    if cause is Cause.CLIPPING or (cause is Cause.UNUSED_RANGE and layer.kind == "input"):
        advice = "The calibration data is unlike this input. Check that both are scaled alike, and calibrate again:"
        return advice, _CALIBRATE.format("", "real inputs, prepared exactly as this one was")
    if cause is Cause.UNUSED_RANGE:
        advice = "An outlier in the calibration data stretched its range. Remove it, or let calibration cut it off:"
        return advice, _CALIBRATE.format(', method="percentile"', "the same data as before")
    if (precision := _wider(layer.precision, cause, offered)) is None:
        advice = "The target has no wider precision for it. Fit the rounding of the weights to your data:"
        return advice, _REFINE
    names = [layer.name] * (layer.kind != "input") + list(layer.neighbours) * (cause is Cause.ROUNDING)
    advice = "Give it a wider precision. If that is not enough, torch_tpu.search_precision tries more."
    return advice, _WIDEN.format(dict.fromkeys(names, precision))


def _wider(precision: str, cause: Cause, offered: Sequence[str]) -> str | None:
    """The cheapest precision that stores the weights, or the activations, in another and better way."""
    own = PRECISIONS.get(precision, PRECISIONS["int8"])
    storage = attrgetter("weights" if cause is Cause.WEIGHTS else "activations")
    others = (PRECISIONS[name] for name in LADDER if name in offered)
    return next((other.name for other in others if other.cost > own.cost and storage(other) != storage(own)), None)


def _is_unexplained(comparison: Comparison) -> bool:
    explained = sum(error_power(layer.effect_db) for layer in comparison.layers)
    return any(error_power(y.sqnr_db) > _UNEXPLAINED * explained for y in comparison.outputs)
