"""A first pass over the float op graph: each op's precision, and what is known of each tensor."""

import math
from collections import defaultdict

from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph, Pin
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.tensors import Tensor, TensorType
from torch_tpu.quant.calibration.contents import Entry
from torch_tpu.quant.calibration.loops import find_entries, recurrent_ops
from torch_tpu.quant.calibration.observer import Channels
from torch_tpu.quant.policy import FLOATS, Policy
from torch_tpu.quant.scales import magnitude_of, real_range
from torch_tpu.quant.types.bounds import Interval, float_inputs, interval_of, passes_values, unsaturated, worst_case

_FINE_ENOUGH = 256  # the greatest magnitude at which 16 bits still serve an exponential or a table


class Survey:
    """In a model with trained quantisers, a tensor is `carried` if it follows from them and trained weights alone.

    It then needs no calibration. The value is True if its worst case is close enough to fit 16 bits.
    """

    def __init__(self, source: FloatGraph, policy: Policy) -> None:
        self.notes, self.policy = source.notes, policy
        self.ops = list(source.graph.walk())
        self.trained = bool(self.notes.weight_steps) or any(isinstance(op, Pin) for op in self.ops)
        self.exported = {port.tensor for port in source.graph.outputs}
        self.producer = {y: op for op in self.ops for y in op.outputs}
        self.users: dict[Tensor, list[ops.Op]] = defaultdict(list)
        self.pinned: dict[Tensor, TensorType] = {}
        self.carried: dict[Tensor, bool] = {}
        self.intervals: dict[Tensor, Interval] = {}
        self.entries: dict[Tensor, Entry] = {}
        self.precision: dict[ops.Op, str] = {}
        scans = [op for op in self.ops if isinstance(op, Scan)]
        self._recurrent = {op for scan in scans for op in (scan, *scan.body.ops)}
        self._recurrent |= recurrent_ops(source.graph.ops, self.notes.layers)
        self._found = find_entries(policy.calibration, self.notes.origins) if policy.calibration else {}
        for graph in (source.graph, *(scan.body for scan in scans)):
            for port in graph.inputs:
                self._look_up(port.tensor)
        for op in self.ops:
            for x in dict.fromkeys(op.inputs):
                self.users[x].append(op)
        for op in self.ops:
            self._visit(op)
        self._keep_calibration_to_gaps()

    def layer(self, x: Tensor) -> Layer:
        return self.notes.layers[x]

    def entry(self, x: Tensor) -> Entry:
        """The tensor's calibration, or an error that says why there is none."""
        entry, layer = self.entries.get(x), self.layer(x)
        if entry is None and self.policy.calibration is None:
            raise TpuError(
                f"{layer}: an integer precision needs the range of this tensor, and the model is not calibrated. "
                "Run it inside `with torch_tpu.calibrate(compiled):`, or pass options={'calibration': table}."
            )
        if entry is None:
            raise TpuError(
                f"{layer}: calibration never reached this layer. Calibrate with inputs that take this branch too; "
                "or, if the table comes from another model, calibrate this one."
            )
        if entry.seen.infinite:
            raise TpuError(
                f"{layer}: this tensor held infinity in calibration, which no integer can stand for. "
                f"Clamp it, or keep it and its readers in float, as with overrides={{{layer.name!r}: 'f32'}}."
            )
        return entry

    def narrow_range(self, x: Tensor) -> Interval:
        """What calibration chose for 8 bits to cover, in the policy's scheme."""
        chosen, seen = self.entry(x)
        if self.policy.scheme == "asymmetric":
            return chosen.low, chosen.high
        return -chosen.threshold * (seen.minimum < 0), chosen.threshold * (seen.maximum > 0)

    def derived(self, x: Tensor) -> bool:
        """Whether the tensor's range comes from its inputs' ranges, because calibration has no name for it."""
        return x not in self.entries and not self._needs_entry(x) and math.isfinite(self.magnitude(x))

    def _needs_entry(self, x: Tensor) -> bool:
        origin = self.notes.origins.get(x)
        return origin is not None and origin.required and x not in self.notes.from_ids

    def magnitude(self, x: Tensor) -> float:
        return magnitude_of(*interval_of(x, self.intervals))

    def channels(self, x: Tensor) -> Channels | None:
        table, key, origin = self.policy.calibration, self.notes.channel_keys.get(x, ""), self.notes.origins.get(x)
        entry = self._found.get(x) if origin and origin.layer.key == key else table and table.entries.get(key)
        channels = entry.seen.channels if entry else self._channels_before(x) if key else None
        if channels and len(channels.total) != x.shape[-1]:
            raise TpuError(
                f"{self.layer(x)}: the table has {len(channels.total)} channels here and the model {x.shape[-1]}, "
                "so the table comes from another model. Calibrate this one."
            )
        return channels

    def _channels_before(self, x: Tensor) -> Channels | None:
        """For a slice that calibration never took, such as the last token alone: those of the whole."""
        while not ((entry := self._found.get(x)) and (channels := entry.seen.channels)):
            if not isinstance(op := self.producer.get(x), ops.Strided | ops.Reshape) or not keeps_channels(op):
                return None
            x = op.inputs[0]
        order = self.notes.origins[x].order
        return channels if order and order[-1] == len(order) - 1 and len(channels.total) == x.shape[-1] else None

    def _look_up(self, x: Tensor) -> None:
        if entry := self._found.get(x):
            self.entries[x] = entry
            if x not in self.notes.from_ids:
                self.intervals[x] = entry.seen.minimum, entry.seen.maximum

    def _visit(self, op: ops.Op) -> None:
        values = [x for x in float_inputs(op) if x.data is None]
        for y in op.outputs:
            self._look_up(y)
        y = op.output
        carried = self._carries(op, values)
        self.precision[op] = self._precision(op, carried is not None)
        if not y.dtype.is_float or isinstance(op, Scan):
            return
        if carried is not None:
            self.carried[y] = carried
        if isinstance(op, Pin):
            self.pinned[y] = op.type
        elif passes_values(op) and (kind := self._shared_pin(op, values)):
            self.pinned[y] = kind
        if y in self.notes.from_ids and magnitude_of(*(bounds := worst_case(op, self.intervals))) <= _FINE_ENOUGH:
            self.entries.pop(y, None)  # these bounds hold at every position
            self.intervals[y] = bounds
            return
        if y not in self.entries and passes_values(op) and len(values) == len(float_inputs(op)) == 1:
            if values[0] in self.entries:
                self.entries[y] = self.entries[values[0]]
        elif y not in self.entries and carried is None and self._needs_entry(y):
            return
        if carried is not None or y not in self.intervals:
            self.intervals[y] = worst_case(op, self.intervals)

    def _keep_calibration_to_gaps(self) -> None:
        """Between trained quantisers, calibration changes nothing."""
        wanted = set(self.exported)
        for op in reversed(self.ops):
            if op.output not in self.carried or (passes_values(op) and op.output in wanted):
                wanted.update(op.inputs)
        for x in self.carried.keys() - wanted:
            self.entries.pop(x, None)

    def _shared_pin(self, op: ops.Op, values: list[Tensor]) -> TensorType | None:
        kinds = {self.pinned.get(x) for x in values}
        if len(kinds) != 1 or (kind := kinds.pop()) is None or (kind.per_channel and not keeps_channels(op)):
            return None
        low, high = real_range(kind)
        zeros = all(x.data is None or (not x.data.any() and low <= 0 <= high) for x in float_inputs(op))
        return kind if zeros else None

    def _carries(self, op: ops.Op, values: list[Tensor]) -> bool | None:
        if isinstance(op, Pin):
            return True
        if not self.trained or isinstance(op, Scan | ops.Div) or not all(x in self.carried for x in values):
            return None
        if not values:
            trained_table = isinstance(op, ops.Gather) and op.inputs[0] in self.notes.weight_steps
            small_integers = not op.inputs[0].dtype.is_float and op.inputs[0].type.magnitude <= 2**15
            return True if trained_table or small_integers else None
        tight = all(self.carried[x] for x in values)
        if isinstance(op, ops.Conv | ops.MatMul):
            return False if tight and (isinstance(op, ops.MatMul) or op.weight in self.notes.weight_steps) else None
        if isinstance(op, ops.Formula | ops.Softmax):
            # Both the input and the result take 16 bits. The input is trimmed only where all of its readers are flat.
            x, interval = values[0], self.intervals[values[0]]
            read = magnitude_of(*(interval if x in self.exported else unsaturated(self.users[x], interval, 65536)))
            written = magnitude_of(*worst_case(op, self.intervals))
            return True if (tight or read <= _FINE_ENOUGH) and written <= max(read, _FINE_ENOUGH) else None
        return tight if tight or not isinstance(op, ops.Mul | ops.Norm) else None

    def _precision(self, op: ops.Op, carried: bool) -> str:
        policy, offered = self.policy, self.policy.target.precisions
        if op.output in self.notes.exact and "f32" in offered:
            return "f32"
        precision = policy.override(self.layer(op.output)) or policy.precision
        if precision == "auto":
            integers = [name for name in ("int8", "int16", "w4a8") if name in offered]
            floats = [name for name in FLOATS if name in offered]
            ready = carried or policy.calibration is not None
            precision = (integers + floats if ready else floats + integers)[0]
        # An error in a recurrent state feeds back at every step, so states keep 16 bits.
        return "int16" if op in self._recurrent and precision == "int8" and "int16" in offered else precision


def takes_channels(op: ops.Op, x: Tensor) -> bool:
    """Whether an op can read a tensor that has a scale for each channel."""
    if isinstance(op, ops.Reduce):
        return op.mode == "sum" and len(x.shape) - 1 not in op.axes
    return isinstance(op, ops.Conv | ops.WeightedSum) or (isinstance(op, ops.Pool) and op.mode == "sum")


def keeps_channels(op: ops.Op) -> bool:
    """Whether an op that passes values on leaves each in its channel."""
    last = len(op.output.shape) - 1
    if any(x.shape[-1] != op.output.shape[-1] for x in float_inputs(op)):
        return False
    if isinstance(op, ops.Strided):
        return (op.order[-1], op.starts[-1], op.steps[-1]) == (last, 0, 1)
    return not isinstance(op, ops.Gather) and not (isinstance(op, ops.Resample) and op.axis == last)
