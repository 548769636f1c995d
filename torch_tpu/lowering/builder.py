"""What lowering rules build the float op graph with.

A `Value` is a tensor of the op graph together with the order in which it holds ATen's axes. Permuting one is free, and
data moves only when an op needs another order, so the permutes around channel-first ops cancel before they exist.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import UNBOUNDED, Affine, Requant, affine
from torch_tpu.ir.float_graph import Notes, Origin
from torch_tpu.ir.formula import final_clamp
from torch_tpu.ir.layer import Layer
from torch_tpu.ir.tensors import BOOL, F32, MAX_RANK, DType, Shape, Tensor, TensorType

MOST_INDEX = 2**29  # of an input: two bits are spare, so that sums of a few provably fit 32 bits
MOST_INTEGER = 2**61 - 1  # so that an epilogue can add two
_MOST_CONVERTED = 2**40  # leaves the multiplier of a conversion 21 bits


class Unsupported(Exception):
    """A rule cannot lower this node. The message completes "<op> ...", and gives the limit and the value found."""


class Known(NamedTuple):
    """A constant argument. One from a trained quantiser has the size of each element's step."""

    data: np.ndarray
    steps: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return self.data.shape


class Exact(NamedTuple):
    """integers × scale + offset; with no integers, a number."""

    integers: "Value | None"
    scale: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)

    @property
    def denominator(self) -> int:
        return math.lcm(self.scale.denominator, self.offset.denominator)


@dataclass(frozen=True)
class Value:
    """Axis j of `tensor` is axis order[j] of `shape`. A scalar has the shape () and the order (0,)."""

    tensor: Tensor
    order: tuple[int, ...]
    shape: Shape
    key: str = ""
    channel_axis: int | None = None  # the axis along which calibration keeps statistics for each channel
    exact: Exact | None = None  # the same floats, from integers

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def is_float(self) -> bool:
        return self.tensor.dtype.is_float


Operand = Value | Known | float


def natural(rank: int) -> tuple[int, ...]:
    return tuple(range(max(rank, 1)))


def channels_last(rank: int, spatial: int) -> tuple[int, ...]:
    channel = rank - spatial - 1
    return (*range(channel), *range(channel + 1, rank), channel)


