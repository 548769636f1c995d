"""The cost model, applied to actions before they are commands."""

import math

from torch_tpu.ir import cost
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Shape
from torch_tpu.lowering.planning.emission import Action, Kind, Listing


class Clock:
    def __init__(self, listing: Listing, ops: tuple[Op, ...], target: Target) -> None:
        self._memories, self._ops, self._target = listing.memories, ops, target
        self.engines = cost.engine_count(target)
        self._tiles: dict[tuple[int, Shape], int] = {}

    def engine(self, action: Action) -> int:
        if action.kind is Kind.COMPUTE:
            return self.engines - 1
        return min(self._memories.get(action.regions[0][0], DDR), self._memories.get(action.regions[-1][0], DDR))

    def cycles(self, action: Action) -> int:
        """Exact for compute; a copy counts its bytes once."""
        written, target = action.regions[0 if action.kind is Kind.PUT else -1], self._target
        if action.kind is not Kind.COMPUTE:
            rate = target.memories[self.engine(action)].bytes_per_cycle
            return target.command_cycles + math.ceil(written.nbytes / rate)
        key = action.op, written.shape
        if key not in self._tiles:
            self._tiles[key] = cost.tile_cycles(cost.compute_rate(self._ops[action.op], target), written.shape, target)
        return self._tiles[key]
