"""What an op is to the C export: its parameters in the kernel's own layout, and the calls that compute a tile."""

from collections.abc import Callable, Iterable
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from torch_tpu.exporters.c.calls import Array, Call, Fields, Pointer, in_rows
from torch_tpu.exporters.c.kernels.finish import End
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.packing import PANEL, pack_parameters


class Tile(NamedTuple):
    """A `Compute` command, with its addresses as the C has them."""

    origin: tuple[int, ...]
    out: Array
    inputs: tuple[Array, ...]
    parameters: Pointer

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.out, *self.inputs


class Layer(NamedTuple):
    """`parameters` has the size and the blocks of `packing.parameter_layout`, so the plan's copies of it hold."""

    calls: Callable[[Tile], Iterable[Call]]
    parameters: np.ndarray


@singledispatch
def layer_of(op: ops.Op) -> Layer:
    raise TpuError(f"{op.name}: C export has no kernel for {op.kind}. Export the model without that layer.")


def row_layer(op: ops.Op, header: str, kernel: str, fields: Fields, *, inputs: int = 0) -> Layer:
    """For a kernel that takes a `tpu_rows`, any `tpu_end`, and `fields`; then the output, inputs and any parameters.

    If it takes more `inputs` than the op has, it gets the first again, and must not read it.
    """
    end = End(op) if op.terms else None
    parameters = end.sections(PANEL).ravel() if end else pack_parameters(op)

    def calls(tile: Tile) -> list[Call]:
        rows, loops = in_rows(tile.arrays, bool(op.whole_axes or (end and end.per_channel)))
        pointers = [x.pointer for x in tile.arrays] + [tile.inputs[0].pointer] * (inputs - len(op.inputs))
        pointers += [tile.parameters] if end or parameters.size else []
        return [
            Call(header, kernel, {"rows": rows, "end": end.fields(PANEL) if end else {}, **fields}, pointers, loops)
        ]

    return Layer(calls, parameters)
