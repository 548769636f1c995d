"""The table of ONNX ops, each written as a torch function whose parameters are its inputs and attributes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch_tpu.importers.onnx.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Limit = Callable[[Node], str | None]


@dataclass(frozen=True)
class Op:
    """Inputs reach `run` as tensors, except for those named in three groups, which come as Python values:

    `lists` always; `numbers` unless the graph computes them from data; `scalars` if they are constants of rank 0.
    `run` may ask for more keywords: `op`, `opset`, `declared` (the node's number of outputs), `wanted` (how many, from
    the first, cover those in use), `dtype` (the first input's, where import knows it) and `device` (the model's).
    `limit` describes a variant that is not supported.
    """

    run: Callable[..., Any]
    signature: inspect.Signature
    lists: tuple[str, ...]
    numbers: tuple[str, ...]
    scalars: tuple[str, ...]
    max_outputs: int | None
    limit: Limit | None

    def input_name(self, index: int) -> str:
        names = [p.name for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
        return names[min(index, len(names) - 1)]


OPS: dict[str, Op] = {}


def op(
    *names: str,
    lists: tuple[str, ...] = (),
    numbers: tuple[str, ...] = (),
    scalars: tuple[str, ...] = (),
    max_outputs: int | None = 1,
    limit: Limit | None = None,
) -> Callable[[Function], Function]:
    """Registers a function for the named ops. A name that starts with ":" is one of the importer's own."""

    def register(run: Function) -> Function:
        for name in names:
            OPS[name] = Op(run, inspect.signature(run), lists, numbers, scalars, max_outputs, limit)
        return run

    return register


def only(**allowed: tuple[Any, ...]) -> Limit:
    """A limit on the values of attributes."""

    def limit(node: Node) -> str | None:
        given = node.attributes
        return next((f"{key}={given[key]}" for key in allowed if key in given and given[key] not in allowed[key]), None)

    return limit
