"""The float op graph that lowering builds, and what it notes for the quantiser."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torch_tpu.ir.graph import Graph
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.ops import Op
from torch_tpu.ir.tensors import Tensor, TensorType


@dataclass(frozen=True, eq=False, kw_only=True)
class Pin(Op):
    """A trained quantiser: rounds a float to `type`. The quantiser replaces every one, so no executor sees it.

    `nudge` is added, in steps, before rounding half to even; flooring is a nudge of just under −1/2.
    """

    kind = "pin"
    type: TensorType
    nudge: float = 0.0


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
    from_ids: set[Tensor] = field(default_factory=set)  # exact sinusoids, which may have been constants in calibration


@dataclass(frozen=True)
class FloatGraph:
    graph: Graph
    notes: Notes
