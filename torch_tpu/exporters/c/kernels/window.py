"""A tile's sliding window as a `tpu_window`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_tpu.exporters.c.calls import Array, Axis, Fields
from torch_tpu.exporters.c.kernels.layers import Tile
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError

AXES = ("z", "y", "x")


class WindowAxis(NamedTuple):
    """A `tpu_axis`."""

    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    first: int = 0
    size: int = 1
    in_step: int = 0
    out_step: int = 0

    @property
    def is_batch(self) -> bool:
        """Whether each output reads the one input at its own position."""
        return self[1:6] == (1, 1, 1, 0, self.outputs)


def batch_axis(size: int, out_step: int, in_step: int) -> WindowAxis:
    return WindowAxis(outputs=size, size=size, in_step=in_step, out_step=out_step)


def window_of(op: ops.Windowed, tile: Tile) -> tuple[Fields, list[Axis]]:
    """The window, and the loops over the batch axes that it has no room for."""
    out, x = tile.out, tile.inputs[0]
    batch = len(out.shape) - 1 - len(op.kernel)
    axes = [batch_axis(out.shape[i], out.strides[i], x.strides[i]) for i in range(batch)]
    for i, (kernel, stride, gap, pad) in enumerate(
        zip(op.kernel, op.stride, op.dilation, op.padding, strict=True), batch
    ):
        start = tile.origin[i] * stride - pad
        first = start - min(max(start, 0), op.inputs[0].shape[i] - 1)  # as the view starts where `Reach.span` does
        if abs(first) + out.shape[i] * stride + kernel * gap + x.shape[i] >= 2**31:
            raise TpuError(f"{op.name} has a window that reaches past 2^31 positions, which C export lacks. Narrow it.")
        if kernel == 1 and first == 0 and (out.shape[i] - 1) * stride < x.shape[i]:
            axes.append(batch_axis(out.shape[i], out.strides[i], x.strides[i] * stride * (out.shape[i] > 1)))
        else:
            axes.append(WindowAxis(out.shape[i], kernel, stride, gap, first, x.shape[i], x.strides[i], out.strides[i]))
    return as_window(axes)


def as_window(axes: Sequence[WindowAxis]) -> tuple[Fields, list[Axis]]:
    """At most three of the axes may be other than batch axes."""
    kept: list[WindowAxis] = []
    for axis in axes:
        if axis.is_batch and axis.outputs == 1:
            continue
        spans = axis.outputs * axis.in_step, axis.outputs * axis.out_step
        if axis.is_batch and kept and kept[-1].is_batch and kept[-1][-2:] == spans:
            axis = batch_axis(kept.pop().outputs * axis.outputs, axis.out_step, axis.in_step)
        kept.append(axis)
    loops = []
    while len(kept) > len(AXES):
        outer = kept.pop(next(index for index, axis in enumerate(kept) if axis.is_batch))
        loops.append([outer.outputs, outer.out_step, outer.in_step])
    kept = [WindowAxis()] * (len(AXES) - len(kept)) + kept
    return {name: axis._asdict() for name, axis in zip(AXES, kept, strict=True)}, loops


def window_fields(window: Fields, out: Array, x: Array) -> Fields:
    """How every windowed kernel's description starts. The output's rows are neighbours on the last axis."""
    return {"window": window, "out": out.operand(window["x"]["out_step"]), "a": x.operand()}
