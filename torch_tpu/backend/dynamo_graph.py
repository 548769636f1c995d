"""One graph from Dynamo, and tracing it for concrete arguments. It holds nothing of any one model."""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_tpu.backend import dynamo, dynamo_frames
from torch_tpu.backend.module_paths import Locator, ModelNames
from torch_tpu.frontend.naming import Namer
from torch_tpu.frontend.roles import Carried, Roles, needs_weights, place_of, remembered, scatter_into
from torch_tpu.frontend.sketch import Sketcher
from torch_tpu.frontend.tracer import Trace, Tracer, Untraceable, is_dense
from torch_tpu.fx_ir.graph import inputs_of, is_f32, layer_of, outputs_of, shape_of
from torch_tpu.importers.pytorch.ops import QUANTISER_OPS
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.garbage import uncollected
from torch_tpu.ir.graph import MAX_OPS
from torch_tpu.ir.layer import FROM_EAGER
from torch_tpu.ir.tensors import MAX_ELEMENTS
from torch_tpu.lowering.lower import KEPT

Counts = Counter[tuple[str, str]]


class Captured(NamedTuple):
    """`plain` holds the results that are not tensors, by position. `counts` go on to the call's next graph.

    `tracked` are the places, among the graph's outputs, of those that need gradients in eager. `growing` names
    a tensor that each call leaves longer than it found it.
    """

    trace: Trace
    plain: dict[int, Any]
    counts: Counts
    grad_mode: bool | None
    tracked: tuple[int, ...]
    roles: Roles
    growing: str | None


class Context(NamedTuple):
    """What a trace needs of the call. `passed` are the ids of its arguments, and `computed` of its graphs' results."""

    names: ModelNames
    counts: Counts
    passed: set[int]
    computed: set[int]
    by_caller: bool  # for the `Locator`


class _End(NamedTuple):
    """One of the arguments or results of Dynamo's graph."""

    is_result: int
    index: int  # type: ignore[assignment]


