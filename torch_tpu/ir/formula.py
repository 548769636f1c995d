"""The value of a formula, and of a comparison between an integer and a real number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from torch_tpu.ir.epilogue import UNBOUNDED
from torch_tpu.ir.ops import Step

_BISECTIONS = 56  # down to neighbouring doubles, so that a point of equality is hit
_LEAST_JUMP = 1e-6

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


def final_clamp(steps: Sequence[Step]) -> tuple[float, float]:
    """The bounds of the clamp that a formula ends with, which are infinite if it has none."""
    bounds = [UNBOUNDED]
    for step in steps:
        sides = [bounds[arg] for arg in step.args]
        if step.function in ("max", "min"):
            low, high = map(max if step.function == "max" else min, *sides)
            bounds.append((low, high))
        else:
            bounds.append(UNBOUNDED if sides else (step.value, step.value))
    return bounds[-1]


def has_jump(steps: Sequence[Step]) -> bool:
    """Whether a formula rounds, or changes its value at once where one of its comparisons does."""
    sizes = np.logspace(-12, 12, 385)
    grid = np.concatenate([-sizes[::-1], [0], sizes])
    for count, step in enumerate(steps):
        if step.function in ("floor", "round"):
            return True
        if step.function not in ("eq", "lt", "le"):
            continue
        difference = (*steps[:count], Step("sub", step.args))
        signs = np.sign(evaluate(difference, grid))
        (turns,) = np.nonzero(signs[:-1] != signs[1:])
        low, high = grid[turns], grid[turns + 1]
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            before = np.sign(evaluate(difference, middle)) == signs[turns]
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        at, beside = evaluate(steps, high), evaluate(steps, np.stack([low, high + 4 * np.spacing(np.abs(high))]))
        if not np.allclose(at, beside, _LEAST_JUMP, _LEAST_JUMP, equal_nan=True):
            return True
    return False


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
