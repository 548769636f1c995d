"""Which part of an input axis a part of the output needs."""

from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.tensors import Span


@dataclass(frozen=True, eq=False)
class Reach:
    """Output position p on `axis` reads `extent` inputs from (p // group) × stride + start, or those in `table[p]`.

    With no `axis`, every output needs the whole input axis.
    """

    axis: int | None = None
    stride: int = 1
    start: int = 0
    extent: int = 1
    group: int = 1
    table: np.ndarray | None = None

    @property
    def is_same(self) -> bool:
        """Whether output p reads input p alone."""
        return (self.stride, self.start, self.extent, self.group) == (1, 0, 1, 1) and self.table is None

    def span(self, out: Span, size: int) -> Span:
        """The inputs that outputs `out` need, cut to the axis. Never empty, even if they see only padding."""
        if self.axis is None:
            return 0, size
        if self.table is not None:
            rows = self.table[out[0] : out[1]]
            return int(rows.min()), int(rows.max()) + 1
        low = min(max(out[0] // self.group * self.stride + self.start, 0), size - 1)
        high = (out[1] - 1) // self.group * self.stride + self.start + self.extent
        return low, max(min(high, size), low + 1)


WHOLE = Reach()
