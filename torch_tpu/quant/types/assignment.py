"""Chooses the type in which each tensor is written, from what its readers need and what calibration saw."""

import enum
import warnings
from collections import defaultdict
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import Pin
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.tensors import F32, DType, Tensor, TensorType
from torch_tpu.quant.calibration.ranges import LEAST_SNR, LEAST_TABLE_SNR, signal_to_noise, table_signal_to_noise
from torch_tpu.quant.multipliers import shares_clamp
from torch_tpu.quant.policy import FLOATS
from torch_tpu.quant.scales import fine_type, narrow_type, wide_type
from torch_tpu.quant.types import equalise
from torch_tpu.quant.types.bounds import float_inputs, interval_of, passes_values, unclamped, unsaturated
from torch_tpu.quant.types.joins import Joins
from torch_tpu.quant.types.survey import Survey, keeps_channels, takes_channels

HEADROOM = 2.0  # 16 bits cover this many times what calibration saw
LEAST_GAIN = 1.5  # dB that per-channel scales must gain
LEAST_GAIN_WITH_OP = 6.0  # the same, where they cost an op of their own
SHARED_RATIO = 8  # parts of one tensor whose ranges differ more than this share 16 bits, not 8
JOIN_RATIO = 2.5  # how much coarser a tensor may get for its other readers, to join a concat with no copy
_COLLAPSE_RATIO = 4096


class Need(enum.Enum):
    """What a reader needs of a tensor."""

    MATRIX = enum.auto()  # 8 bits, unless those would ruin it
    SMALL = enum.auto()  # 8 or 16 bits
    INTEGER = enum.auto()  # any width
    FINE = enum.auto()  # 16 bits
    UNROUNDED = enum.auto()  # a trained quantiser will round it
    OUTPUT = enum.auto()
    F32 = DType.F32
    BF16 = DType.BF16
    F16 = DType.F16


_FLOAT_NEEDS = {Need.F32, Need.BF16, Need.F16}
NARROW_NEEDS = {Need.MATRIX, Need.SMALL, Need.INTEGER}
_EXACT_NEEDS = {Need.UNROUNDED, Need.OUTPUT, *_FLOAT_NEEDS}


