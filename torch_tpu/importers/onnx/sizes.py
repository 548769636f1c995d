"""Shape arithmetic on nested lists of Python numbers, which Dynamo traces as symbolic ints with no graph break."""

import inspect
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_tpu.importers.onnx.graph import DTYPES, Node

MAX_COUNT = 32
GROWING = ("ConstantOfShape", "Expand", "Range")


def is_small(constant: np.ndarray) -> bool:
    fits_lists = constant.size <= MAX_COUNT and (constant.size > 0 or constant.ndim == 1)
    return fits_lists and constant.dtype.name in ("int64", "int32", "bool", "float32", "float64")


def single(value: Any) -> float:
    """Rounds to float32, as the file's arithmetic does: there 10 × 0.7 is 7, and in doubles it is just below."""
    value = float(guard_scalar(value))
    if math.isinf(value):
        return value
    spread = value * (2**29 + 1)
    return spread - (spread - value)


def _shape_of(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    if not isinstance(value, list):
        return []
    return [len(value), *(_shape_of(value[0]) if value else [])]


def _flat(value: Any) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]


def _nested(items: list[Any], shape: list[int]) -> Any:
    if not shape:
        return items[0]
    step = math.prod(shape[1:])
    return [_nested(items[index * step : (index + 1) * step], shape[1:]) for index in range(shape[0])]


def _each(function: Callable[..., Any], *values: Any) -> Any:
    """Applies `function` element by element, with broadcasting."""
    rank = max([len(_shape_of(value)) for value in values])
    if rank == 0:
        return function(*values)
    rows = [value if len(_shape_of(value)) == rank else [value] for value in values]
    count = max([len(row) for row in rows]) if all(rows) else 0
    return [_each(function, *[row[0 if len(row) == 1 else index] for row in rows]) for index in range(count)]


def _along(value: Any, axis: int, function: Callable[[list[Any]], Any]) -> Any:
    axis %= len(_shape_of(value))
    return function(value) if axis == 0 else [_along(part, axis - 1, function) for part in value]


