"""What Dynamo's private API says about the frame that it is tracing, and how long it remembers a failure there."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C._dynamo.guards import DictGuardManager
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo import exc, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GlobalSource, LocalCellSource, LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._guards import Guard, Source

from torch_tpu.backend.first_sizes import GUESS
from torch_tpu.frontend.tracer import is_dense

Parts = tuple[str, ...]
OURS = ContextVar("torch_tpu is the backend of the frame being traced", default=False)
CUT = ContextVar[str | None]("why Dynamo cut the latest frame that ran", default=None)
_UNSAID = ("L", "G", "getattr", "_modules", "_parameters", "_buffers", "__dict__")
_trace_frame = InstructionTranslator.run


@functools.lru_cache(4096)
def parts_of(source: str) -> Parts:
    """L['self']._modules['a']._parameters['weight'] and getattr(L['self'], 'a').weight both give self, a, weight."""
    words = [quoted or bare for quoted, bare in re.findall(r"'([^']*)'|([^\s.,\[\]()']+)", source)]
    return tuple(word for word in words if word not in _UNSAID)


def guard_failures() -> None:
    InstructionTranslator.run = _trace  # type: ignore[method-assign,assignment]


def _trace(tracer: Any) -> None:
    """A guess at which sizes will change must cost no graph break or error, so it holds only in a frame with none."""
    if not OURS.get():
        return _trace_frame(tracer)
    if (guess := GUESS.get()) is None:
        return _trace_guarded(tracer)
    try:
        _trace_guarded(tracer)
        if not guess.used or (tracer.output.should_exit and not tracer.output.compile_subgraph_reason.graph_break):
            return None
    except Exception:
        if not guess.used:
            raise
    guess.withdraw()
    vars(tracer.speculation_log).pop("earlier_guards", None)
    raise exc.UnspecializeRestartAnalysis  # which starts again with nothing remembered


def _trace_guarded(tracer: Any) -> None:
    """Makes a graph break or a skip last only as long as its cause, such as a hook or a wrong argument.

    Dynamo would skip a function for good. It would also trace one again up to a break, and guard only what it read that
    second time. Here a skipped function becomes a guarded copy of itself, and every attempt's guards count.
    """
    output = tracer.output
    guards, ordered = vars(tracer.speculation_log).setdefault("earlier_guards", ([], set()))
    try:
        _trace_frame(tracer)
        reason = break_reason(output.compile_subgraph_reason)
    except exc.SpeculationRestartAnalysis:
        guards += [_lasting(guard, output) for guard in output.guards if guard.name]
        ordered |= output.guard_on_key_order
        raise
    except (exc.SkipFrame, exc.Unsupported, exc.UserError) as error:
        if tracer.one_graph or tracer.error_on_graph_break or error.frame_exec_strategy:
            raise
        output.output_instructions = bytecode.cleaned_instructions(tracer.f_code)
        reason = None if isinstance(error, exc.SkipFrame) else _skip_reason(error)
    output.guards.update(guards)
    # This one matters only to a backward pass. It runs Python on every call, and would swallow a Ctrl-C meanwhile.
    output.guards.inner -= {x for x in output.guards if x.create_fn is GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS}
    output.guard_on_key_order |= ordered
    if reason:
        given = (name for name in tracer.f_code.co_varnames if name in tracer.f_locals and name.isidentifier())
        output.guards.update([_guard(LocalSource(name), _kind) for name in given])
        _tell_when_run(output.output_instructions, reason)


def _lasting(guard: Guard, output: Any) -> Guard:
    """The guard for a later attempt. Dynamo's own check of a tensor holds only within the attempt that made it."""
    if guard.inner_create_fn() is not GuardBuilder.TENSOR_MATCH:
        return replace(guard)
    sizes = output.input_source_to_sizes_strides.get(guard.originating_source, {}).get("size", ())
    fixed = {axis: size for axis, size in enumerate(sizes) if isinstance(size, int)}

    def geometry(x: Any) -> Any:
        return is_dense(x) and (x.dtype, x.ndim, [x.shape[axis : axis + 1] for axis in fixed])

    return _guard(guard.originating_source, lambda x: isinstance(x, torch.Tensor) and geometry(x))


def _guard(source: Source, feature: Callable[[Any], Any]) -> Guard:
    def add(builder: Any, guard: Guard) -> None:
        expected = feature(builder.get(guard))
        manager, name, check = builder.get_guard_manager(guard), guard.name, feature
        if isinstance(manager, DictGuardManager):  # it takes no check of its own, so the frame's variables do
            manager, check = builder.guard_manager.root, lambda given: feature(given[source.local_name])  # type: ignore
        manager.add_lambda_guard(lambda x: check(x) == expected, [f"kind of {name}"], None)

    return Guard(source, add)


