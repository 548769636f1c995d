"""Rewrites the float op graph in its final precisions: types, integer weights, multipliers and tables."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine, affine
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph, Pin
from torch_tpu.ir.formula import evaluate, integer_threshold
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import F32, INDEX, DType, Tensor, TensorType
from torch_tpu.quant import scales
from torch_tpu.quant.multipliers import RatioError, exponent_constants, requant
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.types.assignment import NARROW_NEEDS, Assignment, Need, can_write
from torch_tpu.quant.types.bounds import float_inputs, passes_values
from torch_tpu.quant.types.joins import joined_type
from torch_tpu.quant.types.refusals import refuse_hopeless_layers
from torch_tpu.quant.types.survey import Survey, keeps_channels, takes_channels
from torch_tpu.quant.weights.integers import IntegerWeight, WeightCache, quantise_weight, trained_weight

_TABLE_ENTRIES = 2**11 + 1  # for a 16-bit input
_DIVISION_BITS = 24
_TAP_BITS = 15


class Quantised(NamedTuple):
    """The tensors of `graph` keep the float graph's names. `gaps` are the ops that need calibration."""

    graph: Graph
    gaps: tuple[ops.Op, ...]
    trained: bool


def quantise(
    source: FloatGraph, policy: Policy, cache: WeightCache | None = None, integer_outputs: bool = False
) -> Quantised:
    survey = Survey(source, policy)
    refuse_hopeless_layers(survey)
    rewriter = _Rewriter(survey, Assignment(survey, integer_outputs), cache or WeightCache())
    inputs = [rewriter.port_type(port.tensor) for port in source.graph.inputs]
    graph = rewriter.graph(source.graph, inputs, lambda _, y: rewriter.exported(y))
    if integer_outputs:
        graph = replace(graph, outputs=tuple(map(_integer_port, graph.outputs)))
    gaps = (op for op in survey.ops if (op.epilogue or isinstance(op, ops.Formula)) and op.output.dtype.is_float)
    return Quantised(
        graph, tuple(op for op in gaps if op.output not in survey.carried) if survey.trained else (), survey.trained
    )


def _integer_port(port: Port) -> Port:
    if port.tensor.dtype.is_float:
        raise TpuError(
            f"Output {port.name} is computed in float, so it has no integers. "
            "Calibrate the model, and use an integer precision."
        )
    return replace(port, dtype=port.tensor.dtype.numpy.name) if port.is_float else port


def _reads_input(op: ops.Conv) -> bool:
    """Whether any tap lands on the input. If all land on padding, rounding the weights shifts no mean."""
    spatial = slice(-1 - len(op.kernel), -1)
    sizes = op.inputs[0].shape[spatial], op.output.shape[spatial]
    for size, outputs, taps, stride, gap, pad in zip(
        *sizes, op.kernel, op.stride, op.dilation, op.padding, strict=True
    ):
        starts = (tap * gap - pad for tap in range(taps))
        if not any(start < size and start + (outputs - 1) * stride >= 0 for start in starts):
            return False
    return True


