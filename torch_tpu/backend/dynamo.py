"""Hooks into torch.compile, and reads Dynamo's graphs. Its private API is used here, in `dynamo_frames` and in
`first_sizes`.

Dynamo calls a backend once for two instances of a class, so a model's state cannot live in the backend's closure. It
lives on the function that torch.compile returns, which a hook on `OptimizeContext` wraps. The graphs that Dynamo caches
hold no state, so models that are built alike share them, and dropping a model frees all that it owned.
"""

import functools
import inspect
import math
import operator
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo import config, eval_frame, external_utils, trace_rules, utils
from torch._dynamo.backends import registry
from torch._dynamo.source import GlobalSource, LocalSource
from torch.fx.experimental import _config as shapes_config

from torch_tpu.backend import first_sizes
from torch_tpu.backend.dynamo_frames import OURS, guard_failures, parts_of
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.garbage import uncollected

_CONFIG = {
    # Past these limits Dynamo would silently run eager. Other backends keep their own.
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "fail_on_recompile_limit_hit": True,
    "suppress_errors": False,
    "allow_rnn": True,
    "specialize_float": True,
    "optimize_ddp": False,
    "side_effect_replay_policy": "silent",  # or logging them takes a tenth of the time to trace a cache
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "use_recursive_dict_tags_for_guards": True,  # or checking MobileNetV2's modules takes as long as running it
}
_HOOK_POINTS = (
    *("OptimizeContext", "innermost_backend", "innermost_fn", "cached_backends", "always_optimize_code_objects"),
    *("_next_isolate_recompiles_id", "set_code_exec_strategy", "FrameExecStrategy", "FrameAction"),
)
_INLINE_WRAPPER = external_utils.wrap_inline(len).__code__
_MAX_REGIONS = 16
# On one symbolic size, which then becomes a constant. Padding that is computed from the size, as TensorFlow's SAME is,
# triples the guards' text at each layer, and Dynamo would never finish.
_MOST_SIZE_GUARDS = 12
_patch_shapes = shapes_config.patch  # type: ignore[attr-defined]
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_WRITES = ("copy_", "add_", "index_copy_", "index_put_")
_DERIVATIVES = ("_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level", "grad", "backward")


@dataclass(eq=False)
class Region:
    """A part of Dynamo's cache. A call checks the guards of its own part alone.

    Dynamo wraps every torch.nn root in one function, and counts compiles by code object across backends. So a region
    has its own copy of that function's code, and the graphs cached on the copy go when the region does.
    """

    number: int = field(default_factory=lambda: next(eval_frame._next_isolate_recompiles_id))
    wrapper: CodeType = field(default_factory=_INLINE_WRAPPER.replace)


_regions: dict[Hashable, Region] = {}
_regions_lock = threading.Lock()
_compiled_functions = weakref.WeakSet[CodeType]()


def _region_for(fn: Any) -> Region:
    """Models with the same layers and weight shapes share a region."""
    root = root_of(fn)
    key: Any = getattr(fn, "__code__", type(fn))
    if root is not None:
        shapes = (x.shape for x in root.parameters() if not torch.nn.parameter.is_lazy(x))
        key = (*map(type, root.modules()), *shapes)
    with _regions_lock:
        _regions[key] = region = _regions.pop(key, None) or Region()
        if len(_regions) > _MAX_REGIONS:
            del _regions[next(iter(_regions))]
    return region


class Compilation(NamedTuple):
    """A function as it was given and as Dynamo runs it. `compile_module` compiles another module in the same way."""

    eager: Any
    compiled: Callable[..., Any]
    region: Region
    compile_module: Callable[[torch.nn.Module], Callable[..., Any]]


