"""`compare`: the device against eager, layer by layer, and against the reference, bit by bit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_tpu.backend.eager_gaps import tensors_in
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.device_sim import reference
from torch_tpu.diagnostics.blame import error_power, split_errors
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.diagnostics.dumps import graph_tensors
from torch_tpu.diagnostics.range_use import Spread, range_use, spread_of
from torch_tpu.diagnostics.similarity import Floors, Similarity, output_similarity, similarity
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import layer_of
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.precisions import PRECISIONS, precision_of
from torch_tpu.ir.tensors import Tensor
from torch_tpu.tools.inspection import copied, device_stages, inspect_call
from torch_tpu.tools.program_runs import GraphRun, StageRun, graph_runs, stage_runs

__all__ = ["StageRun", "compare", "stage_runs"]


def compare(compiled: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs the model on the device and in eager, and says how far apart they are and which layers are to blame.

    The arguments are left alone.
    """
    return compare_call(session_of(compiled), args, kwargs)[0]


def model_name(session: Session) -> str:
    """The name of the model's class, or of the function."""
    return type(session.root).__name__ if session.root is not None else getattr(session.eager, "__name__", "")


def compare_call(session: Session, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Comparison, Call]:
    call, result = inspect_call(session, args, kwargs)
    return comparison_of(call, compare_outputs(eager_result(session, args, kwargs), result)), call


