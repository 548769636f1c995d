"""The third pass: the grid in which each tensor is written, and the one in which each op reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import computed_reals, reals
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import F32, DType, Tensor, TensorType
from torch_tpu.quant.scales import carried_type
from torch_tpu.quant.types import refusals
from torch_tpu.quant.types.classes import Classes, parts_of
from torch_tpu.quant.types.constants import constant_type, table_type, weight_recipe
from torch_tpu.quant.types.constraints import EXACT, FLOAT, NARROW, Constraints, Grid, Need, Role
from torch_tpu.quant.types.grids import Grids
from torch_tpu.quant.types.joins import joined_type
from torch_tpu.quant.weights.cache import WeightCache
from torch_tpu.quant.weights.integers import Recipe

_SMALL = (DType.U8, DType.I16)
_TRUTH = TensorType(DType.U8, 1.0, 0, 0, 1)


class Halves(NamedTuple):
    """The matrix unit reads the input at `place` in two halves of 16 bits. Their results, of this `type`, are added."""

    place: int
    type: TensorType


@dataclass
class Solution:
    """`read` has a grid for each real input of an op, in order, and `leaving` for each port that needs its own.

    Where the grid that is read is not the one that was `written`, a conversion is due. A constant that is read as
    None stays real, and an `alias` computes nothing.
    """

    written: dict[Tensor, Grid] = field(default_factory=dict)
    read: dict[ops.Op, list[Grid | None]] = field(default_factory=dict)
    leaving: dict[Port, Grid] = field(default_factory=dict)
    wrapping: set[ops.Op] = field(default_factory=set)
    aliases: set[ops.Op] = field(default_factory=set)
    bodies: dict[ops.Op, Graph] = field(default_factory=dict)
    halves: dict[ops.Op, Halves] = field(default_factory=dict)
    weights: dict[ops.Op, Recipe] = field(default_factory=dict)


def solve(constraints: Constraints, cache: WeightCache | None = None) -> Solution:
    return _Solver(constraints, cache or WeightCache()).solved()


def _is_plain(grid: Grid | None, dtype: DType) -> bool:
    return grid is not None and grid.type.dtype is dtype and not grid.type.per_channel


class _Solver:
    """Each class takes the cheapest grid that its readers allow. Ops then follow, in order, what arrives at them."""

    def __init__(self, constraints: Constraints, cache: WeightCache) -> None:
        self.constraints, self.ranges, self.source = constraints, constraints.ranges, constraints.source
        self.needs, self.grids, self.solution = constraints.needs, Grids(constraints, cache), Solution()
        self.written = self.solution.written
        self.fixed = {x: Grid(kind) for x, kind in self.ranges.pinned.items()}
        self.held = {x for pair in constraints.kept for x in pair}  # too large to convert at every step
        self.classes = Classes(lambda x: self.fixed.get(x) or self._cheapest(x))
        self.by_role: dict[Role, Callable[[ops.Op], tuple[list[Grid | None], Grid]]] = {
            Role.PLAIN: lambda op: ([], Grid(op.output.type)),
            Role.PIN: self._pin,
            Role.SHARE: self._share,
            Role.COMPARE: self._compare,
            Role.INTEGER: self._integer,
            Role.FLOAT: self._float,
        }

    def solved(self) -> Solution:
        graph = self.source.graph
        self._join_classes()
        for x in (port.tensor for port in graph.inputs):
            self.written[x] = self._arriving(x) if x.dtype.is_float else Grid(x.type)
        self._walk(graph)
        for port in graph.results:
            if port.tensor in self.constraints.narrow_ports and not _is_plain(self.written.get(port.tensor), DType.U8):
                self.solution.leaving[port] = Grid(self.grids.eight_bits(port.tensor))
        olds = {new: old for old, new in self.constraints.kept}
        for port in graph.returned[len(graph.results) :]:
            self.solution.leaving |= {port: self.written[olds[port.tensor]]} if port.tensor in olds else {}
        for _, old, new in graph.state_ports:
            self.solution.leaving |= {new: Grid(self.written[old.tensor].type)} if old.is_float else {}
        return self.solution

    def _arriving(self, x: Tensor) -> Grid:
        grid = self.classes.grid(x)
        if x not in self.constraints.integer_ports:
            return Grid(F32) if grid.nudge else grid  # a float port only rounds to nearest
        if not self.needs[x]:
            return Grid(TensorType.plain(DType.U8))
        if x in self.constraints.narrow_ports and not _is_plain(grid, DType.U8) and grid.nudge is None:
            return Grid(self.grids.eight_bits(x))
        return Grid(self.grids.plain(x)) if grid.type.per_channel else grid

    def _join_classes(self) -> None:
        constraints, looping = self.constraints, self.constraints.feedback.looping
        for op in self.source.ops:
            self._fix_carries(op)
        taken = self.source.exported | self.fixed.keys() | (looping & self.held)
        for op in self.source.ops:
            constraint = constraints.of[op]
            for index, x in enumerate(op.inputs):
                if not x.dtype.is_float or x.data is not None or x in taken or len(self.source.readers[x]) > 1:
                    continue
                if constraint.role is Role.PIN and constraint.grid:
                    self.fixed[x] = constraint.grid
                elif constraint.role is Role.SHARE and op not in self.grids.joins.zero_points:
                    self.classes.join(x, op.output, op.channel_start(index))
        for old, new in constraints.kept:
            if new not in self.fixed and (new in looping or not self.source.readers[new]):
                self.classes.join(new, old, 0)

    def _fix_carries(self, op: ops.Op) -> None:
        """A scan's state has one type going in and coming out."""
        body, count, precision = (constraint := self.constraints.of[op]).body, constraint.carries, constraint.precision
        for before, after in zip(body.inputs[:count], body.outputs, strict=False) if body else ():
            tensors = before.tensor, after.tensor
            kinds = [TensorType.plain(precision.activations)] if precision.is_float else map(self.grids.plain, tensors)
            self.fixed |= dict.fromkeys(tensors, Grid(max(kinds, key=lambda kind: kind.scale)))

    def _cheapest(self, x: Tensor) -> Grid:
        needs, is_input = self.needs[x], x not in self.source.producer
        if needs <= FLOAT | {Need.OUTPUT} or (is_input and needs & EXACT and x not in self.constraints.integer_ports):
            only = next(iter(needs)) if len(needs) == 1 else None
            return Grid(TensorType.plain(only) if isinstance(only, DType) else F32)
        asked = [need for need in needs if isinstance(need, Grid)]
        return asked[0] if len(asked) == len(needs) == 1 else Grid(self._cheapest_integers(x))

    def _cheapest_integers(self, x: Tensor) -> TensorType:
        ranges, grids, needs, limits = self.ranges, self.grids, self.needs[x], self.constraints.limits
        producer = self.source.producer.get(x)
        precision = producer and self.constraints.of[producer].precision
        if x in self.constraints.wide:
            return grids.wide(x)
        if x in ranges.carried or ranges.derived(x):
            if needs <= EXACT | {Need.ANY} and (limits.float_edges if x in ranges.carried else limits.generous):
                return carried_type(ranges.magnitude(x))
            if ranges.carried.get(x) or x not in ranges.entries:
                return grids.plain(x)
        if x not in ranges.entries and precision and precision.is_float and ranges.policy.calibration is None:
            return F32
        if not needs <= NARROW or (precision and precision.activations is DType.I16 and needs != {Need.MATRIX}):
            return grids.fine_for_weights(x, shared=True)
        return grids.joins.suited(x, grids.narrow(x, shared=True))

    # Ops

    def _walk(self, graph: Graph) -> None:
        for op in graph.ops:
            constraint = self.constraints.of[op]
            if constraint.body:
                self._loop(op, constraint.body, constraint.carries)
                continue
            self.solution.read[op], grid = self.by_role[constraint.role](op)
            self.written |= {y: Grid(y.type) for y in op.outputs[1:]} | {op.output: grid}
            if op.matrix and constraint.role is not Role.PLAIN:
                self.solution.weights[op] = weight_recipe(self.constraints, op)

    def _loop(self, op: ops.Op, body: Graph, carries: int) -> None:
        precision, grids = (
            self.constraints.of[op].precision,
            [self.fixed[port.tensor] for port in body.inputs[:carries]],
        )
        for x in op.inputs[carries:]:
            now = self.written[x].type if x.data is None else F32
            if precision.is_float:
                grids.append(Grid(TensorType.plain(precision.activations)))
            else:
                grids.append(Grid(now if now.dtype is DType.I16 and not now.per_channel else self.grids.plain(x)))
        self.written |= {port.tensor: grid for port, grid in zip(body.inputs, grids, strict=True)}
        self._walk(body)
        self.solution.leaving |= dict(zip(body.outputs, grids[:carries], strict=False))
        self.solution.read[op], self.solution.bodies[op] = list(grids), body
        for y, port in zip(op.outputs, body.outputs, strict=True):
            self.written[y] = self.solution.leaving.get(port) or self.written.get(port.tensor, Grid(F32))

    def _pin(self, op: ops.Op) -> tuple[list[Grid | None], Grid]:
        self.solution.aliases.add(op)
        grid = self.constraints.of[op].grid
        return ([grid], Grid(grid.type)) if grid else ([], Grid(op.inputs[0].type))

    def _share(self, op: ops.Op) -> tuple[list[Grid | None], Grid]:
        if op in self.grids.joins.zero_points:
            kinds = [self.grids.joins.part_type(op, x, self.written[x].type) for x in op.inputs]
            return [*map(Grid, kinds)], Grid(joined_type(op.inputs, kinds))
        if self.held.intersection(op.inputs):
            self.held.add(op.output)
        grid = self._kept_from_input(op) or self.classes.grid(op.output)
        if None in parts_of(grid, op):
            grid = Grid(self.grids.plain(op.output))
        return parts_of(grid, op), grid

    def _kept_from_input(self, op: ops.Op) -> Grid | None:
        """An op with one input, or one beside the zeros of a rule's own step, keeps the grid that arrives."""
        values, computed = reals(op), computed_reals(op)
        if op.copies and len(values) == 1 and not computed:
            return Grid(table_type(self.grids, op, values[0]))
        padded = op.output not in self.source.notes.origins and all(x.data is None or not x.data.any() for x in values)
        if not (len(computed) == 1 and (len(values) == 1 or padded)) and not (
            op.in_place and op.inputs[0].data is None
        ):
            return None
        grid = self.written[computed[0]]
        if grid.type.dtype.is_float and not op.copies:
            return None
        if grid.type.per_channel and not (op.keeps_channels and (len(values) == 1 or op.in_place)):
            return Grid(self.grids.plain(computed[0] if values[0].data is None else op.output))
        return grid

    def _compare(self, op: ops.Op) -> tuple[list[Grid | None], Grid]:
        """Against a constant, which becomes a threshold, any one scale will do."""
        computed, result = computed_reals(op), Grid(op.output.type)
        if len(computed) == 2:
            choose = self.grids.wide if self.constraints.wide.intersection(computed) else self.grids.plain
            return [Grid(max(map(choose, computed), key=lambda kind: kind.scale))] * 2, result
        now = self.written[computed[0]]
        grid = Grid(self.grids.widest(computed[0])) if now.type.dtype.is_float or now.type.per_channel else now
        return [grid if x.data is None else None for x in reals(op)], result

    def _float(self, op: ops.Op) -> tuple[list[Grid | None], Grid]:
        own, values = Grid(TensorType.plain(self.constraints.of[op].precision.activations)), reals(op)
        floats = {x: self.written[x] for x in computed_reals(op) if self.written[x].type.dtype.is_float}
        result = Grid(F32) if self.needs[op.output] & {Need.OUTPUT, DType.F32, Need.UNROUNDED} else own
        if op.passes_values:
            result = floats.get(values[0], result) if len(values) == 1 else result
            result = result if computed_reals(op) else own
            return [result] * len(values), result
        constant = own if op.reads is ops.Reads.PRODUCTS else Grid(F32)
        read: list[Grid | None] = [floats.get(x, own) if x.data is None else constant for x in values]
        return read, result if op.output.dtype.is_float else Grid(op.output.type)

    def _integer(self, op: ops.Op) -> tuple[list[Grid | None], Grid]:
        refusals.check_cancellation(self.constraints, op)
        refusals.check_rounding(self.ranges, op)
        kinds: dict[int, TensorType] = {}
        for index, x in enumerate(op.inputs):
            if x.dtype.is_float and x.data is None:
                kinds[index] = self._operand(op, index, any(kind.dtype is DType.I32 for kind in kinds.values()))
        result = self._result(op, list(kinds.values()))
        for index, x in enumerate(op.inputs):
            if x.dtype.is_float and x.data is not None:
                kinds[index] = constant_type(self.grids, op, x, next(iter(kinds.values()), None), result.type)
        return [Grid(kinds[index]) for index in sorted(kinds)], result

    def _operand(self, op: ops.Op, index: int, has_wide: bool) -> TensorType:
        """An input of an integer op, as it arrives if the op can take it so. A product has room for one wide factor."""
        x, constraint, grids = op.inputs[index], self.constraints.of[op], self.grids
        now, is_wide, matrix = self.written[x].type, x in self.constraints.wide, op.reads is ops.Reads.PRODUCTS
        if constraint.grid:
            self.solution.wrapping.add(op)
            return constraint.grid.type
        if now.dtype is DType.BOOL:
            return _TRUTH
        fine = constraint.precision.activations is DType.I16
        trained = op.matrix in self.source.notes.weight_steps and not op.depthwise
        channels = op.reads_channels and not trained
        fits = channels or not now.per_channel
        if (
            now.dtype in _SMALL
            and fits
            and (not matrix or fine or now.dtype is DType.U8 or x in self.ranges.pinned or x in self.held)
        ):
            return now
        may_be_wide = not (has_wide and op.reads in (ops.Reads.CURVES, ops.Reads.PRODUCTS))
        if is_wide and matrix and may_be_wide and self.constraints.splits(op, x):
            self.solution.halves[op] = Halves(index, grids.wide(op.output))
            return grids.wide(x)
        if op.reads_wide and may_be_wide and now.dtype is DType.I64:  # its bound is loose, and calibration's is not
            return grids.wide(x)
        if op.reads_wide and may_be_wide and now.dtype is DType.I32 and fits and (is_wide or not constraint.steps):
            return now
        if op.reads_wide and may_be_wide and is_wide:
            return grids.wide(x)
        cheap = not fine and (matrix or (now.dtype not in _SMALL and Need.FINE not in self.needs[x]))
        kind = grids.narrow(x) if cheap else grids.plain(x)
        kind = grids.plain(x) if kind.per_channel and not channels else kind
        return now if kind.dtype is now.dtype and fits else kind

    def _result(self, op: ops.Op, given: list[TensorType]) -> Grid:
        y = op.output
        if not y.dtype.is_float:
            return Grid(y.type)
        grid, is_table = self.classes.grid(y), bool(self.constraints.of[op].steps)
        # Interpolating between a trained quantiser's steps would round twice.
        twice = grid.nudge is not None and grid.type.dtype is DType.U8 and [kind.dtype for kind in given] != [DType.U8]
        needless = grid.type.dtype is DType.I32 and y not in self.constraints.wide
        return (
            grid
            if self.grids.can_write(op, grid.type) and not (is_table and (twice or needless))
            else Grid(self.grids.widest(y))
        )
