"""`export`: one call of a model as one self-contained Program."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torch_tpu.backend.containers import stands_for_tensor
from torch_tpu.backend.module_paths import parameter_names, unwrapped
from torch_tpu.backend.session import Call, Session, session_of
from torch_tpu.compiler.pipeline import build_stage, lower_stages
from torch_tpu.compiler.simplify import simplify
from torch_tpu.diagnostics.comparison import Comparison
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import add_constant, ancestors, extract, inputs_of, layer_of, outputs_of
from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.graph import Port
from torch_tpu.ir.layer import Layer
from torch_tpu.lowering.lower import lower
from torch_tpu.lowering.pixel_input import from_pixels
from torch_tpu.program import Program
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.tools.comparison import compare_call
from torch_tpu.tools.inspection import copied, inspect_call

_NO_GRAPH = "  it has a graph break, or computes nothing"
_CUT = "end the program earlier with cut_at= (--cut-at on the command line)"


def export(
    compiled: Any,
    /,
    *args: Any,
    cut_at: str | Sequence[str] | None = None,
    pixel_input: Mapping[str, Any] | None = None,
    integer_outputs: bool = False,
    **kwargs: Any,
) -> Program:
    """The program for these arguments' shapes. It keeps the names and nesting of the inputs and outputs.

    `cut_at` names modules or layers whose results become the outputs, in place of the model's own. With
    `pixel_input={"mean": ..., "std": ..., "layout": "nhwc"}` the first input is uint8 pixels, which the program itself
    takes to (pixel / 255 − mean) / std. With `integer_outputs` it returns integers; `Program.outputs` has their scales.
    """
    session = session_of(compiled)
    call, result = inspect_call(session, args, kwargs, tracing=True)
    imported: Any = session.root if type(session.root).__name__ == "OnnxModel" else None  # its file names the ports
    given = nesting.flatten_call(call.args, call.kwargs, imported.input_names if imported else _parameters(session))
    traced, returned = _whole_graph(call, result, given, cut_at)
    if imported and cut_at is None:
        returned = returned._replace(names=list(imported.output_names))
    settings = session.settings_for(call)
    graph = simplify(traced, settings.policy.may_quantise)
    source = lower(graph).graph
    if source is None:
        listed = (
            "\n".join(f"  {op}" for op in lower_stages(graph)[1])
            or "  an input or output has a dtype or rank that the device lacks"
        )
        raise TpuError(f"A program cannot hold ops that run on the host:\n{listed}\nReplace them, or {_CUT}.")
    inputs = _named(source.graph.inputs, given)
    source = replace(source, graph=replace(source.graph, inputs=inputs, outputs=_named(source.graph.outputs, returned)))
    if pixel_input is not None:
        source = from_pixels(source, pixel_input, settings.policy.may_quantise)
    stage = build_stage(source, settings, call.visits[0].site.cache, integer_outputs)
    program = Program(stage.program._executable, input_spec=given.spec, output_spec=returned.spec)
    program._table = settings.policy.calibration and CalibrationTable(settings.policy.calibration)
    if cut_at is None:
        program._compare = _comparer(session, copied((args, kwargs)))
    return program


def _parameters(session: Session) -> list[str]:
    """The module that torch.export.unflatten gives takes *args, and keeps their names apart."""
    if calls := getattr(session.root, "module_call_graph", None):
        return list(calls[0].signature.forward_arg_names or ())
    return parameter_names(session.eager if session.root is None else session.root.forward)


def _comparer(session: Session, arguments: Any) -> Callable[[], Comparison | None]:
    """Compares for the report, when asked, if the model is still there and still the one that was exported."""
    alive, settings, digest = weakref.ref(session), session.settings, session.check_weights(*arguments)

    def compare() -> Comparison | None:
        if (now := alive()) is None or now.is_training or now.collector or now.settings is not settings:
            return None
        return compare_call(now, *arguments)[0] if now.check_weights(*arguments) == digest else None

    return compare


def _named(ports: Sequence[Port], flat: nesting.Flat) -> tuple[Port, ...]:
    triples = zip(ports, flat.names, flat.leaves, strict=True)
    return tuple(replace(port, name=name, dtype=str(x.dtype).removeprefix("torch.")) for port, name, x in triples)


def _whole_graph(call: Call, result: Any, given: nesting.Flat, cut_at: Any) -> tuple[fx.Graph, nesting.Flat]:
    """The traced graph, with one input for each tensor of the call and one output for each that it returns."""
    breaks = [reason for visit in call.visits if (reason := visit.site.segment.break_reason)]
    visit = call.visits[0] if call.visits else None
    if (
        visit is None
        or visit.variant.captured is None
        or (cut_at is None and (breaks or call.host_ops or len(call.visits) > 1))
    ):
        listed = "\n".join(f"  {cause}" for cause in (*(f"graph break: {reason}" for reason in breaks), *call.host_ops))
        raise TpuError(
            f"A program is one graph, and this model is not:\n{listed or _NO_GRAPH}\nRemove the cause, or {_CUT}."
        )
    trace = visit.variant.captured.trace
    graph = extract(
        inputs_of(trace.graph), (n for n in trace.graph.nodes if n.op == "call_function"), outputs_of(trace.graph)
    )
    placeholders = {
        id(visit.args[position]): node for position, node in zip(trace.positions, inputs_of(graph), strict=True)
    }
    with graph.inserting_before(next(iter(graph.nodes))):
        for name, x in zip(given.names, given.leaves, strict=True):
            if not isinstance(x, torch.Tensor) or not x.numel():
                raise TpuError(
                    f"Input {name} is empty or not a tensor, which a program cannot take. Pass a tensor with values."
                )
            if id(x) not in placeholders:
                node = placeholders[id(x)] = graph.placeholder("unused")
                node.meta.update(shape=tuple(x.shape), dtype=widened(x).dtype, layer=Layer(name))
        if cut_at is None:
            returned = nesting.flatten(_plain(result))
            produced = (y for y in visit.results if isinstance(y, torch.Tensor))
            known = {**placeholders, **{id(y): node for y, node in zip(produced, outputs_of(graph), strict=False)}}
            known.update({y.data_ptr(): known[id(y)] for y in visit.results if id(y) in known and call.session.copies})
            outputs = [
                known.get(id(y)) or known.get(y.data_ptr()) or add_constant(graph, widened(y)) for y in returned.leaves
            ]
        else:
            outputs, returned = _cut(graph, cut_at)
    if cut_at is not None and (table := call.session.settings.policy.calibration):
        read = ancestors([x for y in outputs for x in y.all_input_nodes])
        outputs = [_branched(y, table.entries, {}) if y in read else y for y in outputs]
    inputs = [placeholders[id(x)] for x in given.leaves]
    needed = ancestors(outputs)
    for position, node in zip(trace.positions, inputs_of(trace.graph), strict=True):
        if (copy := placeholders[id(visit.args[position])]) in needed and copy not in inputs:
            name = ".".join(visit.site.segment.sources[position].parts[1:]) or node.name
            raise TpuError(
                f"The model reads {name}, which changes between calls and is no argument. Pass it in as one."
            )
    return extract(inputs, (node for node in graph.nodes if node in needed), outputs), returned


def _plain(result: Any) -> Any:
    """Brevitas's quantised tensors count as their values."""
    if not any(map(stands_for_tensor, pytree.tree_leaves(result, stands_for_tensor))):
        return result
    return pytree.tree_map(lambda y: y.value if stands_for_tensor(y) else y, result, is_leaf=stands_for_tensor)


