"""`refine`: walks the float and the quantised model side by side, and rounds each layer on the data that reaches it."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.progress import Progress
from torch import fx

from torch_tpu.backend.eager_gaps import Visit
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.backend.shape_cache import Variant
from torch_tpu.compiler.pipeline import lower_stages
from torch_tpu.fx_ir.graph import inputs_of, run
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.float_graph import FloatGraph
from torch_tpu.ir.tensors import DType, Tensor
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.quantise import quantise
from torch_tpu.quant.types.ranges import Ranges
from torch_tpu.quant.weights.cache import WeightCache
from torch_tpu.quant.weights.integers import Refinement, recipe_of
from torch_tpu.quant.weights.moments import Moments
from torch_tpu.quant.weights.rounding import round_weights
from torch_tpu.tools.batches import arguments_of, progress_bar, quiet_call, require_calibrated
from torch_tpu.tools.tuning.layer_errors import Pair, RefinedLayer, shortcut_of
from torch_tpu.tools.tuning.stepping import Stash, Walk

_ROWS = 32768  # output positions sampled for one layer


def refine(compiled: Any, batches: Any, *, progress: bool | None = None) -> CalibrationTable:
    """Rounds the weights and corrects the biases of a calibrated model again, to match float on these batches.

    A batch is a tensor, a tuple of arguments or a dict of keywords; no labels are needed, and the model's own weights
    are left alone. The result applies at once. It is in the returned table, and in the one that `calibrate` yielded.
    """
    session = session_of(compiled)
    require_calibrated(session, "refine")
    digest, before = session.check_weights(), session.settings.policy.calibration
    assert before is not None
    with (
        tempfile.TemporaryDirectory(prefix="torch_tpu_refine_") as folder,
        progress_bar(progress) as bar,
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        lanes = _Lanes(session, Stash(Path(folder)))
        for arguments in bar.track(arguments_of(session, batches), description="Reading batches"):
            lanes.add(quiet_call(session, arguments, tracing=True)[0])
        if not lanes.all:
            raise TpuError(
                "These batches reach no integer weights that refine could round: they are empty, or every convolution "
                "and linear layer is in float or keeps its trained integers. Use an integer precision, or skip refine."
            )
        refinements = _refine_all(lanes.all, session.settings.policy.scheme == "power_of_two", bar)
    after = replace(before, refinements=refinements, weights=digest or before.weights)
    session.configure(calibration=after)
    if session.table is not None and session.table._source is before:
        session.table._source = after
    return CalibrationTable(after)


class _Lane:
    """One program at one input shape, in float and quantised, with the layers that are still to be rounded."""

    def __init__(self, source: FloatGraph, policy: Policy, cache: WeightCache, stash: Stash) -> None:
        graph = quantise(source, policy, cache).graph
        real = [_sharing_constants(op, cache) for op in source.graph.ops]
        self.truth, self.actual = Walk(source.graph.inputs, real, stash), Walk(graph.inputs, graph.ops, stash)
        integer = {op.output.name: op for op in graph.ops}
        readers: dict[Tensor, list[ops.Op]] = {}
        for op in real:
            for x in op.inputs:
                readers.setdefault(x, []).append(op)
        ranges = Ranges(source, policy)

        def means(op: ops.Op) -> np.ndarray | None:
            channels = ranges.channels(op.inputs[0])
            return channels.mean if channels else None

        self.layers = [
            RefinedLayer(source.layer(op.output).key, op, twin, shortcut_of(op, readers.get(op.output, [])), means(op))
            for op, original in zip(real, source.graph.ops, strict=True)
            if isinstance(op, ops.Conv)
            and isinstance(original, ops.Conv)
            and isinstance(twin := integer.get(op.output.name), ops.Conv)
            and twin.weight.dtype in (DType.I4, DType.I8)
            and original.weight not in source.notes.weight_steps
        ][::-1]

    def samples(self, weights: torch.Tensor, share: float) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """For a share of the next layer's positions: a fold, the inputs in steps, and what the outputs lack on them."""
        layer, random = self.layers[-1], np.random.default_rng(0)
        self.truth.advance_to(layer.real.output.name)
        self.actual.advance_to(layer.real.output.name)
        other = layer.shortcut.tensor.name if layer.shortcut else ""
        is_ready = other in self.truth.values and other in self.actual.values
        for batch in range(self.truth.batches):
            given = self._pair(layer.real.inputs[0].name, layer.integer.inputs[0].name, batch)
            added = self._pair(other, other, batch) if is_ready else None
            for half, rows in layer.chosen_rows(share, random):
                yield (batch + half) % 2, *layer.sample(weights, rows, given, added)

    def _pair(self, exact: str, stored: str, batch: int) -> Pair:
        arrays = self.truth.values[exact][batch].read(), self.actual.values[stored][batch].read()
        return Pair(*arrays, self.actual.tensors[stored].type)

    def pass_layer(self, refinement: Refinement) -> None:
        layer = self.layers.pop()
        if self.layers:
            self.actual.advance_to(layer.real.output.name)
            self.actual.step(layer.with_weights(refinement))


