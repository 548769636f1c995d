"""Finds tensors that eager code computed between Dynamo's graphs, which would otherwise be a silent fallback."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.backend.shape_cache import Site, Variant
from torch_tpu.compiler.pipeline import HostOp
from torch_tpu.frontend.tracer import is_dense

_MAX_DEPTH = 16


class Visit(NamedTuple):
    """One run of one graph."""

    site: Site
    variant: Variant
    args: Sequence[Any]
    results: Sequence[Any]
    inputs: list[torch.Tensor] | None  # copies from before the run, kept only when a tool is looking


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in containers and plain objects, with its path."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth > _MAX_DEPTH or isinstance(value, torch.nn.Module | type) or callable(value):
        return
    elif type(value).__name__.endswith("QuantTensor"):
        yield path, value.value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif depth < 4 and type(value).__module__ != "builtins":
        items = getattr(value, "__dict__", {}).items()
    for key, item in items:
        yield from tensors_in(item, f"{path}.{key}" if path else str(key), depth + 1)


def _storages(value: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() if is_dense(x) else id(x) for _, x in tensors_in(value) if x.numel()}


def eager_code(given: Any, visits: Sequence[Visit], result: Any, held: Sequence[torch.Tensor]) -> list[HostOp]:
    """A note for each place with a tensor that was not `given`, is not `held` by the model, and came from no graph."""
    known, found, reason = _storages([given, held]), list[str | None](), None
    for site, _, args, results, _ in visits:
        # Attributes and closures were there before the call, unless an earlier graph has run.
        read = [position for position in site.inputs if reason or site.segment.sources[position].local]
        if not known.issuperset(_storages([args[position] for position in read])):
            found.append(reason)
        known |= _storages([args, results])
        reason = site.segment.break_reason
    if not known.issuperset(_storages(result)) or not (visits or any(tensors_in(result))):
        found.append(reason)
    skipped = (
        "Dynamo skipped a function, as it does for a graph break inside a loop; TORCH_LOGS=graph_breaks shows where"
    )
    return [
        HostOp("graph break", f"code outside Dynamo's graphs runs in eager: {reason or skipped}")
        for reason in dict.fromkeys(found)
    ]