class Segment:
    """`rebound` has the arguments whose attribute or item the frame assigns to, each with the graph's node for its next
    value, if there is one. `attributes` are the Python numbers that the graph was traced with."""

    def __init__(self, module: fx.GraphModule) -> None:
        stored, returned, attributes = dynamo_frames.current_effects()
        self.attributes = {_name(parts): value for parts, value in attributes.items()}
        nodes = [*module.graph.find_nodes(op="placeholder")], [*module.graph.output_node().args[0]]  # type: ignore
        self.module, self.lifted = dynamo.lift_attributes(module)
        self.sources = dynamo.arguments_of(self.module)
        self.break_reason = dynamo_frames.break_reason(getattr(module, "compile_subgraph_reason", None))
        self.tracked_results, self.tracked_arguments = dynamo.gradients_of(self.module)
        self.written, self._captured = dynamo.written_arguments(self.module), False
        ends = {node: _End(is_result, index) for is_result in (0, 1) for index, node in enumerate(nodes[is_result])}
        self.returned = None if returned is None else {ends[node] for node in returned if node in ends}
        self.containers = {parts[:-1] for parts in stored}  # that the frame changes
        self.rebound = {
            position: ends.get(stored[source.parts])
            for position, source in enumerate(self.sources)
            if source.parts in stored
        }

    def name_of(self, position: int) -> str:
        return _name(self.sources[position].parts)

    @uncollected()
    def capture(self, args: Sequence[Any], weights: Mapping[int, str], context: Context) -> Captured:
        if self._captured:
            with contextlib.suppress(RuntimeError, IndexError, TpuError):  # some ops refuse a sketch's zeros
                return self._capture(args, weights, context, sketching=True)
        captured, self._captured = self._capture(args, weights, context, sketching=False), True
        return captured

    def _capture(self, args: Sequence[Any], weights: Mapping[int, str], context: Context, sketching: bool) -> Captured:
        names, counts = context.names, context.counts
        locator = Locator(names, self.module, self.sources, args, context.by_caller)
        self._check_limits(args, locator)
        tracer = Tracer(KEPT, Namer(counts), QUANTISER_OPS)
        tracer.sketcher = Sketcher() if sketching else None
        interpreter, plain = _Interpreter(self.module, tracer, locator), {}

        def tensors(*values: Any) -> list[torch.Tensor]:
            results = interpreter.run(*values)
            plain.update({i: y for i, y in enumerate(results) if y is None or isinstance(y, bool | int | float)})
            return [y for i, y in enumerate(results) if i not in plain]

        try:
            trace = tracer.trace(tensors, args, weights)
        except Untraceable as reason:
            place = tracer.namer.place
            raise Untraceable(str(reason), place.path or "the model", place.source) from None
        for position, node in zip(trace.positions, inputs_of(trace.graph), strict=True):
            if name := names.ports.get(id(args[position])):
                node.meta["layer"] = replace(layer_of(node), name=name)
            if not any(id(args[position]) in ids for ids in (context.passed, context.computed, names.tensors)):
                node.meta["layer"] = replace(layer_of(node), readers=(*layer_of(node).readers, FROM_EAGER))
        places = [place for place in range(len(trace.results) + len(plain)) if place not in plain]
        tracked = [place in self.tracked_results for place in places]
        tracked += [position in self.tracked_arguments for position in trace.mutated]
        tracked_places = tuple(place for place, wanted in enumerate(tracked) if wanted)
        owned = {position for position in trace.positions if id(args[position]) not in context.passed}
        trace, roles, growing = self._with_roles(trace, places, owned)
        return Captured(trace, plain, tracer.namer.counts, interpreter.grad_mode, tracked_places, roles, growing)

    def _with_roles(self, trace: Trace, places: list[int], owned: set[int]) -> tuple[Trace, Roles, str | None]:
        """Marks the float inputs that the graph carries to the next call. `owned` are the model's, not the caller's."""
        graph, results, growing = trace.graph, list(trace.results), None
        inputs, outputs = dict(zip(trace.positions, inputs_of(graph), strict=True)), outputs_of(graph)
        written = {position: place for place, position in enumerate(trace.mutated, len(results))}
        ends = {_End(1, index): place for place, index in enumerate(places)}
        ends |= {_End(0, position): place for position, place in written.items()}
        returned = {place for end, place in ends.items() if self.returned is None or end in self.returned}
        nexts = dict(written)
        for position, end in self.rebound.items():
            if position not in inputs or (end in ends and _is_whole_view(trace, ends[end], position)):
                continue
            old = inputs[position]
            new = (
                outputs[ends[end]] if end in ends else inputs.get(end.index, old) if end and not end.is_result else old
            )
            if (shape_of(new), new.meta["dtype"]) != (shape_of(old), old.meta["dtype"]):
                growing = self.name_of(position) if math.prod(shape_of(new)) > math.prod(shape_of(old)) else growing
            elif is_f32(old) and position not in written:
                nexts[position] = place = ends[end] if end in ends else place_of(graph, new)
                if place < len(results) and place not in returned:  # it keeps the device's values, as a program would
                    results[place] = results[place]._replace(view=None)
        outputs = outputs_of(graph)
        exact = {place for place in written.values() if not needs_weights(outputs[place])}
        read = outputs if self.break_reason else [outputs[place] for place in returned]
        live = remembered(read, {inputs[position]: outputs[place] for position, place in nexts.items()})
        for position, place in nexts.items():
            old = inputs[position]
            scatter = scatter_into(old, outputs[place]) if position in written else None
            is_state = position not in written or (position in owned and (place not in exact or old in live))
            if is_f32(old) and (is_state or (scatter and place not in exact)):
                rows = scatter and (scatter[0], place_of(graph, scatter[1]))
                old.meta["carried"] = Carried(self.name_of(position) or old.name, place, rows)
        return replace(trace, results=tuple(results)), Roles(frozenset(returned), frozenset(exact)), growing

    def _check_limits(self, args: Sequence[Any], locator: Locator) -> None:
        nodes = self.module.graph.nodes
        if len(nodes) > MAX_OPS:
            raise TpuError(
                f"The model has {len(nodes):,} ops, and the limit for one graph is {MAX_OPS:,}. Compile it in parts."
            )
        size, largest = dynamo.largest_result(self.module, args)
        if largest and size > MAX_ELEMENTS:
            what = "An input" if largest.op == "placeholder" else locator.place(largest).path or "A tensor"
            raise TpuError(
                f"{what} has {size:,} elements, and the limit is {MAX_ELEMENTS:,}. Use a smaller input or batch."
            )
        if not all(is_dense(x) for x in args if isinstance(x, torch.Tensor)):
            raise Untraceable("it reads a meta, sparse, nested or quantised tensor", "the model", "")


