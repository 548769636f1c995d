"""The first pass: what calibration saw of each tensor, or what the graph proves."""

import math
from collections.abc import Container
from functools import reduce

from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph, computed_reals, reals
from torch_tpu.ir.tensors import Tensor, TensorType
from torch_tpu.quant.calibration.contents import Entry, merged_entry
from torch_tpu.quant.calibration.loops import find_entries
from torch_tpu.quant.calibration.observer import Channels, Observation
from torch_tpu.quant.calibration.ranges import Range, choose_range
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.scales import magnitude_of
from torch_tpu.quant.types.bounds import EVERYTHING, Interval, hull, interval_of, telling, worst_case
from torch_tpu.quant.types.carried import FINE_ENOUGH, carries, pinned_type
from torch_tpu.quant.types.limits import Limits

MAX_POSITION = 2.0**18  # a little past the 32,768 turns that a phase can count, at one radian a position
_FARTHEST_READER = 4  # ops through which a reader's saturation trims a range


class Ranges:
    """`entries` are calibration's, and `intervals` hold a tensor's values, by calibration or else by proof.

    In a model with trained quantisers, a tensor is `pinned` if it lies on the grid of one, and `carried` if it follows
    from them and trained weights alone. It then needs no calibration. The value is True if its worst case is close
    enough to fit 16 bits. A `whole` tensor holds integers, and `bits` are the least that calibration's check asks for.
    """

    def __init__(self, source: FloatGraph, policy: Policy) -> None:
        self.source, self.policy, self.limits = source, policy, Limits.of(policy.target)
        table = policy.calibration
        self._found = find_entries(table, source.notes.origins) if table else {}
        for x, rounds in source.notes.rounds.items() if table else ():
            self._pool(x, rounds, table.method)  # type: ignore[union-attr]
        self._widened = {(each.key, each.of_weights): each.bits for each in table.widenings} if table else {}
        self._survey()
        if lent := self._lent_to_inputs():
            self._found |= lent
            self._survey()
        if self.limits.generous:
            self._keep_calibration_to_gaps()

    def entry(self, x: Tensor) -> Entry:
        """The tensor's calibration, or an error that says why there is none."""
        if x in self.entries:
            return self.entries[x]
        if self.policy.calibration is None:
            raise TpuError(
                f"{self.source.layer(x)}: an integer precision needs the range of this tensor, and the model is not "
                "calibrated. Run it inside `with torch_tpu.calibrate(compiled):`, or pass "
                "options={'calibration': table}."
            )
        raise TpuError(
            f"{self.source.layer(x)}: calibration never reached this layer. Calibrate with inputs that take this "
            "branch, and again after adding a hook or a layer; or, if the table comes from another model, "
            "calibrate this one."
        )

    def seen(self, x: Tensor) -> Interval:
        """From the least value of calibration to the greatest, with zero. Any infinity is on a side left open."""
        seen = self.entry(x).seen
        return hull([(seen.minimum, seen.maximum), (0.0, 0.0), *([self.intervals[x]] * seen.infinite)])

    def chosen(self, x: Tensor) -> Interval:
        """What calibration chose for 8 bits to cover, in the policy's scheme."""
        chosen, seen = self.entry(x)
        if seen.infinite:
            return self.seen(x)
        if self.policy.scheme == "asymmetric":
            return chosen.low, chosen.high
        return -chosen.threshold * (seen.minimum < 0), chosen.threshold * (seen.maximum > 0)

    def derived(self, x: Tensor) -> bool:
        """Whether the tensor's range comes from its inputs' ranges, because calibration has no name for it."""
        return x not in self.entries and not self._needs_entry(x) and math.isfinite(self.magnitude(x))

    def magnitude(self, x: Tensor) -> float:
        return magnitude_of(*interval_of(x, self.intervals))

    def trimmed(self, x: Tensor, interval: Interval, levels: int, reach: int = _FARTHEST_READER) -> Interval:
        """Without the tails in which all of the tensor's readers saturate."""
        if not reach or x in self.source.exported:
            return interval
        parts = []
        for op in self.source.readers[x]:
            if not op.passes_values and op.reads not in (ops.Reads.SUMS, ops.Reads.CURVES):
                return interval
            own = interval_of(op.output, self.intervals)
            low, high = self.trimmed(op.output, own, levels, reach - 1) if op.output.dtype.is_float else own
            wanted = low if low > own[0] else -math.inf, high if high < own[1] else math.inf
            parts.append(telling(op, x, interval, wanted, self.intervals, levels))
        return hull(parts or [interval])

    def weight_bits(self, op: ops.Op) -> int:
        """The least that calibration's check asks for the op's weights."""
        return self._learnt(op.output, of_weights=True)

    def channels(self, x: Tensor) -> Channels | None:
        notes, table = self.source.notes, self.policy.calibration
        key = notes.channel_keys.get(x, "")
        entry = (
            self._found.get(x) if x in notes.origins and self.source.key(x) == key else table and table.entries.get(key)
        )
        channels = entry.seen.channels if entry else self._channels_before(x) if key else None
        if channels and len(channels.total) != x.shape[-1] and not self.source.layer(x).borrows:
            raise TpuError(
                f"{self.source.layer(x)}: the table has {len(channels.total)} channels here and the model "
                f"{x.shape[-1]}, so the table comes from another model. Calibrate this one."
            )
        return channels if channels and len(channels.total) == x.shape[-1] else None

    def _channels_before(self, x: Tensor) -> Channels | None:
        """For a slice that calibration never took, such as the last token alone: those of the whole."""
        width = x.shape[-1]
        while not ((entry := self._found.get(x)) and (channels := entry.seen.channels)):
            op = self.source.producer.get(x)
            if op is None or not op.copies or len(op.inputs) > 1 or op.channel_start(0) is None:
                return None
            x = op.inputs[0]
        order = self.source.notes.origins[x].order
        return channels if order and order[-1] == len(order) - 1 and len(channels.total) == width else None

    def _pool(self, x: Tensor, rounds: tuple[Tensor, ...], method: str) -> None:
        """A tensor of a rolled loop holds all that its rounds did. A constant among them is a carry's first value."""
        seen = [self._found[each].seen for each in rounds if each in self._found]
        pooled = [Entry(choose_range(whole := reduce(Observation.merged, seen), method), whole)] if seen else []
        firsts = [interval_of(each, {}) for each in rounds if each.data is not None]
        if found := [*pooled, *(_entry_over(first) for first in firsts if any(first) or not pooled)]:
            self._found[x] = merged_entry(found)

    def _needs_entry(self, x: Tensor) -> bool:
        origin = self.source.notes.origins.get(x)
        return origin is not None and origin.required and x not in self.source.notes.from_ids

    def _learnt(self, x: Tensor, of_weights: bool = False) -> int:
        bits = self._widened.get((self.source.key(x), of_weights), 0)
        return bits if bits and self.policy.is_free(self.source.layer(x)) else 0

    def _survey(self) -> None:
        self.entries: dict[Tensor, Entry] = {}
        self.intervals: dict[Tensor, Interval] = {}
        self.pinned: dict[Tensor, TensorType] = {}
        self.carried: dict[Tensor, bool] = {}
        self.whole: set[Tensor] = set()
        self.bits: dict[Tensor, int] = {}
        self._unseen: set[Tensor] = set()  # inputs that calibration did not have, and their copies
        for x in (port.tensor for graph in self.source.graphs for port in graph.inputs):
            self._take(x, self._found.get(x))
            self.bits[x] = self._learnt(x)
            self._unseen |= {x} - self.entries.keys()
        for op in self.source.ops:
            for y in op.outputs:
                self._take(y, self._found.get(y))
                self.bits[y] = self._learnt(y)
            if len(op.outputs) == 1 and op.output.dtype.is_float:
                self._visit(op, op.output)

    def _take(self, x: Tensor, entry: Entry | None) -> None:
        if entry:
            self.entries[x] = entry
            self.intervals[x] = EVERYTHING if entry.seen.infinite else (entry.seen.minimum, entry.seen.maximum)

    def _visit(self, op: ops.Op, y: Tensor) -> None:
        given = computed_reals(op)
        if (tight := carries(op, self.source, self.carried, self.intervals)) is not None:
            self.carried[y] = tight
        if kind := pinned_type(op, self.pinned):
            self.pinned[y] = kind
        if not reals(op) or (op.passes_values and self.whole.issuperset(reals(op))):
            self.whole.add(y)
        if op.passes_values and given:
            self.bits[y] = max(self.bits[x] for x in (y, *given))
        if y in self.source.notes.from_ids:
            self.intervals[y] = worst_case(op, self.intervals) if reals(op) else (-MAX_POSITION, MAX_POSITION)
            if self.magnitude(y) <= FINE_ENOUGH:  # these bounds hold at every position
                self.entries.pop(y, None)
            return
        if y not in self.entries and op.passes_values:
            self._inherit(op, y, given)
        if y in self.carried or (self.entries[y].seen.infinite if y in self.entries else not self._needs_entry(y)):
            self.intervals[y] = worst_case(op, self.intervals)

    def _inherit(self, op: ops.Op, y: Tensor, given: list[Tensor]) -> None:
        """A tensor that only moves values has their range. A cache that calibration lacked holds what joins it."""
        known = [self.entries.get(x) for x in given if x not in self._unseen]
        if given and not known:
            self._unseen.add(y)
        elif given and None not in known and (len(reals(op)) == 1 or self._needs_entry(y) or len(known) < len(given)):
            constants = [_entry_over(interval_of(x, {})) for x in reals(op) if x.data is not None]
            self._take(y, merged_entry([*filter(None, known), *constants]))

    def _lent_to_inputs(self) -> dict[Tensor, Entry]:
        """A state holds its initial value and all that is written to it, and a cache what it is joined with."""
        lent: dict[Tensor, Entry] = {}
        for op in reversed(self.source.ops) if self._unseen else ():
            if op.passes_values and (entry := self.entries.get(op.output) or lent.get(op.output)):
                lent |= dict.fromkeys(self._unseen.intersection(reals(op)), merged_entry([entry, entry]))
        for state, old, new in self.source.graph.state_ports:
            if found := [self.entries[x] for x in (old.tensor, new.tensor) if x in self.entries]:
                low, high = float(state.initial.min()), float(state.initial.max())
                is_new = low < found[-1].seen.minimum or high > found[-1].seen.maximum
                lent[old.tensor] = merged_entry([*found, *[_entry_over((low, high))] * (is_new and bool(low or high))])
        return lent

    def _keep_calibration_to_gaps(self) -> None:
        """Between trained quantisers, calibration changes nothing."""
        wanted = set(self.source.exported)
        for op in reversed(self.source.ops):
            if op.output not in self.carried or (op.passes_values and op.output in wanted):
                wanted.update(op.inputs)
        for x in self.carried.keys() - wanted:
            self.entries.pop(x, None)

    def describe(self, x: Tensor) -> str:
        low, high = interval_of(x, self.intervals)
        facts: dict[str, Container[Tensor]] = {
            "calibrated": self.entries,
            "pinned": self.pinned,
            "carried": self.carried,
            "whole": self.whole,
        }
        words = [word for word, tensors in facts.items() if x in tensors]
        return " ".join([f"[{low:.6g}, {high:.6g}]", *words, *[f"bits>={self.bits[x]}"] * bool(self.bits[x])])


def _entry_over(interval: Interval) -> Entry:
    low, high = hull([interval, (0.0, 0.0)])
    return Entry(Range(low, high, max(-low, high)), Observation(*interval, infinite=math.isinf(high - low)))
