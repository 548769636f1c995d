"""The second pass: from each op's traits and the target, what it can read and write, and what each tensor must be."""

import enum
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import Pin, computed_reals, reals
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.ops import Reads
from torch_tpu.ir.precisions import FLOATS, PRECISIONS, Precision
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.calibration.loops import recurrent_ops
from torch_tpu.quant.calibration.noise import is_steep, share_below
from torch_tpu.quant.scales import magnitude_of, turn_type
from torch_tpu.quant.types.bounds import period_of
from torch_tpu.quant.types.feedback import feedback_of
from torch_tpu.quant.types.ranges import Ranges

SHARED_RATIO = 8  # parts of one tensor whose ranges differ more than this share 16 bits, not 8
_MANY_TURNS = 16  # past this, the entries of a table over the whole range are too far apart
_DEEP_SPREAD = 64  # before a steep function, a tensor needs 32 bits if most values are so many times below its peak
_ROW_SPREAD = 1024  # the same before a norm, where most values would get 16 steps or fewer


class Grid(NamedTuple):
    """A type, and for a trained quantiser the `nudge` with which values are rounded to it: see `Pin`."""

    type: TensorType
    nudge: float | None = None


class Need(enum.Enum):
    """What a reader needs of a tensor. It may instead need one float storage, or one very grid."""

    MATRIX = enum.auto()  # 8 bits, unless those would ruin it
    SMALL = enum.auto()  # 8 or 16 bits
    ANY = enum.auto()
    FINE = enum.auto()  # 16 bits
    ROWS = enum.auto()  # 32 bits if a few rows dwarf the rest
    DEEP = enum.auto()  # its smallest values matter: 32 bits if they are far below its peak, and 16-bit weights
    WIDE = enum.auto()  # 32 bits
    UNROUNDED = enum.auto()  # a trained quantiser will round it
    OUTPUT = enum.auto()


Needs = set[Need | DType | Grid]
NARROW: Needs = {Need.MATRIX, Need.SMALL, Need.ANY}
FLOAT: Needs = {dtype for dtype in DType if dtype.is_float}
EXACT: Needs = {Need.UNROUNDED, Need.OUTPUT, *FLOAT}


class Role(enum.Enum):
    """How an op's types follow from its neighbours'."""

    PLAIN = enum.auto()  # it touches no real number, so its types are final
    PIN = enum.auto()  # its output is its input, on `grid` if it has one
    SHARE = enum.auto()  # its real inputs and its output share a grid
    COMPARE = enum.auto()  # its inputs share a grid
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    LOOP = enum.auto()  # its operands have the types of its `body`'s ports, the first `carries` on both sides


@dataclass(frozen=True)
class Constraint:
    """`steps` are those of the formula that the op will look up."""

    role: Role
    precision: Precision
    grid: Grid | None = None
    steps: tuple[ops.Step, ...] = ()
    body: Graph | None = None
    carries: int = 0