def physical(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple((shape or (1,))[axis] for axis in order)


def integer_type(low: int, high: int) -> TensorType:
    if max(-low, high) > MOST_INTEGER:
        raise Unsupported(f"may give integers in [{low}, {high}], and the device holds 61 bits. Clamp its inputs")
    return TensorType(DType.I32 if low >= -(2**31) and high < 2**31 else DType.I64, 1.0, 0, low, high)


def exact_sum(factors: Sequence[int], offset: int, kind: TensorType) -> Requant:
    rows = np.array(factors, np.int32)[:, None]
    return Requant(rows, np.array([offset], np.int64), np.zeros(1, np.int32), "half_up", (kind.qmin, kind.qmax))


@dataclass
class Builder:
    """`layer` and `shape` describe the node that is being lowered."""

    notes: Notes = field(default_factory=Notes)
    names: Counter[str] = field(default_factory=Counter)
    emitted: list[ops.Op] = field(default_factory=list)
    layer: Layer = field(default_factory=Layer)
    shape: Shape = ()
    is_float: bool = True
    _first: int = 0
    _producers: dict[Tensor, Any] = field(default_factory=dict)
    _arranged: dict[tuple[Tensor, tuple[int, ...]], Tensor] = field(default_factory=dict)

    def start(self, layer: Layer, shape: Shape, is_float: bool) -> None:
        self.layer, self.shape, self.is_float, self._first = layer, shape, is_float, len(self.emitted)

    def tensor(self, shape: Shape, kind: TensorType, data: np.ndarray | None = None, role: str = "") -> Tensor:
        if len(shape) > MAX_RANK:
            raise Unsupported(f"needs {len(shape)} axes, and the device has {MAX_RANK}")
        name = stem = self.layer.name + (f".{role}" if role else "")
        while self.names[name]:
            self.names[stem] += 1
            name = f"{stem}~{self.names[stem] - 1}"
        self.names[name] += 1
        tensor = Tensor(name, tuple(map(int, shape)), kind, data)
        self.notes.layers[tensor] = self.layer
        return tensor

    def add(self, op: Any, inputs: Sequence[Tensor], shape: Shape, kind: TensorType, role: str = "") -> Tensor:
        """Appends an op on tensors, whatever their axes mean."""
        output = self.tensor(shape, kind, role=role)
        op = replace(op, name=output.name, source=self.layer.source, inputs=tuple(inputs), outputs=(output,))
        self.emitted.append(op)
        self._producers[output] = op
        return output

    def emit(self, op: Any, *inputs: Value, shape: Shape | None = None, kind: TensorType = F32) -> Value:
        """Appends an op whose output has its first input's order, and by default the inputs' broadcast shape."""
        shape = np.broadcast_shapes(*(x.shape for x in inputs)) if shape is None else shape
        order = inputs[0].order
        return Value(self.add(op, [x.tensor for x in inputs], physical(shape, order), kind), order, shape)

    def value(self, x: Operand, order: tuple[int, ...] | None = None, borrowed: bool = False) -> Value:
        """Any operand as a value, in the given order. Floats that are sure to be stored later may be `borrowed`."""
        if isinstance(x, Value):
            return x if order is None else self.arrange(x, order)
        data = x.data if isinstance(x, Known) else np.asarray(x)
        kind = (
            F32
            if data.dtype.kind == "f"
            else BOOL
            if data.dtype == bool
            else integer_type(int(data.min()), int(data.max()))
        )
        order = order or natural(data.ndim)
        with np.errstate(over="ignore"):
            stored = np.atleast_1d(data).transpose(order)
            stored = stored.astype(kind.dtype.numpy, order="C", copy=not (borrowed and kind is F32))
        return Value(self.tensor(stored.shape, kind, stored, "constant"), order, data.shape)

    def floating(self, x: Operand) -> Value | Known:
        if not isinstance(x, Value):
            return Known(np.asarray(x.data if isinstance(x, Known) else x, np.float64))
        if x.tensor.type.magnitude > _MOST_CONVERTED:
            raise Unsupported("may take integers of over 40 bits to floats. Clamp them first")
        return x if x.is_float else self.emit(ops.Convert(), x)

    def held_in_floats(self, x: Value) -> Value:
        return replace(self.value(self.floating(x)), exact=Exact(x))

    def bounds(self, x: Value) -> tuple[float, float]:
        """The clamp that made a float, if one did."""
        op = self._producers.get(x.tensor)
        while isinstance(op, ops.Reshape | ops.Strided):
            op = self._producers.get(op.inputs[0])
        if isinstance(op, ops.Formula):
            return final_clamp(op.steps)
        return op.epilogue.clamp if op and isinstance(op.epilogue, Affine) else UNBOUNDED

    def broadcast(self, *operands: Operand) -> list[Value]:
        """The operands at one rank, all in the order of the largest."""
        given = [x if isinstance(x, Value | Known) else Known(np.asarray(x)) for x in operands]
        rank = max(len(x.shape) for x in given)
        padded: list[Value | Known] = []
        for x in given:
            shape = (1,) * (rank - len(x.shape)) + x.shape
            padded.append(self.reshape(x, shape) if isinstance(x, Value) else Known(x.data.reshape(shape)))
        lead = max((x for x in padded if isinstance(x, Value)), key=lambda x: x.tensor.size, default=None)
        return [self.value(x, lead.order if lead else natural(rank)) for x in padded]

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        if not x.shape:
            return x
        return Value(x.tensor, tuple(list(dims).index(axis) for axis in x.order), tuple(x.shape[axis] for axis in dims))

    def arrange(self, x: Value, order: tuple[int, ...]) -> Value:
        """The same value, held in `order`."""
        moves = tuple(x.order.index(axis) for axis in order)
        if x.order == order:
            return x
        if (x.tensor, moves) not in self._arranged:
            long = [axis for axis in moves if x.tensor.shape[axis] > 1]
            shape = physical(x.shape, order)
            moved = (
                self._reshaped(x.tensor, shape)
                if long == sorted(long)
                else self._walk(x.tensor, moves, (0,) * x.rank, (1,) * x.rank, shape)
            )
            self._arranged[x.tensor, moves] = moved
        return replace(x, tensor=self._arranged[x.tensor, moves], order=order)

    def last(self, x: Value, axis: int) -> Value:
        """The same value, with `axis` held last."""
        return self.arrange(x, (*(other for other in x.order if other != axis), axis))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        order = _reshaped_order(x, shape)
        if order is None:
            x = self.arrange(x, _order_for_reshape(x, shape))
            order = natural(len(shape)) if x.order == natural(x.rank) else _reshaped_order(x, shape)
            assert order is not None
        return Value(self._reshaped(x.tensor, physical(shape, order)), order, shape)

    def strided(self, x: Value, axis: int, start: int, step: int, count: int) -> Value:
        """`count` positions of one axis, from `start` by `step`."""
        if count == x.shape[axis] and (step == 1 or count == 1):
            return x
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        starts = tuple(start if other == axis else 0 for other in x.order)
        steps = tuple(step if other == axis and count > 1 else 1 for other in x.order)
        return Value(self._walk(x.tensor, natural(x.rank), starts, steps, physical(shape, x.order)), x.order, shape)

    def repeated_axes(self, x: Value) -> list[int]:
        """Those along which `x` is known to hold one value."""
        made = self._producers.get(x.tensor)
        steps = made.steps if isinstance(made, ops.Strided) else ()
        return sorted(axis for axis, step in zip(x.order, steps, strict=False) if not step)

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape != shape and isinstance(before := self._producers.get(x), ops.Reshape):
            x = before.inputs[0]
        return x if x.shape == shape else self.add(ops.Reshape(), [x], shape, x.type, "reshape")

    def _walk(self, x: Tensor, order: Shape, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
        """A strided copy, which reads past another strided copy to that one's source."""
        origin = self.notes.origins.get(x) if math.prod(shape) == x.size and 0 not in steps else None
        if isinstance(before := self._producers.get(x), ops.Strided):
            starts = tuple(before.starts[axis] + before.steps[axis] * n for axis, n in zip(order, starts, strict=True))
            steps = tuple(before.steps[axis] * n for axis, n in zip(order, steps, strict=True))
            x, order = before.inputs[0], tuple(before.order[axis] for axis in order)
        if shape == x.shape and order == natural(len(shape)) and set(steps) == {1}:
            return x
        moved = self.add(ops.Strided(order=order, starts=starts, steps=steps), [x], shape, x.type, "copy")
        if origin:
            self.notes.origins[moved] = Origin(origin.layer, None, origin.required)
        return moved

    def finish(self, x: Value, scale: Any = 1.0, shift: Any = 0.0, axis: int = 0, clamp: Any = UNBOUNDED) -> Value:
        """clamp(x × scale + shift), inside the epilogue of the op that this rule made `x` with if that can be."""
        end = replace(affine(scale, shift=shift), clamp=clamp)
        own = self.emitted[self._first :]
        tensor = x.tensor
        while (
            end.channels == 1
            and (op := self._producers.get(tensor)) in own
            and isinstance(op, ops.Reshape | ops.Strided)
        ):
            tensor = op.inputs[0]
        op = self._producers.get(tensor)
        fits = end.channels == 1 or (x.order[-1] == axis and not isinstance(op, ops.Resample))
        if (
            op is None
            or op not in own
            or not fits
            or not isinstance(op.epilogue, Affine)
            or op.epilogue.clamp != UNBOUNDED
        ):
            return self.emit(ops.WeightedSum(epilogue=end), x if end.channels == 1 else self.last(x, axis))
        merged = affine(*(op.epilogue.scale * end.scale), shift=op.epilogue.shift * end.scale[0] + end.shift)
        self._producers[tensor] = self.emitted[self._first + own.index(op)] = replace(
            op, epilogue=replace(merged, clamp=clamp)
        )
        return x


def _order_for_reshape(x: Value, shape: Shape) -> tuple[int, ...]:
    """ATen's own order, unless only an image's channels are regrouped, as in a channel shuffle: those stay last."""
    ends = 0, x.rank - 2, x.rank - 1
    keeps_pixels = min(x.rank, len(shape)) > 3 and (x.shape[0], *x.shape[-2:]) == (shape[0], *shape[-2:])
    return (*ends, *range(1, x.rank - 2)) if keeps_pixels and x.order[-1] not in ends else natural(x.rank)


def _reshaped_order(x: Value, shape: Shape) -> tuple[int, ...] | None:
    """The order in which the tensor already holds the axes of `shape`, if there is one."""
    old = [axis for axis, size in enumerate(x.shape) if size > 1]
    new = [axis for axis, size in enumerate(shape) if size > 1]
    held = [axis for axis in x.order if axis in old]
    runs = {}
    while old:
        sources, targets = [old.pop(0)], [new.pop(0)]
        while (have := math.prod(x.shape[a] for a in sources)) != (want := math.prod(shape[a] for a in targets)):
            (sources.append(old.pop(0)) if have < want else targets.append(new.pop(0)))
        at = held.index(sources[0])
        if held[at : at + len(sources)] != sources:
            return None
        runs[at] = targets
    order = [axis for at in sorted(runs) for axis in runs[at]]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        # Axes of size 1 stay off the last place, where kernels want the channels.
        place = order.index(axis - 1) + 1 if axis else 0
        order.insert(min(place, max(len(order) - 1, 0)) if runs else place, axis)
    return tuple(order) or (0,)
