"""For one tensor, the best type of each width, and the narrowest that its values allow."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.float_graph import reals
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.calibration.histogram import Histogram
from torch_tpu.quant.calibration.noise import LEAST_SNR, LEAST_TABLE_SNR, signal_to_noise, table_signal_to_noise
from torch_tpu.quant.multipliers import shares_clamp
from torch_tpu.quant.scales import HEADROOM, WIDE_STEPS, fine_type, magnitude_of, narrow_type, wide_type
from torch_tpu.quant.types import equalise, refusals
from torch_tpu.quant.types.bounds import Interval, hull, interval_of
from torch_tpu.quant.types.constraints import NARROW, SHARED_RATIO, Constraints, Need
from torch_tpu.quant.types.joins import Joins
from torch_tpu.quant.weights.cache import WeightCache, digest_of

_LEAST_GAIN = 1.5  # dB that per-channel scales must gain
_LEAST_GAIN_WITH_OP = 6.0  # the same, where they cost an op of their own
_WIDE_HEADROOM = 8.0  # 32 bits have more to spare
_GROWING_STEPS = 2**16  # that an accumulator's calibrated range takes, out of 2^30
_BLURRED = 64  # a histogram says nothing of a range that covers fewer of its bins than this


class Grids:
    """A type is `shared` if all of the tensor's readers will take it as it is. Otherwise it is one reader's copy."""

    def __init__(self, constraints: Constraints, cache: WeightCache) -> None:
        self.constraints, self.ranges, self.source = constraints, constraints.ranges, constraints.source
        self.limits, self.policy, self.needs = constraints.limits, constraints.policy, constraints.needs
        self.dyadic = self.policy.scheme == "power_of_two"
        self.joins, self._cache = Joins(constraints), cache
        self._ports = {x for pair in constraints.kept for x in pair} | constraints.integer_ports
        self._narrow: dict[Tensor, TensorType] = {}

    def plain(self, x: Tensor) -> TensorType:
        """One scale, and as many bits as cost little."""
        producer = self.source.producer.get(x)
        asked = Need.FINE in self.needs[x] or self.ranges.bits.get(x) or (producer and self.is_fine(producer))
        return self.fine(x) if self.limits.generous or asked else self.eight_bits(x)

    def widest(self, x: Tensor) -> TensorType:
        return self.wide(x) if x in self.constraints.wide else self.plain(x)

    def wide(self, x: Tensor) -> TensorType:
        if x in self.constraints.feedback.growing:
            kind = wide_type(magnitude_of(*self.covered(x, 1.0)), _GROWING_STEPS)
            return replace(kind, qmin=-2 * WIDE_STEPS, qmax=2 * WIDE_STEPS)
        if x in self.source.notes.from_ids and math.isfinite(size := self.ranges.magnitude(x)):
            return wide_type(size, math.ceil(size) if x in self.ranges.whole else WIDE_STEPS)
        low, high = self.covered(x, _WIDE_HEADROOM)
        finest = max((op.finest_step for op in self.source.readers[x]), default=0.0)
        kind = wide_type(max(-low, high, finest * WIDE_STEPS))
        return replace(kind, qmin=0) if low >= 0 and self.constraints.is_looked_up(x) else kind

    def fine(self, x: Tensor) -> TensorType:
        if DType.I16 not in self.limits.storages:
            return self.eight_bits(x)
        ranges = self.ranges
        exact = self.source.trained if x.data is not None else self._is_proven(x) or x in ranges.whole
        return fine_type(magnitude_of(*self.covered(x, HEADROOM)), self.dyadic or exact)

    def narrow(self, x: Tensor, shared: bool = False) -> TensorType:
        """Eight bits if they can hold the tensor."""
        if x not in self._narrow:
            self._narrow[x] = self._narrowest(x, shared)
        return self._narrow[x]

    def fine_for_weights(self, x: Tensor, shared: bool) -> TensorType:
        """Sixteen bits. Weights still have 8, so a loud channel's small ones need its own scale as much as ever."""
        kind, source = self.fine(x), self.source
        reads_fine = all(self.is_fine(op) for op in source.readers[x] if op.matrix)
        free = (reads_fine or self.needs[x] <= NARROW) and x not in source.exported and not source.trained
        estimate = self._equalised(x, kind, shared) if free and x in self.ranges.entries else None
        return estimate.type if estimate else kind

    def can_write(self, op: ops.Op | None, kind: TensorType) -> bool:
        """Whether an integer op can write this type itself. What only passes values on leaves that to its inputs."""
        if op is None or op.passes_values:
            return True
        if kind.dtype.is_float or kind.per_channel:
            if not isinstance(op.epilogue, Affine):
                return False
            return kind.dtype.is_float or (op.writes_channels and shares_clamp(op.epilogue.clamp, kind))
        return True

    def is_fine(self, op: ops.Op) -> bool:
        return self.constraints.of[op].precision.activations is DType.I16

    def _is_proven(self, x: Tensor) -> bool:
        return self.ranges.carried.get(x) or (x in self.ranges.carried and x not in self.ranges.entries)

    def covered(self, x: Tensor, headroom: float) -> Interval:
        """The values that a type must hold, with room for those that calibration did not see."""
        ranges = self.ranges
        if x.data is not None:
            low, high = self._cache.about([x], "interval", None, lambda: interval_of(x, {}))
            least, most = ranges.trimmed(x, (low, high), 2**16)  # by other tensors' ranges, which need their room
            return refusals.finite(ranges, x, (max(low, least * HEADROOM), min(high, most * HEADROOM)))
        if self._is_proven(x):
            interval, headroom = interval_of(x, ranges.intervals), 1.0
        else:
            interval = interval_of(x, ranges.intervals) if ranges.derived(x) else ranges.seen(x)
        self._check_parts(x)
        return refusals.finite(ranges, x, ranges.trimmed(x, (interval[0] * headroom, interval[1] * headroom), 2**16))

    def _chosen(self, x: Tensor) -> Interval:
        """What 8 bits should cover. No output is clipped."""
        ranges = self.ranges
        if x.data is not None or ranges.derived(x) or (ranges.carried.get(x) and x not in ranges.entries):
            return hull([self.covered(x, 1.0), (0.0, 0.0)])
        interval = ranges.seen(x) if x in self.source.exported else ranges.chosen(x)
        return refusals.finite(ranges, x, ranges.trimmed(x, interval, 1024))

    def eight_bits(self, x: Tensor) -> TensorType:
        return narrow_type(*self._chosen(x), self.policy.scheme)

    def _narrowest(self, x: Tensor, shared: bool) -> TensorType:
        ranges, generous = self.ranges, self.limits.generous
        if x.data is not None or x in self.constraints.narrow_ports:
            return self.eight_bits(x)
        if ranges.carried.get(x) or ranges.derived(x) or (generous and self._is_probability(x)):
            return self.plain(x)
        if ranges.bits[x]:
            return self.fine_for_weights(x, shared)
        kind, spare = self._measured(x, shared)
        free = self.policy.is_free(self.source.layer(x))
        collapses = self._check_parts(x) > SHARED_RATIO * (1 if free else 2)
        return self.fine_for_weights(x, shared) if generous and (collapses or (free and spare < 0)) else kind

    def _measured(self, x: Tensor, shared: bool) -> tuple[TensorType, float]:
        """The best 8-bit type, and the dB by which it is good enough."""
        kind, (chosen, seen) = self.eight_bits(x), self.ranges.entry(x)
        (low, high), histogram = self._chosen(x), seen.histogram
        tables = [steps for op in self.source.readers[x] if (steps := self.constraints.of[op].steps)]
        if estimate := self._equalised(x, kind, shared):
            return estimate.type, estimate.activations - LEAST_SNR
        if histogram is None or low == high:
            return kind, math.inf
        if high - low < _BLURRED * histogram.width < chosen.high - chosen.low:
            return kind, -math.inf
        if tables:
            ratios = (self._of_histogram(x, table_signal_to_noise, histogram, steps, kind) for steps in tables)
            return kind, min(ratios) - LEAST_TABLE_SNR
        covered = (low, high) if seen.infinite else self.ranges.chosen(x)
        return kind, self._of_histogram(x, signal_to_noise, histogram, *covered) - LEAST_SNR

    def _of_histogram(self, x: Tensor, ratio: Callable[..., float], histogram: Histogram, *given: Hashable) -> float:
        recipe = digest_of(histogram.counts), histogram.width, histogram.zeros, given
        return self._cache.about([], f"noise of {x.name}", recipe, lambda: ratio(histogram, *given))

    def _equalised(self, x: Tensor, kind: TensorType, shared: bool) -> equalise.Estimate | None:
        """For a tensor that weights multiply: `kind`, or a scale for each channel if that is worth it."""
        readers = [op for op in self.source.readers[x] if op.matrix and not self.constraints.of[op].precision.is_float]
        if not readers or not (channels := self.ranges.channels(x)):
            return None
        bits = min(map(self.constraints.weight_bits, readers))
        plain, *others = equalise.estimates(kind, channels, readers, self.policy.scheme, bits, self._cache)
        best = max(others, key=lambda estimate: estimate.total, default=plain)
        least = self._least_gain(x, best.type, shared, plain.total)
        if kind.dtype is DType.I16 and not self.ranges.bits[x]:
            least = max(least, _LEAST_GAIN_WITH_OP)
        return best if best.total - plain.total > least else plain

    def _least_gain(self, x: Tensor, kind: TensorType, shared: bool, plain_snr: float) -> float:
        readers, producer = self.source.readers[x], self.source.producer.get(x)
        trained = any(op.matrix in self.source.notes.weight_steps for op in readers)
        refused = shared and not all(op.reads_channels or op in self.joins.zero_points for op in readers)
        if not self.policy.equalise or trained or refused or x in self._ports or not self._may_have_channels(x, shared):
            return math.inf
        if not shared or self.can_write(producer, kind):
            return _LEAST_GAIN
        affordable = self.limits.free_channels and plain_snr < LEAST_SNR + 2 * _LEAST_GAIN_WITH_OP
        return _LEAST_GAIN_WITH_OP if affordable else math.inf

    def _may_have_channels(self, x: Tensor, shared: bool) -> bool:
        """On some targets they can only lie between convolutions, whose weights hide them."""
        if self.limits.free_channels:
            return True
        readers, writer = self.source.readers[x], self.source.producer.get(x)
        while writer and writer.passes_values and writer.keeps_channels and len(reals(writer)) == 1:
            alone = len(self.source.readers[writer.inputs[0]]) == 1 and writer.inputs[0] not in self.source.exported
            writer = self.source.producer.get(writer.inputs[0]) if alone else None
        return shared and x not in self.source.exported and all(op and op.matrix for op in (writer, *readers))

    def _is_probability(self, x: Tensor) -> bool:
        """Attention weights average one over the row's length, which is a step or two of 8 bits."""
        producer = self.source.producer.get(x)
        while producer and producer.copies and len(producer.inputs) == 1:
            producer = self.source.producer.get(producer.inputs[0])
        return producer is not None and producer.gives_shares

    def _check_parts(self, x: Tensor) -> float:
        """How many times a joined tensor's range is that of its smallest part. Refuses one that 16 bits would lose."""
        op = self.source.producer.get(x)
        if op is None or not op.passes_values or len(reals(op)) < 2:
            return 1.0
        ratio = float(np.max([self.constraints.ratio(x, part) for part in reals(op)]))
        refusals.check_join(self.constraints, op, ratio)
        return ratio