class Constraints:
    """`of` each op, and the `needs` of each tensor. Those of `wide` tensors call for 32 bits, which the target has.

    `kept` are the old and new values of the states that are held in integers. The user passes `integer_ports` as
    integers with one scale, and of those `narrow_ports` as 8 bits.
    """

    def __init__(self, ranges: Ranges, integer_outputs: bool = False, integer_inputs: bool = False) -> None:
        self.ranges, self.source, self.limits, self.policy = ranges, ranges.source, ranges.limits, ranges.policy
        scans = [op for op in self.source.ops if isinstance(op, Scan)]
        self._recurrent = {op for scan in scans for op in (scan, *scan.body.ops)}
        self._recurrent |= recurrent_ops(self.source.graph.ops, self.source.notes.layers)
        self.feedback = feedback_of(self.source)
        self._recurrent |= {self.source.producer[x] for x in self.feedback.looping if x in self.source.producer}
        self.of = {op: self._constraint(op) for op in self.source.ops}
        self.kept = [(old, new) for old, new in self.feedback.pairs if self._is_integer(new)]
        graph, is_int8 = self.source.graph, self.policy.precision == "int8"
        inputs = {port.tensor for port in graph.arguments if integer_inputs and port.is_float}
        outputs = {port.tensor for port in graph.results if integer_outputs and port.is_float}
        self.integer_ports = inputs | outputs
        self.narrow_ports = inputs | (outputs if self.policy.target.in_place else set()) if is_int8 else set()
        self.needs: dict[Tensor, Needs] = defaultdict(set)
        self.wide: set[Tensor] = set()
        self._need_outputs()
        for op in reversed(self.source.ops):
            self._pull(op)
        for x in (port.tensor for port in self.source.graph.inputs):
            self._settle(x)

    def weight_bits(self, op: ops.Op) -> int:
        """An error in a weight is in proportion to the loudest input, so it buries the smallest values of a result."""
        layer, later = self.source.layer(op.output), self.needs[op.output]
        deep = any(need in (Need.DEEP, Need.WIDE) or isinstance(need, Grid) for need in later)
        free = self.policy.is_free(layer) or self.of[op].precision.activations is DType.I16
        asked = max(self.ranges.weight_bits(op), 16 * (deep and free)) if self.limits.generous else 0
        return max(4 if self.of[op].precision.weights is DType.I4 else 8, asked)

    def gaps(self) -> tuple[ops.Op, ...]:
        """In a model with trained quantisers, the ops whose results only calibration can give a range."""
        computing = (op for op in self.source.ops if (op.epilogue or isinstance(op, ops.Formula)) and reals(op))
        return tuple(op for op in computing if op.output not in self.ranges.carried and self.source.trained)

    def splits(self, op: ops.Op, x: Tensor) -> bool:
        """Whether a product must read all 32 bits of a wide tensor, which takes it four times as long as 8."""
        return self.ranges.bits[x] > 16 or (op.output in self.wide and bool({Need.DEEP, Need.WIDE} & self.needs[x]))

    def is_looked_up(self, x: Tensor) -> bool:
        return x not in self.source.exported and all(self.of[op].steps for op in self.source.readers[x])

    def ratio(self, whole: Tensor, part: Tensor) -> float:
        """How many times the range of `whole` is that of `part`, as far as calibration knows."""
        entries = self.ranges.entries
        if whole not in entries or part not in entries or not entries[part].range.threshold:
            return 1.0
        threshold = entries[whole].range.threshold
        low, high = self.ranges.trimmed(whole, (-threshold, threshold), 2**16)
        return max(-low, high) / entries[part].range.threshold

    def describe(self, op: ops.Op) -> str:
        needs = sorted(getattr(need, "name", "turn").lower() for need in self.needs[op.output])
        return " ".join([self.of[op].role.name.lower(), self.of[op].precision.name, "needed as:", *needs])

    # Ops

    def _constraint(self, op: ops.Op) -> Constraint:
        precision = PRECISIONS[self._precision(op)]
        if not any(x.dtype.is_float for x in (*op.inputs, *op.outputs)):
            return Constraint(Role.PLAIN, precision)
        if isinstance(op, Scan):
            return Constraint(Role.LOOP, precision, body=op.body, carries=op.carries)
        if isinstance(op, Pin):
            return Constraint(Role.PIN, precision, Grid(op.type, op.nudge) if reals(op) else None)
        if op.passes_values and not self._holds_float(op, precision):
            return Constraint(Role.SHARE, precision)
        if precision.is_float:
            return Constraint(Role.FLOAT, precision)
        if isinstance(op, ops.Convert) and not reals(op) and op.output not in self.source.notes.from_ids:
            return Constraint(Role.PIN, precision)
        if isinstance(op, ops.Pairwise):
            return Constraint(Role.COMPARE, precision)
        steps = op.steps if isinstance(op, ops.Formula) else ()
        return Constraint(Role.INTEGER, precision, self._turn(op, steps), steps)

    def _precision(self, op: ops.Op) -> str:
        offered, notes = self.policy.target.precisions, self.source.notes
        name = self.policy.override(self.source.layer(op.output)) or self.policy.precision
        if name == "auto":
            integers = [name for name in PRECISIONS if name in offered and name not in FLOATS]
            floats = [name for name in FLOATS if name in offered]
            decisive = op.inputs[0] if op.reads is Reads.STEPS else op.output  # an integer has no range to carry
            ready = decisive in self.ranges.carried or self.policy.calibration is not None
            name = (integers + floats if ready else floats + integers)[0]
        unbounded = op.output in notes.from_ids and (name in FLOATS or not self.limits.generous)
        if (unbounded or op.output in notes.exact) and "f32" in offered and self.limits.float_edges:
            return "f32"
        # An error in a recurrent state feeds back at every step, so states keep 16 bits.
        return "int16" if op in self._recurrent and name == "int8" and self.limits.generous else name

    def _holds_float(self, op: ops.Op, precision: Precision) -> bool:
        """Whether an op that only passes values on must do so in float. A copy of one tensor follows its neighbours."""
        if not op.copies or not computed_reals(op):
            return precision.is_float
        asked = self.policy.override(self.source.layer(op.output)) in FLOATS or op.output in self.source.notes.exact
        return precision.is_float and asked and len(reals(op)) > 1

    def _turn(self, op: ops.Op, steps: tuple[ops.Step, ...]) -> Grid | None:
        """For a sinusoid over many periods, the grid on which its input wraps."""
        x, period = op.inputs[0], steps and self.limits.generous and period_of(steps)
        known = x in self.ranges.intervals and x not in self.ranges.carried
        return Grid(turn_type(period)) if period and known and self.ranges.magnitude(x) > _MANY_TURNS * period else None

    # Needs, from the outputs backwards

    def _need_outputs(self) -> None:
        graph, as_integers = self.source.graph, Need.FINE if self.limits.generous else Need.ANY
        for port in graph.returned:
            exact = self.limits.float_edges and (port.tensor not in self.integer_ports or port not in graph.results)
            narrow = port.tensor in self.narrow_ports
            self.needs[port.tensor].add(Need.OUTPUT if exact else Need.ANY if narrow else as_integers)
        results = {port.tensor for port in graph.results}
        for old, new in self.feedback.pairs:
            if (old, new) in self.kept:
                self.needs[new] = {as_integers if new in results or new in self.feedback.looping else Need.ANY}
            for x in (old, new):
                self.needs[x].add(Need.ANY if (old, new) in self.kept else Need.OUTPUT)

    def _is_integer(self, x: Tensor) -> bool:
        """Whether a tensor is computed in integers. An input is, if anything is."""
        writers = [self.source.producer[x]] if x in self.source.producer else self.source.ops
        return x.dtype.is_float and any(not self.of[op].precision.is_float for op in writers)

    def _pull(self, op: ops.Op) -> None:
        role, precision = self.of[op].role, self.of[op].precision
        if body := self.of[op].body:
            for port in body.outputs:
                self.needs[port.tensor].add(precision.activations if precision.is_float else Need.FINE)
        if role is Role.SHARE and not op.copies:  # a max or a choice is arithmetic, so it stays in integers
            later = self.needs[op.output]
            finer = later & (FLOAT | {Need.OUTPUT}) or precision.activations is DType.I16
            self.needs[op.output] = later - FLOAT - {Need.OUTPUT} | ({Need.FINE} if finer else set())
        self._settle(op.output)
        for x in reals(op):
            self.needs[x] |= self._needs_of(op, x)

    def _needs_of(self, op: ops.Op, x: Tensor) -> Needs:
        constraint, later = self.of[op], self.needs[op.output]
        if constraint.role is Role.PIN:
            return {Need.UNROUNDED}
        if constraint.role is Role.SHARE:
            dwarfs = len(self.source.readers[x]) > 1 and self.ratio(x, op.output) > SHARED_RATIO
            return later | {Need.FINE} if dwarfs and later - FLOAT and self.limits.generous else set(later)
        if constraint.precision.is_float:
            return {constraint.precision.activations}
        if constraint.grid:
            return {constraint.grid}
        return self._by_kind(op, later) | self._beyond_16_bits(op, x, later)

    def _by_kind(self, op: ops.Op, later: Needs) -> Needs:
        """A sum that feeds a norm is a residual stream, which keeps 16 bits from end to end."""
        follows = op.reads in (Reads.SUMS, Reads.CURVES) and Need.FINE in later
        magnifies = op.reads in (Reads.FINE, Reads.ROWS, Reads.STEPS)
        if self.of[op].precision.activations is DType.I16 or (self.limits.generous and (follows or magnifies)):
            return {Need.FINE}
        return {{Reads.PRODUCTS: Need.MATRIX, Reads.CURVES: Need.SMALL}.get(op.reads, Need.ANY)}

    def _beyond_16_bits(self, op: ops.Op, x: Tensor, later: Needs) -> Needs:
        if not self.limits.generous:
            return set()
        exact = Need.WIDE in later or any(isinstance(need, Grid) for need in later)
        if op.reads is Reads.STEPS or (exact and op.reads in (Reads.SUMS, Reads.CURVES) and not self.of[op].steps):
            return {Need.FINE, Need.WIDE}
        if not self.policy.is_free(self.source.layer(op.output)) and self.of[op].precision.activations is DType.U8:
            return set()
        seen, steps = self.ranges.entries[x].seen if x in self.ranges.entries else None, self.of[op].steps
        if exact or (Need.DEEP in later and op.output in self.wide):
            return {Need.FINE, Need.DEEP}
        if seen and steps and is_steep(seen, steps, magnitude_of(*self.ranges.trimmed(x, self.ranges.seen(x), 2**16))):
            self.wide.add(x)
            return {Need.FINE, Need.DEEP}
        return {Need.ROWS} if op.reads is Reads.ROWS or (op.reads is Reads.SUMS and Need.ROWS in later) else set()

    def _settle(self, x: Tensor) -> None:
        """With all of its readers heard, notes whether the tensor needs 32 bits."""
        needs, bits, entry = self.needs[x], self.ranges.bits[x], self.ranges.entries.get(x)
        spread = _DEEP_SPREAD if Need.DEEP in needs else _ROW_SPREAD if Need.ROWS in needs else 0
        dwarfed = spread and entry and share_below(entry.seen, 1 / spread) > 0.5
        wraps = any(isinstance(need, Grid) for need in needs)
        if self.limits.generous and (dwarfed or wraps or Need.WIDE in needs or bits > 16 or x in self.feedback.growing):
            self.wide.add(x)