def _sharing_constants(op: ops.Op, cache: WeightCache) -> ops.Op:
    """Lanes for many shapes then hold one copy of the float weights."""

    def shared(x: Tensor) -> Tensor:
        return x if x.data is None else cache.get(x, "shared", lambda same: same)

    op = replace(op, inputs=tuple(map(shared, op.inputs)))
    return replace(op, weight=shared(op.weight)) if isinstance(op, ops.Conv) else op


class _Stage(NamedTuple):
    """Values go by their nodes' names. The last stage has no `graph`, since nothing reads its float results."""

    graph: fx.Graph | None
    reads: list[str]
    writes: list[str]
    lane: _Lane | None


class _Lanes:
    """Sorts batches by the programs that they run. A program after a graph break or a host op gets float's inputs."""

    def __init__(self, session: Session, stash: Stash) -> None:
        self.session, self.stash, self.all = session, stash, list[_Lane]()
        self._stages: dict[Variant, tuple[list[str], list[_Stage]]] = {}

    def add(self, call: Call) -> None:
        for visit in call.visits:
            if visit.variant.captured is None or visit.inputs is None:
                continue
            if visit.variant not in self._stages:
                self._stages[visit.variant] = self._open(call, visit)
            names, stages = self._stages[visit.variant]
            values = dict(zip(names, visit.inputs, strict=True))
            for graph, reads, writes, lane in stages:
                given = [values[name] for name in reads]
                for walk in (lane.truth, lane.actual) if lane else ():
                    walk.add([x.numpy() for x in given])
                if graph is not None:
                    values.update(zip(writes, run(graph, given), strict=True))

    def _open(self, call: Call, visit: Visit) -> tuple[list[str], list[_Stage]]:
        policy = self.session.settings_for(call).policy
        assert policy.calibration is not None and visit.variant.captured is not None
        policy = replace(policy, calibration=replace(policy.calibration, refinements={}))
        graph = self.session.float_graph(visit.variant.captured)
        lowered, stages = lower_stages(graph)[0], []
        for number, (stage, source) in enumerate(lowered, 1):
            lane = _Lane(source, policy, visit.site.cache, self.stash) if source else None
            lane = lane if lane and lane.layers else None
            self.all += [lane] if lane else []
            reads, writes = ([node.name for node in nodes] for nodes in (stage.inputs, stage.outputs))
            stages.append(_Stage(stage.graph if number < len(lowered) else None, reads, writes, lane))
        return [node.name for node in inputs_of(graph)], stages


def _refine_all(lanes: list[_Lane], dyadic: bool, bar: Progress) -> dict[str, Refinement]:
    """Lanes that have reached the same layer pool their data."""
    done: dict[str, Refinement] = {}
    task = bar.add_task("Refining layers", total=len({layer.key for lane in lanes for layer in lane.layers}))
    while lanes:
        first = lanes[0].layers[-1]
        weights = first.weights()
        recipe = recipe_of(weights, first.bits, dyadic)
        together = [lane for lane in lanes if lane.layers[-1].key == first.key]
        if first.key not in done:
            done[first.key] = _refined(first, together, weights, recipe, dyadic)
            bar.advance(task)
        for lane in together:
            lane.pass_layer(done[first.key])
        lanes[:] = [lane for lane in lanes if lane.layers]
    return done


def _refined(layer: RefinedLayer, lanes: list[_Lane], rows: np.ndarray, recipe: str, dyadic: bool) -> Refinement:
    op = layer.real
    weights = torch.tensor(rows).view(op.groups, -1, op.depth)
    positions = sum(lane.truth.batches * lane.layers[-1].real.output.size for lane in lanes) / len(rows)
    moments = Moments(op.groups, op.depth, weights.shape[1])
    for lane in lanes:
        for sample in lane.samples(weights, min(_ROWS / positions, 1)):
            moments.add(*sample)
    usual = None if layer.means is None else layer.by_input(layer.means / layer.integer.inputs[0].type.scale)
    integers, scales, left = round_weights(weights, moments, math.prod(op.kernel), usual, layer.bits, dyadic)
    arrays = integers.to(torch.int8).reshape(rows.shape), scales.flatten(), left.flatten() * layer.unit
    return Refinement(recipe, layer.bits, *(x.contiguous().numpy() for x in arrays))
