"""Finds tensors that eager code computed between Dynamo's graphs, which would otherwise be a silent fallback."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu.backend.containers import tensors_in
from torch_tpu.backend.shape_cache import Site, Variant
from torch_tpu.compiler.pipeline import HostOp
from torch_tpu.frontend.tracer import is_dense


class Visit(NamedTuple):
    """One run of one graph."""

    site: Site
    variant: Variant
    args: Sequence[Any]
    results: Sequence[Any]
    inputs: list[torch.Tensor] | None  # copies from before the run, kept only when a tool is looking


def _storages(value: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() if is_dense(x) else id(x) for _, x in tensors_in(value) if x.numel()}


def eager_code(given: Any, visits: Sequence[Visit], result: Any, cut: str | None) -> list[HostOp]:
    """A note for each place with a tensor that was not `given` and came from no graph. `cut` is Dynamo's reason."""
    known, found, reason = _storages(given), list[str | None](), None
    for site, _, args, results, _ in visits:
        # Attributes and closures were there before the call, unless an earlier graph has run.
        read = [position for position in site.inputs if reason or site.segment.sources[position].local]
        if not known.issuperset(_storages([args[position] for position in read])):
            found.append(reason)
        known |= _storages([args, results])
        reason = site.segment.break_reason
    if not known.issuperset(_storages(result)) or not (visits or any(tensors_in(result))):
        found.append(reason)
    unknown = cut or "Dynamo skipped a function; TORCH_LOGS=graph_breaks shows where"
    causes = dict.fromkeys(reason or unknown for reason in found)
    return [HostOp("graph break", f"code outside Dynamo's graphs runs in eager: {cause}") for cause in causes]
