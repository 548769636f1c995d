"""`search_precision`: the cheapest mix of precisions that reaches a goal.

Each precision is first tried on the whole model, which gives every layer's error and cycles at it. Those order the
mixes from cheapest to most exact; a bisection finds the first that reaches the goal, and the trials that are left
narrow its layers one by one. Estimates only choose what to try: every mix that is judged has been planned and run.
"""

import bisect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torch_tpu.backend.session import Session, session_of
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.precisions import LADDER
from torch_tpu.ir.target import Target
from torch_tpu.quant.mixes import Choices, Frontier, Mix
from torch_tpu.quant.policy import matches
from torch_tpu.tools.batches import Arguments, arguments_of, progress_bar, quiet_call, require_calibrated
from torch_tpu.tools.comparison import eager_result
from torch_tpu.tools.inspection import device_stages
from torch_tpu.tools.trials import Overrides, trying
from torch_tpu.tools.tuning.goals import Goal, goal_of
from torch_tpu.tools.tuning.sensitivity import Measured, measure_layers

_DEFAULT = ("w4a8", "int8", "int16", "bf16")
_PATIENCE = 12  # narrowings that may fail in a row
# What the last search applied to a model, and the overrides that the user had set before it.
_APPLIED: weakref.WeakKeyDictionary[Session, tuple[Overrides, Overrides]] = weakref.WeakKeyDictionary()


def search_precision(
    compiled: Any,
    batches: Any,
    *,
    min_cosine: float | None = None,
    metric: Callable[..., Any] | None = None,
    min_metric: float | None = None,
    precisions: Iterable[str] | None = None,
    max_trials: int = 64,
    progress: bool | None = None,
) -> dict[str, str]:
    """Applies and returns the `overrides` with the fewest modelled cycles, of those tried, that reach the goal.

    The goal is `min_cosine` on every output of every batch, or `min_metric` on a metric of your own, where higher is
    better: `metric(compiled)`, or the mean of `metric(actual, expected)` over the batches. `precisions` defaults to
    those of w4a8, int8, int16 and bf16 that the target has. The overrides that you set stand, and are part of the
    result. If no mix reaches the goal, a `TpuError` says how near the best came, and the model is unchanged.
    """
    session = session_of(compiled)
    goal = goal_of(compiled, min_cosine, metric, min_metric)
    ladder = _ladder(precisions, session.settings.policy.target)
    if isinstance(max_trials, bool) or not isinstance(max_trials, int) or max_trials < 1:
        raise TpuError(f"max_trials is {max_trials!r}. Pass a whole number, at least 1.")
    require_calibrated(session, "search_precision")
    session.check_weights()
    applied, own = _APPLIED.get(session, ((), ()))
    own = own if applied == session.settings.policy.overrides else session.settings.policy.overrides
    with progress_bar(progress) as bar, torch.no_grad():
        task = bar.add_task("Trying precisions", total=max_trials)
        calls = list(arguments_of(session, batches))
        trials = _Trials(session, calls, goal, ladder, own, max_trials, lambda: bar.advance(task))
        _search(trials)
        bar.update(task, total=len(trials.done))
    if trials.best is None:
        raise _failure(trials)
    session.configure(overrides=trials.best.overrides)
    _APPLIED[session] = session.settings.policy.overrides, own
    return dict(session.settings.policy.overrides)


def _ladder(precisions: Any, target: Target) -> list[str]:
    if precisions is None:
        precisions = [name for name in _DEFAULT if name in target.precisions] or target.precisions
    if isinstance(precisions, str) or not isinstance(precisions, Iterable) or not (names := list(precisions)):
        raise TpuError(f"precisions is {precisions!r}. Pass a list such as ['int8', 'bf16'].")
    for name in names:
        if name not in target.precisions:
            raise TpuError(f"The target {target.name!r} has no {name!r}. {suggestion(name, target.precisions)}")
    return [name for name in LADDER if name in names]


class _Trial(NamedTuple):
    """The layers of `mix` have their own precisions, and all others `usual`."""

    usual: str
    mix: Mix
    overrides: Overrides
    score: float
    cycles: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.cycles, len(self.overrides)


