"""Finds the tensors in a call's arguments and results, however they are nested."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MAX_DEPTH = 16


def stands_for_tensor(value: Any) -> bool:
    """Whether torch's functions take it in place of its `value`, as they do a quantised tensor of Brevitas."""
    wraps = hasattr(type(value), "__torch_function__") and not isinstance(value, torch.Tensor)
    return wraps and isinstance(getattr(value, "value", None), torch.Tensor)


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in containers and plain objects, with its path."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth > _MAX_DEPTH or callable(value):
        return
    elif stands_for_tensor(value):
        yield path, value.value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif depth < 6 and type(value).__module__ != "builtins":
        items = getattr(value, "__dict__", {}).items()
    for key, item in items:
        yield from tensors_in(item, f"{path}.{key}" if path else str(key), depth + 1)
