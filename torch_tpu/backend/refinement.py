"""`refine`: walks the float and the quantised model side by side, and rounds each layer on the data that reaches it."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.progress import Progress
from torch import fx

from torch_tpu.backend.batches import arguments_of, progress_bar, quiet_call, require_calibrated
from torch_tpu.backend.pipeline import lower_stages
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.backend.site import Variant
from torch_tpu.backend.stepping import Stash, Walk
from torch_tpu.device_sim import reference
from torch_tpu.frontend.graph import inputs_of, run
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.tensors import DType, Tensor
from torch_tpu.lowering.quantise import quantise
from torch_tpu.quant.float_graph import FloatGraph
from torch_tpu.quant.moments import Moments, patches
from torch_tpu.quant.multipliers import requant
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.rounding import round_weights
from torch_tpu.quant.survey import Survey
from torch_tpu.quant.table import CalibrationTable
from torch_tpu.quant.weights import Refinement, WeightCache, folded_rows, recipe_of

_ROWS = 32768  # output positions sampled for one layer
_CHUNK = 2**22  # elements of the patches that are gathered at once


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


class _Shortcut(NamedTuple):
    """A tensor that is added to a layer's output, and what one unit of it is worth in the layer's accumulators."""

    tensor: Tensor
    worth: np.ndarray


class _Layer(NamedTuple):
    key: str
    real: ops.Conv
    integer: ops.Conv
    shortcut: _Shortcut | None
    means: np.ndarray | None  # of the input's channels, in calibration

    @property
    def bits(self) -> int:
        return 4 if self.integer.weight.dtype is DType.I4 else 8

    @property
    def unit(self) -> float:
        """The real value of one step of the input, unless that is folded into the weights."""
        scale = self.integer.inputs[0].type.scale
        return 1.0 if isinstance(scale, tuple) else scale

    def by_input(self, values: Any) -> torch.Tensor:
        """From one value, or one for each channel, to [groups, 1, depth]."""
        channels = torch.tensor(values, dtype=torch.float32).expand(self.real.inputs[0].shape[-1])
        return channels.reshape(self.real.groups, 1, -1).repeat(1, 1, math.prod(self.real.kernel))

    def weights(self) -> np.ndarray:
        kind = self.integer.inputs[0].type
        return folded_rows(self.real.weight, self.real.groups, np.array(kind.scale) if kind.per_channel else None)

    def with_weights(self, refinement: Refinement) -> ops.Conv:
        weight, correction = refinement.weight(self.integer.weight)
        op, end, before = replace(self.integer, weight=weight), self.real.epilogue, self.integer.epilogue
        assert isinstance(end, Affine) and isinstance(before, Requant)
        factors, shift = np.array(weight.type.scale) * self.unit * end.scale, end.shift + correction * end.scale[0]
        return replace(
            op, epilogue=requant(factors, shift, end.clamp, op.term_bounds(), op.output.type, before.rounding)
        )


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
        survey = Survey(source, policy)

        def means(op: ops.Op) -> np.ndarray | None:
            channels = survey.channels(op.inputs[0])
            return channels.mean if channels else None

        self.layers = [
            _Layer(survey.layer(op.output).key, op, twin, _shortcut(op, readers.get(op.output, [])), means(op))
            for op, original in zip(real, source.graph.ops, strict=True)
            if isinstance(op, ops.Conv)
            and isinstance(original, ops.Conv)
            and isinstance(twin := integer.get(op.output.name), ops.Conv)
            and not twin.weight.dtype.is_float
            and original.weight not in source.notes.weight_steps
        ][::-1]

    def samples(self, weights: torch.Tensor, share: float) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """For a share of the next layer's positions: a fold, the inputs in steps, and what the outputs lack on them."""
        _, real, integer, shortcut, _ = layer = self.layers[-1]
        self.truth.advance_to(real.output.name)
        self.actual.advance_to(real.output.name)
        if shortcut and not all(shortcut.tensor.name in walk.values for walk in (self.truth, self.actual)):
            shortcut = None
        kind, random = integer.inputs[0].type, np.random.default_rng(0)
        steps = layer.by_input(kind.scale)
        inputs = zip(self.truth.read(real.inputs[0]), self.actual.read(integer.inputs[0]), strict=True)
        for batch, (exact, stored) in enumerate(inputs):
            added = shortcut and [walk.values[shortcut.tensor.name][batch].read() for walk in (self.truth, self.actual)]
            for half, rows in _chosen_rows(real, share, random):
                seen = patches(real, stored, rows, kind.zero_point)
                errors = patches(real, exact, rows).div_(steps).sub_(seen) @ weights.mT
                if shortcut and added:
                    missing = self._missing(shortcut, added, rows) / layer.unit
                    errors += missing.view(len(rows), real.groups, -1).transpose(0, 1)
                if not errors.sum().isfinite():
                    raise TpuError(f"{real.name}: its input holds NaN or infinity. Drop or repair that batch.")
                yield (batch + half) % 2, seen, errors

    def _missing(self, shortcut: _Shortcut, added: list[np.ndarray], rows: np.ndarray) -> torch.Tensor:
        """The shortcut's error within its range. That range leaves out, on purpose, values that the sum would clamp."""
        exact, stored = (x.reshape(-1, x.shape[-1])[rows] for x in added)
        kind = self.actual.tensors[shortcut.tensor.name].type
        if not kind.dtype.is_float:
            exact = exact.clip(*((q - kind.zero_point) * np.float32(kind.scale) for q in (kind.qmin, kind.qmax)))
        return torch.from_numpy((exact - reference.dequantise(stored, kind)) * shortcut.worth)

    def pass_layer(self, refinement: Refinement) -> None:
        layer = self.layers.pop()
        if self.layers:
            self.actual.advance_to(layer.real.output.name)
            self.actual.step(layer.with_weights(refinement))


