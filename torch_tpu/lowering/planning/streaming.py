"""Cuts weights into pieces that each have a buffer of their own, so that they can load far ahead of their layer.

Late layers wait for their weights, and early ones leave the DMA engine idle. With two large buffers a layer, little
fits ahead; small pieces fill whatever local memory is spare.
"""

import math
from dataclasses import replace

from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning.candidates import WIDE_BLOCK
from torch_tpu.lowering.planning.regions import Room
from torch_tpu.lowering.planning.schedule import Group, Schedule
from torch_tpu.lowering.planning.tiles import Tiling

PIECES = 24  # that fill local memory: finer ones gain less than their commands cost
FEWEST_PIECES = 8  # to which they may grow for the sake of the host's kernels


def with_streamed_weights(schedule: Schedule, target: Target) -> Schedule:
    stages = (_in_pieces(stage, target) if isinstance(stage, Group) else stage for stage in schedule.stages)
    return replace(schedule, stages=tuple(stages), streams_weights=True)


def _in_pieces(group: Group, target: Target) -> Group:
    """Only an op whose tiles span all its rows is cut, since that moves no more bytes."""
    work, (*rows, channels) = group.works[-1], group.tiling.tile
    layout, last = work.layout, len(rows)
    if len(group.works) > 1 or layout.axis != last or work.op.whole_axes or tuple(rows) != work.output.shape[:-1]:
        return group
    piece_bytes = Room.of(target).capacity // PIECES
    fitting = piece_bytes // layout.block_bytes * layout.block
    narrowest = math.lcm(layout.block, target.lanes)
    wide = math.lcm(narrowest, WIDE_BLOCK)
    unit = wide if wide * FEWEST_PIECES <= fitting * PIECES else narrowest
    piece = max(fitting // unit, 1) * unit
    tiling = Tiling((*rows, min(piece, channels)), (last, *range(last)))
    return group._replace(tiling=tiling, stores_once=work.output.nbytes <= piece_bytes)
