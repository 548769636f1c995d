"""Emits TFLite's operators on typed tensors, at the widths and on the grids that each demands.

A method's `wish` is the type that its result should have. An operator has one width for all its tensors, the widest of
its inputs and its wish, so conversions come before or after it where they differ.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Shape, Tensor, TensorType
from torch_tpu.ir.tflite import arithmetic
from torch_tpu.ir.tflite.grids import clamp_of, grid, ratio, scaled
from torch_tpu.quant import scales
from torch_tpu.quant.scales import real_range

Interval = tuple[float, float]
_WIDENING = 128  # the steps of 16 bits in one of 8, at which any byte fits exactly
_MOST_BIAS = {DType.U8: 2**30, DType.I16: 2**38}  # half of TFLite's accumulator, and half of Ethos-U's
_LEAST_RATIO = 2.0**-30  # from an accumulator to its output: near 2^−32 the multiplier becomes 0, and the bias is lost
_LEAST_RSHIFT = 8
_WEIGHT_STEPS = 127
_TOO_FINE = (
    "its output's range is too small beside its inputs' for TFLite's multipliers",
    "Calibrate on samples that make its output vary, or rescale it.",
)
_NATIVE = "Replace it, end the program before it with cut_at= (--cut-at), or use a target with native arithmetic."


class Weights(NamedTuple):
    """real = Σ integers × input's steps × `scales` × input's scale + `bias`, for each output channel."""

    integers: np.ndarray
    scales: np.ndarray
    bias: np.ndarray


def covering(interval: Interval, dtype: DType) -> TensorType:
    low, high = min(interval[0], 0.0), max(interval[1], 0.0)
    if dtype is DType.I16:
        return grid(dtype, scales.fine_type(max(-low, high), False).scale)
    return scales.narrow_type(low, high, "asymmetric")


def at_width(kind: TensorType, dtype: DType) -> TensorType:
    """The type with the same range in another storage."""
    if kind.dtype is dtype:
        return kind
    if dtype is DType.U8:
        return covering(real_range(kind), dtype)
    return grid(dtype, scaled(kind, 1 / _WIDENING).scale)


def widest(*kinds: TensorType) -> DType:
    return DType.I16 if any(kind.dtype is DType.I16 for kind in kinds) else DType.U8


def is_plain(end: Affine) -> bool:
    """Whether an epilogue only clamps."""
    return bool((end.scale == 1).all()) and not end.shift.any()


class Emitter:
    """`layer` is the op that is being spelt, which names what is emitted and what is refused."""

    def __init__(self, target: Target, names: Iterable[str]) -> None:
        self.target, self.layer = target, ops.Op()
        self.ops: list[ops.Op] = []
        self._names = set(names)
        self._conversions: dict[tuple[Tensor, TensorType], Tensor] = {}

    def refusal(self, cause: str, remedy: str = _NATIVE) -> TpuError:
        where = f"{self.layer.name} ({self.layer.source})" if self.layer.source else self.layer.name
        return TpuError(f"{where}: {cause}, so it cannot run on {self.target.name!r}. {remedy}")

    def need(self, operator: str) -> None:
        if self.target.ops is not None and operator not in self.target.ops:
            raise self.refusal(f"it needs {operator}, which is not among the target's ops")

    def tensor(self, role: str, shape: Shape, kind: TensorType, data: np.ndarray | None = None) -> Tensor:
        name = stem = f"{self.layer.name}.{role}"
        while name in self._names:
            name = f"{stem}~{len(self._names)}" + "'" * (name != stem)
        self._names.add(name)
        return Tensor(name, shape, kind, data)

    def typed(self, operator: str, op: Any, inputs: Sequence[Tensor], shape: Shape, kind: TensorType) -> Any:
        """The op with its tensors, ready for its integers."""
        self.need(operator)
        return replace(op, inputs=tuple(inputs), outputs=(self.tensor(operator.lower(), shape, kind),))

    def put(self, op: ops.Op) -> Tensor:
        if isinstance(end := op.epilogue, Requant) and op.output.dtype is not DType.I32:
            reach = np.max(np.max(op.term_bounds()[0]) * np.abs(end.multiplier[0]) / np.exp2(end.rshift))
            if end.rshift.min() < _LEAST_RSHIFT or not reach < 2**30:
                raise self.refusal(*_TOO_FINE)
        self.ops.append(replace(op, name=op.output.name, source=self.layer.source))
        return op.output

    def renamed(self, name: str) -> Tensor:
        """The last op's output, which nothing has read yet, under the name of the tensor that it stands for."""
        old = self.ops[-1].output
        self.ops[-1] = replace(self.ops[-1], name=name, outputs=(replace(old, name=name),))
        self._conversions = {key: self.ops[-1].output if y is old else y for key, y in self._conversions.items()}
        return self.ops[-1].output

    def moved(self, operator: str, op: ops.Op, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        """An op that passes on the values of its first input."""
        return self.put(self.typed(operator, op, inputs, shape, inputs[0].type))

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.moved("RESHAPE", ops.Reshape(), [x], shape)

    def transposed(self, x: Tensor, order: Shape) -> Tensor:
        op = ops.Strided(order=order, starts=(0,) * len(order), steps=(1,) * len(order))
        shape = tuple(x.shape[axis] for axis in order)
        return x if order == tuple(sorted(order)) else self.moved("TRANSPOSE", op, [x], shape)

    # Conversions

    def constant(self, real: np.ndarray, kind: TensorType) -> Tensor:
        if not np.isfinite(real).all():
            raise self.refusal("it has a constant that is not finite", "Use a finite one, such as -30 in a mask.")
        return self.tensor("constant", real.shape, kind, scales.stored(real, kind))

    def converted(self, x: Tensor, kind: TensorType, bounds: Interval = UNBOUNDED) -> Tensor:
        clamp = clamp_of(bounds, kind)
        if x.data is not None:
            return self.constant(real_values(x).clip(*bounds), kind)
        if clamp != (kind.qmin, kind.qmax):
            return self.put(arithmetic.requantise(self.typed("QUANTIZE", ops.WeightedSum(), [x], x.shape, kind), clamp))
        if x.type != kind and (x, kind) not in self._conversions:
            op = arithmetic.requantise(self.typed("QUANTIZE", ops.WeightedSum(), [x], x.shape, kind), clamp)
            self._conversions[x, kind] = self.put(op)
        return x if x.type == kind else self._conversions[x, kind]

    def widened(self, x: Tensor, dtype: DType) -> Tensor:
        if x.data is not None:
            real = real_values(x)
            return self.constant(real, covering((float(real.min()), float(real.max())), dtype))
        return self.converted(x, at_width(x.type, dtype))

    def at_one_width(self, inputs: Sequence[Tensor], wish: TensorType) -> tuple[list[Tensor], TensorType]:
        dtype = widest(wish, *(x.type for x in inputs if x.data is None))
        return [self.widened(x, dtype) for x in inputs], at_width(wish, dtype)

    # Operators

    def conv(
        self, op: ops.Conv, x: Tensor, weights: Weights, shape: Shape, wish: TensorType, bounds: Interval
    ) -> Tensor:
        """`op` has the geometry. A channel whose bias would not fit, as a dead one's, gets a coarser scale."""
        (wide,), kind = self.at_one_width([x], wish)
        if x.type.per_channel:  # its scales are in the weights
            step, own = 1.0, weights.scales * np.max(wide.type.scale) / np.max(x.type.scale)
        else:
            step, own = float(np.max(wide.type.scale)), weights.scales
        least = np.maximum(np.abs(weights.bias) / _MOST_BIAS[kind.dtype], _LEAST_RATIO * np.asarray(kind.scale)) / step
        chosen, integers = np.maximum(own, least).astype(np.float32), weights.integers
        if (own < least).any():
            integers = np.rint(integers.T * np.minimum(own / least, 1)).T
        if not np.isfinite(chosen).all():
            raise self.refusal("its weights or its bias are not finite", "Check the model's parameters.")
        weight_type = TensorType(DType.I8, tuple(chosen.tolist()), 0, -_WEIGHT_STEPS, _WEIGHT_STEPS)
        weight = self.tensor("weight", integers.shape, weight_type, np.ascontiguousarray(integers, np.int8))
        operator = "DEPTHWISE_CONV_2D" if op.groups == x.shape[-1] > 1 else "CONV_2D"
        op, bias = (
            self.typed(operator, replace(op, weight=weight), [wide], shape, kind),
            np.rint(weights.bias / chosen / step),
        )
        if kind.dtype is DType.U8 and np.max(op.term_bounds()[0] + np.abs(bias)) >= 2**31:
            raise self.refusal("its sums could overflow TFLite's 32 bits", "Split the layer, or give it 'int16'.")
        y = self.put(arithmetic.conv(op, bias, clamp_of(bounds, kind), long=kind.dtype is DType.I16))
        return self.converted(y, wish)

    def window_sum(self, op: ops.Windowed, x: Tensor, end: Affine, shape: Shape, wish: TensorType) -> Tensor:
        """The epilogue of the sum of each window, as a depthwise convolution whose taps are all alike."""
        channels = x.shape[-1]
        factors, bias = (np.broadcast_to(row, channels).astype(np.float64) for row in (end.scale[0], end.shift))
        factors = factors * x.type.scale if x.type.per_channel else factors
        taps = np.broadcast_to(np.sign(factors) * _WEIGHT_STEPS, (1, *op.kernel[::-1], channels)).T
        geometry = {name: getattr(op, name) for name in ("kernel", "stride", "dilation", "padding")}
        conv = ops.Conv(weight=x, groups=channels, **geometry)
        return self.conv(conv, x, Weights(taps, np.abs(factors) / _WEIGHT_STEPS, bias), shape, wish, end.clamp)

    def affine(self, x: Tensor, end: Affine, wish: TensorType) -> Tensor:
        if is_plain(end) and not (x.type.per_channel or wish.per_channel):
            return self.converted(x, wish, end.clamp)
        return self.window_sum(ops.Windowed(), x, end, x.shape, wish)

    def then_affine(
        self, make: Callable[[TensorType, Interval], Tensor], reach: Interval, end: Affine, wish: TensorType
    ) -> Tensor:
        """An operator that can only clamp, whose values lie within `reach`, followed by an epilogue.

        The type between them covers only what the epilogue takes into the range of `wish`.
        """
        if is_plain(end) and not wish.per_channel:
            return self.converted(make(wish, end.clamp), wish)
        live = end.scale[0] != 0
        ends = (np.array(real_range(wish))[:, None] - end.shift[live]) / end.scale[0][live]
        needed = max(ends.min(initial=0), reach[0]), min(ends.max(initial=0), reach[1])
        return self.affine(make(covering(needed, wish.dtype), UNBOUNDED), end, wish)

    def add(self, a: Tensor, b: Tensor, subtract: bool, wish: TensorType, bounds: Interval = UNBOUNDED) -> Tensor:
        inputs, kind = self.at_one_width([a, b], wish)
        if max(ratio(x.type, kind) for x in inputs) >= 2 ** (arithmetic.ADD_HEADROOM[kind.dtype] - 1):
            raise self.refusal(*_TOO_FINE)
        op = self.typed("SUB" if subtract else "ADD", ops.WeightedSum(), inputs, _broadcast(a, b), kind)
        return self.converted(self.put(arithmetic.add(op, subtract, clamp_of(bounds, kind))), wish)

    def mul(self, a: Tensor, b: Tensor, wish: TensorType, bounds: Interval = UNBOUNDED) -> Tensor:
        inputs, kind = self.at_one_width([a, b], wish)
        op = self.typed("MUL", ops.Mul(), inputs, _broadcast(a, b), kind)
        return self.converted(self.put(arithmetic.mul(op, clamp_of(bounds, kind))), wish)

    def matmul(self, op: ops.MatMul, a: Tensor, b: Tensor, wish: TensorType, bounds: Interval) -> Tensor:
        inputs, kind = self.at_one_width([a, b], wish)
        op = self.typed("BATCH_MATMUL", op, inputs, op.output.shape, kind)
        return self.converted(self.put(arithmetic.matmul(op, clamp_of(bounds, kind))), wish)

    def mean(self, x: Tensor, axes: Shape, wish: TensorType, bounds: Interval) -> Tensor:
        inputs, kind = self.at_one_width([x], wish)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        op = self.typed("MEAN", ops.Reduce(mode="sum", axes=axes), inputs, shape, kind)
        if op.term_bounds()[0] >= 2**31:
            raise self.refusal(f"a sum of {math.prod(x.shape) // math.prod(shape):,} values could overflow 32 bits")
        return self.converted(self.put(arithmetic.mean(op, clamp_of(bounds, kind))), wish)

    def extremum(self, function: str, a: Tensor, b: Tensor, kind: TensorType) -> Tensor:
        inputs = [self.converted(x, kind) for x in (a, b)]
        return self.moved(f"{function.upper()}IMUM", ops.Pairwise(function=function), inputs, _broadcast(a, b))


def real_values(x: Tensor) -> np.ndarray:
    assert x.data is not None
    return (x.data.astype(np.float64) - x.type.zero_point) * x.type.scale


def _broadcast(a: Tensor, b: Tensor) -> Shape:
    return np.broadcast_shapes(a.shape, b.shape)