def _chosen_rows(op: ops.Conv, share: float, random: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
    """Some of a batch's output positions, in chunks, each with the half of the batch that it is from.

    The halves share no sample. A batch of one sample is all second half.
    """
    shape, chunk = op.output.shape, max(_CHUNK // (op.groups * op.depth), 64)
    positions, middle = math.prod(shape[:-1]), shape[0] // 2 * math.prod(shape[1:-1])
    chosen = np.sort(random.permutation(positions)[: math.ceil(share * positions)])
    for half, rows in enumerate((chosen[chosen < middle], chosen[chosen >= middle])):
        for start in range(0, len(rows), chunk):
            yield half, rows[start : start + chunk]


def _sharing_constants(op: ops.Op, cache: WeightCache) -> ops.Op:
    """Lanes for many shapes then hold one copy of the float weights."""

    def shared(x: Tensor) -> Tensor:
        return x if x.data is None else cache.get(x, "shared", lambda same: same)

    op = replace(op, inputs=tuple(map(shared, op.inputs)))
    return replace(op, weight=shared(op.weight)) if isinstance(op, ops.Conv) else op


def _shortcut(op: ops.Conv, readers: Sequence[ops.Op]) -> _Shortcut | None:
    """A layer that is only added to another tensor can make up for that tensor's error too."""
    if len(readers) != 1 or not isinstance(add := readers[0], ops.WeightedSum) or len(add.inputs) != 2:
        return None
    own, end, sum_end = add.inputs.index(op.output), op.epilogue, add.epilogue
    assert isinstance(end, Affine) and isinstance(sum_end, Affine)
    other, gain = add.inputs[1 - own], end.scale[0] * sum_end.scale[own]
    if (
        end.clamp != UNBOUNDED
        or other.shape != op.output.shape
        or (np.abs(gain) < np.abs(sum_end.scale[1 - own])).any()
    ):
        return None
    return _Shortcut(other, sum_end.scale[1 - own] / gain) if gain.all() else None


class _Lanes:
    """Sorts batches by the programs that they run. A program after a graph break or a host op gets float's inputs."""

    def __init__(self, session: Session, stash: Stash) -> None:
        self.session, self.stash, self.all = session, stash, list[_Lane]()
        self._stages: dict[Variant, list[tuple[fx.Graph | None, list[str], list[str], _Lane | None]]] = {}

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

    def _open(self, call, visit):
        policy = self.session.settings_for(call).policy
        policy = replace(policy, calibration=replace(policy.calibration, refinements={}))
        graph = self.session.float_graph(visit.variant.captured)
        lowered, stages = lower_stages(graph)[0], []
        for number, (stage, source) in enumerate(lowered, 1):
            lane = source and _Lane(source, policy, visit.site.cache, self.stash)
            lane = lane if lane and lane.layers else None
            self.all += [lane] if lane else []
            reads, writes = ([node.name for node in nodes] for nodes in (stage.inputs, stage.outputs))
            stages.append((stage.graph if number < len(lowered) else None, reads, writes, lane))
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


def _refined(layer: _Layer, lanes: list[_Lane], rows: np.ndarray, recipe: str, dyadic: bool) -> Refinement:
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