def install(
    backend: Callable[..., Any],
    parse: Callable[..., Any],
    wrap: Callable[[Any, Compilation], Any],
    guess: Callable[[], first_sizes.Guess | None],
) -> None:
    """Makes torch.compile, for this backend only, return what `wrap` builds from the options that `parse` read.

    `guess` is asked whenever a frame is to be traced.
    """
    missing = [name for name in _HOOK_POINTS if not hasattr(eval_frame, name)]
    missing += [name for name in _CONFIG if not hasattr(config, name)]
    if missing:
        raise TpuError(
            f"torch {torch.__version__} lacks {', '.join(missing)}, which this backend needs. Install torch 2.14."
        )
    original, entries = eval_frame.OptimizeContext.__call__, weakref.WeakKeyDictionary[Any, Any]()
    registry._COMPILER_FNS = _Backends(registry._COMPILER_FNS)
    guard_failures()
    first_sizes.install()

    def compile_in(region: Region, context: Any, fn: Any) -> Any:
        compiled = original(context, fn)
        if (frame := compiled._torchdynamo_orig_callable).__code__ is _INLINE_WRAPPER:
            frame.__code__ = region.wrapper
            eval_frame.always_optimize_code_objects[region.wrapper] = True
        return compiled

    def call(context: Any, fn: Any) -> Any:
        wrapper: Any = eval_frame.innermost_backend(context.callback)
        if getattr(wrapper, "compiler_fn", None) is not backend:
            return original(context, fn)
        fn = fn._orig_mod if isinstance(fn, eval_frame.OptimizedModule) else eval_frame.innermost_fn(fn)
        if isinstance(fn, torch.nn.Module | type | staticmethod):
            return original(context, fn)  # for a module, this comes back here with its forward
        root, earlier = root_of(fn), entries.get(context, lambda: None)()
        if root is not None and earlier is not None and root_of(earlier._tpu.eager) is root:
            return earlier  # to copy.copy, whose result shares the model and so shares its calibration
        if not hasattr(wrapper, "settings"):
            # The options move out of `kwargs`, which Dynamo compares on every call; a deep copy still finds them.
            wrapper.settings, wrapper.kwargs = parse(**wrapper.kwargs), {}
        if _without_attention_fast_path not in context.enter_exit_hooks:
            context.enter_exit_hooks.append(_without_attention_fast_path)
            context.callback = _Configured(context.callback, guess)
            eval_frame.cached_backends.pop(id(wrapper), None)
        if root is None and inspect.isfunction(function := inspect.unwrap(fn)) and not trace_rules.check(function):
            _compiled_functions.add(function.__code__)
        region = _region_for(fn)
        context._isolate_recompiles_id = region.number
        compiled = compile_in(region, context, fn)
        entry = wrap(
            wrapper.settings,
            Compilation(
                fn, compiled, region, lambda model: compile_in(region, context, external_utils.wrap_inline(model))
            ),
        )
        functools.update_wrapper(entry, compiled, updated=())
        vars(entry).update({**vars(compiled), **vars(entry), "_torchdynamo_wrapper_id": id(entry)})
        # Another torch.compile, which reaches this one after a graph break, must not trace our own code.
        skip = eval_frame.FrameAction.SKIP
        eval_frame.set_code_exec_strategy(entry.__code__, eval_frame.FrameExecStrategy(skip, skip))
        entries[context] = weakref.ref(entry)
        return entry

    eval_frame.OptimizeContext.__call__ = call  # type: ignore[method-assign,assignment]


class _Backends(dict[str, Any]):
    """Dynamo's loaded backends. Threads that wait for ours to load each go on to register it, and none must fail."""

    def __contains__(self, name: object) -> bool:
        return name != "tpu" and super().__contains__(name)


class _Configured:
    """Dynamo's callback under our configuration. It runs only when a frame is compiled, so cached calls pay nothing."""

    def __init__(self, callback: Any, guess: Callable[[], first_sizes.Guess | None]) -> None:
        self._torchdynamo_orig_backend, self._guess = callback, guess

    @uncollected()
    def __call__(self, frame: Any, *args: Any) -> Any:
        tokens = OURS.set(True), first_sizes.GUESS.set(self._guess())
        try:
            with config.patch(_CONFIG), _patch_shapes(symbol_guard_limit_before_specialize=_MOST_SIZE_GUARDS):
                result = self._torchdynamo_orig_backend(frame, *args)
        finally:
            OURS.reset(tokens[0])
            first_sizes.GUESS.reset(tokens[1])
        if result.guarded_code is None and frame.f_code in _compiled_functions:
            result.apply_to_code = False  # this call had no tensor, and the next may have
        return result


class ClassWatch:
    """Guards skip a module whose dicts have not changed, so they would miss a new `__class__`."""

    def __init__(self, modules: Iterable[torch.nn.Module] = ()) -> None:
        self._modules = list(modules)
        self._classes = list(map(type, self._modules))

    def alert_guards(self) -> None:
        if (classes := list(map(type, self._modules))) != self._classes:
            self._classes = classes
            for attributes in map(vars, self._modules):
                attributes["training"] = attributes.pop("training")


def is_traced() -> bool:
    """Whether this thread is inside another torch.compile or a torch.export. `is_compiling` speaks for all threads."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_compiling() and torch._guards.TracingContext.try_get() is not None
    )


_calls_in_flight: list[bool] = []  # each holds what the fast path's switch was before the first of them
_calls_lock = threading.Lock()


def _without_attention_fast_path() -> Callable[[], None]:
    """Under no_grad, torch.nn's transformer layers would become one opaque op. The switch is shared by all threads."""
    with _calls_lock:
        _calls_in_flight.append(_calls_in_flight[0] if _calls_in_flight else torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

    def leave() -> None:
        with _calls_lock:
            if _calls_in_flight.pop() and not _calls_in_flight:
                torch.backends.mha.set_fastpath_enabled(True)

    return leave


def compiled_function(compiled: Any) -> Any:
    """The function that carries a compiled object's state."""
    if isinstance(compiled, eval_frame.OptimizedModule):
        return vars(compiled).get("_forward", compiled.forward)
    if isinstance(compiled, torch.nn.Module):
        return compiled._compiled_call_impl or compiled.forward
    return compiled


def outer_hooks(compiled: Any) -> list[Any]:
    """The forward hooks of the modules that wrap the compiled function. They run in eager, around it."""
    hooks: list[Any] = []
    while isinstance(compiled, torch.nn.Module) and not compiled._compiled_call_impl:
        hooks += [*compiled._forward_pre_hooks.values(), *compiled._forward_hooks.values()]
        compiled = None if hasattr(compiled_function(compiled), "_tpu") else compiled._modules.get("module")
    return hooks


def root_of(fn: Any) -> torch.nn.Module | None:
    """The module whose call or method this is."""
    owners = getattr(fn, "__self__", None), getattr(fn, "__wrapped__", None)
    return next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)


