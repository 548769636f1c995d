"""What a model holds at one moment, to see what a call changes and to put it back."""

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator, MutableMapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from torch_tpu.backend.containers import tensors_in
from torch_tpu.backend.module_paths import TORCHS_OWN
from torch_tpu.frontend.tracer import is_dense

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device, frozenset)
_FOREIGN = (*(sys.stdlib_module_names - {"types", "argparse"}), "torch", "torch_tpu")  # loggers, locks, Dynamo's own
_MAX_DEPTH = 6  # containers and objects, from the nearest module


class Slot(NamedTuple):
    """`owner[key]` is the value, or a tuple that holds it. The `content` of a container is its keys."""

    value: Any
    content: Any
    owner: Any
    key: Any

    def differs(self, other: "Slot") -> bool:
        if self.content is not None or other.content is not None:
            return self.content != other.content
        if type(self.value) is type(other.value) and isinstance(self.value, _PLAIN):
            return repr(self.value) != repr(other.value)
        return self.value is not other.value


class _Variables(MutableMapping[str, Any]):
    """The variables of enclosing functions and the globals that a function names."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__
        self._names = [name for name in function.__code__.co_names if name in self._globals]
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it is not set yet
                self._names += [name] if cell.cell_contents is not function else []

    def __getitem__(self, name: str) -> Any:
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Snapshot:
    """`slots` has the attributes, items and variables that the model can reach, by path. Leaving a `with` restores."""

    def __init__(self, root: nn.Module | None, function: Any, arguments: Any) -> None:
        self.slots: dict[str, Slot] = {}
        self.values: dict[torch.Tensor, torch.Tensor] = {}  # parameters, which are large, only once they are `kept`
        self._contents: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._pending = deque[tuple[str, Any, int]]()
        if root is not None:
            self._pending.append(("", root, 0))
        else:
            self._open_callable(function)
        self._walk()
        self._pending.append(("arguments", arguments, 0))
        self._walk()

    def _open_callable(self, function: Any) -> None:
        while isinstance(function := inspect.unwrap(function), functools.partial):
            self._pending.append(("partial", (function.args, function.keywords), 0))
            function = function.func
        self._pending.append(("", getattr(function, "__self__", None if inspect.isroutine(function) else function), 0))
        if isinstance(function := getattr(function, "__func__", function), FunctionType):
            self._note_items("", _Variables(function), 0)

    def _walk(self) -> None:
        """Breadth first, so that a tensor's shortest path comes first."""
        while self._pending:
            path, value, depth = self._pending.popleft()
            if id(value) in self._seen or depth > _MAX_DEPTH:
                continue
            self._seen.add(id(value))
            if isinstance(value, nn.Module):
                self._open_module(path, value)
            elif isinstance(value, FunctionType):
                self._note_items(path, _Variables(value), depth + 1, objects=False)
            elif isinstance(value, tuple):
                self._pending += ((f"{path}.{index}", item, depth) for index, item in enumerate(value))
            elif isinstance(value, dict | list | deque):
                self._note_items(path, value, depth + 1)
            elif isinstance(value, set):
                self._contents.append((value, set(value)))
            elif _is_object(value) and type(value).__module__.split(".")[0] not in _FOREIGN:
                self._note_items(path, vars(value), depth + 1)

    def _open_module(self, path: str, module: nn.Module) -> None:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            return  # its first call builds it, for good
        for table in (module._buffers, module._parameters, module._modules):
            self._note_items(path, table, 0)
        self._note_items(path, vars(module), 0, skipped=TORCHS_OWN)
        self._pending.append((path, inspect.unwrap(type(module).forward), 0))

    def _note_items(self, path: str, owner: Any, depth: int, skipped: Any = (), objects: bool = True) -> None:
        items = dict(owner) if isinstance(owner, MutableMapping) else dict(enumerate(owner))
        self._contents.append((owner, items))
        for key, value in items.items():
            if key not in skipped and (objects or not (_is_object(value) or callable(value))):
                self._note(f"{path}.{key}".lstrip("."), value, owner, key, depth)

    def _note(self, path: str, value: Any, owner: Any, key: Any, depth: int) -> None:
        self.slots.setdefault(path, Slot(value, _content(value), owner, key))
        if isinstance(value, torch.Tensor):
            if not isinstance(value, nn.Parameter):
                self.keep(value, value)
        elif isinstance(value, tuple) and not isinstance(value, _PLAIN):
            for index, item in enumerate(value):
                self._note(f"{path}.{index}", item, owner, key, depth)
        elif not isinstance(value, _PLAIN):
            self._pending.append((path, value, depth))

    def keep(self, x: torch.Tensor, value: torch.Tensor) -> None:
        if x not in self.values and is_dense(x) and not nn.parameter.is_lazy(x):
            self.values[x] = value.detach().clone()

    def apart(self, result: Any) -> Any:
        """The result, with copies of its tensors if restoring would change any."""
        storages = {x.untyped_storage().data_ptr() for x in self.values}
        if not any(is_dense(y) and y.untyped_storage().data_ptr() in storages for _, y in tensors_in(result)):
            return result
        return tree_map_only(torch.Tensor, torch.clone, result)

    def changed_since(self, earlier: "Snapshot") -> list[str]:
        """The paths that hold something else, or hold something for the first time."""
        return [
            path for path, slot in self.slots.items() if path not in earlier.slots or slot.differs(earlier.slots[path])
        ]

    def restore(self) -> None:
        for owner, items in self._contents:
            if isinstance(owner, MutableMapping):
                for key in [key for key in owner if key not in items]:
                    del owner[key]
                owner.update({key: x for key, x in items.items() if key not in owner or owner[key] is not x})
            elif isinstance(owner, set):
                owner &= items
                owner |= items
            elif list(map(id, owner)) != list(map(id, items.values())):
                owner.clear()
                owner.extend(items.values())
        for x, value in self.values.items():
            if x.shape != value.shape:
                x.data = value.clone()
            elif not x.equal(value) and not x.nan_to_num().equal(value.nan_to_num()):
                overwrite(x, value)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def overwrite(x: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode(x.is_inference()):
        x.detach().copy_(value)


def _is_object(value: Any) -> bool:
    """Whether it is an instance that keeps data in attributes, as a cache does."""
    special = isinstance(value, ModuleType | type | torch.Tensor | dict) or inspect.isroutine(value)
    return not special and isinstance(getattr(value, "__dict__", None), dict)


def _content(value: Any) -> Any:
    if isinstance(value, dict | set):
        return type(value), frozenset(value)
    if isinstance(value, tuple | list | deque) and not isinstance(value, _PLAIN):
        return type(value), len(value)
    return (type(value),) if _is_object(value) and not callable(value) else None
