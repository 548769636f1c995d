"""The fourth pass: the graph on tensors of their final types, with an op for each conversion."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, affine
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import F32, DType, Tensor, TensorType
from torch_tpu.quant.scales import stored
from torch_tpu.quant.types.constraints import Grid
from torch_tpu.quant.types.solve import Halves, Solution
from torch_tpu.quant.weights.cache import WeightCache
from torch_tpu.quant.weights.integers import Recipe

_HALF_STEP = 2**15  # of the high half of a wide tensor, in the whole's steps


class Typed(NamedTuple):
    """Its ops still hold real weights, factors and formulas. Tensors keep the float graph's names.

    By the name of an op's output, `weights` says how to store the op's, `nudges` marks a trained quantiser, and
    `wrapping` a formula that reads a phase.
    """

    graph: Graph
    weights: dict[str, Recipe]
    nudges: dict[str, float]
    wrapping: set[str]


def convert(source: FloatGraph, solution: Solution, cache: WeightCache) -> Typed:
    converter = _Converter(source, solution, cache)
    return Typed(
        converter.graph(source.graph), converter.weights, converter.nudges, {op.output.name for op in solution.wrapping}
    )


def _serves(given: Grid, wanted: Grid) -> bool:
    """Values on a grid stay where they are under any rounding, but not under a nudge of half a step or more."""
    return given == wanted or (given.type == wanted.type and abs(wanted.nudge or 0.0) < 0.5)


class _Converter:
    def __init__(self, source: FloatGraph, solution: Solution, cache: WeightCache) -> None:
        self.source, self.solution, self.cache = source, solution, cache
        self.ops: list[ops.Op] = []
        self.typed: dict[Tensor, Tensor] = {}
        self.copies: dict[tuple[Tensor, Grid], Tensor] = {}
        self.names = {x.name for x in source.notes.layers}
        self.weights: dict[str, Recipe] = {}
        self.nudges: dict[str, float] = {}

    def graph(self, source: Graph) -> Graph:
        outer, self.ops = self.ops, []
        inputs = tuple(replace(port, tensor=self._written(port.tensor)) for port in source.inputs)
        for op in source.ops:
            self._rewrite(op)
        outputs = tuple(map(self._leaving, source.outputs))
        done, self.ops = self.ops, outer
        return replace(source, inputs=inputs, ops=tuple(done), outputs=outputs)

    def _leaving(self, port: Port) -> Port:
        return replace(port, tensor=self._read(port.tensor, self.solution.leaving.get(port)))

    def _written(self, x: Tensor) -> Tensor:
        kind, nudge = self.solution.written[x]
        self.typed[x] = replace(x, type=kind)
        self.nudges |= {} if nudge is None else {x.name: nudge}
        return self.typed[x]

    def _rewrite(self, op: ops.Op) -> None:
        solution, grids = self.solution, iter(self.solution.read[op])
        inputs = tuple(self._read(x, next(grids) if x.dtype.is_float else None) for x in op.inputs)
        if op in solution.aliases:
            self.typed[op.output] = inputs[0]
            return
        body = {"body": self.graph(solution.bodies[op])} if op in solution.bodies else {}
        typed = replace(op, inputs=inputs, outputs=tuple(map(self._written, op.outputs)), **body)  # type: ignore[arg-type]
        steps = self._in_halves(typed, solution.halves[op]) if op in solution.halves else [typed]
        self.weights |= {step.output.name: solution.weights[op] for step in steps if op in solution.weights}
        self.ops += steps

    def _read(self, x: Tensor, grid: Grid | None) -> Tensor:
        if grid is None or (x.data is None and _serves(self.solution.written[x], grid)):
            return self.typed.get(x, x)
        if (x, grid) not in self.copies:
            y = self._tensor(x, grid.type.dtype.value, grid.type)
            self.copies[x, grid] = self._converted(x, y, grid.nudge) if x.data is None else self._stored(x, y, grid)
        return self.copies[x, grid]

    def _tensor(self, like: Tensor, role: str, kind: TensorType) -> Tensor:
        name = f"{like.name}.{role}"
        while name in self.names:
            name += "'"
        self.names.add(name)
        return Tensor(name, like.shape, kind)

    def _stored(self, constant: Tensor, y: Tensor, grid: Grid) -> Tensor:
        def make(x: Tensor) -> Tensor:
            assert x.data is not None
            real = x.data + grid.nudge * np.array(y.type.scale) if grid.nudge else x.data
            return replace(y, data=stored(real, y.type))

        return self.cache.get(constant, (grid, y.name), make)

    def _converted(self, original: Tensor, y: Tensor, nudge: float | None) -> Tensor:
        x, source = self.typed[original], self.source.layer(original).source
        if x.dtype.is_float and nudge:
            shifting = ops.WeightedSum(epilogue=affine(1.0, shift=nudge * np.array(y.type.scale)))
            x = self._emit(shifting, source, (x,), self._tensor(x, "nudged", F32))
        elif nudge is not None:
            self.nudges[y.name] = nudge
        return self._emit(ops.Convert(), source, (x,), y)

    def _emit(self, op: ops.Op, source: str, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        self.ops.append(replace(op, name=y.name, source=source, inputs=inputs, outputs=(y,)))
        return y

    def _in_halves(self, op: ops.Op, halves: Halves) -> list[ops.Op]:
        """A product is linear in each factor, so a wide one is the sum of two that the matrix unit can read."""
        x, end = op.inputs[halves.place], op.epilogue
        assert isinstance(end, Affine) and isinstance(x.type.scale, float)
        kinds = (TensorType(DType.I16, x.type.scale * step, 0, -32767, 32767) for step in (_HALF_STEP, 1))
        high, low = (self._tensor(x, role, kind) for role, kind in zip(("high", "low"), kinds, strict=True))
        self._emit(ops.Convert(), op.source, (x,), high)
        self._emit(ops.WeightedSum(epilogue=affine(1.0, -1.0)), op.source, (x, high), low)
        products = []
        for half, role, shift in ((high, "high", end.shift), (low, "low", np.zeros_like(end.shift))):
            y, inputs = (
                self._tensor(op.output, role, halves.type),
                (*op.inputs[: halves.place], half, *op.inputs[halves.place + 1 :]),
            )
            products.append(
                replace(op, name=y.name, inputs=inputs, outputs=(y,), epilogue=Affine(end.scale, shift, UNBOUNDED))
            )
        both, total = tuple(step.output for step in products), replace(affine(1.0, 1.0), clamp=end.clamp)
        return [
            *products,
            ops.WeightedSum(name=op.name, source=op.source, inputs=both, outputs=op.outputs, epilogue=total),
        ]