class _Trials:
    """Runs mixes, within a budget. `own` are the user's overrides, which come last in every trial, so they win."""

    def __init__(
        self,
        session: Session,
        batches: list[Arguments],
        goal: Goal,
        ladder: list[str],
        own: Overrides,
        budget: int,
        advance: Callable[[], None],
    ) -> None:
        self.session, self.batches, self.goal, self.ladder = session, batches, goal, ladder
        self.own, self.budget, self.advance = own, budget, advance
        self.asked = session.settings.policy.precision.replace("auto", "int8")
        quiet_call(session, batches[0], tracing=True)  # refuses train mode before eager can change any statistic
        self.expected = [eager_result(session, *arguments) for arguments in batches]
        self.done: dict[Overrides, _Trial | TpuError] = {}
        self.layers: dict[str, Choices] = {}
        self.best: _Trial | None = None

    @property
    def spent(self) -> bool:
        return len(self.done) >= self.budget

    def reaches(self, usual: str, mix: Mix, measuring: bool = False) -> bool:
        """If `measuring`, each layer's error and cycles are noted as those of the precision `usual`."""
        overrides = self._overrides(usual, mix)
        if overrides not in self.done and not self.spent:
            with trying(self.session, overrides):
                self.done[overrides] = self._run(usual, mix, overrides, measuring)
            self.advance()
        trial = self.done.get(overrides)
        if not isinstance(trial, _Trial) or trial.score < self.goal.least:
            return False
        self.best = trial if self.best is None or trial.rank < self.best.rank else self.best
        return True

    def _note(self, precision: str, found: dict[str, Measured]) -> None:
        for name, (error, cycles, readers, has_weights) in found.items():
            own = "int8" if precision == "w4a8" and not has_weights and "int8" in self.ladder else precision
            choices = self.layers.setdefault(name, Choices({}, {}, readers))
            choices.errors.setdefault(own, error)
            if cycles is not None:
                choices.cycles.setdefault(own, cycles)

    def _overrides(self, usual: str, mix: Mix) -> Overrides:
        def differs(name: str, precision: str) -> bool:
            weightless = name in self.layers and "w4a8" not in self.layers[name].errors
            return precision != usual and not (weightless and {precision, usual} == {"w4a8", "int8"})

        found = {"*": usual} if usual != self.asked else {}
        found |= {name: precision for name, precision in mix.items() if differs(name, precision)}
        return *(pair for pair in found.items() if not any(matches(own, pair[0]) for own, _ in self.own)), *self.own

    def _run(self, usual: str, mix: Mix, overrides: Overrides, measuring: bool) -> _Trial | TpuError:
        cycles, results = 0, []
        try:
            for number, arguments in enumerate(self.batches):
                call, result = quiet_call(self.session, arguments)
                cycles += sum(stage.program.stats.cycles for stage in device_stages(call))
                results.append(result)
                if measuring and not number:
                    self._note(usual, measure_layers(call))
        except TpuError as error:  # such as a layer that the target's memory cannot hold at this width
            return error
        return _Trial(usual, mix, overrides, self.goal.score([*zip(results, self.expected, strict=True)]), cycles)


def _search(trials: _Trials) -> None:
    ladder = trials.ladder
    usual = next(name for name in (trials.asked, "int8", ladder[0]) if name in ladder)
    place = ladder.index(usual)
    wider = [] if trials.reaches(usual, {}, measuring=True) else ladder[place + 1 :]
    for precision in (*wider, *ladder[:place][::-1]):
        trials.reaches(precision, {}, measuring=True)
    frontier = Frontier(trials.layers, ladder)
    if trials.reaches(usual, frontier[len(frontier) - 1]) or trials.best:
        bisect.bisect_left(frontier, True, hi=len(frontier) - 1, key=lambda mix: trials.reaches(usual, mix))
    if trials.best:
        _narrow(trials, frontier)


def _narrow(trials: _Trials, frontier: Frontier) -> None:
    """Keeps each narrowing of one layer of the best mix that still reaches the goal, and in fewer cycles."""
    assert trials.best is not None
    usual, failures = trials.best.usual, 0
    mix = {name: usual for name, layer in trials.layers.items() if layer.cycles} | trials.best.mix
    for name, precision in frontier.narrowings(mix):
        if trials.spent or failures == _PATIENCE:
            return
        if LADDER.index(precision) < LADDER.index(mix[name]):
            before, narrower = trials.best, mix | {name: precision}
            trials.reaches(usual, narrower)
            mix, failures = (mix, failures + 1) if trials.best is before else (narrower, 0)


def _failure(trials: _Trials) -> TpuError:
    ran = [trial for trial in trials.done.values() if isinstance(trial, _Trial)]
    if not ran:
        return next(error for error in trials.done.values() if isinstance(error, TpuError))
    goal, nearest = trials.goal, max(ran, key=lambda trial: trial.score)
    ladder, offered = trials.ladder, trials.session.settings.policy.target.precisions
    wider = [name for name in LADDER[LADDER.index(ladder[-1]) + 1 :] if name in offered]
    remedies = ["Lower the goal", "run torch_tpu.refine first"]
    remedies += [f"allow {' or '.join(wider)} in precisions="] if wider else []
    remedies += ["raise max_trials"] if trials.spent else []
    remedies += ["remove your own overrides, which the search keeps"] if trials.own else []
    what = "a mix" if nearest.mix else f"{nearest.usual} throughout"
    return TpuError(
        f"No mix of {', '.join(ladder)} reached a {goal.name} of {goal.least} in {len(trials.done)} trials. "
        f"The best was {nearest.score:.7g}, from {what}. The model is unchanged. "
        f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
    )
