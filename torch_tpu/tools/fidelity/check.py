"""Checks a new table on the samples that calibration kept, widens what loses most, and says if that is not enough."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torch_tpu.backend.kept_samples import KeptSamples
from torch_tpu.backend.session import Session
from torch_tpu.compiler.options import Settings
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.precisions import FLOATS
from torch_tpu.quant.calibration.contents import Contents, strongest
from torch_tpu.tools.fidelity.replay import Replay, Verdict, replays_of
from torch_tpu.tools.fidelity.widening import Outcome, widen


class Check:
    """`table` has what the check learnt, on all the ranks whose outcomes `gather` gives."""

    def __init__(
        self, session: Session, table: Contents, kept: KeptSamples, gather: Callable[..., list[Outcome]]
    ) -> None:
        self._session, self._replays = session, list[Replay]()
        settings = replace(session.settings, policy=replace(session.settings.policy, calibration=table))
        outcome = Outcome((), Verdict(1.0, ""))
        try:
            if kept.by_start and settings.fidelity is not None and settings.policy.may_quantise:
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    self._replays = replays_of(kept, settings.policy)
                    outcome = widen(self._replays, replace(settings, engine="device"), session.cache, settings.fidelity)
        except TpuError:  # the model is refused, as its first call will say; the table may still serve other options
            self._replays = []
        finally:
            outcomes = gather(outcome)
        self.table = replace(table, widenings=strongest(each for found in outcomes for each in found.widenings))
        self._worst = min(outcomes, key=lambda found: found.verdict)

    def conclude(self) -> None:
        """Once the session has the table: hands over the programs that were built with it, and warns of a miss."""
        settings = self._session.settings
        for replay in self._replays if settings.engine == "device" and not settings.dump_dir else ():
            tables = [stage.settings.policy.calibration for stage in replay.stages]
            if replay.reusable and all(table and table.widenings == self.table.widenings for table in tables):
                for variant, compiled in zip(replay.variants, replay.compiled, strict=True):
                    variant.compiled = compiled if variant.captured and not variant.captured.growing else None
        if settings.fidelity is not None and self._worst.verdict.cosine < settings.fidelity:
            self._session.notices.say_once("fidelity", _miss(self._worst, settings))


def _miss(outcome: Outcome, settings: Settings) -> str:
    cosine, where, _ = outcome.verdict
    said = (
        f"in integers, the output of {where} has a centred cosine of {cosine:.{len(str(settings.fidelity))}f} with "
        f"float on the calibration data, under the fidelity goal of {settings.fidelity}."
    )
    if culprit := outcome.culprit:
        place = f"the weights of {culprit.layer}" if culprit.widening.of_weights else culprit.layer
        said += f" The largest part of the error, about {culprit.widening.share:.0%}, arises in {place}."
    return f"{said} {_remedy(outcome, settings)} A lower fidelity option accepts this result."


def _remedy(outcome: Outcome, settings: Settings) -> str:
    policy, layer = settings.policy, outcome.culprit and outcome.culprit.layer
    override = policy.override(layer) if layer else None
    if (override or policy.precision) == "w4a8":
        return "torch_tpu.refine recovers much of what four-bit weights lose, and precision='auto' gives them eight."
    if override and override not in FLOATS:
        return f"Remove the override that holds it to {override}, and calibrate again."
    if policy.precision != "auto":
        return "With precision='auto', calibration widens the layers that need it."
    if "f32" in policy.target.precisions:
        names = outcome.culprit.names if outcome.culprit else ()
        kept = f"Keep that in float, with overrides={dict.fromkeys(names, 'f32')}, or let " if names else "Let "
        return f"{kept}torch_tpu.search_precision find all the layers that need float."
    return "torch_tpu.refine may recover some of it, as may training with torch_tpu.Quantizer, or a target with float."
