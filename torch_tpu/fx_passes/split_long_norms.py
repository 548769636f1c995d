"""Spells a norm whose rows are too long for local memory with norms of shorter ones.

Each block of a row is normalised alone. Its size, the mean of x × that, is then normalised among the row's blocks, and
the two multiply. No tensor holds a square or a root, so each is as well scaled as the input.
"""

import math

from torch import fx

from torch_tpu.fx_ir.composites import Fused, normalise
from torch_tpu.fx_ir.graph import arguments, aten, constant_of, shape_of
from torch_tpu.fx_ir.spelling import Spelling

LONGEST_ROW = 2**18
_BLOCKS = range(4096, 1023, -1)  # lengths, the best first
_LEAST_EPS = 1e-30  # keeps a block of zeros at zero


def split_long_norms(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        fused = node.target if isinstance(node.target, Fused) else Fused(node.target)
        if fused.op is normalise and shape_of(node)[arguments(node)["dim"]] > LONGEST_ROW:
            _split(Spelling(node), 1.0 if fused.scale is None else fused.scale.item(), **arguments(node))


def _split(s: Spelling, factor: float, x: fx.Node, dim: int, centre: bool, eps: float) -> None:
    shape = shape_of(x)
    before, length, after = shape[:dim], shape[dim], shape[dim + 1 :]
    block = min(_BLOCKS, key=lambda size: -length % size)
    count = -(-length // block)
    padded, blocks, each = ((*before, *sizes, *after) for sizes in ([count * block], [count, block], [count, 1]))
    if centre:
        mean = s.add(aten.mean.dim, "mean", (*before, 1, *after), self=x, dim=[dim], keepdim=True)
        x = s.add(aten.sub.Tensor, "centred", shape, self=x, other=mean, alpha=1)
    if padded != shape:
        pad = [0, 0] * len(after) + [0, -length % block]
        x = s.add(aten.constant_pad_nd.default, "padded", padded, self=x, pad=pad, value=0.0)
    x, filled = s.reshape(x, blocks), length / (count * block)
    unit = s.add(normalise, "blocks", blocks, x=x, dim=dim + 1, centre=False, eps=_LEAST_EPS)
    product = s.add(aten.mul.Tensor, "product", blocks, self=x, other=unit)
    sizes = s.add(aten.mean.dim, "sizes", each, self=product, dim=[dim + 1], keepdim=True)
    scale = constant_of(factor * math.sqrt(filled)).view(1)  # type: ignore[union-attr]
    gains = s.add(Fused(normalise, scale, 0 * scale), "gains", each, x=sizes, dim=dim, centre=False, eps=eps * filled)
    y = s.reshape(s.add(aten.mul.Tensor, "scaled", blocks, self=unit, other=gains), padded)
    s.finish(
        y if padded == shape else s.add(aten.slice.Tensor, "cut", shape, self=y, dim=dim, start=0, end=length, step=1)
    )
