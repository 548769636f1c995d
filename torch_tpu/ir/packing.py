"""The device's layout of an op's parameters: its weights, per-channel epilogue and tables. The same on every host."""

from typing import NamedTuple

from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.ops import Conv, Lookup, Op, Resample
from torch_tpu.ir.tensors import Box, DType, Span

PANEL = 16


class ParameterLayout(NamedTuple):
    """`blocks` blocks in a row. Each serves `block` positions of output axis `axis`, or the whole op if that is None.

    A tile starts at a multiple of `block` on that axis.
    """

    axis: int | None
    block: int
    block_bytes: int
    blocks: int

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    def span(self, tile: Box) -> Span:
        """The bytes that an output tile needs."""
        if self.axis is None:
            return 0, self.nbytes
        low, high = tile[self.axis]
        return low // self.block * self.block_bytes, -(-high // self.block) * self.block_bytes


def parameter_layout(op: Op) -> ParameterLayout:
    last, channels = len(op.output.shape) - 1, op.output.shape[-1]
    epilogue = PANEL * (12 + 4 * op.terms if isinstance(op.epilogue, Requant) else 4 + 4 * op.terms)
    if isinstance(op, Conv):
        bits = 4 if op.weight.dtype is DType.I4 else 8 * op.weight.dtype.itemsize
        panel = epilogue + PANEL * -(-op.depth // 4) * 4 * bits // 8
        width = channels // op.groups
        block = PANEL if op.groups == 1 or op.depthwise or width % PANEL == 0 else width
        return ParameterLayout(last, block, panel * -(-block // PANEL), -(-channels // block))
    if isinstance(op, Lookup):
        return ParameterLayout(None, 1, -(-op.table.nbytes // 16) * 16, 1)
    if isinstance(op, Resample):
        return ParameterLayout(op.axis, 1, -(-op.depth * 8 // 16) * 16, len(op.indices))
    if op.epilogue is not None and op.epilogue.channels > 1:
        return ParameterLayout(last, PANEL, epilogue, -(-channels // PANEL))
    return ParameterLayout(None, 1, 0, 0)
