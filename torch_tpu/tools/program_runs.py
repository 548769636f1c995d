"""Runs a call's programs again keeping every tensor, beside the float graph's values and the reference's."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from torch_tpu.backend.eager_gaps import Visit
from torch_tpu.backend.session import Call, Session
from torch_tpu.compiler.pipeline import DeviceStage, lower_stages
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.diagnostics.dumps import graph_tensors
from torch_tpu.fx_ir.graph import layer_of, run
from torch_tpu.ir import ops
from torch_tpu.ir.float_graph import FloatGraph, Pin
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning import plan


class StageRun(NamedTuple):
    """One program of a call. By tensor name, `truth` has the float graph's values and `stored` the device's.

    `nodes` has the float graph's node for each name in `truth`.
    """

    source: FloatGraph
    stage: DeviceStage
    truth: dict[str, np.ndarray]
    stored: dict[str, np.ndarray]
    mismatches: list[str]
    nodes: dict[str, fx.Node]


class GraphRun(NamedTuple):
    """One float graph of a call, with the value of each of its nodes."""

    graph: fx.Graph
    values: dict[fx.Node, Any]
    stages: list[StageRun]


def graph_runs(call: Call, checked: bool = True) -> Iterator[GraphRun]:
    """Unless `checked`, the reference does not run, and no mismatch is reported."""
    return (_graph_run(call.session, visit, checked) for visit in call.visits if visit.variant.compiled)


def stage_runs(call: Call) -> Iterator[StageRun]:
    return (stage for graph_run in graph_runs(call) for stage in graph_run.stages)


def _graph_run(session: Session, visit: Visit, checked: bool) -> GraphRun:
    captured, compiled, inputs = visit.variant.captured, visit.variant.compiled, visit.inputs or []
    assert captured is not None and compiled is not None
    graph = session.float_graph(captured)
    floats = {node: node.meta["value"] for node in graph.nodes if node.op == "get_attr"}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        run(graph, inputs, floats.__setitem__)
    keyed = {layer_of(node).key: node for node, value in floats.items() if isinstance(value, torch.Tensor)}
    values, stages = {**dict(enumerate(inputs)), **compiled.constants}, []
    for step, (_, source) in zip(compiled.steps, lower_stages(graph)[0], strict=True):
        given = [values[number] for number in step.inputs]
        results = step.run(given)
        values.update(zip(step.outputs, results, strict=True))
        if source is None or not isinstance(step.run, DeviceStage):
            continue
        truth, nodes = {}, {}
        for tensor, (layer, order, _) in source.notes.origins.items():
            if order is not None and (node := keyed.get(layer.key)) is not None:
                value = np.atleast_1d(floats[node].numpy())
                if value.ndim == len(order) and value.transpose(order).shape == tensor.shape:
                    truth[tensor.name], nodes[tensor.name] = value.transpose(order), node
        truth |= _as_trained(source, step.run, truth)
        stored, outputs = _device_tensors(step.run, given)
        mismatches = _mismatches(step.run, stored, outputs, results) if checked else []
        stages.append(StageRun(source, step.run, truth, stored, mismatches, nodes))
    return GraphRun(graph, floats, stages)


def _as_trained(source: FloatGraph, stage: DeviceStage, truth: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A layer may write in the type of the trained quantiser after it. That rounding is the model's, and no error."""
    nudges, rounded = {op.type: op.nudge for op in source.graph.ops if isinstance(op, Pin)}, {}
    for name, x in graph_tensors(stage.graph).items():
        if x.type in nudges and name in truth and truth[name].dtype.kind == "f":
            kind, scale = x.type, np.asarray(x.type.scale, np.float32)
            steps = np.rint(truth[name] / scale + np.float32(nudges[kind]))
            rounded[name] = scale * steps.clip(kind.qmin - kind.zero_point, kind.qmax - kind.zero_point)
    return rounded


def _device_tensors(
    stage: DeviceStage, inputs: Sequence[torch.Tensor]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Every tensor as the device computes it when planned to keep them all, and that run's outputs."""
    graph = stage.graph
    executable = plan(graph, stage.settings.policy.target, keep_all=True)
    trace = Device(executable).trace([x.numpy() for x in inputs], threads=torch.get_num_threads())
    places = {place.name: place for place in executable.placements if place.memory == 0 and place.strides}

    def read(x: Tensor) -> np.ndarray:
        return np.ndarray(x.shape, x.dtype.numpy, trace.ddr, places[x.name].offset, places[x.name].strides)

    tensors = (*(port.tensor for port in graph.inputs), *(y for op in graph.ops for y in op.outputs))
    stored = {x.name: read(x) for x in tensors}
    for port, x in list(zip(graph.inputs, inputs, strict=True))[len(graph.arguments) :]:  # the run overwrote these
        stored[port.tensor.name] = reference.upload(port, x.numpy())
    return stored, trace.outputs


def _mismatches(
    stage: DeviceStage, stored: dict[str, np.ndarray], kept: Sequence[np.ndarray], results: Sequence[torch.Tensor]
) -> list[str]:
    graph, found = stage.graph, []
    for op in filter(_is_exact, graph.ops):
        expected = reference.run_op(op, [stored[x.name] if x.data is None else x.data for x in op.inputs])
        pairs = zip(op.outputs, expected, strict=True)
        if not all(np.array_equal(want, stored[y.name], equal_nan=y.dtype.is_float) for y, want in pairs):
            found.append(op.name)
    if all(map(_is_exact, graph.ops)):  # then the plan that calls use must give the very same outputs
        triples = zip(graph.outputs, kept, results, strict=True)
        found += [port.name for port, own, y in triples if own.tobytes() != y.numpy().tobytes()]
    return found


def _is_exact(op: ops.Op) -> bool:
    if isinstance(op, Scan):
        return all(map(_is_exact, op.body.ops))
    return isinstance(op, ops.Movement | ops.Convert) or not any(x.dtype.is_float for x in op.inputs)
