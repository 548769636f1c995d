"""Which op makes each tensor, and how many read it."""

from collections import Counter
from collections.abc import Sequence

from torch_tpu.ir import ops
from torch_tpu.ir.tensors import Tensor


class Wiring:
    def __init__(self, graph_ops: Sequence[ops.Op], outputs: Sequence[Tensor]) -> None:
        self.ops = graph_ops
        self.places = {op: place for place, op in enumerate(graph_ops)}
        self.producers = {y: op for op in graph_ops for y in op.outputs}
        self._readers = Counter([*outputs, *(x for op in graph_ops for x in op.inputs)])

    def only_for(self, x: Tensor) -> ops.Op | None:
        """The op that makes x, if x is read just once."""
        return self.producers.get(x) if self._readers[x] == 1 else None

    def is_cache(self, x: Tensor) -> bool:
        """Whether x is a scatter's result, perhaps through views."""
        while isinstance(op := self.producers.get(x), ops.Reshape | ops.Strided):
            x = op.inputs[0]
        return isinstance(op, ops.Scatter)
