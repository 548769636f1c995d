"""Writing part of a tensor at positions that are known only at run time."""

from dataclasses import dataclass

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.ops.base import Rules, same_storage
from torch_tpu.ir.ops.movement import Movement
from torch_tpu.ir.reach import WHOLE, Reach
from torch_tpu.ir.tensors import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Movement, kind="scatter"):
    """Takes a base, a list of I32 positions, and an update: the base, with slice j of the update at position j.

    Slices lie along `axis`. Where positions repeat, the last one wins. A position outside the axis is an error.
    """

    axis: int
    arity = (3, 3)
    in_place = True

    def reach(self, index: int) -> tuple[Reach, ...]:
        if index == 1:
            return (WHOLE,)
        return tuple(WHOLE if index and i == self.axis else Reach(i) for i in range(len(self.output.shape)))

    def channel_start(self, index: int) -> int | None:
        return None if index and self.axis == len(self.output.shape) - 1 else 0

    def rules(self) -> Rules:
        (base, positions, update), axis = self.inputs, self.axis
        yield same_storage(base, update, self.output)
        yield base.shape == self.output.shape and 0 <= axis < len(base.shape), "the shape is kept, and the axis exists"
        yield positions.dtype is DType.I32 and len(positions.shape) == 1, "positions are a list of I32"
        slices = (*base.shape[:axis], positions.size, *base.shape[axis + 1 :])
        yield update.shape == slices, "there is a slice for each position"

    def index_error(self) -> TpuError:
        return TpuError(
            f"{self.name}: a position is outside the {self.output.shape[self.axis]:,} that the tensor holds. "
            "If it is a full cache, reset it, or make the model's cache longer."
        )
