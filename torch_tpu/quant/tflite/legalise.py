"""From a typed graph with real factors to one of TFLite's operators with their integers.

The chosen types are wishes. Where an operator has a grid of its own, as a sigmoid does, its readers take that.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, singledispatchmethod

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, Requant, affine
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite import activations
from torch_tpu.ir.tflite.grids import fixed_output, grid
from torch_tpu.quant.scales import real_range
from torch_tpu.quant.tflite import resamples
from torch_tpu.quant.tflite.emitter import Emitter, Interval, Weights, covering, is_plain, real_values, widest
from torch_tpu.quant.tflite.formulas import spell_formula
from torch_tpu.quant.tflite.transposes import fold_transposes
from torch_tpu.quant.weights.integers import IntegerWeight

MAX_UNROLLED = 20_000  # ops in all the steps of one recurrent layer
MAX_SOFTMAX_ROW = 4095  # beyond it, TFLite's sum of exponentials can overflow
_EVERYTHING = (-np.inf, np.inf)
_LACKS = {
    ops.Div: "divides by a tensor",
    ops.Norm: "normalises by a computed variance",
    ops.Select: "chooses by a condition",
    ops.Gather: "looks up rows by computed indices",
    ops.Scatter: "writes at computed positions",
}


def legalise(
    typed: Graph, target: Target, weigh: Callable[[ops.Conv], IntegerWeight], nudges: Mapping[str, float]
) -> Graph:
    """Ops that have their integers already pass.

    `weigh` gives the integer weight of one of the graph's convolutions. `nudges` marks trained quantisers, by name.
    """
    legaliser = _Legaliser(typed, target, weigh)
    for op in typed.walk():
        if nudges.get(op.output.name):
            legaliser.e.layer = op
            raise legaliser.e.refusal("its trained quantiser does not round to nearest, as TFLite's operators do")
    return fold_transposes(legaliser.result())


def _wish(x: Tensor) -> TensorType:
    """TFLite's operators saturate only at the ends of the storage."""
    return grid(x.dtype, x.type.scale, x.type.zero_point) if x.dtype in (DType.U8, DType.I16) else x.type


def _affine(op: ops.Op) -> Affine:
    """The op's epilogue, which also keeps to a type of fewer bits than its storage."""
    end, kind = op.epilogue or affine(1.0), op.output.type
    assert isinstance(end, Affine)
    if kind.per_channel or kind.qmax - kind.qmin >= np.ptp(kind.dtype.limits) - 1:
        return end
    low, high = np.clip(end.clamp, *real_range(kind)).tolist()
    return replace(end, clamp=(low, high))


def _extent(x: Tensor) -> Interval:
    if x.data is None:
        return real_range(x.type)
    return float(real_values(x).min()), float(real_values(x).max())


