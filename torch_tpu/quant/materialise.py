"""The fifth pass: integer weights, multipliers and tables for a graph whose types are final. It decides nothing."""

from dataclasses import dataclass, replace
from functools import partial, singledispatch

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine, affine
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import Round
from torch_tpu.ir.formula import evaluate, integer_threshold
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.tensors import F32, INDEX, DType, Tensor
from torch_tpu.quant import scales
from torch_tpu.quant.multipliers import RatioError, exponent_constants, requant
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.types.convert import Typed
from torch_tpu.quant.weights.cache import WeightCache, digest_of
from torch_tpu.quant.weights.integers import IntegerWeight, stored_weight

_QUOTIENT_BITS = 45  # which leaves 16 for a division's multiplier
_TAP_BITS = 15
_MANTISSA_BITS = 6
_TURN_BITS = 9
_ROUNDING_MARGIN = 2**-17  # of a whole step: a value this near an integer counts as reaching it


@dataclass(frozen=True)
class Materialiser:
    typed: Typed
    policy: Policy
    cache: WeightCache

    def graph(self, graph: Graph) -> Graph:
        return replace(graph, ops=tuple(step for op in graph.ops for step in self._steps(op)))

    def weight(self, op: ops.Conv) -> IntegerWeight:
        try:
            return stored_weight(op, self.typed.weights[op.output.name], self.cache)
        except FloatingPointError:
            raise TpuError(f"{op.place}: its weights are not finite. Repair them, or keep it in float.") from None

    def requantised(self, op: ops.Op, correction: np.ndarray | float = 0.0, nudge: float | None = None) -> ops.Op:
        """The op with its real epilogue in integers. `correction` is added to its real term."""
        end, kind = op.epilogue, op.output.type
        if not isinstance(end, Affine) or op.inputs[0].dtype.is_float:
            return op
        units = op.term_steps([np.asarray(x.type.scale, np.float64) for x in op.inputs])
        rows = (np.asarray(unit) * scale.astype(np.float64) for unit, scale in zip(units, end.scale, strict=True))
        nudge = self.typed.nudges.get(op.output.name, nudge)
        rounding = self.policy.target.rounding if nudge is None else "half_even"
        shift_only = (
            self.policy.scheme == "power_of_two" and bool(op.matrix) and nudge is None and not kind.dtype.is_float
        )
        factors, shift = np.stack(np.broadcast_arrays(*rows)), end.shift + correction * end.scale[0].astype(np.float64)
        bounds = op.term_bounds()
        make = partial(requant, factors, shift, end.clamp, bounds, kind, rounding, nudge=nudge, shift_only=shift_only)
        arrays = tuple(map(digest_of, (factors, shift, *bounds)))
        recipe = arrays, end.clamp, kind, rounding, nudge, shift_only
        return replace(op, epilogue=self.cache.about([], f"epilogue of {op.output.name}", recipe, make))

    def _steps(self, op: ops.Op) -> list[ops.Op]:
        try:
            return materialised(op, self)
        except RatioError:
            raise TpuError(
                f"{op.place}: its inputs, weights and output differ too much in size for an integer multiplier, or "
                f"are not finite. Keep it in float, with overrides={{{op.name!r}: 'f32'}}."
            ) from None


def _is_real(op: ops.Op) -> bool:
    """Whether an op reads integers and still has real factors."""
    return isinstance(op.epilogue, Affine) and not op.inputs[0].dtype.is_float


def _rescaling(op: ops.Op) -> ops.Op:
    return ops.WeightedSum(name=op.name, source=op.source, inputs=op.inputs, outputs=op.outputs, epilogue=affine(1.0))


@singledispatch
def materialised(op: ops.Op, m: Materialiser) -> list[ops.Op]:
    """An op with no constants of its own needs only its multipliers."""
    return [m.requantised(op)]


@materialised.register
def _scan(op: Scan, m: Materialiser) -> list[ops.Op]:
    return [replace(op, body=m.graph(op.body))]


@materialised.register
def _conv(op: ops.Conv, m: Materialiser) -> list[ops.Op]:
    if op.output.name not in m.typed.weights:
        return [op]
    weight, correction = m.weight(op)
    return [m.requantised(replace(op, weight=weight), correction)]


@materialised.register
def _convert(op: ops.Convert, m: Materialiser) -> list[ops.Op]:
    return [op if op.inputs[0].dtype.is_float or op.output.dtype.is_float else m.requantised(_rescaling(op))]