class Assignment:
    def __init__(self, survey: Survey, integer_outputs: bool = False) -> None:
        self.survey, self.policy = survey, survey.policy
        self.dyadic = self.policy.scheme == "power_of_two"
        self.has_fine = "int16" in self.policy.target.precisions
        self.needs: dict[Tensor, set[Need]] = defaultdict(set)
        self.exported = set(survey.exported)  # scan bodies add their outputs
        self.forced: dict[Tensor, TensorType] = {}
        self._chosen: dict[Tensor, TensorType] = {}
        self._narrow: dict[Tensor, TensorType] = {}
        for x in self.exported:
            self.needs[x].add(Need.FINE if integer_outputs else Need.OUTPUT)
        for op in reversed(survey.ops):
            if isinstance(op, Scan):
                self._force_states(op)
            for x in float_inputs(op):
                self.needs[x] |= self._needs_of(op, x)
        self.joins = Joins(survey, lambda x: self.needs[x] <= NARROW_NEEDS)

    def is_float(self, op: ops.Op) -> bool:
        return self.survey.precision[op] in FLOATS

    def float_type(self, op: ops.Op) -> TensorType:
        return TensorType.plain(DType(self.survey.precision[op]))

    def holds_float(self, op: ops.Op) -> bool:
        """Whether an op that only passes values on must do so in float. Mere copies follow their neighbours."""
        if isinstance(op, ops.Movement):
            asked = self.policy.override(self.survey.layer(op.output)) in FLOATS
            return isinstance(op, ops.Concat) and (
                asked or (op.output in self.survey.notes.exact and self.is_float(op))
            )
        return self.is_float(op)

    def _needs_of(self, op: ops.Op, x: Tensor) -> set[Need]:
        later, precision = self.needs[op.output], self.survey.precision[op]
        if isinstance(op, Pin):
            return {Need.UNROUNDED}
        if passes_values(op) and not self.holds_float(op):
            if not isinstance(op, ops.Movement):  # a max or a choice is arithmetic, so it stays in integers
                later = {Need.FINE if need in _FLOAT_NEEDS or need is Need.OUTPUT else need for need in later}
                later |= {Need.FINE} if precision == "int16" else set()
            narrower = len(self.survey.users[x]) > 1 and self._ratio(x, op.output) > SHARED_RATIO
            return later | {Need.FINE} if narrower and later - _FLOAT_NEEDS else later
        if precision in FLOATS:
            return {Need(DType(precision))}
        if precision == "int16" or isinstance(op, ops.RowWise | ops.Div | ops.Pairwise | Scan):
            return {Need.FINE}
        if isinstance(op, ops.Reduce) and op.mode != "sum":
            return {Need.FINE}
        if isinstance(op, ops.Conv | ops.MatMul):
            return {Need.MATRIX}
        # A sum that feeds a norm is a residual stream, which keeps 16 bits from end to end.
        return {
            Need.FINE
            if Need.FINE in later and not isinstance(op, ops.Pool)
            else Need.SMALL
            if isinstance(op, ops.Mul | ops.Formula)
            else Need.INTEGER
        }

    def _ratio(self, whole: Tensor, part: Tensor) -> float:
        """How many times the range of `whole` is that of `part`, as far as calibration knows."""
        entries = self.survey.entries
        if whole not in entries or part not in entries or not entries[part].range.threshold:
            return 1.0
        return entries[whole].range.threshold / entries[part].range.threshold

    def _force_states(self, op: Scan) -> None:
        """A state has one type going in and coming out."""
        for index, port in enumerate(op.body.outputs):
            self.needs[port.tensor].add(Need(DType(self.survey.precision[op])) if self.is_float(op) else Need.FINE)
            self.exported.add(port.tensor)
            if index < op.carries:
                before = op.body.inputs[index].tensor
                kinds = [self.float_type(op)] if self.is_float(op) else [self.fine(before), self.fine(port.tensor)]
                self.forced[before] = self.forced[port.tensor] = max(kinds, key=lambda kind: kind.scale)

    def written(self, x: Tensor) -> TensorType:
        """The type that the tensor's readers would like best. Its producer may be unable to write it."""
        if x not in self._chosen:
            chain = [x]  # walked in a loop, since a run of copies can be as long as the graph
            while (heir := self._heir(chain[-1])) and not isinstance(heir, Pin) and heir.output not in self._chosen:
                chain.append(heir.output)
            for link in reversed(chain):
                self._chosen[link] = (
                    self.forced.get(link) or self.survey.pinned.get(link) or self._inherited(link) or self._own(link)
                )
        return self._chosen[x]

    def _heir(self, x: Tensor) -> ops.Op | None:
        """The tensor's one reader, if that only passes it on or rounds it."""
        users = self.survey.users[x]
        if len(users) != 1 or x in self.exported or x in self.survey.pinned or x in self.forced:
            return None
        passes = passes_values(users[0]) and users[0] not in self.joins.zero_points
        return users[0] if isinstance(users[0], Pin) or passes else None

    def _inherited(self, x: Tensor) -> TensorType | None:
        heir = self._heir(x)
        if heir is None or isinstance(heir, Pin):
            return heir.type if heir else None
        return self.part_type(heir, x, self.passed(heir))

    def passed(self, op: ops.Op) -> TensorType:
        """The type in which an op that passes values on should do so."""
        if self.holds_float(op):
            return self.float_type(op)
        kind = self._chosen.get(op.output) or self.written(op.output)
        return self.fine(op.output) if kind.dtype.is_float and not isinstance(op, ops.Movement) else kind

    def part_type(self, op: ops.Op, x: Tensor, kind: TensorType) -> TensorType | None:
        """The type that input `x` must have for the output to have `kind`, if there is one."""
        if not isinstance(kind.scale, tuple) or keeps_channels(op):
            return kind
        if not isinstance(op, ops.Concat) or op.axis != len(x.shape) - 1 or op.inputs.count(x) > 1:
            return None
        start = op.offsets[op.inputs.index(x)]
        return replace(kind, scale=kind.scale[start : start + x.shape[-1]])

    def _own(self, x: Tensor) -> TensorType:
        survey, needs, producer = self.survey, self.needs[x], self.survey.producer.get(x)
        floats = {need.value for need in needs & _FLOAT_NEEDS}
        if needs <= _FLOAT_NEEDS | {Need.OUTPUT} or (producer is None and needs & _EXACT_NEEDS):
            return TensorType.plain(floats.pop()) if len(floats) == len(needs) == 1 else F32
        if x in survey.carried or survey.derived(x):
            if needs <= _EXACT_NEEDS | {Need.INTEGER}:
                return wide_type(survey.magnitude(x))
            if survey.carried.get(x) or x not in survey.entries:
                return self.fine(x)
        if x not in survey.entries and self._made_in_float(x):
            return F32
        wider = producer is not None and survey.precision[producer] == "int16" and needs != {Need.MATRIX}
        if wider or not needs <= NARROW_NEEDS:
            return self._fine_for_weights(x, shared=True)
        own = self.narrow(x, shared=True)
        if own.dtype is DType.U8 and (concat := self.joins.widest.get(x)):
            part = self.joins.part_type(concat, x, own)
            return part if len(survey.users[x]) == 1 or np.max(part.scale) <= JOIN_RATIO * np.max(own.scale) else own
        return own

    def _made_in_float(self, x: Tensor) -> bool:
        producer = self.survey.producer.get(x)
        return producer is not None and self.is_float(producer) and self.policy.calibration is None

    def fine(self, x: Tensor) -> TensorType:
        survey = self.survey
        if x.data is not None:
            return fine_type(survey.magnitude(x), self.dyadic or survey.trained)
        exact = survey.carried.get(x) or (x in survey.carried and x not in survey.entries)
        if exact or survey.derived(x):
            interval, headroom = interval_of(x, survey.intervals), 1.0 if exact else HEADROOM
        else:
            seen = survey.entry(x).seen
            interval, headroom = (min(seen.minimum, 0), max(seen.maximum, 0)), HEADROOM
        self._check_parts(x)
        low, high = self._trimmed(x, (interval[0] * headroom, interval[1] * headroom), 65536)
        return fine_type(max(-low, high), self.dyadic or bool(exact))

    def _trimmed(self, x: Tensor, interval: tuple[float, float], levels: int) -> tuple[float, float]:
        """Without the tails where all of the tensor's readers saturate."""
        users = self.survey.users[x]
        if not users or x in self.exported:
            return interval
        if len(users) == 1 and isinstance(users[0], ops.WeightedSum):
            return unclamped(users[0], x, interval, self.survey.intervals)
        return unsaturated(users, interval, levels) if all(isinstance(op, ops.Formula) for op in users) else interval

    def narrow(self, x: Tensor, shared: bool = False) -> TensorType:
        """Eight bits if they can hold the tensor. If `shared`, all of its readers will take this type as it is."""
        if x not in self._narrow:
            self._narrow[x] = self._narrowest(x, shared)
        return self._narrow[x]

    def _narrowest(self, x: Tensor, shared: bool) -> TensorType:
        survey, scheme = self.survey, self.policy.scheme
        if x.data is not None:
            low, high = interval_of(x, {})
            return narrow_type(min(low, 0), max(high, 0), scheme)
        if survey.carried.get(x) or survey.derived(x) or self._is_probability(x):
            return self.fine(x)
        seen, (low, high) = survey.entry(x).seen, self._trimmed(x, survey.narrow_range(x), 1024)
        kind, spare = narrow_type(low, high, scheme), np.inf
        tables = [op.steps for op in survey.users[x] if isinstance(op, ops.Formula)]
        if estimate := self._equalised(x, kind, shared):
            kind, spare = estimate.type, estimate.activations - LEAST_SNR
        elif seen.histogram and tables:
            spare = min(table_signal_to_noise(seen.histogram, steps, kind) for steps in tables) - LEAST_TABLE_SNR
        elif seen.histogram:
            spare = signal_to_noise(seen.histogram, low, high) - LEAST_SNR
        auto = self.policy.precision == "auto" and self.policy.override(survey.layer(x)) is None
        collapses = self._check_parts(x) > SHARED_RATIO * (1 if auto else 2)
        return self._fine_for_weights(x, shared) if self.has_fine and (collapses or (auto and spare < 0)) else kind

    def _fine_for_weights(self, x: Tensor, shared: bool) -> TensorType:
        """Sixteen bits. Weights still have 8, so a loud channel's small ones need its own scale as much as ever."""
        kind, survey = self.fine(x), self.survey
        reads_fine = all(survey.precision[op] == "int16" for op in survey.users[x] if isinstance(op, ops.Conv))
        free = (reads_fine or self.needs[x] <= NARROW_NEEDS) and x not in self.exported and not survey.trained
        estimate = self._equalised(x, kind, shared) if free and x in survey.entries else None
        return estimate.type if estimate else kind

    def _equalised(self, x: Tensor, kind: TensorType, shared: bool) -> equalise.Estimate | None:
        """For a tensor that weights multiply: `kind`, or a scale for each channel if that is worth it."""
        survey = self.survey
        convs = [op for op in survey.users[x] if isinstance(op, ops.Conv) and not self.is_float(op)]
        if not convs or not (channels := survey.channels(x)):
            return None
        bits = 4 if any(survey.precision[op] == "w4a8" for op in convs) else 8
        plain, *others = equalise.estimates(kind, channels, convs, self.policy.scheme, bits)
        best = max(others, key=lambda estimate: estimate.total, default=plain)
        least = self._least_gain(x, best.type, shared, plain.total)
        return best if best.total - plain.total > max(least, LEAST_GAIN_WITH_OP * (kind.dtype is DType.I16)) else plain

    def _is_probability(self, x: Tensor) -> bool:
        """Attention weights average one over the row's length, which is a step or two of 8 bits."""
        producer = self.survey.producer.get(x)
        while isinstance(producer, ops.Reshape | ops.Strided):
            producer = self.survey.producer.get(producer.inputs[0])
        return isinstance(producer, ops.Softmax) and self.has_fine

    def _least_gain(self, x: Tensor, kind: TensorType, shared: bool, plain_snr: float) -> float:
        survey, users = self.survey, self.survey.users[x]
        trained = any(isinstance(op, ops.Conv) and op.weight in survey.notes.weight_steps for op in users)
        if not self.policy.equalise or trained or (shared and not all(self._keeps_scales(op, x) for op in users)):
            return np.inf
        if not shared or can_write(survey.producer.get(x), kind):
            return LEAST_GAIN
        return LEAST_GAIN_WITH_OP if plain_snr < LEAST_SNR + 2 * LEAST_GAIN_WITH_OP else np.inf

    def _keeps_scales(self, op: ops.Op, x: Tensor) -> bool:
        return takes_channels(op, x) or op in self.joins.zero_points

    def _check_parts(self, x: Tensor) -> float:
        """How many times a joined tensor's range is that of its smallest part. Refuses one that 16 bits would lose."""
        op = self.survey.producer.get(x)
        if not isinstance(op, ops.Concat | ops.Select):
            return 1.0
        ratio = max((self._ratio(x, part) for part in float_inputs(op)), default=1.0)
        if ratio > _COLLAPSE_RATIO and self.needs[x] - _EXACT_NEEDS:
            layer = self.survey.layer(x)
            message = (
                f"{layer} joins values {ratio:.0e} times larger than the rest, which one integer scale would round to "
                f"zero. Use smaller values, or keep it and its readers in float, "
                f"as with overrides={{{layer.name!r}: 'f32'}}."
            )
            if any(part.data is not None for part in float_inputs(op)):
                raise TpuError(message)
            warnings.warn(message, stacklevel=2)
        return ratio


def can_write(op: ops.Op | None, kind: TensorType) -> bool:
    """Whether an integer op can write this type itself."""
    if isinstance(op, ops.Formula):
        return kind.dtype in (DType.U8, DType.I16) and not kind.per_channel
    if op is None or not kind.per_channel or not isinstance(op.epilogue, Affine):
        return True
    return not isinstance(op, ops.Resample) and shares_clamp(op.epilogue.clamp, kind)
