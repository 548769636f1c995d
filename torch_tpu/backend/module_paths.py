"""Names modules and weights by their place in the user's model, whatever wraps it and whichever frame Dynamo traced."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from torch_tpu.backend import dynamo
from torch_tpu.frontend.naming import Place
from torch_tpu.frontend.tracer import is_dense
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import MAX_OPS

_WRAPPERS = ("module", "_orig_mod")  # DistributedDataParallel, EMA models and torch.compile hold a model under these
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = _TORCH, "<eval_with_key", contextlib.__file__, os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_HELD = 256  # items of a list or dict that are searched for modules
_MOST_LINES = 1024  # whose places are remembered
TORCHS_OWN = vars(nn.Module()).keys() - {"training"}  # a module's tables and hooks
_REPARAMETRISED = re.compile(r"\.(?:(\w+)_(?:orig|v)|parametrizations\.(\w+)\.original1?)$")  # torch.nn.utils's names
_ADDED = re.compile(r"_g$|\.parametrizations\.")
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?:\s*(?!File ")(\S.*))?')


def unwrapped(path: str) -> str:
    parts = [part for part in path.split(".") if part != "_orig_mod"]
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return ".".join(parts)


def _inner(model: nn.Module) -> nn.Module:
    while len(model._modules) == 1 and (name := next(iter(model._modules))) in _WRAPPERS:
        model = model._modules[name] or nn.Identity()
    return model


def check_size(model: nn.Module) -> None:
    """Refuses a model that is plainly past the limit before Dynamo spends minutes on it."""
    if next(itertools.islice(model.named_modules(remove_duplicate=False), MAX_OPS, None), None):
        raise TpuError(
            f"The model has over {MAX_OPS:,} modules, the limit for the ops of one graph. Compile it in parts."
        )


def reachable(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The modules and tensors that a plain function holds or names, and the modules that it was passed."""
    found: dict[str, Any] = {}
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
    if not inspect.isroutine(fn):
        fn = fn.__call__
    if (owner := getattr(fn, "__self__", None)) is not None:
        found.update({"self": owner} if isinstance(owner, nn.Module) else getattr(owner, "__dict__", {}))
    if inspect.isfunction(function := getattr(fn, "__func__", fn)):
        with contextlib.suppress(ValueError):  # a variable of the enclosing function is not set yet
            variables = inspect.getclosurevars(function)
            found.update({**variables.globals, **variables.nonlocals})
    passed = {**dict(zip(parameter_names(fn), args, strict=False)), **kwargs}
    found.update({name: value for name, value in passed.items() if isinstance(value, nn.Module)})
    for name, value in list(found.items()):
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found.update(
                {f"{name}.{key}": x for key, x in itertools.islice(items, _MAX_HELD) if isinstance(x, nn.Module)}
            )
    return {name: value for name, value in found.items() if isinstance(value, nn.Module | torch.Tensor)}


def port_names(root: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, str]:
    """What an imported model's file calls each argument, by the argument's id."""
    names, _ = getattr(root, "_tpu_ports", ((), ()))
    return {id(x): name for name, x in {**dict(zip(names, args, strict=False)), **kwargs}.items()} if names else {}


def parameter_names(fn: Any) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class ModelNames:
    """With one root module, paths start inside it; with several, at the variables that hold them."""

    def __init__(self, roots: Mapping[str, Any], ports: Mapping[int, str] | None = None) -> None:
        self.ports = ports or {}
        models = {name: _inner(root) for name, root in roots.items() if isinstance(root, nn.Module)}
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[int, list[str]] = defaultdict(list)
        self.held: list[torch.Tensor] = []
        for variable, model in models.items():
            for path, module in model.named_modules(prefix=variable if len(models) > 1 else "", remove_duplicate=False):
                self.modules[unwrapped(path)] = module
        for path, module in self.modules.items():
            for name, x in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
                if isinstance(x, torch.Tensor):
                    self.tensors[id(x)].append(f"{path}.{name}".lstrip("."))
                    self.held.append(x)
        for name, root in roots.items():
            if isinstance(root, torch.Tensor):
                self.tensors[id(root)].append(name)
                self.held.append(root)
        self._versions = {name: (id(x), _version(x)) for x in self.held for name in self.tensors[id(x)]}

    @cached_property
    def contained(self) -> set[int]:
        """The ids of the tensors in modules' plain lists, tuples and dicts."""
        attributes = (pair for module in self.modules.values() for pair in vars(module).items())
        holders = [x for name, x in attributes if name not in TORCHS_OWN and isinstance(x, list | tuple | dict)]
        return {id(x) for x in tree_leaves(holders) if isinstance(x, torch.Tensor)}

    def changed_since(self, earlier: "ModelNames") -> set[str]:
        """The buffers and attributes that are new, or have been written to."""
        changed = self._versions.items() - earlier._versions.items()
        parameters = {id(x) for x in self.held if isinstance(x, nn.Parameter)}
        return {name for name, (key, _) in changed if key not in parameters}

    def label(self, path: str) -> str:
        """An imported model's layers keep the names that its file gave them."""
        return getattr(self.modules.get(path), "_tpu_name", path)

    def labels(self) -> list[str]:
        return [self.label(path) for path in self.modules if path]

    def _state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self.modules.items():
            for name, x in (*module._parameters.items(), *module._buffers.items()):
                if x is not None and name not in module._non_persistent_buffers_set and not nn.parameter.is_lazy(x):
                    yield f"{path}.{name}", x

    def structures(self) -> tuple[str, str]:
        """Digests of the parameters' names and shapes: as they are, and without pruning or parametrisation."""
        shapes = {name: tuple(x.shape) for name, x in self._state() if isinstance(x, nn.Parameter)}
        plain = {_REPARAMETRISED.sub(r".\1\2", name): shape for name, shape in shapes.items()}
        plain = {name: shape for name, shape in plain.items() if not _ADDED.search(name)}
        return _digest_of(shapes), _digest_of(plain)

    def structure(self) -> str:
        """Empty if there are no parameters."""
        return self.structures()[0]

    def digest(self, states: Container[str] = ()) -> str:
        """A digest of every float weight but those that calls write to; empty if there are none."""
        floats = ((name, x) for name, x in self._state() if x.is_floating_point() and is_dense(x))
        weights = sorted(((name, x) for name, x in floats if name.lstrip(".") not in states), key=lambda pair: pair[0])
        digest = hashlib.sha256()
        for _, x in weights:
            digest.update(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16] if weights else ""


