"""Spells a function of one value with TFLite's activations, or else as a table, which only TOSA can say.

Steps are recognised by their values over the input's range, so any spelling of an activation will do.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine, affine
from torch_tpu.ir.formula import evaluate
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite import activations
from torch_tpu.ir.tflite.grids import fixed_output
from torch_tpu.quant import scales
from torch_tpu.quant.tflite.emitter import Emitter, at_width, covering, widest

_SAMPLES = 2049
_TOLERANCE = 1e-6  # of a step's largest value
_TABLE_ENTRIES = 513  # of TOSA's 16-bit table
_MOST_JOINS = 2  # sums and products of two results: each rounds, so beyond these one table is far closer
_JOINS = ("add", "sub", "mul", "max", "min")
_HARD_SIGMOID = replace(affine(1 / 6, shift=0.5), clamp=(0.0, 1.0))
_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "silu": lambda x: x * expit(x),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


class _Piece(NamedTuple):
    """One result of the formula, from the earlier ones in `args`. `detail` is an epilogue, or a leaky ReLU's slope."""

    function: str
    args: tuple[int, ...]
    detail: Affine | float | None = None


def spell_formula(e: Emitter, steps: Sequence[ops.Step], x: Tensor, wish: TensorType) -> Tensor:
    points = np.linspace(*scales.real_range(x.type), _SAMPLES)
    values = [points, *(evaluate(steps[: count + 1], points) for count in range(len(steps)))]
    pieces = _pieces(steps, values)
    if pieces is None:
        return _table(e, steps, x, wish)
    results, dtype = {0: x}, widest(x.type, wish)
    for index, piece in pieces.items():
        kind = wish if index == len(steps) else covering((values[index].min(), values[index].max()), dtype)
        results[index] = _emit(e, piece, [results[arg] for arg in piece.args], kind)
    return results[len(steps)]


def _pieces(steps: Sequence[ops.Step], values: list[np.ndarray]) -> dict[int, _Piece] | None:
    """For each result that the last depends on, in order, how it is made. Each reaches back as far as it can."""
    plans: dict[int, dict[int, _Piece]] = {0: {}}
    for index, step in enumerate(steps, 1):
        if not np.isfinite(values[index]).all() or (step.function == "const" and index < len(steps)):
            continue
        pieces = (_recognised(base, values[base], values[index]) for base in plans)
        piece = next(filter(None, pieces), None)
        if piece is None and step.function in _JOINS and all(arg in plans for arg in step.args):
            piece = _Piece(step.function, step.args)
        if piece:
            plans[index] = {key: known for arg in piece.args for key, known in plans[arg].items()} | {index: piece}
    plan = plans.get(len(steps))
    if plan is None or sum(piece.function in _JOINS for piece in plan.values()) > _MOST_JOINS:
        return None
    return dict(sorted(plan.items()))


def _recognised(base: int, x: np.ndarray, y: np.ndarray) -> _Piece | None:
    def matches(guess: np.ndarray) -> bool:
        return bool(np.abs(guess - y).max() <= _TOLERANCE * np.abs(y).max())

    sloping = np.flatnonzero((y > y.min()) & (y < y.max()))
    slope, shift = 0.0, float(y[0])
    if len(sloping) and np.ptp(x[sloping]) > 0:
        first, last = sloping[x[sloping].argmin()], sloping[x[sloping].argmax()]
        slope = (y[last] - y[first]) / (x[last] - x[first])
        shift = y[first] - slope * x[first]
    line, margin = slope * x + shift, _TOLERANCE * np.abs(y).max()
    clamp = y.min() if line.min() < y.min() - margin else -np.inf, y.max() if line.max() > y.max() + margin else np.inf
    if matches(line.clip(*clamp)):
        return _Piece("affine", (base,), replace(affine(slope, shift=shift * (abs(shift) > margin)), clamp=clamp))
    for function, curve in _CURVES.items():
        if matches(curve(x)):
            return _Piece(function, (base,))
    leak = float(y[x.argmin()] / x.min()) if x.min() < 0 else 0.0
    is_leaky = 0 < leak < activations.MAX_SLOPE and matches(np.where(x < 0, leak * x, x))
    return _Piece("leaky_relu", (base,), leak) if is_leaky else None


def _emit(e: Emitter, piece: _Piece, inputs: list[Tensor], wish: TensorType) -> Tensor:
    function, x = piece.function, inputs[0]
    if isinstance(piece.detail, Affine):
        return e.affine(x, piece.detail, wish)
    if function in ("add", "sub"):
        return e.add(x, inputs[1], function == "sub", wish)
    if function == "mul":
        return e.mul(x, inputs[1], wish)
    if function in ("max", "min"):
        return e.extremum(function, x, inputs[1], wish)
    if function in ("sigmoid", "tanh"):
        return _logistic(e, function, e.widened(x, widest(x.type, wish)))
    is_bytes = widest(x.type, wish) is DType.U8
    if function == "silu" and is_bytes:
        e.need("MUL")
        return _lookup(e, "LOGISTIC", x, activations.silu_table(x.type, wish), wish)
    if function == "hard_swish" and is_bytes and activations.has_hard_swish(x.type, wish):
        return _lookup(e, "HARD_SWISH", x, activations.hard_swish_table(x.type, wish), wish)
    if piece.detail is not None and is_bytes:
        return _lookup(e, "LEAKY_RELU", x, activations.leaky_relu_table(x.type, wish, piece.detail), wish)
    x = e.widened(x, DType.I16)
    if piece.detail is not None:
        fine = at_width(wish, DType.I16)
        sloped = e.affine(x, affine(piece.detail), fine)
        return e.converted(e.extremum("max" if piece.detail < 1 else "min", x, sloped, fine), wish)
    gate = _logistic(e, "sigmoid", x) if function == "silu" else e.affine(x, _HARD_SIGMOID, covering((0, 1), x.dtype))
    return e.mul(x, gate, wish)


def _logistic(e: Emitter, function: str, x: Tensor) -> Tensor:
    """Its grid is TFLite's own, whatever was wished."""
    operator, kind = "LOGISTIC" if function == "sigmoid" else "TANH", fixed_output(function, x.dtype)
    if x.dtype is DType.U8:
        table = activations.sigmoid_table if function == "sigmoid" else activations.tanh_table
        return _lookup(e, operator, x, table(x.type, kind), kind)
    e.need(operator)
    return e.put(activations.logistic(function, x, e.tensor(function, x.shape, kind)))


def _lookup(e: Emitter, operator: str, x: Tensor, table: np.ndarray, kind: TensorType) -> Tensor:
    return e.put(e.typed(operator, ops.Lookup(table=table), [x], x.shape, kind))


def _table(e: Emitter, steps: Sequence[ops.Step], x: Tensor, wish: TensorType) -> Tensor:
    (x,), kind = e.at_one_width([x], wish)
    stored = np.arange(256.0) if x.dtype is DType.U8 else np.linspace(-(2**15), 2**15, _TABLE_ENTRIES)
    real = evaluate(steps, (stored - x.type.zero_point) * x.type.scale)
    if len(defined := np.flatnonzero(~np.isnan(real))):  # outside its domain, the function holds its nearest value
        real = real[defined[np.abs(np.arange(len(real))[:, None] - defined).argmin(1)]]
    table = scales.stored(real, kind)
    if np.abs(np.diff(table.astype(int))).max() >= 2**15:
        raise e.refusal("it jumps too far for a 16-bit table", "Give it and its input 'int8' with overrides=.")
    return e.converted(_lookup(e, "TABLE", x, table, kind), wish)
