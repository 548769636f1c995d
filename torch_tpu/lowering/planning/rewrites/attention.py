"""Makes attention over a cache cost what is filled.

The mask says how far the cache is filled: past its last true entry every weight is exactly 0. So the attention is
planned for several lengths, and each run takes the shortest that covers the mask. No result changes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.commands import ELEMENTWISE
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.tensors import BOOL, INDEX, DType, Shape, Tensor, TensorType
from torch_tpu.lowering.planning.rewrites.shared_heads import share_heads
from torch_tpu.lowering.planning.rewrites.wiring import Wiring
from torch_tpu.lowering.planning.tasks import Choice

SHORTEST = 64  # positions: below this, the overhead of commands outweighs what is saved

_CASE = TensorType.plain(DType.U8)


def cut_to_filled(graph_ops: Sequence[ops.Op], outputs: Sequence[Tensor]) -> list[ops.Op]:
    if not any(isinstance(op, ops.Scatter) for op in graph_ops):
        return list(graph_ops)
    shared = share_heads(Wiring(graph_ops, outputs))
    wiring, selectors = Wiring(shared, outputs), dict[Tensor, Tensor]()
    replaced: dict[ops.Op, list[ops.Op]] = {}
    for product in shared:
        if isinstance(product, ops.MatMul) and (attention := _Attention.ending_at(product, wiring)):
            mask, choosing = attention.mask, []
            if mask not in selectors:
                choosing = _choosing(attention.softmax, attention.lengths)
                selectors[mask] = choosing[-1].output
            replaced |= {op: [] for op in attention.members} | {product: [*choosing, attention.choice(selectors[mask])]}
    return [new for op in shared for new in replaced.get(op, [op])]


class _Attention:
    """The ops that serve only one product of masked weights with a cache, and each tensor's axis of positions."""

    def __init__(self, product: ops.MatMul, softmax: ops.Op, wiring: Wiring) -> None:
        self.softmax, self.mask, self._wiring = softmax, softmax.inputs[1], wiring
        capacity, last = product.depth, len(product.output.shape) - 1
        doubled = (SHORTEST << n for n in range(capacity.bit_length()))
        self.lengths = [*(length for length in doubled if 4 * length <= 3 * capacity), capacity]
        self._input_axes: dict[ops.Op, Sequence[int | None]] = {product: (last, last - (not product.transposed))}
        self._output_axes: dict[ops.Op, int] = {}
        self._leaves: list[Tensor] = []
        self._grow(product)
        self.members = sorted(self._input_axes, key=wiring.places.__getitem__)

    @staticmethod
    def ending_at(product: ops.MatMul, wiring: Wiring) -> "_Attention | None":
        op = wiring.only_for(product.inputs[0])
        while op and not isinstance(op, ops.Softmax) and _keeps_zero(op):
            op = wiring.only_for(op.inputs[0])
        if not isinstance(op, ops.Softmax) or not _keeps_zero(op) or op.inputs[-1].dtype is not DType.BOOL:
            return None
        attention = _Attention(product, op, wiring)
        along_rows = attention._output_axes.get(op) == len(op.output.shape) - 1 and op.inputs[1].shape[-1] > 1
        worthwhile = len(attention.lengths) > 1 and any(map(wiring.is_cache, attention._leaves))
        return attention if along_rows and worthwhile else None

    def _grow(self, op: ops.Op) -> None:
        for x, axis in zip(op.inputs, self._input_axes[op], strict=True):
            maker = None if x is self.mask else self._wiring.only_for(x)
            if maker and axis is not None and (axes := _following(maker, axis, maker is self.softmax)):
                self._input_axes[maker], self._output_axes[maker] = axes, axis
                self._grow(maker)
            else:
                self._leaves.append(x)

    def choice(self, selector: Tensor) -> Choice:
        cases = (*(tuple(self._cut(length)) for length in self.lengths[:-1]), tuple(self.members))
        product = self.members[-1]
        return Choice(name=product.name, inputs=(selector, *self._leaves), outputs=product.outputs, cases=cases)

    def _cut(self, length: int) -> Iterator[ops.Op]:
        """The members, on the first `length` positions."""
        made: dict[Tensor, Tensor] = {}

        def shortened(x: Tensor, axis: int) -> Tensor:
            return Tensor(f"{x.name}.first{length}", (*x.shape[:axis], length, *x.shape[axis + 1 :]), x.type)

        for op in self.members:
            inputs = [made.get(x, x) for x in op.inputs]
            for index, (x, axis) in enumerate(zip(op.inputs, self._input_axes[op], strict=True)):
                if axis is not None and x not in made:
                    inputs[index], rank = shortened(x, axis), len(x.shape)
                    walk: dict[str, Any] = {"order": tuple(range(rank)), "starts": (0,) * rank, "steps": (1,) * rank}
                    yield ops.Strided(name=op.name, inputs=(x,), outputs=(inputs[index],), **walk)
            made[op.output] = shortened(op.output, self._output_axes[op]) if op in self._output_axes else op.output
            yield replace(op, inputs=tuple(inputs), outputs=(made[op.output],))