def _name(parts: dynamo_frames.Parts) -> str:
    return ".".join(parts[1:] if parts[:1] in (("self",), ("fn",), ("kwargs",)) else parts)


def _is_whole_view(trace: Trace, place: int, position: int) -> bool:
    """Whether a result is an argument that was written in place, as `self.total += x` assigns it."""
    view = trace.results[place].view if place < len(trace.results) else None
    return view is not None and view.position == position and position in trace.mutated


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and (index.start, index.stop, index.step) == (None, None, None)


def _without_trailing_slices(index: Any) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) and index else [index]
    while len(parts) > 1 and (parts[-1] is Ellipsis or _is_whole(parts[-1])):
        parts.pop()
    return parts


def _write_at(axis: int, x: torch.Tensor, index: Any, value: Any) -> None:
    """Assigns to the slice at a scalar tensor's position, as a scatter."""
    row = x.new_empty(x.shape[:axis] + x.shape[axis + 1 :])
    row[...] = value
    x[(*[slice(None)] * axis, _without_trailing_slices(index)[-1].reshape(1))] = row.unsqueeze(axis)


class _Interpreter(fx.Interpreter):
    """Tells the tracer where each node comes from, and opens the wrappers that matter only to autograd."""

    def __init__(self, module: fx.GraphModule, tracer: Tracer, locator: Locator) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.tracer, self.locator = tracer, locator
        self.grad_mode: bool | None = None

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            self.tracer.namer.place = self.locator.place(node)
            if dynamo.differentiates(node):
                raise Untraceable("it computes gradients")
        return getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.fetch_attr(target).state_dict():
            raise Untraceable("Dynamo hides the weights of this module")
        return super().call_module(target, args, kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None
        if target is torch._C._set_grad_enabled:
            self.grad_mode = args[0]
            return None
        if target is operator.setitem and (axis := self._computed_index(*args[:2])) is not None:
            return _write_at(axis, *args)
        if name in ("tag_activation_checkpoint", "wrap"):
            return self._inner(args[0])(*args[1:])
        if name == "autograd_function_apply":
            return self._inner(args[0])(*args[2:])[0]
        if name == "scan":
            body, states, sequences, extra = args
            if self.tracer.is_constant(extra):
                step, constants = (
                    self._inner(body, inside=True),
                    [x.float() if isinstance(x, torch.Tensor) else x for x in extra],
                )
                return self.tracer.scan(lambda *values: step(*values, *constants), states, sequences)
        return super().call_function(target, args, kwargs)

    def _computed_index(self, x: Any, index: Any) -> int | None:
        """The axis, if whole slices lead to one scalar tensor. PyTorch would read that as a Python number."""
        *before, last = _without_trailing_slices(index)
        is_scalar = isinstance(last, torch.Tensor) and not last.ndim and last.dtype in (torch.int32, torch.int64)
        if not isinstance(x, torch.Tensor) or not is_scalar or not all(map(_is_whole, before)):
            return None
        return None if self.tracer.is_constant(last) else len(before)

    def _inner(self, module: fx.GraphModule, inside: bool = False) -> Callable[..., Any]:
        return module.forward if inside else _Interpreter(module, self.tracer, self.locator).run
