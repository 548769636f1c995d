"""Every use of Dynamo's private API.

Dynamo calls a backend once for two instances of a class, so a model's state cannot live in the backend's closure. It lives
on the function that torch.compile returns, which a hook on `OptimizeContext` wraps. The graphs that Dynamo caches hold no
state, so every model of one class shares them, and dropping a model frees all that it owned.
"""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo import config, eval_frame, external_utils

from torch_tpu.ir.errors import TpuError

_CONFIG = {
    # Past these limits Dynamo would silently run eager. Other backends keep their own.
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "fail_on_recompile_limit_hit": True,
    "suppress_errors": False,
    "allow_rnn": True,
    "specialize_float": True,
    "optimize_ddp": False,
}
_HOOK_POINTS = ("OptimizeContext", "innermost_backend", "_next_isolate_recompiles_id", "cached_backends")

# Takes the parsed options, the function as it was given, the compiled one, and a way to compile another module alike.
Wrap = Callable[[Any, Any, Callable[..., Any], Callable[[torch.nn.Module], Callable[..., Any]]], Any]


def install(backend: Callable[..., Any], parse: Callable[..., Any], wrap: Wrap) -> None:
    """Makes torch.compile, for this backend only, return what `wrap` builds."""
    missing = [name for name in _HOOK_POINTS if not hasattr(eval_frame, name)]
    missing += [name for name in (*_CONFIG, "_make_closure_patcher") if not hasattr(config, name)]
    if missing:
        raise TpuError(
            f"torch {torch.__version__} lacks {', '.join(missing)}, which this backend needs. Install torch 2.14."
        )
    original = eval_frame.OptimizeContext.__call__
    region = next(eval_frame._next_isolate_recompiles_id)
    frames: dict[Any, Any] = {}

    def own_frame(fn: Any) -> Any:
        """All torch.nn roots share one wrapper's code, and Dynamo counts compiles per code object, across backends."""
        if getattr(fn, "__code__", None) is _INLINE_WRAPPER:
            fn.__code__ = frames.setdefault(type(fn.__wrapped__), _INLINE_WRAPPER.replace())
        return fn

    def call(context: Any, fn: Any) -> Any:
        wrapper: Any = eval_frame.innermost_backend(context.callback)
        if getattr(wrapper, "compiler_fn", None) is not backend or isinstance(
            fn, torch.nn.Module | type | staticmethod
        ):
            return original(context, fn)  # for a module, this comes back here with its forward
        if not hasattr(wrapper, "settings"):
            # The options move out of `kwargs`, which Dynamo compares on every call; a deep copy still finds them.
            wrapper.settings, wrapper.kwargs = parse(**wrapper.kwargs), {}
        if context._isolate_recompiles_id != region:
            context._isolate_recompiles_id = region
            context.enter_exit_hooks.append(config._make_closure_patcher(**_CONFIG))  # type: ignore[attr-defined]
            context.enter_exit_hooks.append(_without_attention_fast_path)
            eval_frame.cached_backends.pop(id(wrapper), None)
        fn = eval_frame.innermost_fn(fn)
        compiled = original(context, own_frame(fn))
        entry = wrap(
            wrapper.settings,
            fn,
            compiled,
            lambda model: original(context, own_frame(external_utils.wrap_inline(model))),
        )
        functools.update_wrapper(entry, compiled)
        entry._torchdynamo_wrapper_id = id(entry)
        eval_frame.skip_code(entry.__code__)
        return entry

    eval_frame.OptimizeContext.__call__ = call  # type: ignore[method-assign,assignment]


_INLINE_WRAPPER = external_utils.wrap_inline(install).__code__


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


def root_of(fn: Any) -> torch.nn.Module | None:
    """The module whose call or method this is."""
    owners = getattr(fn, "__self__", None), getattr(fn, "__wrapped__", None)
    return next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)


def _parts(source: str) -> tuple[str, ...]:
    """L['self']._modules['a']._parameters['weight'] and getattr(L['self'], 'a').weight both give self, a, weight."""
    words = [quoted or bare for quoted, bare in re.findall(r"'([^']*)'|([^\s.,\[\]()']+)", source)]
    return tuple(
        word for word in words if word not in ("L", "G", "getattr", "_modules", "_parameters", "_buffers", "__dict__")
    )


class Argument(NamedTuple):
    """Where an argument of a graph comes from. It is `held` if that is a module's state or a global."""

    parts: tuple[str, ...]
    held: bool


def arguments_of(module: fx.GraphModule) -> list[Argument]:
    sources = (getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder"))
    names = [source.name if source else "" for source in sources]
    return [
        Argument(_parts(name), name.startswith("G[") or "._buffers[" in name or "._parameters[" in name)
        for name in names
    ]


def module_parts(node: fx.Node) -> tuple[str, ...]:
    """The path of the innermost module that a node ran in, starting from a variable of the traced frame."""
    stack = node.meta.get("nn_module_stack")
    return _parts(list(stack.values())[-1][0]) if stack else ()


def break_reason(module: fx.GraphModule) -> str | None:
    """Why the graph ends before its function does, with the source line."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    place = f" ({frame.filename.rpartition('/')[2]}:{frame.lineno})" if frame else ""
    return f"{reason.reason.strip().splitlines()[0]}{place}"


def expected_size(node: fx.Node) -> int:
    """How many elements the node's result had when Dynamo traced it."""
    value = node.meta.get("example_value")
    size = value.numel() if isinstance(value, torch.Tensor) else 0
    return size if isinstance(size, int) else 0