def _cut(graph: fx.Graph, cut_at: str | Sequence[str]) -> tuple[list[fx.Node], nesting.Flat]:
    """A module's results are its nodes that something outside it reads."""
    nodes = [node for node in graph.nodes if node.meta.get("layer") and "shape" in node.meta]
    found: dict[str, list[fx.Node]] = {}
    for name in [cut_at] if isinstance(cut_at, str) else cut_at:
        path = unwrapped(str(name))
        inside = {
            node for node in nodes if any(own == path or own.startswith(f"{path}.") for own in layer_of(node).paths)
        }
        found[name] = [node for node in nodes if node in inside and not inside.issuperset(node.users)]
        if not found[name]:
            paths = [own.split(".") for node in nodes for own in layer_of(node).paths if own]
            known = dict.fromkeys(".".join(parts[: n + 1]) for parts in paths for n in range(len(parts)))
            raise TpuError(
                f"Cannot cut at {name!r}: nothing of that name runs before the first graph break. "
                f"{suggestion(name, known)}"
            )
    if not found:
        raise TpuError("cut_at is empty. Name at least one module or layer.")
    blanks = {name: [torch.empty(0, dtype=node.meta["dtype"]) for node in group] for name, group in found.items()}
    nested = {name: group[0] if len(group) == 1 else tuple(group) for name, group in blanks.items()}
    return [node for group in found.values() for node in group], nesting.flatten(
        nested[cut_at] if isinstance(cut_at, str) else nested
    )


def _branched(node: fx.Node, observed: Container[str], copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """The node, computed again from the last values that calibration saw.

    A result that is fused into a later op has no range, so it cannot be stored. Its copy leaves from accumulators.
    """
    if node.op != "call_function" or layer_of(node).key in observed:
        return node
    if node not in copies:
        inputs = {x: _branched(x, observed, copies) for x in node.all_input_nodes}
        with node.graph.inserting_after(node):
            copies[node] = node.graph.node_copy(node, inputs.__getitem__)
    return copies[node]
