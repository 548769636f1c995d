"""`compare`: the device against eager, layer by layer, and against the reference, bit by bit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tpu.backend.audit import tensors_in
from torch_tpu.backend.inspection import copied, inspect_call, precision_of
from torch_tpu.backend.pipeline import DeviceStage, lower_stages
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.device_sim import reference
from torch_tpu.device_sim.device import Device
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.diagnostics.similarity import similarity
from torch_tpu.frontend.graph import layer_of, run
from torch_tpu.frontend.tracer import widened
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning import plan
from torch_tpu.quant.float_graph import FloatGraph


class StageRun(NamedTuple):
    """One program of a call. By tensor name, `truth` has the float graph's values and `stored` the device's."""

    source: FloatGraph
    stage: DeviceStage
    truth: dict[str, np.ndarray]
    stored: dict[str, np.ndarray]
    mismatches: list[str]


def compare(compiled: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs the model on the device and in eager, and measures how far apart they are. The arguments are left alone."""
    return compare_call(session_of(compiled), args, kwargs)[0]


def compare_call(session: Session, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Comparison, Call]:
    call, result = inspect_call(session, args, kwargs)
    with torch.no_grad():
        own_args, own_kwargs = copied((tuple(args), dict(kwargs)))
        expected = list(tensors_in(session.eager(*own_args, **own_kwargs)))
    actual = [y for _, y in tensors_in(result)]
    if len(actual) != len(expected):
        raise TpuError(
            f"The device returned {len(actual)} tensors and eager {len(expected)}, so they took different branches. Try other inputs."
        )
    names = [path if path and not path[0].isdigit() else f"output.{path}".rstrip(".") for path, _ in expected]
    outputs = [
        similarity(name, widened(want).numpy(), widened(got).numpy())
        for name, (_, want), got in zip(names, expected, actual, strict=True)
    ]
    layers, mismatches = [], []
    for stage_run in stage_runs(call):
        layers += _layers(stage_run)
        mismatches += stage_run.mismatches
    return Comparison(layers, outputs, mismatches), call


def stage_runs(call: Call) -> Iterator[StageRun]:
    for visit in call.visits:
        captured, compiled = visit.variant.captured, visit.variant.compiled
        if captured is None or compiled is None:
            continue
        graph, floats = call.session.float_graph(captured), dict[str, Any]()
        inputs = visit.inputs or []
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            run(graph, inputs, lambda node, value, floats=floats: floats.setdefault(layer_of(node).key, value))  # type: ignore[misc]
        values = {**dict(enumerate(inputs)), **compiled.constants}
        for step, (_, source) in zip(compiled.steps, lower_stages(graph)[0], strict=True):
            given = [values[number] for number in step.inputs]
            results = step.run(given)
            values.update(zip(step.outputs, results, strict=True))
            if source is not None and isinstance(step.run, DeviceStage):
                truth = {
                    tensor.name: np.atleast_1d(floats[origin.layer.key].numpy()).transpose(origin.order)
                    for tensor, origin in source.notes.origins.items()
                    if origin.order is not None and isinstance(floats.get(origin.layer.key), torch.Tensor)
                }
                yield StageRun(source, step.run, truth, *_device_tensors(step.run, given, results))


def _device_tensors(
    stage: DeviceStage, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Every tensor as the device computes it when planned to keep them all, and the ops where the reference disagrees."""
    graph = stage.graph
    executable = plan(graph, stage.settings.policy.target, keep_all=True)
    trace = Device(executable).trace([x.numpy() for x in inputs], threads=torch.get_num_threads())
    places = {place.name: place for place in executable.placements if place.memory == 0 and place.strides}

    def read(x: Tensor) -> np.ndarray:
        if x.data is not None:
            return x.data
        return np.ndarray(x.shape, x.dtype.numpy, trace.ddr, places[x.name].offset, places[x.name].strides)

    stored = {
        x.name: read(x) for x in (*(port.tensor for port in graph.inputs), *(y for op in graph.ops for y in op.outputs))
    }
    mismatches = []
    for op in filter(_is_exact, graph.ops):
        expected = reference.run_op(op, [read(x) for x in op.inputs])
        if not all(
            np.array_equal(want, stored[y.name], equal_nan=y.dtype.is_float)
            for y, want in zip(op.outputs, expected, strict=True)
        ):
            mismatches.append(op.name)
    if all(map(_is_exact, graph.ops)):  # then the plan that calls use must give the very same outputs
        pairs = zip(graph.outputs, trace.outputs, results, strict=True)
        mismatches += [port.name for port, kept, y in pairs if kept.tobytes() != y.numpy().tobytes()]
    return stored, mismatches


def _is_exact(op: ops.Op) -> bool:
    if isinstance(op, Scan):
        return all(map(_is_exact, op.body.ops))
    return isinstance(op, ops.Movement | ops.Convert) or not any(x.dtype.is_float for x in op.inputs)


def _layers(stage_run: StageRun) -> Iterator[Layer]:
    for op in stage_run.stage.graph.ops:
        y = op.outputs[-1]
        if y.name in stage_run.truth and not isinstance(op, ops.Reshape | ops.Strided):
            truth, stored = stage_run.truth[y.name], stage_run.stored[y.name]
            found = similarity(
                op.name, truth, reference.dequantise(stored, y.type) if truth.dtype.kind == "f" else stored
            )
            yield Layer(op.name, found.cosine, found.euclidean, found.sqnr_db, op.kind, precision_of(op), op.source)