def _following(op: ops.Op, axis: int, is_the_softmax: bool) -> list[int | None] | None:
    """For each input, the axis that the output's `axis` follows position by position, if the op can be cut there."""
    y, is_channels = op.output, axis == len(op.output.shape) - 1
    if is_channels and (y.type.per_channel or (op.epilogue and op.epilogue.channels > 1)):
        return None
    if isinstance(op, ops.Reshape):
        x, wanted = op.inputs[0], (math.prod(y.shape[:axis]), y.shape[axis])
        same = [i for i, size in enumerate(x.shape) if (math.prod(x.shape[:i]), size) == wanted]
        return None if x.type.per_channel or not same else [same[0]]
    if not is_the_softmax and not isinstance(op, (*ELEMENTWISE, ops.MatMul, ops.Strided, ops.Resample)):
        return None
    axes: list[int | None] = []
    for index, x in enumerate(op.inputs):
        along = [(i, reach) for i, reach in enumerate(op.reach(index)) if reach.axis == axis]
        if any(reach.table is not None or (reach.stride, reach.start) != (1, 0) for _, reach in along):
            return None
        if any(x.shape[i] != y.shape[axis] or (x.type.per_channel and i == len(x.shape) - 1) for i, _ in along):
            return None
        axes.append(along[0][0] if along else None)
    return axes


def _keeps_zero(op: ops.Op) -> bool:
    """Whether a term of 0 comes out as 0."""
    if isinstance(op, ops.Reshape | ops.Strided | ops.Convert):
        return True
    if not (end := op.epilogue) or not isinstance(op, ops.Softmax | ops.WeightedSum) or op.terms > 1:
        return False
    added = end.offset if isinstance(end, Requant) else end.shift
    return not added.any() and end.clamp[0] <= op.output.type.zero_point <= end.clamp[1]


def _choosing(softmax: ops.Op, lengths: list[int]) -> list[ops.Op]:
    """Ops that end in an I32 for each length: 1 for the shortest that covers the mask, and 0 for the others."""
    mask, made = softmax.inputs[1], list[ops.Op]()
    ones, count = (1,) * (len(mask.shape) - 1), len(lengths)

    def constant(role: str, values: Any, kind: TensorType) -> Tensor:
        data = np.asarray(values, kind.dtype.numpy).reshape(*ones, -1)
        return Tensor(f"{softmax.output.name}.{role}", data.shape, kind, data)

    def emit(op: ops.Op, role: str, inputs: tuple[Tensor, ...], shape: Shape, kind: TensorType) -> Tensor:
        y = Tensor(f"{softmax.output.name}.{role}", shape, kind)
        made.append(replace(op, name=softmax.name, source=softmax.source, inputs=inputs, outputs=(y,)))
        return y

    needs = constant("needs", np.searchsorted(lengths, np.arange(lengths[-1]), "right"), _CASE)
    needed = emit(ops.Select(), "needed", (mask, needs, constant("least", 0, _CASE)), mask.shape, _CASE)
    case = emit(ops.Reduce(mode="max", axes=tuple(range(len(mask.shape)))), "case", (needed,), (*ones, 1), _CASE)
    taken = emit(
        ops.Pairwise(function="eq"), "taken", (case, constant("cases", range(count), _CASE)), (*ones, count), BOOL
    )
    emit(ops.Select(), "rounds", (taken, constant("once", 1, INDEX), constant("never", 0, INDEX)), taken.shape, INDEX)
    return made