class _Legaliser:
    def __init__(self, typed: Graph, target: Target, weigh: Callable[[ops.Conv], IntegerWeight]) -> None:
        self.typed, self.weigh = typed, weigh
        tensors = (x for op in typed.walk() for x in (*op.inputs, *op.outputs))
        self.e = Emitter(target, (x.name for x in (*tensors, *(port.tensor for port in typed.inputs))))
        self.current = {port.tensor: replace(port.tensor, type=_wish(port.tensor)) for port in typed.inputs}
        self.readers: dict[Tensor, list[ops.Op | None]] = defaultdict(list)
        self.first_halves: dict[Tensor, ops.Resample] = {}
        for op in typed.walk():
            for x in op.inputs:
                self.readers[x].append(op)
        for graph in (typed, *(op.body for op in typed.ops if isinstance(op, Scan))):
            for port in graph.outputs:
                self.readers[port.tensor].append(None)

    def result(self) -> Graph:
        typed = self.typed
        for op in typed.ops:
            self.rewrite(op, keeps_name=True)
        inputs = tuple(replace(port, tensor=self.current[port.tensor]) for port in typed.inputs)
        kept = [None] * len(typed.returned) + [self.current[old.tensor].type for _, old, _ in typed.state_ports]
        outputs = []
        for port, kind in zip(typed.outputs, kept, strict=True):
            y, self.e.layer = self.operand(port.tensor), ops.Op(name=port.tensor.name)
            y = self.e.widened(y, DType.I16) if y.dtype.is_float and y.data is not None else y
            outputs.append(replace(port, tensor=self.e.converted(y, kind) if kind else y))
        return replace(typed, inputs=inputs, ops=tuple(self.e.ops), outputs=tuple(outputs))

    def operand(self, x: Tensor) -> Tensor:
        return self.current.get(x, x)

    def rewrite(self, op: ops.Op, keeps_name: bool) -> None:
        e, inputs = self.e, [self.operand(x) for x in op.inputs]
        e.layer, count = op, len(e.ops)
        if _has_integers(op):
            self.current.update((y, y) for y in op.outputs)
            e.ops.append(replace(op, inputs=tuple(inputs)))
        elif isinstance(op, Scan):
            self.current.update(zip(op.outputs, self.unrolled(op, inputs), strict=True))
        elif (y := self.spelt(op, inputs)) is not None:
            is_new = keeps_name and len(e.ops) > count and y is e.ops[-1].output
            self.current[op.output] = e.renamed(op.output.name) if is_new else y

    def spelt(self, op: ops.Op, inputs: list[Tensor]) -> Tensor | None:
        if cause := _LACKS.get(type(op)):
            raise self.e.refusal(f"it {cause}, which TFLite's integer operators for such chips do not")
        computed = [x for x in inputs if x.data is None] + [op.output] * (getattr(op, "mode", "") != "argmax")
        is_layout = isinstance(op, ops.Reshape | ops.Strided) and op.output.dtype is DType.I32  # of an argmax's result
        if not is_layout and (odd := [x.dtype for x in computed if x.dtype not in (DType.U8, DType.I16)]):
            what = "booleans" if odd[0] is DType.BOOL else "floats" if odd[0].is_float else "32-bit integers"
            raise self.e.refusal(f"it works on {what}, and TFLite's arithmetic has only quantised tensors")
        return self.spell(op, *inputs)

    @singledispatchmethod
    def spell(self, op: ops.Op, *inputs: Tensor) -> Tensor | None:
        raise self.e.refusal(f"TFLite has no integer operator for {op.kind}")

    @spell.register
    def _conv(self, op: ops.Conv, x: Tensor) -> Tensor:
        self._check_window(op)
        end, (weight, correction) = _affine(op), self.weigh(op)
        assert weight.data is not None
        if weight.dtype is DType.I16:
            raise self.e.refusal("its trained weights have more than 8 bits")
        factor = end.scale[0].astype(np.float64)
        integers = weight.data if (factor > 0).all() else (weight.data.T * np.sign(factor)).T
        weights = Weights(integers, np.abs(factor) * weight.type.scale, end.shift + correction * factor)
        x = self.e.widened(x, op.output.dtype) if x.data is not None else x
        return self.e.conv(op, x, weights, op.output.shape, _wish(op.output), end.clamp)

    def _check_window(self, op: ops.Windowed) -> None:
        if len(op.kernel) > 2:
            raise self.e.refusal("it slides over three axes, and TFLite's integer operators over two")

    @spell.register
    def _pool(self, op: ops.Pool, x: Tensor) -> Tensor:
        self._check_window(op)
        axes = tuple(range(len(x.shape) - 1 - len(op.kernel), len(x.shape) - 1))
        if op.mode == "sum":
            is_global = op.kernel == tuple(x.shape[axis] for axis in axes) and not any(op.padding)
            if is_global and op.output.size * op.depth == x.size:
                return self._sum(op, x, axes)
            return self.e.window_sum(op, x, _affine(op), op.output.shape, _wish(op.output))
        if max(op.dilation) == 1:
            return self.e.moved("MAX_POOL_2D", op, [x], op.output.shape)
        for axis, taps, step, gap, pad in zip(axes, op.kernel, op.stride, op.dilation, op.padding, strict=True):
            indices = np.arange(op.output.shape[axis])[:, None] * step + np.arange(taps) * gap - pad
            inside = (indices >= 0) & (indices < x.shape[axis])
            if not inside.any(1).all():
                raise self.e.refusal("one of its windows holds only padding")
            x = resamples.gathered(self.e, x, axis, np.where(inside, indices, (indices * inside).max(1, keepdims=True)))
        return x

    @spell.register
    def _reduce(self, op: ops.Reduce, x: Tensor) -> Tensor:
        e, shape = self.e, op.output.shape
        if op.mode == "sum":
            return self._sum(op, x, op.axes)
        if op.mode == "max":
            return e.moved("MAX_POOL_2D", op, [x], shape)
        if op.mode == "min":
            return e.moved("REDUCE_MIN", op, [e.widened(x, DType.U8)], shape)
        if op.mode == "argmin":
            low, high = real_range(x.type)
            x = e.affine(x, affine(-1.0), covering((-high, -low), DType.U8))
        return e.put(e.typed("ARG_MAX", replace(op, mode="argmax"), [e.widened(x, DType.U8)], shape, op.output.type))

    def _sum(self, op: ops.Op, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        end = _affine(op)
        factors = end.scale.astype(np.float64) * op.depth
        end = replace(end, scale=np.where(np.abs(factors - 1) < 1e-6, 1, factors))
        return self.e.then_affine(partial(self.e.mean, x, axes), real_range(x.type), end, _wish(op.output))

    @spell.register
    def _weighted_sum(self, op: ops.WeightedSum, *inputs: Tensor) -> Tensor:
        e, end, wish = self.e, _affine(op), _wish(op.output)
        if len(inputs) == 1:
            return e.affine(inputs[0], end, wish)
        if (end.scale[1] == 1).all() and not (end.scale[0] == 1).all():
            inputs, end = inputs[::-1], replace(end, scale=end.scale[::-1])
        subtract = bool((end.scale[1] < 0).all())
        ends = affine(end.scale[0], shift=end.shift), affine(-end.scale[1] if subtract else end.scale[1])
        dtype = widest(wish, *(x.type for x in inputs if x.data is None))
        a, b = (self._term(x, own, op.output.shape[-1], dtype) for x, own in zip(inputs, ends, strict=True))
        return e.add(a, b, subtract, wish, end.clamp)

    def _term(self, x: Tensor, end: Affine, channels: int, dtype: DType) -> Tensor:
        """One side of a sum, with its own factors, in a type that holds all that it can be."""
        if is_plain(end):
            return x
        if x.data is not None:
            real = real_values(x) * end.scale[0] + end.shift
            return Tensor(x.name, real.shape, TensorType.plain(DType.F32), real)
        if end.channels > x.shape[-1]:
            x = resamples.gathered(self.e, x, len(x.shape) - 1, np.zeros((channels, 1), int))
        ends = np.array(_extent(x))[:, None] * end.scale[0] + end.shift
        return self.e.affine(x, end, covering((ends.min(), ends.max()), dtype))

    @spell.register
    def _convert(self, op: ops.Convert, x: Tensor) -> Tensor:
        return self.e.affine(x, _affine(op), _wish(op.output))

    @spell.register
    def _mul(self, op: ops.Mul, a: Tensor, b: Tensor) -> Tensor:
        corners = np.outer(_extent(a), _extent(b))
        return self.e.then_affine(
            partial(self.e.mul, a, b), (corners.min(), corners.max()), _affine(op), _wish(op.output)
        )

    @spell.register
    def _matmul(self, op: ops.MatMul, a: Tensor, b: Tensor) -> Tensor:
        return self.e.then_affine(partial(self.e.matmul, op, a, b), _EVERYTHING, _affine(op), _wish(op.output))

    @spell.register
    def _pairwise(self, op: ops.Pairwise, a: Tensor, b: Tensor) -> Tensor:
        return self.e.extremum(op.function, a, b, _wish(op.output))

    @spell.register
    def _formula(self, op: ops.Formula, x: Tensor) -> Tensor:
        return spell_formula(self.e, op.steps, x, _wish(op.output))

    @spell.register
    def _softmax(self, op: ops.Softmax, x: Tensor, mask: Tensor | None = None) -> Tensor:
        e, end = self.e, _affine(op)
        if mask is not None:
            raise e.refusal("it is a softmax with a mask, which TFLite's lacks")
        if x.shape[-1] > MAX_SOFTMAX_ROW:
            raise e.refusal(f"it is a softmax of {x.shape[-1]:,} values, and TFLite's takes {MAX_SOFTMAX_ROW:,}")
        e.need("SOFTMAX")
        x = e.widened(x, DType.U8)
        y = e.put(activations.softmax(x, e.tensor("softmax", x.shape, fixed_output("softmax", DType.U8)), 1.0))
        return y if is_plain(end) and end.clamp == UNBOUNDED else e.affine(y, end, _wish(op.output))

    @spell.register
    def _resample(self, op: ops.Resample, x: Tensor) -> Tensor | None:
        if op.weights is None:
            return resamples.gathered(self.e, x, op.axis, op.indices)
        if first := self.first_halves.get(op.inputs[0]):
            return resamples.weighed(self.e, self.operand(first.inputs[0]), [first, op], _wish(op.output))
        reader, *others = self.readers[op.output]
        is_pair = isinstance(reader, ops.Resample) and reader.weights is not None and (op.axis, reader.axis) == (1, 2)
        if is_pair and not others and len(x.shape) == 4 and is_plain(end := _affine(op)) and end.clamp == UNBOUNDED:
            self.first_halves[op.output] = op
            return None
        return resamples.weighed(self.e, x, [op], _wish(op.output))

    @spell.register
    def _reshape(self, op: ops.Reshape, x: Tensor) -> Tensor:
        return self.e.moved("RESHAPE", op, [x], op.output.shape)

    @spell.register
    def _strided(self, op: ops.Strided, x: Tensor) -> Tensor:
        operator = "STRIDED_SLICE" if op.order == tuple(sorted(op.order)) else "TRANSPOSE"
        return self.e.moved(operator, op, [x], op.output.shape)

    @spell.register
    def _concat(self, op: ops.Concat, *parts: Tensor) -> Tensor:
        """Padding with zeros keeps the type that arrives."""
        computed = [x for x in parts if x.data is None]
        is_padding = len(computed) == 1 and not any(real_values(x).any() for x in parts if x.data is not None)
        kind = computed[0].type if is_padding else _wish(op.output)
        inputs = [self.e.converted(x, kind) for x in parts]
        return self.e.moved("PAD" if is_padding else "CONCATENATION", op, inputs, op.output.shape)

    def unrolled(self, op: Scan, inputs: list[Tensor]) -> list[Tensor]:
        """Ethos-U has no loops."""
        e, body, count = self.e, op.body, op.carries
        if op.steps * len(body.ops) > MAX_UNROLLED:
            raise e.refusal(
                f"its {op.steps:,} steps would unroll to over {MAX_UNROLLED:,} ops",
                "Run a few steps in each call, and keep the state in a buffer.",
            )
        states, rows = inputs[:count], {}
        for step in range(op.steps)[:: -1 if op.reverse else 1]:
            kinds = [_wish(port.tensor) for port in body.inputs]
            given = [*map(e.converted, states, kinds), *(self._step_of(x, step) for x in inputs[count:])]
            self.current.update(zip((port.tensor for port in body.inputs), given, strict=True))
            for inner in body.ops:
                self.rewrite(inner, keeps_name=False)
            results, e.layer = [self.operand(port.tensor) for port in body.outputs], op
            states, rows[step] = results[:count], [e.reshaped(y, (1, *y.shape)) for y in results[count:]]
        columns = zip(*(rows[step] for step in range(op.steps)), strict=True)
        stacks = zip(columns, op.outputs[count:], strict=True)
        return [*states, *(e.moved("CONCATENATION", ops.Concat(axis=0), parts, y.shape) for parts, y in stacks)]

    def _step_of(self, x: Tensor, step: int) -> Tensor:
        rank = len(x.shape)
        op = ops.Strided(order=tuple(range(rank)), starts=(step, *[0] * (rank - 1)), steps=(1,) * rank)
        return self.e.reshaped(self.e.moved("STRIDED_SLICE", op, [x], (1, *x.shape[1:])), x.shape[1:])


def _has_integers(op: ops.Op) -> bool:
    """Whether the op came finished from an imported file."""
    if isinstance(op, Scan):
        return all(map(_has_integers, op.body.ops))
    is_requantised = isinstance(op.epilogue, Requant) and (
        op.output.dtype is not DType.I32 or isinstance(op, ops.Resample)
    )
    return is_requantised or isinstance(op, ops.Lookup | ops.TfliteSoftmax | ops.Logistic)
