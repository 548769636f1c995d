"""Moves row-wise work into the scan that reads it, where a whole sequence of results would crowd local memory.

A recurrent layer's input terms are then made a step at a time. They never travel to DDR, and the count of commands does
not depend on the count of steps.
"""

from collections import Counter
from dataclasses import replace

from torch_tpu.ir import ops
from torch_tpu.ir.commands import ELEMENTWISE
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.packing import parameter_layout
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.regions import Room

PINNED_SHARE = 0.8  # of local memory, at most, holds a scan's weights
CROWDING = 0.2  # of local memory: a smaller sequence is made whole, in few commands


def sink_into_scans(graph: Graph, room: Room) -> list[ops.Op]:
    """The graph's ops, in an order in which they can run."""
    readers = Counter([*(x for op in graph.ops for x in op.inputs), *(port.tensor for port in graph.outputs)])
    producers = {y: op for op in graph.ops for y in op.outputs if readers[y] == 1}
    listed: dict[ops.Op, None] = {}
    for op in graph.ops:
        if isinstance(op, Scan):
            for index in range(op.carries, len(op.inputs)):
                while chain := _sinkable(op, index, producers, room):
                    for gone in chain:
                        del listed[gone]
                    op, views = _sunk(op, index, chain)
                    listed.update(dict.fromkeys(views))
                    producers.update({view.output: view for view in views})
        listed[op] = None
    return list(listed)


def _sinkable(scan: Scan, index: int, producers: dict[Tensor, ops.Op], room: Room) -> list[ops.Op]:
    """A row-wise op and the views that lead from it to a sequence, if its weights could stay local with the body's."""
    x, views = scan.inputs[index], []
    if x.nbytes <= CROWDING * room.capacity or len(x.shape) < 2:
        return []
    while (op := producers.get(x)) and _keeps_rows(op):
        views.append(op)
        x = op.inputs[0]
    if op is None or not _is_row_wise(op):
        return []
    weights = sum(room.aligned(parameter_layout(each).nbytes) for each in (op, *scan.body.ops))
    return [op, *views[::-1]] if weights <= PINNED_SHARE * room.capacity else []


def _is_row_wise(op: ops.Op) -> bool:
    if isinstance(op, ops.Conv):
        return not op.kernel
    return isinstance(op, ELEMENTWISE) and len(op.inputs) == 1 and op.inputs[0].shape == op.output.shape


def _keeps_rows(op: ops.Op) -> bool:
    if isinstance(op, ops.Strided) and (op.order[-1], op.starts[-1], op.steps[-1]) != (len(op.order) - 1, 0, 1):
        return False
    return isinstance(op, ops.Reshape | ops.Strided) and op.inputs[0].shape[-1] == op.output.shape[-1]


def _sunk(scan: Scan, index: int, chain: list[ops.Op]) -> tuple[Scan, list[ops.Op]]:
    """The scan with the chain's first op in its body, and the chain's views, now of that op's input."""
    x, views = chain[0].inputs[0], []
    for view in chain[1:]:
        y = Tensor(f"{view.output.name}.before", (*view.output.shape[:-1], x.shape[-1]), x.type)
        views.append(replace(view, inputs=(x,), outputs=(y,)))
        x = y
    body, step = scan.body, Tensor(f"{scan.inputs[index].name}.step", x.shape[1:], x.type)
    port = Port(step.name, step, step.shape, tuple(range(len(step.shape))))
    first = replace(chain[0], inputs=(step,), outputs=(body.inputs[index].tensor,))
    at = next((n for n, op in enumerate(body.ops) if first.output in op.inputs), 0)  # its row loads under those before
    steps = (*body.ops[:at], first, *body.ops[at:])
    body = Graph((*body.inputs[:index], port, *body.inputs[index + 1 :]), steps, body.outputs)
    return replace(scan, inputs=(*scan.inputs[:index], x, *scan.inputs[index + 1 :]), body=body), views
