"""Every place where a program rounds that more bits could mend, and the cycles that they would cost."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.commands import DDR
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.float_graph import FloatGraph, Origin
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.types.ranges import Ranges
from torch_tpu.tools.fidelity.cycles import op_cycles

_WIDER = {DType.U8: 16, DType.I16: 32}
_SPILLED = 0.25  # the share of tensors' bytes that is taken to cross to DDR


class Rounding(NamedTuple):
    """A tensor that is rounded to `type`, or a layer whose weights add noise of a `variance` to each output channel.

    `origin` is the node at which that shows, and `bits` would mend it, for so many more `cycles`. In float it
    would be gone if the layers of these `names` were.
    """

    layer: Layer
    origin: Origin
    bits: int
    cycles: float
    names: tuple[str, ...]
    type: TensorType | None = None
    variance: np.ndarray | None = None

    @property
    def name(self) -> tuple[str, bool]:
        """As a `Widening` names it."""
        return self.origin.layer.key, self.type is None


def roundings(source: FloatGraph, graph: Graph, policy: Policy) -> list[Rounding]:
    """`graph` is the source in its final types. What a trained quantiser rounds is the model's own doing."""
    ranges, target = Ranges(source, policy), policy.target
    steps = [op for op in graph.walk() if not isinstance(op, Scan)]
    real = {x.name: x for x in source.notes.layers if x.dtype.is_float}
    readers, writers = defaultdict(list), {op.output: op for op in steps}
    for op in steps:
        for x in dict.fromkeys(op.inputs):
            readers[x].append(op)

    def is_node(x: Tensor) -> bool:
        origin = source.notes.origins.get(real.get(x.name, x))
        return origin is not None and origin.order is not None

    def node_of(x: Tensor) -> Tensor | None:
        """The node's tensor whose values this one holds, through copies and conversions before it or after it."""
        before = after = x
        while not is_node(before) and (op := writers.get(before)) and (op.passes_values or before.name not in real):
            before = op.inputs[0]
        while not is_node(after) and (op := next(iter(readers[after]), None)) and op.copies and len(op.inputs) == 1:
            after = op.output
        return next((real[each.name] for each in (before, after) if is_node(each)), None)

    def price(x: Tensor) -> float:
        """Of twice the bits: in the ops that compute with it, in a vector op that writes it, and in traffic."""
        affected = [
            *_computing(x, readers),
            *(op for op in [writers.get(x)] if op and op.reads is not ops.Reads.PRODUCTS),
        ]
        more = sum(op_cycles(op, target, 2) - op_cycles(op, target) for op in affected)
        return more + _SPILLED * x.nbytes / target.memories[DDR].bytes_per_cycle + 1

    def names(held: Tensor, x: Tensor) -> tuple[str, ...]:
        around = [held, *(real[op.output.name] for op in _computing(x, readers) if op.output.name in real)]
        return tuple(dict.fromkeys(source.layer(y).name for y in around if y in source.producer))

    remainders = [op for op in steps if op.output.name not in real and op.terms == 2]
    halves = {x for op in remainders for x in (op.inputs[1], op.output)}  # of a wide tensor: together they are exact
    found = []
    for x in (*(port.tensor for port in graph.inputs), *(op.output for op in steps if not op.passes_values)):
        if x in halves:
            continue
        if x.dtype in _WIDER and (held := node_of(x)) and held not in ranges.carried and held not in ranges.whole:
            origin = source.notes.origins[held]
            found.append(Rounding(source.layer(held), origin, _WIDER[x.dtype], price(x), names(held, x), x.type))
    for op in steps:
        y = real.get(op.output.name)
        has_weights = y in source.producer and source.producer[y].matrix  # other ops may be spelt as convolutions
        if y and has_weights and op.matrix and op.matrix.dtype in (DType.I4, DType.I8) and not source.trained:
            origin = source.notes.origins.get(y, Origin(source.layer(y), None, True))
            variance = _weight_noise(ranges, source.producer[y], op)
            cycles = op_cycles(op, target, 2 // op.inputs[0].dtype.itemsize)  # its input is likely to have 16 bits too
            found.append(Rounding(source.layer(y), origin, 16, cycles, names(y, op.output), variance=variance))
    return found


def narrow_keys(source: FloatGraph, graph: Graph, policy: Policy) -> set[str]:
    """Of every tensor that has 8 bits and may have more, those inside a layer too."""
    narrow = {x.name for op in graph.walk() for x in op.inputs if x.dtype is DType.U8}
    layers = source.notes.layers.items()
    return {source.key(x) for x, layer in layers if x.name in narrow and x.dtype.is_float and policy.is_free(layer)}


def _computing(x: Tensor, readers: dict[Tensor, list[ops.Op]]) -> Iterator[ops.Op]:
    pending, seen = [x], set()
    while pending:
        for op in readers[pending.pop()]:
            if op not in seen:
                seen.add(op)
                pending += [op.output] * op.passes_values
                yield op


def _weight_noise(ranges: Ranges, real: ops.Op, integer: ops.Op) -> np.ndarray:
    """Each weight is off by a uniform part of its step. The bias cancels what that does to the input's mean."""
    assert integer.matrix is not None and isinstance(real.epilogue, Affine)
    x, scale = real.inputs[0], np.array(integer.inputs[0].type.scale)
    channels = ranges.channels(x)
    spread = np.maximum(channels.mean_square - channels.mean**2, 0) if channels else (ranges.magnitude(x) / 4) ** 2
    spread = np.broadcast_to(spread / scale**2 if scale.ndim else spread, x.shape[-1])
    by_group = spread.reshape(-1, integer.matrix.shape[-1]).mean(1)
    steps = np.array(integer.matrix.type.scale) * real.epilogue.scale[0]
    return steps**2 / 12 * integer.depth * by_group.repeat(len(steps) // len(by_group))
