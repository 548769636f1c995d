"""Orders ops so that a large tensor is made just before its one use, where a group can keep it local."""

from collections import defaultdict
from collections.abc import Sequence

from torch_tpu.ir.ops import Op
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.tasks import UNTILED


def chain_order(ops: Sequence[Op]) -> list[Op]:
    """Each op may pull one producer down to itself: that of its largest input, unless the producer shrinks its data."""
    arithmetic = [op for op in ops if not isinstance(op, UNTILED)]
    readers: dict[Tensor, set[Op]] = defaultdict(set)
    for op in ops:
        for x in op.inputs:
            readers[x].add(op)
    producers = {op.output: (op.output.size, index, op) for index, op in enumerate(arithmetic)}
    pulls: dict[Op, Op] = {}
    for op in arithmetic:
        if feeders := [producers[x] for x in op.inputs if x in producers and len(readers[x]) == 1]:
            size, _, feeder = max(feeders, key=lambda entry: entry[:2])
            if all(x.size <= size for x in feeder.inputs):
                pulls[op] = feeder
    pulled, ordered = set(pulls.values()), []
    for op in ops:
        if op not in pulled:
            chain = [op]
            while chain[-1] in pulls:
                chain.append(pulls[chain[-1]])
            ordered += chain[::-1]
    return ordered
