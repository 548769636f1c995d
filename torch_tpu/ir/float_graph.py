"""The float op graph that lowering builds, and what it notes for the quantiser."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.ops import Op, Reads
from torch_tpu.ir.tensors import Tensor, TensorType


@dataclass(frozen=True, eq=False, kw_only=True)
class Pin(Op):
    """A trained quantiser: rounds a float to `type`. The quantiser replaces every one, so no executor sees it.

    `nudge` is added, in steps, before rounding half to even; flooring is a nudge of just under −1/2.
    """

    kind = "pin"
    type: TensorType
    nudge: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Round(Op):
    """From a float to a plain integer, by "floor", "ceil" or "round", saturating. No executor sees it either."""

    kind = "round"
    function: str
    reads = Reads.STEPS
    reads_wide = True
    finest_step = 2.0**-20  # or one multiplier could not join the input to the result


class Origin(NamedTuple):
    """The node whose values a tensor holds: its layer, and the order of its axes if the tensor is that very node.

    A tensor that only moves values can do without a calibration entry, so that one is not `required`.
    """

    layer: Layer
    order: tuple[int, ...] | None
    required: bool


@dataclass
class Notes:
    layers: dict[Tensor, Layer] = field(default_factory=dict)
    origins: dict[Tensor, Origin] = field(default_factory=dict)
    channel_keys: dict[Tensor, str] = field(default_factory=dict)  # whose channel statistics run along the last axis
    weight_steps: dict[Tensor, np.ndarray] = field(default_factory=dict)  # of trained weights, for each output
    exact: set[Tensor] = field(default_factory=set)  # computed in f32 where the target can
    from_ids: set[Tensor] = field(default_factory=set)  # sinusoids of positions, which no calibration bounds
    rounds: dict[Tensor, tuple[Tensor, ...]] = field(default_factory=dict)  # of a rolled loop, that it stands for


@dataclass(frozen=True)
class FloatGraph:
    graph: Graph
    notes: Notes

    @cached_property
    def ops(self) -> list[Op]:
        return list(self.graph.walk())

    @cached_property
    def graphs(self) -> list[Graph]:
        """The graph, and the bodies of its scans."""
        return [self.graph, *(op.body for op in self.ops if isinstance(op, Scan))]

    @cached_property
    def producer(self) -> dict[Tensor, Op]:
        return {y: op for op in self.ops for y in op.outputs}

    @cached_property
    def readers(self) -> dict[Tensor, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for x in dict.fromkeys(op.inputs):
                found[x].append(op)
        return found

    @cached_property
    def exported(self) -> set[Tensor]:
        return {port.tensor for graph in self.graphs for port in graph.outputs}

    @cached_property
    def trained(self) -> bool:
        """Whether the model brings quantisers of its own."""
        return bool(self.notes.weight_steps) or any(isinstance(op, Pin) for op in self.ops)

    def layer(self, x: Tensor) -> Layer:
        return self.notes.layers[x]

    def key(self, x: Tensor) -> str:
        """What a calibration table calls the tensor. The steps inside one layer all go by that layer's key."""
        origin = self.notes.origins.get(x)
        return (origin.layer if origin else self.layer(x)).key


def reals(op: Op) -> list[Tensor]:
    """The inputs of a float op graph's op that hold real numbers, and so are to be given a type."""
    return [x for x in op.inputs if x.dtype.is_float]


def computed_reals(op: Op) -> list[Tensor]:
    return [x for x in reals(op) if x.data is None]