def shape(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return _shape_of(x)[start:end]


def size(x: Any) -> Any:
    return math.prod(_shape_of(x))


def identity(x: Any) -> Any:
    return x


def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    return _along(x, axis, lambda row: _each(lambda index: row[index], indices))


def concat(*parts: Any, axis: int) -> Any:
    axis %= len(_shape_of(parts[0]))
    if axis == 0:
        return [item for part in parts for item in part]
    return [concat(*rows, axis=axis - 1) for rows in zip(*parts, strict=True)]


def unsqueeze(x: Any, axes: Any) -> Any:
    result = _shape_of(x)
    rank = len(result) + len(_flat(axes))
    for axis in sorted([axis % rank for axis in _flat(axes)]):
        result.insert(axis, 1)
    return _nested(_flat(x), result)


def squeeze(x: Any, axes: Any = None) -> Any:
    old = _shape_of(x)
    dropped = range(len(old)) if axes is None else [axis % len(old) for axis in _flat(axes)]
    return _nested(_flat(x), [count for axis, count in enumerate(old) if count != 1 or axis not in dropped])


def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    items = _flat(x)
    shape = [_shape_of(x)[axis] if count == 0 and not allowzero else count for axis, count in enumerate(shape)]
    return _nested(items, [len(items) // -math.prod(shape) if count == -1 else count for count in shape])


def slice_(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for index in range(len(starts)):
        window = slice(starts[index], ends[index], steps[index] if steps else 1)
        x = _along(x, axes[index] if axes else index, lambda row: row[window])  # noqa: B023 (called at once)
    return x


def split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0, declared: int) -> Any:
    lengths = split or [-(-_shape_of(x)[axis] // declared)] * declared
    return [slice_(x, [sum(lengths[:i])], [sum(lengths[: i + 1])], [axis]) for i in range(len(lengths))]


def transpose(x: Any, *, perm: Any = None) -> Any:
    old, items = _shape_of(x), _flat(x)
    perm = perm or list(range(len(old)))[::-1]
    offsets = [[index * math.prod(old[axis + 1 :]) for index in range(old[axis])] for axis in perm]
    return _nested([items[sum(parts)] for parts in itertools.product(*offsets)], [old[axis] for axis in perm])


def constant_of_shape(shape: Any, *, value: Any = (0.0, torch.float32)) -> Any:
    return _nested([value[0]] * math.prod(shape), shape)


def expand(x: Any, shape: Any) -> Any:
    return _each(lambda item, _: item, x, constant_of_shape(shape))


def range_(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    return [start + index * delta for index in range(math.ceil((limit - start) / delta))]


def reduce_prod(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    if not axes and noop_with_empty_axes:
        return x
    old = _shape_of(x)
    reduced = [axis % len(old) for axis in axes] if axes else list(range(len(old)))
    for axis in reduced:
        x = _along(x, axis, lambda rows: [_each(lambda *items: math.prod(items), *rows) if rows else 1])
    return x if keepdims else squeeze(x, reduced)


def cast(x: Any, *, dtype: torch.dtype, **ignored_for_these_types: Any) -> Any:
    if dtype == torch.bool:
        return _each(lambda item: bool(item != 0), x)
    return _each(torch.sym_float if dtype.is_floating_point else torch.sym_int, x)


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Pow": operator.pow,
    "Sqrt": math.sqrt,
    "Reciprocal": lambda a: 1 / a,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Min": lambda *items: min(list(items)),
    "Max": lambda *items: max(list(items)),
    "Where": lambda condition, a, b: a if condition else b,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}


def arithmetic(*values: Any, op: str, dtype: torch.dtype, fmod: int = 0) -> Any:
    if op in _TESTS:
        return _each(lambda *items: bool(_TESTS[op](*items)), *values)
    if dtype.is_floating_point:  # this fixes the sizes involved: symbolic floats are not rounded as real ones are
        result = _each(lambda *items: float(_ARITHMETIC[op](*[guard_scalar(item) for item in items])), *values)
        return _each(single, result) if dtype == torch.float32 else result
    return _each(lambda *items: torch.sym_int(_ARITHMETIC[op](*items)), *values)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*_ARITHMETIC, *_TESTS], arithmetic),
    "Shape": shape,
    "Size": size,
    "Identity": identity,
    "Gather": gather,
    "Concat": concat,
    "Unsqueeze": unsqueeze,
    "Squeeze": squeeze,
    "Reshape": reshape,
    "Slice": slice_,
    "Split": split,
    "Transpose": transpose,
    "ConstantOfShape": constant_of_shape,
    "Expand": expand,
    "Range": range_,
    "ReduceProd": reduce_prod,
    "Cast": cast,
}


def result_type(node: Node, dtypes: list[torch.dtype]) -> torch.dtype | None:
    """The type of the node's result, or None where Python's numbers do not behave as that type does."""
    if node.op == "Cast":
        dtype = DTYPES[node.attributes["to"]]
    elif node.op == "ConstantOfShape":
        dtype = getattr(torch, node.attributes["value"].dtype.name) if node.attributes else torch.float32
    else:
        dtype = torch.bool if node.op in _TESTS else dtypes[1 if node.op == "Where" else 0]
    if node.attributes.get("fmod") or dtype not in (torch.int64, torch.int32, torch.bool, torch.float32, torch.float64):
        return None
    return dtype


def bound(node: Node, attributes: dict[str, Any], dtype: torch.dtype) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The node's rule, and the keywords to call it with."""
    rule = RULES[node.op]
    context = {"op": node.op, "dtype": dtype, "declared": len(node.outputs)}
    return rule, attributes | {
        key: value for key, value in context.items() if key in inspect.signature(rule).parameters
    }
