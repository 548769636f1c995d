"""Gives the traced graph of one call the ports of a program: arguments and states in, results and new states out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from torch_tpu.backend.containers import stands_for_tensor
from torch_tpu.backend.eager_gaps import Visit
from torch_tpu.backend.module_paths import unwrapped
from torch_tpu.backend.session import Call
from torch_tpu.frontend.roles import remembered
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import add_constant, ancestors, duplicate, extract, inputs_of, layer_of, outputs_of
from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.layer import Layer
from torch_tpu.tools.export_state import Step

CUT = "end the program earlier with cut_at= (--cut-at on the command line)"
_NO_GRAPH = "  it has a graph break, or computes nothing"


class Whole(NamedTuple):
    """Its ports are in a `Graph`'s order. `writes` index the arguments, and `states` are the model's tensors."""

    graph: fx.Graph
    returned: nesting.Flat
    writes: list[int]
    states: list[torch.Tensor]


def whole_graph(step: Step, given: nesting.Flat, cut_at: Any) -> Whole:
    values = _Values(_first_visit(step.call, whole=cut_at is None))
    for name, x in zip(given.names, given.leaves, strict=True):
        if not isinstance(x, torch.Tensor) or not x.numel():
            raise TpuError(
                f"Input {name} is empty or not a tensor, which a program cannot take. Pass a tensor with values."
            )
    arguments = [values.before(x, name) for name, x in zip(given.names, given.leaves, strict=True)]
    held = {slot.value for slot in step.before.slots.values() if isinstance(slot.value, torch.Tensor)}
    nexts = {x: x for x in values.written if x in held and x not in set(given.leaves)}
    for path, (old, new) in step.rebound.items():
        values.before(old, path)
        nexts[old] = new
    if cut_at is None:
        returned = nesting.flatten(_plain(step.result))
        results = [values.after(y) for y in returned.leaves]
    else:
        results, returned = _cut(values.graph, cut_at)
    writes = [index for index, x in enumerate(given.leaves) if x in values.written and cut_at is None]
    outputs = [*results, *(values.after(given.leaves[index]) for index in writes)]
    successors = {values.before(old): values.after(new) for old, new in nexts.items()}
    live = set(remembered(outputs, successors))
    states = [x for x in nexts if values.before(x) in live]
    inputs = [*arguments, *map(values.before, states)]
    outputs += [successors[values.before(x)] for x in states]
    needed = ancestors(outputs)
    unknown = [x for x in states if len(step.call.visits) > 1 and not values.knows(nexts[x])]
    for x, node in values.inputs.items():
        if (node in needed and node not in inputs) or x in set(unknown):
            raise TpuError(
                f"The model reads {values.names[x]}, which changes between calls and is neither an argument nor a "
                "state that this graph computes. Pass it in as an argument."
            )
    return Whole(
        extract(inputs, (node for node in values.graph.nodes if node in needed), outputs), returned, writes, states
    )


def _first_visit(call: Call, whole: bool) -> Visit:
    breaks = [reason for visit in call.visits if (reason := visit.site.segment.break_reason)]
    if call.visits and call.visits[0].variant.captured and not (whole and (breaks or call.host_ops or call.visits[1:])):
        return call.visits[0]
    listed = "\n".join(f"  {cause}" for cause in (*(f"graph break: {reason}" for reason in breaks), *call.host_ops))
    raise TpuError(
        f"A program is one graph, and this model is not:\n{listed or _NO_GRAPH}\nRemove the cause, or {CUT}."
    )


class _Values:
    """A copy of a visit's graph, with the node for each real tensor before the call and after it."""

    def __init__(self, visit: Visit) -> None:
        assert visit.variant.captured is not None
        trace = visit.variant.captured.trace
        self.graph = duplicate(trace.graph)
        outputs, arguments = outputs_of(self.graph), [visit.args[position] for position in trace.positions]
        self.inputs = dict(zip(arguments, inputs_of(self.graph), strict=True))
        self.names = {visit.args[position]: visit.site.segment.name_of(position) for position in trace.positions}
        self.written = {
            visit.args[position]: y for position, y in zip(trace.mutated, outputs[len(trace.results) :], strict=False)
        }
        produced = (y for y in visit.results if isinstance(y, torch.Tensor))
        self._results = dict(zip(produced, outputs, strict=False))
        for node in self.inputs.values():
            node.meta.pop("carried", None)

    def before(self, x: torch.Tensor, name: str = "") -> fx.Node:
        if x not in self.inputs:
            with self.graph.inserting_before(next(iter(self.graph.nodes))):
                self.inputs[x], self.names[x] = self.graph.placeholder("unused"), name
            self.inputs[x].meta.update(shape=tuple(x.shape), dtype=widened(x).dtype, layer=Layer(name))
        return self.inputs[x]

    def knows(self, y: torch.Tensor) -> bool:
        return y in self._results or y in self.inputs

    def after(self, y: torch.Tensor) -> fx.Node:
        """A result may also be another tensor object for the same values, as a quantised tensor's `value` is."""
        same = (node for x, node in self._results.items() if x.is_set_to(y) and x.dtype == y.dtype)
        found = self.written.get(y) or self._results.get(y) or self.inputs.get(y) or next(same, None)
        if found is None:
            with self.graph.inserting_before(next(iter(self.graph.nodes))):
                found = add_constant(self.graph, widened(y).clone())
        return found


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