def lift_attributes(module: fx.GraphModule) -> tuple[fx.GraphModule, tuple[torch.Tensor, ...]]:
    """The graph with last arguments for the tensors that Dynamo put inside it, as it does an optimiser's, and those."""
    values = {node: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    lifted = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    if not lifted:
        return module, ()
    graph, copies = fx.Graph(), dict[fx.Node, Any]()  # Dynamo goes on reading its own graph
    for node in (*module.graph.find_nodes(op="placeholder"), *lifted):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
        copies[node]._dynamo_source = getattr(node, "_dynamo_source", None) or GlobalSource(str(node.target))
    graph.output(graph.graph_copy(module.graph, copies))
    copy = fx.GraphModule(module, graph)
    copy.compile_subgraph_reason = module.compile_subgraph_reason
    return copy, tuple(lifted.values())


class Argument(NamedTuple):
    """Where an argument of a graph comes from: `held` by a module or a global, or `local` to the traced frame."""

    parts: tuple[str, ...]
    held: bool
    local: bool


def arguments_of(module: fx.GraphModule) -> list[Argument]:
    found = []
    for node in module.graph.find_nodes(op="placeholder"):
        source = getattr(node, "_dynamo_source", None)
        name = source.name if source else ""
        held = name.startswith("G[") or "._buffers[" in name or "._parameters[" in name
        found.append(
            Argument(parts_of(name), held, type(source) is LocalSource and not source.is_derefed_cell_contents)
        )
    return found


def gradients_of(module: fx.GraphModule) -> tuple[frozenset[int], frozenset[int]]:
    """The places of the results that autograd tracks in eager, and of the arguments that it tracks and may write to."""
    outputs: Any = module.graph.output_node().args[0]
    results, arguments = (
        [node.meta.get("example_value") if isinstance(node, fx.Node) else None for node in nodes]
        for nodes in (outputs, module.graph.find_nodes(op="placeholder"))
    )
    return (
        frozenset(place for place, y in enumerate(results) if isinstance(y, torch.Tensor) and y.requires_grad),
        frozenset(place for place, x in enumerate(arguments) if isinstance(x, torch.Tensor) and not x.is_leaf),
    )


def written_arguments(module: fx.GraphModule) -> set[int]:
    """The arguments that an in-place method is called on. Tracing finds any other write, at the cost of a new start."""
    return {
        position
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if any(user.op == "call_method" and user.target in _WRITES and user.args[0] is node for user in node.users)
    }


def differentiates(node: fx.Node) -> bool:
    """Whether the node starts a derivative, which would come out as zeros where nothing records one."""
    name = getattr(node.target, "__name__", node.target)
    wanted = name == "requires_grad_" and (*node.args[1:], node.kwargs.get("requires_grad", True))[0]
    return bool(wanted or name in _DERIVATIVES or node.kwargs.get("requires_grad"))


def module_parts(node: fx.Node) -> tuple[str, ...]:
    """The path of the innermost module that a node ran in, starting from a variable of the traced frame."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ()
    path = list(stack.values())[-1][0]
    return parts_of(path if "[" in path else f"self.{path}")  # an exported program's nodes keep paths from its root


def running_modules() -> tuple[dict[str, torch.nn.Module], list[torch.nn.Module]]:
    """The modules among the variables of the frame whose graph is running, and those being called, innermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    own = next((frame.f_locals for frame in frames if frame.f_code in utils.orig_code_map), {})
    called = [frame.f_locals["self"] for frame in frames if frame.f_code is _MODULE_CALL]
    return {name: x for name, x in own.items() if isinstance(x, torch.nn.Module)}, called


def largest_result(module: fx.GraphModule, args: Sequence[Any]) -> tuple[int, fx.Node | None]:
    """The most elements that a node's result has for these arguments, and that node. Nothing is run."""
    examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    given = {x.node.expr: size for x, size in zip(examples, args, strict=True) if isinstance(x, torch.SymInt)}

    @functools.cache
    def resolved(size: Any) -> int:
        value = size.xreplace(given)
        return int(value) if isinstance(value, int) or value.is_number else 0

    def elements(node: fx.Node) -> int:
        y = node.meta.get("example_value")
        shape = y.shape if isinstance(y, torch.Tensor) and not y.is_nested else (0,)
        return math.prod(size if isinstance(size, int) else resolved(size.node.expr) for size in shape)

    return max(((elements(node), node) for node in module.graph.nodes), key=lambda pair: pair[0], default=(0, None))
