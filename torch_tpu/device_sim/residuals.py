"""Runs an addition in the last pass of the convolution before it, on each block of results while that is in the cache.

Both commands still write all that they would, so memory ends up the same, and the threads meet once less.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.decode import Section, Task, overlap
from torch_tpu.device_sim.kernels.elementwise import arithmetic_launcher
from torch_tpu.device_sim.kernels.epilogue import BATCH
from torch_tpu.device_sim.kernels.launch import followed, local, merged_axes
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.ops import Conv, WeightedSum
from torch_tpu.ir.packing import PANEL


def with_residuals(executable: Executable, isa: Isa, sections: Sequence[Section]) -> Iterator[Section]:
    follower = functools.cache(lambda op: arithmetic_launcher(op, isa, follows=True))
    for section in sections:
        tasks = section.tasks[:1]
        for before, task in itertools.pairwise(section.tasks):
            if add := _residual(executable, before, task):
                launch = followed(before.launch, follower(executable.ops[add.op])(add))
                reads, writes = [*before.reads, *task.reads], [*before.writes, *task.writes]
                tasks[-1] = Task(launch, reads, writes, before.command, absorbed=1)
            else:
                tasks.append(task)
        yield replace(section, tasks=tasks)


def _residual(executable: Executable, first: Task, second: Task) -> Compute | None:
    """The second command, if it adds to the very tile that the first writes, and any block of it can go first."""
    conv, add = executable.commands[first.command], executable.commands[second.command]
    if not (first.launch.leads and isinstance(conv, Compute) and isinstance(add, Compute)):
        return None
    op, shape, uses = executable.ops[conv.op], add.output.shape, add.inputs.count(conv.output)
    if not (uses and isinstance(op, Conv) and op.groups == 1 and isinstance(executable.ops[add.op], WeightedSum)):
        return None
    rows = merged_axes(shape[:-1], [local(view).strides[:-1] for view in (*add.inputs, add.output)])
    in_blocks = shape == conv.output.shape and len(rows) <= 1 and not shape[-1] % (BATCH * PANEL)  # or it is slower
    reads_whole_tile = sum(overlap([read], first.writes) for read in second.reads) == uses
    return add if in_blocks and reads_whole_tile and not overlap(second.writes, first.reads) else None
