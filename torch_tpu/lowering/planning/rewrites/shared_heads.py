"""Where a cache is repeated for several heads, makes their queries the rows of one product with it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.commands import ELEMENTWISE
from torch_tpu.ir.tensors import Tensor
from torch_tpu.lowering.planning.rewrites.wiring import Wiring

FEW_ROWS = 16  # a product with fewer is bound by reading the cache; one with more gains by a group with its softmax


def share_heads(wiring: Wiring) -> list[ops.Op]:
    replaced: dict[ops.Op, list[ops.Op]] = {}
    for product in wiring.ops:
        if not isinstance(product, ops.MatMul) or len(product.output.shape) < 3 or product.output.shape[-2] >= FEW_ROWS:
            continue
        (a, b), conversions = product.inputs, list[ops.Op]()
        while isinstance(op := wiring.only_for(b), ELEMENTWISE) and [x.shape for x in op.inputs] == [b.shape]:
            conversions.insert(0, op)
            b = op.inputs[0]
        if (repeating := _repeating(b, wiring)) and a.shape[-3] == b.shape[-3]:
            cache = repeating[0].inputs[0]
            replaced |= {op: [] for op in (*repeating, *conversions)}
            replaced[product] = list(_on_shared(product, cache, conversions, b.size // cache.size))
    return [new for op in wiring.ops for new in replaced.get(op, [op])]


def _repeating(x: Tensor, wiring: Wiring) -> list[ops.Op]:
    """The ops that make x by repeating each head of a cache, as `repeat_interleave` on the third last axis would."""
    chain = [wiring.only_for(x)]
    if isinstance(chain[0], ops.Reshape) and chain[0].inputs[0].shape[-2:] == x.shape[-2:]:
        chain.insert(0, wiring.only_for(chain[0].inputs[0]))
    first = chain[0]
    if not isinstance(first, ops.Strided | ops.Resample) or not wiring.is_cache(first.inputs[0]):
        return []
    old, new = first.inputs[0].shape, first.output.shape
    if len(new) < 3 or old[:-3] + old[-2:] != new[:-3] + new[-2:] or new[-3] % old[-3] or x.shape[-3] % new[-3]:
        return []
    if isinstance(first, ops.Resample):
        heads = np.arange(new[-3])[:, None] // (new[-3] // old[-3])
        repeats = first.axis == len(new) - 3 and first.weights is None and np.array_equal(first.indices, heads)
    else:
        walks = [step == 1 or size == 1 for step, size in zip(first.steps, new, strict=True)]
        repeats = old[-3] == 1 and first.order == tuple(range(len(new))) and all(walks[:-3] + walks[-2:])
    return [op for op in chain if op] if repeats else []


def _on_shared(product: ops.MatMul, cache: Tensor, conversions: list[ops.Op], group: int) -> Iterator[ops.Op]:
    def regrouped(x: Tensor, rows: int) -> Tensor:
        return Tensor(
            f"{x.name}.grouped", (*x.shape[:-3], x.shape[-3] // group, x.shape[-2] * rows, x.shape[-1]), x.type
        )

    def reshape(x: Tensor, y: Tensor) -> ops.Op:
        return ops.Reshape(name=product.name, source=product.source, inputs=(x,), outputs=(y,))

    a, y = regrouped(product.inputs[0], group), regrouped(product.output, group)
    b = regrouped(conversions[0].inputs[0] if conversions else product.inputs[1], 1)
    yield reshape(cache, b)
    for op in conversions:
        yield replace(op, inputs=(b,), outputs=(b := regrouped(op.output, 1),))
    yield from (
        reshape(product.inputs[0], a),
        replace(product, inputs=(a, b), outputs=(y,)),
        reshape(y, product.output),
    )
