"""The search's result: the stages in order, and the memory of every buffer that is not in DDR."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch_tpu.ir.tensors import Shape, Tensor
from torch_tpu.lowering.planning.estimate import Doubling
from torch_tpu.lowering.planning.regions import Buffer, Region
from torch_tpu.lowering.planning.tasks import Loop, LoopEnd, Transfer, Work
from torch_tpu.lowering.planning.tiles import Footprint, Grid, Tiling


class Group(NamedTuple):
    """`escaping` marks the ops whose outputs go home. `in_place`: the last writes over a local input.

    `stores_once`: the last op's output is gathered in local memory, so that no store holds up the loads between tiles.
    """

    works: tuple[Work, ...]
    escaping: tuple[bool, ...]
    tiling: Tiling
    doubling: Doubling
    in_place: bool
    stores_once: bool = False

    def geometry(self, grids: dict[tuple[Shape, Tiling], Grid]) -> tuple[Grid, Footprint]:
        last = self.works[-1]
        key = last.output.shape, self.tiling
        grid = grids.get(key) or grids.setdefault(key, Grid(last.output.shape, [self.tiling]))
        footprint = Footprint(grid, self.works)
        for work, escapes in zip(self.works[::-1], self.escaping[::-1], strict=True):
            footprint.add(work, escapes)
        if self.in_place:
            footprint.hosts = {guest: host for guest, host in footprint.hosts.items() if host is not last.output}
        return grid, footprint

    def edges(self) -> list[Tensor]:
        """The tensors whose homes it reads or writes."""
        inner = {work.output for work, escapes in zip(self.works, self.escaping, strict=True) if not escapes}
        touched = (x for work in self.works for x in (*(x for x, _ in work.operands), work.output))
        return [x for x in dict.fromkeys(touched) if x not in inner]


Stage = Group | Transfer | Loop | LoopEnd


class Estimate(NamedTuple):
    """What the search expected of its plan, before there were addresses or commands."""

    cycles: float
    ddr_bytes: float


@dataclass(frozen=True, eq=False)
class Schedule:
    """`lasts` holds the last task of each stage. Only buffers in the middle memory have `addresses` yet."""

    stages: tuple[Stage, ...]
    lasts: tuple[int, ...]
    homes: dict[Tensor, Region]
    memories: dict[Buffer, int]
    estimate: Estimate
    addresses: dict[Buffer, int] = field(default_factory=dict)
    grids: dict[tuple[Shape, Tiling], Grid] = field(default_factory=dict)  # shared by groups that are cut alike
    streams_weights: bool = False  # each tile of weights that is loaded once has a buffer of its own

    def merged(self, heirs: list[tuple[Buffer, Buffer]]) -> "Schedule":
        """With the second buffer of each pair replaced by the first."""
        if not heirs:
            return self
        elders: dict[Buffer, Buffer] = {}
        for old, new in heirs:
            elders[new] = elders.get(old, old)

        def moved(region: Region) -> Region:
            return region._replace(buffer=elders[region.buffer]) if region.buffer in elders else region

        stages = (type(s)(*(moved(x) if isinstance(x, Region) else x for x in s)) for s in self.stages)  # type: ignore[arg-type]
        return replace(self, stages=tuple(stages), homes={x: moved(home) for x, home in self.homes.items()})
