"""A planned program: everything that the device needs, as data."""

from dataclasses import dataclass
from typing import NamedTuple

from torch_tpu.ir.commands import Command
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Shape, Tensor

OBJECTIVES = ("cycles", "traffic", "memory")


class Constant(NamedTuple):
    """What DDR holds at `offset` before a run: an op's packed parameters, or a constant tensor, dense."""

    offset: int
    nbytes: int
    content: Op | Tensor


class Placement(NamedTuple):
    """Where a tensor, or the buffer for its tiles, lies from command `first` to command `last`.

    `strides`, in bytes, are given where the whole tensor lies there at once.
    """

    name: str
    memory: int
    offset: int
    nbytes: int
    first: int
    last: int
    strides: tuple[int, ...] = ()


class LayerGroup(NamedTuple):
    """Ops that pass tiles to each other in local memory. `slices` counts the tiles on each axis of the last output."""

    ops: tuple[int, ...]
    slices: Shape
    first: int
    last: int


@dataclass(frozen=True)
class Stats:
    """Figures of one run. Cycles come from the cost model; `ddr_bytes` is traffic to and from the outermost memory."""

    macs: int
    cycles: int
    roofline_cycles: int
    ddr_bytes: int
    weight_bytes: int
    arena_bytes: int
    arena_lower_bound: int
    local_peak_bytes: int
    groups: int
    commands: int


@dataclass(frozen=True, eq=False)
class Executable:
    """DDR holds `constants`, read-only, in [0, constant_bytes), and then the arena.

    `ops` is what commands index: the graph's ops and scan bodies, with any that the planner split or moved into a scan
    replaced by what it made. Inputs and outputs are dense in DDR, one address for each of the graph's ports. A
    state's two ports have one address. `memory_bytes` is how much of each memory the commands use. With `keep_all`,
    every tensor outside a scan's body, but for a state's old value, stays in a dense DDR range of its own.
    """

    graph: Graph
    target: Target
    ops: tuple[Op, ...]
    commands: tuple[Command, ...]
    constants: tuple[Constant, ...]
    constant_bytes: int
    memory_bytes: tuple[int, ...]
    input_addresses: tuple[int, ...]
    output_addresses: tuple[int, ...]
    placements: tuple[Placement, ...]
    groups: tuple[LayerGroup, ...]
    stats: Stats
    objective: str = "cycles"
    keep_all: bool = False

    @property
    def ram_bytes(self) -> tuple[int, ...]:
        """What must fit each of the target's memories. A target with only one keeps its constants in flash."""
        return (self.memory_bytes[0] - self.constant_bytes,) if self.target.in_place else self.memory_bytes
