"""Runs a batch in shares of a few samples, where no op mixes samples.

One small program then serves a batch of any size, so it is quick to plan, and each thread takes whole shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from torch_tpu.compiler.known_plans import planned
from torch_tpu.device_sim import workers
from torch_tpu.device_sim.device import Device
from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Tensor
from torch_tpu.program import thread_count

_LEAST_MACS = 10**8  # of a share, beside which a call costs little
_MACS_FOR_A_WEIGHT = 64  # each share loads all the weights again


@dataclass(frozen=True, eq=False)
class Shares:
    """`device` runs `size` samples at a time. `batched` says which of its inputs hold samples."""

    device: Device
    size: int
    batched: list[bool]

    @staticmethod
    def of(graph: Graph, target: Target, objective: str) -> "Shares | None":
        """None unless the graph's own batch is worth splitting."""
        count = next((port.shape[0] for port in graph.inputs if port.shape), 1)
        weights = sum(op.matrix.size for op in graph.ops if op.matrix)
        most = min(sum(op.macs for op in graph.ops) // max(_LEAST_MACS, _MACS_FOR_A_WEIGHT * weights), count)
        parts = max((number for number in range(1, most + 1) if not count % number), default=1)
        ports = [port for port in graph.inputs if port.shape[:1] == (count,)]
        if parts == 1 or (batched := sample_tensors(graph, ports)) is None:
            return None
        device = Device(planned(_part_of(graph, batched, parts), target, objective))
        return Shares(device, count // parts, [port in ports for port in graph.inputs])

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays, count = [x.numpy() for x in inputs], len(inputs[self.batched.index(True)])
        shares = [self._share(arrays, start, count) for start in range(0, count, self.size)]
        results = workers.each(lambda share, threads: self.device.run(share, threads=threads), shares, thread_count())
        results[-1] = [y[: len(y) // self.size * ((count - 1) % self.size + 1)] for y in results[-1]]
        return [torch.from_numpy(np.concatenate(column)) for column in zip(*results, strict=True)]

    def _share(self, arrays: Sequence[np.ndarray], start: int, count: int) -> list[np.ndarray]:
        """The last sample fills up the last share."""
        stop = start + self.size
        rows = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
        return [x[rows] if own else x for x, own in zip(arrays, self.batched, strict=True)]


def sample_tensors(graph: Graph, ports: Sequence[Port]) -> set[Tensor] | None:
    """The tensors whose first axis holds the samples of these ports, in order.

    None unless every sample's results come from its own rows alone, in the same way, and in integers. Floats may round
    otherwise in another plan.
    """
    count, batched = ports[0].shape[0], {port.tensor for port in ports}
    for op in graph.ops:
        in_float = any(x.dtype.is_float for x in op.inputs) and not isinstance(op, ops.Movement | ops.Convert)
        if in_float or isinstance(op, Scan):
            return None
        if not batched.isdisjoint(op.inputs):
            batched.update(x for x in op.inputs if _repeats(x, op.output, count))
            batched.add(op.output)
    leading = all(port.tensor in batched and port.order[0] == 0 for port in (*ports, *graph.outputs))
    apart = all(_keeps_apart(op, batched, count) for op in graph.ops if not batched.isdisjoint(op.inputs))
    return batched if leading and apart and not graph.states else None


def _repeats(x: Tensor, y: Tensor, count: int) -> bool:
    """Whether a constant has the same rows for each sample, as one that was expanded does."""
    if x.data is None or len(x.shape) != len(y.shape) or x.shape[0] != y.shape[0] or x.shape[0] % count:
        return False
    rows = x.data.reshape(count, -1)
    return bool((rows == rows[0]).all())


def _keeps_apart(op: ops.Op, batched: set[Tensor], count: int) -> bool:
    if op.output not in batched or op.output.shape[0] % count:
        return False
    if isinstance(op, ops.Reshape):
        return True
    for index, x in enumerate(op.inputs):
        along = [(axis, reach.is_same) for axis, reach in enumerate(op.reach(index)) if reach.axis == 0]
        if (along != [(0, True)] or x.shape[0] != op.output.shape[0]) if x in batched else along:
            return False
    by_channel = len(op.output.shape) == 1 and op.epilogue is not None and op.epilogue.channels > 1
    return not by_channel and 0 not in op.whole_axes


def _part_of(graph: Graph, batched: set[Tensor], parts: int) -> Graph:
    def cut(x: Tensor) -> Tensor:
        rows = x.shape[0] // parts
        return replace(x, shape=(rows, *x.shape[1:]), data=None if x.data is None else x.data[:rows])

    def port(old: Port) -> Port:
        shape = (old.shape[0] // parts, *old.shape[1:]) if old.tensor in smaller else old.shape
        return replace(old, tensor=smaller.get(old.tensor, old.tensor), shape=shape)

    def op(old: ops.Op) -> ops.Op:
        inputs, outputs = (tuple(smaller.get(x, x) for x in side) for side in (old.inputs, old.outputs))
        return replace(old, inputs=inputs, outputs=outputs)

    smaller = {x: cut(x) for x in batched}
    inputs, outputs = (tuple(map(port, side)) for side in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, ops=tuple(map(op, graph.ops)), outputs=outputs)
