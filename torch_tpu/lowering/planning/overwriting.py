"""When a new value may take the place of an old one: in a scatter's base, a scan's carry, or a state."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch_tpu.ir import ops
from torch_tpu.ir.graph import Port, Scan
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.regions import Region
from torch_tpu.lowering.planning.tasks import (
    UNTILED,
    Copy,
    Pick,
    Put,
    Task,
    loops_of,
    regions_of,
)


def scatters_in_place(ordered: list[ops.Op], private: Sequence[Port], outputs: Sequence[Port]) -> set[ops.Op]:
    """Those whose base has bytes of its own that nothing reads later, directly or through a view."""
    owners = {op.output for op in ordered if isinstance(op, ops.Scatter) or not isinstance(op, UNTILED)}
    owners.update(port.tensor for port in private)
    readers = Counter([*(x for op in ordered for x in op.inputs), *(port.tensor for port in outputs)])
    for op in ordered:
        if isinstance(op, ops.Reshape) and op.inputs[0] in owners and readers[op.inputs[0]] == 1:
            owners.add(op.output)
    owners.difference_update(port.tensor for port in outputs)
    for op in ordered:
        if isinstance(op, UNTILED):
            owners.difference_update(op.inputs[isinstance(op, ops.Scatter) :])
    last_readers = {x: op for op in ordered for x in op.inputs}
    scatters = (op for op in ordered if isinstance(op, ops.Scatter))
    return {op for op in scatters if op.inputs[0] in owners and last_readers[op.inputs[0]] is op}


def carried_in_place(ordered: list[ops.Op], scan: Scan) -> Iterator[tuple[Tensor, Tensor]]:
    """The old and new value of each carry whose new one is computed after the last read of the old."""
    made = {op.output: place for place, op in enumerate(ordered) if not isinstance(op, UNTILED)}
    last_reads = {x: place for place, op in enumerate(ordered) for x in op.inputs}
    viewed = {x for op in ordered if isinstance(op, UNTILED) for x in op.inputs}
    viewed.update(port.tensor for port in scan.body.outputs)
    for old, new in zip(scan.body.inputs[: scan.carries], scan.body.outputs, strict=False):
        if old.tensor not in viewed and last_reads.get(old.tensor, -1) < made.get(new.tensor, -1):
            yield old.tensor, new.tensor


def with_updates(tasks: list[Task], homes: dict[Tensor, Region], updates: list[Copy]) -> list[Task]:
    """Stores each state as early as it can, but after all that can fail, so that a failed run leaves it as it was."""
    if not updates:
        return tasks
    touched = {home.buffer: at for at, task in enumerate(tasks) for home in regions_of(task, homes)}
    written = {home.buffer: at for at, task in enumerate(tasks) for home in regions_of(task, homes)[-1:]}
    fallible = max((at for at, task in enumerate(tasks) if isinstance(task, Pick | Put)), default=-1)
    timed, loops = list(enumerate(tasks)), loops_of(tasks)
    for update in updates:
        after = max(touched.get(update.target.buffer, -1), written.get(update.source.buffer, -1), fallible)
        timed.append((next((end for start, end in loops if start <= after <= end), after), update))
    return [task for _, task in sorted(timed, key=lambda pair: pair[0])]