def eager_result(session: Session, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    own_args, own_kwargs = copied((tuple(args), dict(kwargs)))
    with session.snapshot(args, kwargs) as before, torch.no_grad():
        return before.apart(session.eager(*own_args, **own_kwargs))


def compare_outputs(expected: Any, actual: Any) -> list[Similarity]:
    wanted, got = list(tensors_in(expected)), list(tensors_in(actual))
    if len(got) != len(wanted):
        raise TpuError(
            f"The device returned {len(got)} tensors and eager {len(wanted)}, so they took different branches. "
            "Try other inputs."
        )
    names = [path if path and not path[0].isdigit() else f"output.{path}".rstrip(".") for path, _ in wanted]
    return [
        output_similarity(name, widened(want).numpy(), widened(y).numpy())
        for name, (_, want), (_, y) in zip(names, wanted, got, strict=True)
    ]


def output_floors(
    session: Session, call: Call, cosine: float | None, euclidean: float | None, centred_cosine: float | None
) -> Floors:
    """Each that is None is that of the coarsest precision. They catch breakage; a working model is far above them.

    The centred cosine is the harsher figure, so it may fall twice as far from 1 as the plain one.
    """
    least_cosine, least_euclidean = parity_floors(session, call)
    cosine = least_cosine if cosine is None else cosine
    if centred_cosine is None:
        centred_cosine = max(round(2 * min(cosine, least_cosine) - 1, 9), -1)
    return Floors(cosine, least_euclidean if euclidean is None else euclidean, centred_cosine)


def parity_floors(session: Session, call: Call) -> tuple[float, float]:
    """The cosine and euclidean floors of the coarsest precision that was asked for, or under "auto" that ran."""
    policy = session.settings.policy
    used = {policy.precision, *(precision for _, precision in policy.overrides)}
    if "auto" in used:
        computing = (op for stage in device_stages(call) for op in stage.graph.walk())
        used = {precision_of(op) for op in computing if any(x.type.scale != 1 or x.dtype.is_float for x in op.inputs)}
    return min((PRECISIONS[name].floors for name in used), default=PRECISIONS["int8"].floors)


def comparison_of(call: Call, outputs: list[Similarity], effects: bool = True, checked: bool = True) -> Comparison:
    """Unless `checked`, it leaves out what only a reader needs: the reference's run, and the histograms."""
    layers, mismatches, spreads = [], [], dict[str, Spread]()
    for graph_run in graph_runs(call, checked):
        layers += _layers(graph_run, effects)
        mismatches += [name for stage in graph_run.stages for name in stage.mismatches]
        spreads.update(pair for stage in graph_run.stages if checked for pair in _spreads(stage))
    total = sum(error_power(layer.effect_db) for layer in layers) or 1.0
    layers = [replace(y, share=error_power(y.effect_db) / total) for y in layers]
    return Comparison(layers, outputs, mismatches, {y.key: spreads[y.key] for y in layers if y.key in spreads})


def _spreads(stage_run: StageRun) -> Iterator[tuple[str, Spread]]:
    for name, y in graph_tensors(stage_run.stage.graph).items():
        if name in stage_run.truth and (spread := spread_of(stage_run.truth[name], y.type)):
            yield layer_of(stage_run.nodes[name]).key, spread


def _layers(graph_run: GraphRun, effects: bool) -> list[Layer]:
    layers, actual = {}, {}
    for stage_run in graph_run.stages:
        for layer, name, values in _measured(stage_run):
            if (node := stage_run.nodes[name]) not in layers:
                exact = graph_run.values[node]
                layers[node], actual[node] = layer, torch.from_numpy(values).to(exact.dtype).reshape(exact.shape)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        splits = split_errors(graph_run.graph, graph_run.values, actual, effects)
    return [replace(layer, **splits[node]._asdict()) for node, layer in layers.items()]


def _measured(stage_run: StageRun) -> Iterator[tuple[Layer, str, np.ndarray]]:
    """Each quantised input and each layer that computes, with its tensor's name and real values, in ATen's order."""
    source, graph = stage_run.source, stage_run.stage.graph
    origins = {x.name: (x, origin) for x, origin in source.notes.origins.items()}
    keys = {op.output.name: source.notes.layers[op.output].key for op in source.graph.ops}
    parts, users = defaultdict(list), defaultdict(list)
    for op in graph.ops:
        if op.output.name in keys:
            parts[keys[op.output.name].partition("[")[0]].append(op)
    for op in source.graph.ops:
        for x in op.inputs:
            users[x].append(op)
    bodies = {op.name: op.body.ops for op in source.graph.ops if isinstance(op, Scan)}
    states = {old.tensor: state.name for state, old, _ in graph.state_ports}
    rounded = [port.tensor for port in graph.inputs if port.is_float and not port.tensor.dtype.is_float]
    for y in (*rounded, *(y for op in graph.ops for y in op.outputs)):
        if y.name not in stage_run.truth:
            continue
        (real, (layer, order, _)), exact, stored = origins[y.name], stage_run.truth[y.name], stage_run.stored[y.name]
        made_of = parts[layer.key.partition("[")[0]]
        own = [op for op in made_of if not isinstance(op, ops.Reshape | ops.Strided)]
        if own:
            main = max(own, key=lambda op: (op.macs, op.epilogue is not None))
            labels = main.kind, precision_of(main)
        elif y in rounded:
            labels = "input", f"int{8 * y.dtype.itemsize}"
        else:
            continue
        values = reference.dequantise(stored, y.type) if exact.dtype.kind == "f" else stored.copy()
        found = similarity(states.get(y, layer.name), exact, values)
        inside = [inner for op in own for inner in bodies.get(op.name, ())]
        near = [source.notes.layers[op.output].name for op in (*inside, *_readers(real, users))]
        yield (
            Layer(
                *(found.name, found.cosine, found.euclidean, found.sqnr_db, *labels, layer.source),
                **range_use(exact, stored, y.type)._asdict(),
                neighbours=tuple(dict.fromkeys(near)),
                key=layer.key,
                ops=tuple(op.name for op in made_of),
            ),
            y.name,
            values.transpose(np.argsort(order or ())),
        )


def _readers(x: Tensor, users: Mapping[Tensor, list[ops.Op]]) -> list[ops.Op]:
    """The ops that compute with a tensor's values, wherever copies take them."""
    found, pending = dict[ops.Op, None](), [x]
    while pending:
        for op in users[pending.pop()]:
            if op not in found:
                found[op] = None
                pending += [op.output] if op.passes_values else []
    return [op for op in found if not isinstance(op, ops.Movement)]