@materialised.register
def _round(op: Round, m: Materialiser) -> list[ops.Op]:
    x, common = op.inputs[0], {"name": op.name, "source": op.source}
    if not x.dtype.is_float:
        nudge = {"floor": -1, "round": 0, "ceil": 1}[op.function] * (0.5 - _ROUNDING_MARGIN)
        return [m.requantised(_rescaling(op), nudge=nudge)]
    whole, negated = Tensor(f"{op.name}.whole", x.shape, F32), (ops.Step("const", (), -1.0), ops.Step("mul", (0, 1)))
    ceiling = (*negated, ops.Step("floor", (2,)), ops.Step("mul", (3, 1)))
    steps = ceiling if op.function == "ceil" else (ops.Step(op.function, (0,)),)
    formula = ops.Formula(name=whole.name, source=op.source, inputs=(x,), outputs=(whole,), steps=steps)
    return [formula, ops.Convert(inputs=(whole,), outputs=op.outputs, **common)]  # type: ignore[arg-type]


@materialised.register
def _div(op: ops.Div, m: Materialiser) -> list[ops.Op]:
    if _is_real(op):
        dividend, divisor = (x.type.magnitude.bit_length() for x in op.inputs)
        op = replace(op, lshift=min(max(divisor + 9, 24), 32, _QUOTIENT_BITS - dividend))
    return [m.requantised(op)]


@materialised.register
def _resample(op: ops.Resample, m: Materialiser) -> list[ops.Op]:
    if not _is_real(op) or op.weights is None or not isinstance(end := op.epilogue, Affine):
        return [op]
    tap = float(scales.power_of_two(np.abs(op.weights).max())) / 2**_TAP_BITS
    weights = np.rint(op.weights / tap).astype(np.int32)
    return [m.requantised(replace(op, weights=weights, epilogue=replace(end, scale=end.scale * np.float32(tap))))]


@materialised.register
def _softmax(op: ops.Softmax, m: Materialiser) -> list[ops.Op]:
    if _is_real(op):
        multiplier, rshift, limit = exponent_constants(float(np.max(op.inputs[0].type.scale)), ops.EXP2_BITS)
        op = replace(op, exp_multiplier=multiplier, exp_rshift=rshift, exp_limit=limit)
    return [m.requantised(op)]


@materialised.register
def _norm(op: ops.Norm, m: Materialiser) -> list[ops.Op]:
    if _is_real(op):
        int_eps = op.eps * (op.output.shape[-1] / np.max(op.inputs[0].type.scale)) ** 2
        if int_eps > 2**60:
            raise RatioError
        op = replace(op, int_eps=max(round(int_eps), 1))
    return [m.requantised(op)]


@materialised.register
def _threshold(op: ops.Pairwise, m: Materialiser) -> list[ops.Op]:
    """A real constant that integers are compared with becomes the integer that compares alike."""
    side = int(op.inputs[1].dtype.is_float)
    value, constant = op.inputs[1 - side], op.inputs[side]
    if value.dtype.is_float or not constant.dtype.is_float or constant.data is None:
        return [op]
    steps = integer_threshold(constant.data.astype(np.float64) / value.type.scale, op.function, side)
    threshold = replace(constant, type=INDEX, data=steps.astype(np.int32))
    return [replace(op, inputs=(value, threshold) if side else (threshold, value))]


@materialised.register
def _lookup(op: ops.Formula, m: Materialiser) -> list[ops.Op]:
    given, kind = op.inputs[0].type, op.output.type
    if given.dtype.is_float:
        return [op]
    spacing, bits = "even", scales.FINE_TABLE_BITS
    if given.dtype is DType.I32:
        spacing, bits = ("turn", _TURN_BITS) if op.output.name in m.typed.wrapping else ("log", _MANTISSA_BITS)
    real = evaluate(op.steps, (ops.table_points(given, spacing, bits) - given.zero_point) * np.max(given.scale))
    if 0 < len(defined := np.flatnonzero(~np.isnan(real))) < len(real):
        real = real[defined[np.abs(np.arange(len(real))[:, None] - defined).argmin(1)]]  # the nearest in its domain
    table = scales.stored(real + m.typed.nudges.get(op.output.name, 0.0) * np.asarray(kind.scale), kind)
    common = {"name": op.name, "source": op.source, "inputs": op.inputs, "outputs": op.outputs}
    return [ops.Lookup(table=table, spacing=spacing, mantissa_bits=bits * (spacing == "log"), **common)]  # type: ignore[arg-type]