class _Rewriter:
    def __init__(self, survey: Survey, assignment: Assignment, cache: WeightCache) -> None:
        self.survey, self.types, self.cache = survey, assignment, cache
        self.ops: list[ops.Op] = []
        self.current: dict[Tensor, Tensor] = {}
        self.copies: dict[tuple[Tensor, TensorType], Tensor] = {}
        self.names = {x.name for x in survey.notes.layers}
        self.nudges = {id(op.type): op.nudge for op in survey.ops if isinstance(op, Pin)}

    def graph(self, source: Graph, inputs: list[TensorType], output: Callable[[int, Tensor], Tensor]) -> Graph:
        outer, self.ops = self.ops, []
        for port, kind in zip(source.inputs, inputs, strict=True):
            self.current[port.tensor] = replace(port.tensor, type=kind)
        for op in source.ops:
            try:
                self.rewrite(op)
            except RatioError:
                raise TpuError(
                    f"{self.survey.layer(op.output)}: its inputs, weights and output differ too much in size for an "
                    f"integer multiplier, or are not finite. Keep it in float, with overrides={{{op.name!r}: 'f32'}}."
                ) from None
        outputs = tuple(replace(port, tensor=output(index, port.tensor)) for index, port in enumerate(source.outputs))
        done, self.ops = self.ops, outer
        return Graph(
            tuple(replace(port, tensor=self.current[port.tensor]) for port in source.inputs), tuple(done), outputs
        )

    def port_type(self, x: Tensor) -> TensorType:
        if not x.dtype.is_float or not self.types.needs[x]:
            return x.type
        kind = self.types.written(x)
        return F32 if self.nudges.get(id(kind)) else kind

    def exported(self, y: Tensor) -> Tensor:
        return self.current.get(y, y)

    def emit(self, op: ops.Op, inputs: list[Tensor], kind: TensorType) -> None:
        self.current[op.output] = replace(op.output, type=kind)
        self.ops.append(replace(op, inputs=tuple(inputs), outputs=(self.current[op.output],)))

    # Conversions

    def fetch(self, x: Tensor, kind: TensorType) -> Tensor:
        """The tensor in exactly this type."""
        if x in self.current and self.current[x].type == kind:
            return self.current[x]
        if (x, kind) not in self.copies:
            name = self._fresh(f"{x.name}.{kind.dtype.value}")
            if x.data is not None:
                real = lambda constant: Tensor(name, x.shape, kind, scales.stored(constant.data, kind))  # noqa: E731
                self.copies[x, kind] = replace(self.cache.get(x, kind, real), name=name)
            else:
                self.copies[x, kind] = Tensor(name, x.shape, kind)
                self._convert(self.current[x], self.copies[x, kind], self.survey.layer(x).source)
        return self.copies[x, kind]

    def _fresh(self, name: str) -> str:
        while name in self.names:
            name += "'"
        self.names.add(name)
        return name

    def _convert(self, x: Tensor, y: Tensor, source: str) -> None:
        op: ops.Op = ops.Convert()
        if x.dtype.is_float and (nudge := self.nudges.get(id(y.type))):
            nudged = Tensor(self._fresh(f"{x.name}.nudged"), x.shape, F32)
            shifting = ops.WeightedSum(epilogue=affine(1.0, shift=nudge * np.array(y.type.scale)))
            self.ops.append(replace(shifting, name=nudged.name, source=source, inputs=(x,), outputs=(nudged,)))
            x = nudged
        op = replace(op, name=y.name, source=source, inputs=(x,), outputs=(y,))
        if not x.dtype.is_float and not y.dtype.is_float:
            op = ops.WeightedSum(name=y.name, source=source, inputs=(x,), outputs=(y,), epilogue=affine(1.0))
            op = self._requantised(op, [x.type.scale])
        self.ops.append(op)

    def _requantised(self, op: ops.Op, units: list, correction: np.ndarray | float = 0.0) -> ops.Op:
        """The op with its real epilogue in integers. `units` are the real values of one step of each term."""
        end, kind = op.epilogue, op.output.type
        assert isinstance(end, Affine)
        rows = (np.asarray(unit) * scale.astype(np.float64) for unit, scale in zip(units, end.scale, strict=True))
        nudge = self.nudges.get(id(kind))
        rounding = self.survey.policy.target.rounding if nudge is None else "half_even"
        shift_only = self.types.dyadic and isinstance(op, ops.Conv) and nudge is None and not kind.dtype.is_float
        factors, shift = np.stack(np.broadcast_arrays(*rows)), end.shift + correction * end.scale[0].astype(np.float64)
        integer = requant(
            factors, shift, end.clamp, op.term_bounds(), kind, rounding, nudge=nudge, shift_only=shift_only
        )
        return replace(op, epilogue=integer)

    def floating(self, x: Tensor, op: ops.Op) -> Tensor:
        now = self.current.get(x, x)
        return (
            now
            if now.dtype.is_float and x.data is None
            else self.fetch(x, self.types.float_type(op) if x.data is None or isinstance(op, ops.MatMul) else F32)
        )

    def integer(self, x: Tensor, op: ops.Op) -> Tensor:
        """An input of an integer op, converted only if the op cannot take it as it is."""
        if not x.dtype.is_float:
            return self.current.get(x, x)
        survey, types = self.survey, self.types
        fine = survey.precision[op] == "int16"
        if x.data is not None:
            if not np.isfinite(x.data).all():
                raise RatioError
            wide = isinstance(op, ops.WeightedSum) and op.output in survey.carried
            narrow = isinstance(op, ops.MatMul) and not fine
            return self.fetch(
                x, scales.wide_type(survey.magnitude(x)) if wide else types.narrow(x) if narrow else types.fine(x)
            )
        now, matrix = self.current[x], isinstance(op, ops.Conv | ops.MatMul)
        trained = isinstance(op, ops.Conv) and op.weight in survey.notes.weight_steps and not op.depthwise
        fits = not now.type.per_channel or (takes_channels(op, x) and not trained)
        if (
            now.dtype in (DType.U8, DType.I16)
            and fits
            and (not matrix or fine or now.dtype is DType.U8 or x in survey.pinned)
        ):
            return now
        if now.dtype is DType.I32 and fits and isinstance(op, ops.WeightedSum | ops.Pool | ops.Reduce | ops.Resample):
            return now
        kind = (
            types.narrow(x)
            if not fine and (matrix or (now.dtype.is_float and Need.FINE not in types.needs[x]))
            else types.fine(x)
        )
        kind = types.fine(x) if kind.per_channel and (trained or not takes_channels(op, x)) else kind
        return now if kind.dtype is now.dtype and fits else self.fetch(x, kind)

    # Ops

    def rewrite(self, op: ops.Op) -> None:
        if isinstance(op, Scan):
            self._scan(op)
        elif isinstance(op, Pin):
            self.current[op.output] = self.fetch(op.inputs[0], op.type)
        elif not float_inputs(op) and not op.output.dtype.is_float:
            self.emit(op, [self.current.get(x, x) for x in op.inputs], op.output.type)
        elif op in self.types.joins.zero_points:
            parts = [self.fetch(x, self.types.joins.part_type(op, x, self.current[x].type)) for x in op.inputs]
            self.emit(op, parts, joined_type(parts))
        elif passes_values(op):
            self._pass_on(op)
        elif self.types.is_float(op):
            self._in_float(op)
        elif isinstance(op, ops.Pairwise):
            self._compare(op)
        elif isinstance(op, ops.Formula):
            self._table(op)
        elif isinstance(op, ops.Convert):  # integers become a tensor with a scale
            self._arithmetic(
                ops.WeightedSum(
                    name=op.name, source=op.source, inputs=op.inputs, outputs=op.outputs, epilogue=affine(1.0)
                ),
                op,
            )
        elif op.epilogue is None:
            self.emit(op, [self.integer(x, op) for x in op.inputs], op.output.type)
        else:
            self._arithmetic(op, op)

    def _in_float(self, op: ops.Op) -> None:
        own = self.types.float_type(op)
        needs = self.types.needs[op.output]
        kind = own if not op.output.dtype.is_float or not needs & {Need.OUTPUT, Need.F32, Need.UNROUNDED} else F32
        inputs = [self.floating(x, op) if x.dtype.is_float else self.current.get(x, x) for x in op.inputs]
        if isinstance(op, ops.Conv):
            cast = self.cache.get(op.weight, own, lambda w: replace(w, type=own, data=scales.stored(w.data, own)))  # type: ignore[arg-type]
            op = replace(op, weight=cast)
        self.emit(op, inputs, kind if op.output.dtype.is_float else op.output.type)

    def _pass_on(self, op: ops.Op) -> None:
        values = float_inputs(op)
        kind = self._passed_type(op, values)
        parts = {x: self.types.part_type(op, x, kind) for x in values}
        if None in parts.values():
            kind = self.types.fine(op.output)
            parts = dict.fromkeys(values, kind)
        self.emit(
            op, [self.fetch(x, part) if (part := parts.get(x)) else self.current.get(x, x) for x in op.inputs], kind
        )

    def _passed_type(self, op: ops.Op, values: list[Tensor]) -> TensorType:
        survey, types, first = self.survey, self.types, values[0]
        if isinstance(op, ops.Gather) and first.data is not None:
            return self._table_type(op, first)
        arrived = [self.current[x].type for x in values if x.data is None]
        if types.holds_float(op):
            return (
                arrived[0]
                if arrived and arrived[0].dtype.is_float and len(values) == 1
                else types.float_type(op)
                if Need.OUTPUT not in types.needs[op.output]
                else F32
            )
        # With one input, or one beside zeros in a rule's own step, the op keeps what arrives.
        zeros = op.output not in survey.notes.origins and all(x.data is None or not x.data.any() for x in values)
        if (
            len(arrived) == 1
            and (len(values) == 1 or zeros)
            and (isinstance(op, ops.Movement) or not arrived[0].dtype.is_float)
        ):
            if not arrived[0].per_channel or (keeps_channels(op) and len(values) == 1):
                return arrived[0]
            return types.fine(first if first.data is None else op.output)
        if (
            isinstance(op, ops.Concat)
            and all(kind.dtype.is_float for kind in arrived)
            and types.written(op.output).dtype.is_float
        ):
            return types.written(op.output)
        return types.passed(op)

    def _table_type(self, op: ops.Gather, table: Tensor) -> TensorType:
        """An embedding covers all of its rows, not only those that calibration happened to read."""
        if self.types.is_float(op):
            return self.types.float_type(op)
        steps = self.survey.notes.weight_steps.get(table)
        if steps is not None and len(steps) == 1 and self.survey.magnitude(table) < 32767.5 * steps[0]:
            return TensorType(DType.I16, float(steps[0]), 0, -32767, 32767)
        narrow = self.types.needs[op.output] <= NARROW_NEEDS
        return self.types.narrow(table) if narrow and self.survey.precision[op] != "int16" else self.types.fine(table)

    def _compare(self, op: ops.Pairwise) -> None:
        computed = [x for x in op.inputs if x.data is None]
        if len(computed) == 2:
            kind = max(map(self.types.fine, computed), key=lambda kind: kind.scale)
            self.emit(op, [self.fetch(x, kind) for x in op.inputs], op.output.type)
            return
        side = int(op.inputs[1].data is not None)
        value, constant = self.current[computed[0]], op.inputs[side]
        if value.dtype.is_float or value.type.per_channel:
            value = self.fetch(computed[0], self.types.fine(computed[0]))
        assert constant.data is not None
        steps = constant.data.astype(np.float64) / value.type.scale
        threshold = replace(constant, type=INDEX, data=integer_threshold(steps, op.function, side).astype(np.int32))
        self.emit(op, [value, threshold][:: 1 if side else -1], op.output.type)

    def _output_type(self, op: ops.Op) -> TensorType:
        kind = self.types.written(op.output)
        return kind if can_write(op, kind) else self.types.fine(op.output)

    def _table(self, op: ops.Formula) -> None:
        x, kind = self.integer(op.inputs[0], op), self._output_type(op)
        if x.dtype is DType.I16 and kind.dtype is DType.U8 and id(kind) in self.nudges:
            kind = self.types.fine(op.output)  # interpolating between a trained quantiser's steps would round twice
        grid = np.arange(256.0) if x.dtype is DType.U8 else np.linspace(-32768, 32768, _TABLE_ENTRIES)
        real = evaluate(op.steps, (grid - x.type.zero_point) * x.type.scale)
        if (
            np.isnan(real).any() and not np.isnan(real).all()
        ):  # outside its domain, the function holds its nearest value
            defined = np.flatnonzero(~np.isnan(real))
            real = real[defined[np.abs(np.arange(len(real))[:, None] - defined).argmin(1)]]
        table = scales.stored(real + self.nudges.get(id(kind), 0.0) * np.asarray(kind.scale), kind)
        self.emit(ops.Lookup(name=op.name, source=op.source, outputs=op.outputs, table=table), [x], kind)

    def _arithmetic(self, op: ops.Op, original: ops.Op) -> None:
        inputs = [self.integer(x, original) for x in op.inputs]
        steps = [np.asarray(x.type.scale, np.float64) for x in inputs]
        units: list = steps
        correction: np.ndarray | float = 0.0
        if isinstance(op, ops.Conv):
            weight, correction = self._weight(op, inputs[0].type)
            op, units = replace(op, weight=weight), [np.array(weight.type.scale) * (1.0 if steps[0].ndim else steps[0])]
        elif isinstance(op, ops.Mul | ops.MatMul):
            units = [steps[0] * steps[1]]
        elif isinstance(op, ops.Div):
            op, units = replace(op, lshift=_DIVISION_BITS), [steps[0] / steps[1] / 2**_DIVISION_BITS]
        elif isinstance(op, ops.Resample):
            assert op.weights is not None
            tap = float(scales.power_of_two(np.abs(op.weights).max())) / 2**_TAP_BITS
            op, units = replace(op, weights=np.rint(op.weights / tap).astype(np.int32)), [steps[0] * tap]
        elif isinstance(op, ops.Softmax):
            multiplier, rshift, limit = exponent_constants(float(steps[0]), ops.EXP2_BITS)
            op, units = (
                replace(op, exp_multiplier=multiplier, exp_rshift=rshift, exp_limit=limit),
                [0.5**ops.SOFTMAX_BITS],
            )
        elif isinstance(op, ops.Norm):
            length, kind = op.output.shape[-1], inputs[0].type
            if length * kind.magnitude > 2**30:
                inputs = [
                    self.fetch(op.inputs[0], scales.fine_type(kind.magnitude * float(steps[0]), False, 2**30 // length))
                ]
            int_eps = op.eps * (length / np.max(inputs[0].type.scale)) ** 2
            if int_eps > 2**60:
                raise RatioError
            op, units = replace(op, int_eps=max(round(int_eps), 1)), [0.5**ops.NORM_BITS]
        self.emit(op, inputs, self._output_type(op))
        self.ops[-1] = self._requantised(self.ops[-1], units, correction)

    def _weight(self, op: ops.Conv, x: TensorType) -> IntegerWeight:
        survey = self.survey
        input_scales = np.array(x.scale) if x.per_channel else None
        assert op.weight.data is not None
        if (steps := survey.notes.weight_steps.get(op.weight)) is not None:
            packs = "w4a8" in survey.policy.target.precisions
            return self.cache.get(
                op.weight, ("trained", x.scale), lambda w: trained_weight(w, steps, packs, input_scales)
            )
        channels = survey.channels(op.inputs[0])
        bits = 4 if survey.precision[op] == "w4a8" else 8
        means = channels.mean if channels and _reads_input(op) else None
        table = survey.policy.calibration
        refined = table.refinements.get(survey.layer(op.output).key) if table else None

        def make(weight: Tensor) -> IntegerWeight:
            return quantise_weight(weight, op.groups, bits, self.types.dyadic, input_scales, means, refined)

        recipe = bits, x.scale if x.per_channel else None, None if means is None else means.tobytes(), refined
        return self.cache.get(op.weight, recipe, make)

    def _scan(self, op: Scan) -> None:
        types, count = self.types, op.carries
        kinds = [types.forced[port.tensor] for port in op.body.inputs[:count]]
        for x in op.inputs[count:]:
            now = self.current.get(x, x).type
            kinds.append(
                types.float_type(op)
                if types.is_float(op)
                else now
                if now.dtype is DType.I16 and not now.per_channel
                else types.fine(x)
            )
        inputs = [self.fetch(x, kind) for x, kind in zip(op.inputs, kinds, strict=True)]
        body = self.graph(
            op.body, kinds, lambda index, y: self.fetch(y, kinds[index]) if index < count else self.exported(y)
        )
        for y, port in zip(op.outputs, body.outputs, strict=True):
            self.current[y] = replace(y, type=port.tensor.type)
        self.ops.append(
            replace(op, body=body, inputs=tuple(inputs), outputs=tuple(self.current[y] for y in op.outputs))
        )
