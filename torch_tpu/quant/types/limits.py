"""What a target allows the choice of types."""

from typing import NamedTuple

from torch_tpu.ir.precisions import PRECISIONS
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType


class Limits(NamedTuple):
    """`storages` are those in which a real number may be held with a scale."""

    storages: frozenset[DType]
    generous: bool  # 16 bits are cheap, so an op gets them by its kind, and a tensor by its statistics
    float_edges: bool  # outputs leave straight from the accumulators, and exact steps stay in f32
    free_channels: bool  # any op that is able may write and read a scale for each channel, and not only convolutions

    @staticmethod
    def of(target: Target) -> "Limits":
        offered = {PRECISIONS[name].activations for name in target.precisions}
        if target.arithmetic == "tflite":
            return Limits(frozenset(offered), generous=False, float_edges=False, free_channels=False)
        fine = DType.I16 in offered
        wide = {DType.I32} if fine else set()
        return Limits(frozenset(offered | wide), generous=fine, float_edges=True, free_channels=True)