def _kind(value: Any) -> Any:
    """Dynamo gives up on some arguments, such as a sparse tensor, before it has guarded them."""
    if type(value) in (tuple, dict):
        return frozenset(map(_kind, value.values() if type(value) is dict else value))
    return is_dense(value) if isinstance(value, torch.Tensor) else type(value)


def _tell_when_run(instructions: list[Any], reason: str) -> None:
    start = next(index for index, instruction in enumerate(instructions, 1) if instruction.opname == "RESUME")
    instructions[start:start] = [
        bytecode.create_instruction("LOAD_CONST", argval=functools.partial(CUT.set, reason)),
        *bytecode.create_call_function(0, True),
        bytecode.create_instruction("POP_TOP"),
    ]


def break_reason(reason: Any) -> str | None:
    """Why a graph ends before its function does, with the source line."""
    return _located(reason.reason, reason.user_stack) if reason is not None and reason.graph_break else None


def _skip_reason(error: Any) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, exc.Unsupported) else error
    return _located(getattr(cause, "msg", str(cause)), getattr(cause, "real_stack", None))


def _located(message: str, stack: Any) -> str:
    place = f" ({os.path.basename(stack[-1].filename)}:{stack[-1].lineno})" if stack else ""
    return message.strip().partition("\n")[0] + place


class Effects(NamedTuple):
    """What a frame does with its graph's values. `stored` has them by the attribute or item that each is assigned to,
    with None for a tensor that the graph does not hold. `returned` is None if that is not known. `attributes` are the
    Python numbers that it read from objects and globals and left alone."""

    stored: dict[Parts, fx.Node | None]
    returned: set[fx.Node] | None
    attributes: dict[Parts, float]


def current_effects() -> Effects:
    """For the graph that the backend is being given."""
    if (tracer := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return Effects({}, None, {})
    changes, stored, returned = tracer.output.side_effects, dict[Parts, fx.Node | None](), set[fx.Node]()
    assigned = set[Parts]()
    for owner in changes._get_modified_vars():
        if owner.source is not None and isinstance(
            owner.mutation_type, AttributeMutationExisting | ValueMutationExisting
        ):
            name = owner.source.local_name if isinstance(owner.source, LocalCellSource) else owner.source.name
            stored.update(_tensors_under(owner, parts_of(name), changes, set()))
            is_variable = isinstance(owner, variables.CellVariable | variables.NewGlobalVariable)
            keys = changes.store_attr_mutations.get(owner, ())
            assigned.update((*parts_of(name), *[key] * (not is_variable)) for key in keys)

    def note(value: Any) -> None:
        if node := _node_of(value):
            returned.add(node)

    if not tracer.output.compile_subgraph_reason.graph_break:
        variables.VariableTracker.visit(note, tracer.stack, side_effects=changes)
    return Effects(stored, returned, {parts: x for parts, x in _attributes(tracer) if parts not in assigned})


def _attributes(tracer: Any) -> Iterator[tuple[Parts, float]]:
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    for guard in tracer.output.guards:
        source = guard.originating_source
        in_closure = isinstance(source, LocalSource) and source.is_derefed_cell_contents
        is_attribute = in_closure or isinstance(source, AttrSource | GlobalSource)
        if is_attribute and guard.inner_create_fn() in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
            with contextlib.suppress(Exception):  # the source goes through a helper that only guards can call
                if type(value := eval(guard.name, scope)) in (int, float) and math.isfinite(value):
                    yield parts_of(guard.name), value


def _node_of(value: Any) -> fx.Node | None:
    return value.as_proxy().node if value.is_realized() and isinstance(value, variables.TensorVariable) else None


def _tensors_under(value: Any, path: Parts, changes: Any, seen: set[Any]) -> Iterator[tuple[Parts, fx.Node | None]]:
    value = value.unwrap()
    if not value.is_realized() or isinstance(value, variables.TensorVariable):
        yield path, _node_of(value)
    elif value not in seen:
        seen = seen | {value}
        items = [*changes.store_attr_mutations.get(value, {}).items()]
        inner = getattr(value, "_base_vt", None) or value
        if isinstance(inner, variables.BaseListVariable):
            items += enumerate(inner.items)
        elif isinstance(inner, variables.ConstDictVariable):
            items += [(key.vt.as_python_constant(), x) for key, x in inner.items.items() if key.vt.is_python_constant()]
        is_variable = isinstance(value, variables.CellVariable | variables.NewGlobalVariable)
        for key, item in items:
            yield from _tensors_under(item, path if is_variable else (*path, str(key)), changes, seen)
