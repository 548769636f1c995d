"""The value of a formula, and of a comparison between an integer and a real number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from torch_tpu.ir.ops import Step

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos", "tanh", "add")},
    "round": np.rint,
    "erf": lambda x: scipy.special.erf(x),  # SciPy imports its parts on first use, and this one is slow
    "sigmoid": lambda x: scipy.special.expit(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": lambda condition, a, b: np.where(condition != 0, a, b),
}


def evaluate(steps: Sequence[Step], x: np.ndarray) -> np.ndarray:
    """A formula, in the precision of `x`."""
    results = [x]
    with np.errstate(all="ignore"):
        for step in steps:
            args = [results[arg] for arg in step.args]
            results.append(np.asarray(FUNCTIONS[step.function](*args) if args else step.value, x.dtype))
    return np.broadcast_to(results[-1], x.shape)


def integer_threshold(real: np.ndarray, function: str, side: int) -> np.ndarray:
    """The integer that compares with any other integer as `real` does, when it stands on `side` (0 is the left)."""
    limit = 2**31 - 1
    if function in ("eq", "ne"):
        return np.where(np.abs(real - np.rint(real)) < 1e-3, np.clip(np.rint(real), -limit, limit), limit).astype(
            np.int64
        )
    up = (function == "lt") == (side == 1)
    never = -limit if side == 1 else limit
    return np.clip(np.nan_to_num(np.ceil(real) if up else np.floor(real), nan=never), -limit, limit).astype(np.int64)