def _version(x: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(x) or x.is_inference() else x._version


def _digest_of(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return hashlib.sha256(repr(sorted(shapes.items())).encode()).hexdigest()[:16] if shapes else ""


class Locator:
    """Finds the place of each node of one Dynamo graph.

    Dynamo spells paths from the variables of the frame that it traced, and reuses a graph for other modules of the same
    class. So the weights that this call passed say which modules those variables are. If `by_caller`, the running
    frames say so too, and an op goes by the module being called, as it would in an uncut graph.
    """

    def __init__(
        self,
        names: ModelNames,
        module: fx.GraphModule,
        sources: Sequence[dynamo.Argument],
        args: Sequence[Any],
        by_caller: bool,
    ) -> None:
        self.names = names
        self.prefixes: dict[tuple[str, ...], tuple[str, ...]] = {}
        self.owners: dict[fx.Node, str] = {}
        for node, source, x in zip(module.graph.find_nodes(op="placeholder"), sources, args, strict=True):
            if candidates := names.tensors.get(id(x)):
                spelt, actual = min(
                    (_split(source.parts, tuple(name.split("."))) for name in candidates), key=lambda pair: len(pair[0])
                )
                self.prefixes.setdefault(spelt, actual)
                self.owners[node] = candidates[0].rpartition(".")[0]
        variables, called = dynamo.running_modules() if by_caller else ({}, [])
        paths = {inner: path for path, inner in reversed(names.modules.items())}
        self.caller = next((paths[inner] for inner in called if inner in paths), "")
        for variable, inner in variables.items():
            if paths.get(inner):
                self.prefixes.setdefault((variable,), tuple(paths[inner].split(".")))

    def place(self, node: fx.Node) -> Place:
        parts = dynamo.module_parts(node)
        if parts:
            known = next((n for n in range(len(parts), 0, -1) if parts[:n] in self.prefixes), 0)
            path = unwrapped(".".join((*self.prefixes[parts[:known]], *parts[known:]) if known else parts[1:]))
            path = path if path in self.names.modules or path not in _WRAPPERS else ""
        elif self.caller:
            path = self.caller
        else:
            owner = next((self.owners[x] for x in node.all_input_nodes if x in self.owners), None)
            path = ".".join(self.prefixes.get(("self",), ())) if owner is None else owner
        module = self.names.modules.get(path)
        leaf = (
            module is not None
            and not module._modules
            and (type(module).__module__.startswith("torch.nn") or bool(path))
        )
        source, text = _line_of(node.meta.get("stack_trace") or "")
        stock = module is not None and (type(module).__module__.startswith("torch.nn") or hasattr(module, "_tpu_name"))
        site = f"{zlib.crc32(text.strip().encode()):08x}" if text and not stock else ""
        return Place(self.names.label(path), leaf, source, site)


@functools.lru_cache(_MOST_LINES)
def _line_of(stack_trace: str) -> tuple[str, str]:
    """Where the user's innermost line is, and the text of the innermost that is not torch's."""
    frames = _FRAME.findall(stack_trace)[::-1]
    text = next((text for file, _, text in frames if not file.startswith(_TORCH)), "")
    file, line, _ = next((frame for frame in frames if is_the_users(frame[0])), ("", "", ""))
    return f"{os.path.basename(file)}:{line}" if file else "", text


def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and f"{os.sep}brevitas{os.sep}" not in file


def _split(spelt: tuple[str, ...], actual: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Both paths without the end that they share."""
    while len(spelt) > 1 and actual and spelt[-1] == actual[-1]:
        spelt, actual = spelt[:-1], actual[:-1]
    return spelt, actual
