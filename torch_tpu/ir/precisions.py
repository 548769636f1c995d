"""The precisions that a layer can compute in. Options, targets, tools and the quantiser all read this table."""

from collections.abc import Iterable
from typing import NamedTuple

from torch_tpu.ir.ops import Conv, Op
from torch_tpu.ir.tensors import DType


class Precision(NamedTuple):
    """The storages of a layer's inputs and weights, and its place in the order of `cost`.

    `floors` are the least cosine and euclidean similarity that a healthy model keeps in it.
    """

    name: str
    activations: DType
    weights: DType
    cost: int
    floors: tuple[float, float]

    @property
    def is_float(self) -> bool:
        return self.activations.is_float


# `precision="auto"` takes the first that a target offers.
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("int8", DType.U8, DType.I8, 1, (0.9, 0.5)),
        Precision("int16", DType.I16, DType.I8, 2, (0.9, 0.5)),
        Precision("w4a8", DType.U8, DType.I4, 0, (0.9, 0.5)),
        Precision("bf16", DType.BF16, DType.BF16, 3, (0.95, 0.85)),
        Precision("f16", DType.F16, DType.F16, 4, (0.95, 0.85)),
        Precision("f32", DType.F32, DType.F32, 5, (0.9999, 0.999)),
    )
}
LADDER = tuple(sorted(PRECISIONS, key=lambda name: PRECISIONS[name].cost))
FLOATS = tuple(name for name in reversed(PRECISIONS) if PRECISIONS[name].is_float)


def storages(names: Iterable[str]) -> set[DType]:
    """All that these precisions store values in."""
    return {dtype for name in names for dtype in (PRECISIONS[name].activations, PRECISIONS[name].weights)}


def precision_of(op: Op) -> str:
    """The cheapest precision that holds an op's inputs and weights, as `overrides` spells it."""
    values = [x.dtype for x in op.inputs if x.dtype is not DType.BOOL]
    values = values or [DType.U8 if op.output.dtype is DType.BOOL else op.output.dtype]
    weights = op.weight.dtype if isinstance(op, Conv) else None
    if values[0].is_float:
        return (weights or values[0]).value
    read = DType.U8 if set(values) == {DType.U8} and weights is not DType.I16 else DType.I16
    fitting = [precision for precision in PRECISIONS.values() if precision.activations is read]
    return next((precision for precision in fitting if precision.weights is weights), fitting[0]).name
