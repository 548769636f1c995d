"""What `search_precision` must reach: a cosine, or the user's own metric."""

import inspect
import math
import numbers
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.ir.errors import TpuError
from torch_tpu.tools.comparison import compare_outputs

Pairs = Sequence[tuple[Any, Any]]  # the device's result and eager's, for each batch
_FORMS = "metric(model), which runs the compiled model itself, or metric(actual, expected), for one batch's results"


class Goal(NamedTuple):
    """`score` must be at least `least`."""

    name: str
    least: float
    score: Callable[[Pairs], float]


def goal_of(compiled: Any, min_cosine: Any, metric: Any, min_metric: Any) -> Goal:
    if (min_cosine is None) == (metric is None) or (metric is None) != (min_metric is None):
        raise TpuError("search_precision needs one goal. Pass min_cosine=, or else both metric= and min_metric=.")
    if metric is None:
        if not _is_number(min_cosine) or not -1 <= min_cosine <= 1:
            raise TpuError(f"min_cosine is {min_cosine!r}. Pass a number from -1 to 1.")
        return Goal("cosine", float(min_cosine), _least_cosine)
    if not _is_number(min_metric) or not math.isfinite(min_metric):
        raise TpuError(f"min_metric is {min_metric!r}. Pass the least value that the metric may have.")
    if _takes(metric, 1):
        return Goal("metric", float(min_metric), lambda _: _value(metric(compiled)))
    if _takes(metric, 2):
        return Goal("metric", float(min_metric), lambda pairs: statistics.fmean(_value(metric(*p)) for p in pairs))
    raise TpuError(f"The metric takes neither one argument nor two. Pass a function {_FORMS}.")


def _least_cosine(pairs: Pairs) -> float:
    cosines = [y.cosine for actual, expected in pairs for y in compare_outputs(expected, actual)]
    if not cosines:
        raise TpuError("The model returns no tensor, so it has no cosine. Return its results, or pass a metric.")
    return min(cosines)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _value(score: Any) -> float:
    """NaN reaches no goal."""
    if isinstance(score, torch.Tensor) and score.numel() == 1:
        score = score.item()
    if not isinstance(score, numbers.Real):
        raise TpuError(f"The metric returned a {type(score).__name__}. Return one number, the higher the better.")
    return -math.inf if math.isnan(score) else float(score)
