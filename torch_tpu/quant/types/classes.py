"""Classes of tensors that share a grid, by union-find."""

from collections.abc import Callable
from dataclasses import replace

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.types.constraints import Grid


class Classes:
    """A class has the grid of its `lead`, which `choose` gives when it is first asked for.

    A member joins the tensor that it is passed into. If the grid has a scale for each channel, the member takes those
    of the channels that it fills; if its channels are mixed on the way, it leads a class of its own.
    """

    def __init__(self, choose: Callable[[Tensor], Grid]) -> None:
        self._choose = choose
        self._parents: dict[Tensor, tuple[Tensor, int | None]] = {}
        self._leads: dict[Tensor, Tensor] = {}
        self._grids: dict[Tensor, Grid] = {}

    def lead(self, x: Tensor) -> Tensor:
        path = []
        while x in self._leads:
            path.append(x)
            x = self._leads[x]
        self._leads.update(dict.fromkeys(path, x))
        return x

    def join(self, member: Tensor, parent: Tensor, first_channel: int | None) -> None:
        if member not in self._parents and self.lead(parent) is not member:
            self._parents[member], self._leads[member] = (parent, first_channel), parent

    def grid(self, x: Tensor) -> Grid:
        chain = [x]  # walked in a loop, since a run of copies can be as long as the graph
        while chain[-1] not in self._grids and chain[-1] in self._parents:
            chain.append(self._parents[chain[-1]][0])
        for member in reversed(chain):
            if member not in self._grids:
                parent, start = self._parents.get(member, (None, None))
                self._grids[member] = (parent and part_of(self._grids[parent], member, start)) or self._choose(member)
        return self._grids[x]


def part_of(grid: Grid, x: Tensor, first_channel: int | None) -> Grid | None:
    """The grid that `x` must have to be passed into a tensor with `grid`, if there is one."""
    if not isinstance(scales := grid.type.scale, tuple):
        return grid
    if first_channel is None:
        return None
    return grid._replace(type=replace(grid.type, scale=scales[first_channel : first_channel + x.shape[-1]]))


def parts_of(grid: Grid, op: ops.Op) -> list[Grid | None]:
    """The same for each real input of an op, by position."""
    return [part_of(grid, x, op.channel_start(index)) for index, x in enumerate(op.inputs) if x.dtype.is_float]
