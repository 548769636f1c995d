"""Rewrites an integer graph in the forms that both TFLite and TOSA have, so that their writers only transcribe.

Every op then works on images of four axes, but for `MatMul`, which has three, and the reshapes between them. Windows
slide over two axes, a `Strided` either slices or permutes, and padding and resizing are ops of their own.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import singledispatchmethod

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType, Shape, Tensor
from torch_tpu.ir.tflite import arithmetic, resampling
from torch_tpu.ir.tflite.grids import origin
from torch_tpu.ir.tflite.resampling import Sampling, Window

IN_ORDER = (0, 1, 2, 3)
MAX_PARTS = 10  # of a concatenation, in TFLite-Micro
_WHOLE = {"starts": (0,) * 4, "steps": (1,) * 4}
_ELEMENTWISE = ops.WeightedSum | ops.StagedSum | ops.Mul | ops.Pairwise | ops.Lookup | ops.Logistic | ops.TfliteSoftmax


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(ops.Op):
    """`value` is stored. `amounts` has what comes before and after each axis."""

    amounts: tuple[tuple[int, int], ...]
    value: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(ops.Op):
    bilinear: bool
    sampling: Sampling


def in_four_axes(graph: Graph, target: Target) -> Graph:
    """Tensors keep their names. Each output is a tensor of its own, which an op computes."""
    if target.arithmetic != "tflite":
        raise TpuError(
            f"This program has the native arithmetic of the target {target.name!r}, which TFLite and TOSA cannot say. "
            'Compile it with options={"target": "ethos-u55"} (--target ethos-u55), or set arithmetic = "tflite" in '
            "your target file."
        )
    return _Rewriter(graph).result()


def inexpressible(op: ops.Op) -> TpuError:
    """Only layers that were imported with their integers can be, since the quantiser makes no others."""
    return TpuError(
        f"{op.name} cannot be written: it came from an imported file, as part of an LSTM, a squared difference or a "
        "uint8 layer. Use that file, or compile the float model."
    )


def padding_after(op: ops.Windowed) -> Shape:
    """For the height and the width. It is negative where the last window ends before the input does."""
    sizes = zip(op.inputs[0].shape[1:3], op.output.shape[1:3], strict=True)
    axes = zip(sizes, op.kernel, op.stride, op.dilation, op.padding, strict=True)
    return tuple((count - 1) * step + (taps - 1) * gap + 1 - size - pad for (size, count), taps, step, gap, pad in axes)


def bias_of(op: ops.Conv) -> np.ndarray:
    assert isinstance(op.epilogue, Requant)
    return np.broadcast_to(op.epilogue.offset // np.maximum(op.epilogue.multiplier[0], 1), op.output.shape[-1])


def clamp_in(op: ops.Op) -> tuple[int, int]:
    low, high = op.epilogue.clamp if op.epilogue else op.output.dtype.limits
    return int(low), int(high)


def is_difference(op: ops.WeightedSum | ops.StagedSum) -> bool:
    """Of an op with two inputs, which must be TFLite's ADD or SUB."""
    for subtract in (False, True):
        derived = arithmetic.add(op, subtract, clamp_in(op))
        if same_integers(op, derived) and getattr(op, "subtract", subtract) == subtract:
            return subtract
    raise inexpressible(op)


def same_integers(op: ops.Op, other: ops.Op) -> bool:
    """Whether the two ops' epilogues agree in all but their clamps."""
    a, b = op.epilogue, other.epilogue
    assert isinstance(a, Requant) and isinstance(b, Requant)
    arrays = (a.multiplier, b.multiplier), (a.offset, b.offset), (a.rshift, b.rshift)
    return type(op) is type(other) and a.rounding == b.rounding and all((x == y).all() for x, y in arrays)


def nearest_walk(size: int, count: int, sampling: Sampling) -> tuple[int, int, int]:
    """Output p repeats the input nearest to (first + p × step) / unit. Gives the unit, the step and the first."""
    if size == count:
        return 1, 1, 0
    aligned = sampling.align_corners and count > 1
    common = math.gcd(size - aligned, count - aligned)
    unit, step = (count - aligned) // common, (size - aligned) // common
    return 2 * unit, 2 * step, 0 if sampling.align_corners else step * sampling.half_pixel_centers - unit


def _image(shape: Shape) -> Shape:
    padded = (1, 1, 1, *shape)
    return (math.prod(padded[:-3]), *padded[-3:])


def _around(shape: Shape, axis: int) -> tuple[Shape, int]:
    """An image in which this axis is whole, and its place there."""
    if len(shape) <= 4:
        return _image(shape), axis + 4 - len(shape)
    return (1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])), 2


def _with(values: Sequence[int], axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


class _Rewriter:
    """A `Reshape` only notes what its output stands for, and one is made when an op needs another shape."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.op = graph, ops.Op()
        self.ops: dict[Tensor, ops.Op] = {}
        self.held = {port.tensor: replace(port.tensor, name=port.name) for port in graph.inputs}
        self.views: dict[tuple[Tensor, Shape], Tensor] = {}
        self.first_halves: dict[Tensor, ops.Resample] = {}

    def result(self) -> Graph:
        for op in self.graph.ops:
            self.op = op
            if (y := self.rewrite(op)) is not None:
                self.held[op.output] = y
        outputs: list[Port] = []
        for port in self.graph.outputs:
            y = self.source(port.tensor)
            if y.shape != port.tensor.shape or y not in self.ops or any(y is other.tensor for other in outputs):
                y = self.add(ops.Reshape(), [y], port.tensor.shape, name=port.name)
            outputs.append(replace(port, tensor=y))
        needed, live = {port.tensor for port in outputs}, []
        for y, op in reversed(self.ops.items()):
            if y in needed:
                needed.update(op.inputs)
                live.append(op)
        inputs = tuple(replace(port, tensor=self.held[port.tensor]) for port in self.graph.inputs)
        return replace(self.graph, inputs=inputs, ops=tuple(reversed(live)), outputs=tuple(outputs))

    def source(self, x: Tensor) -> Tensor:
        return self.held.get(x, x)

    def view(self, x: Tensor, shape: Shape) -> Tensor:
        x = self.source(x)
        if x.data is not None:
            return replace(x, shape=shape, data=x.data.reshape(shape))
        if x.shape != shape and (x, shape) not in self.views:
            self.views[x, shape] = self.add(ops.Reshape(), [x], shape, name=f"{x.name}.view")
        return x if x.shape == shape else self.views[x, shape]

    def add(self, op: ops.Op, inputs: Sequence[Tensor], shape: Shape, name: str = "") -> Tensor:
        """An op that only moves values, on the way to the current op's output."""
        y = Tensor(name or f"{self.op.name}.part", shape, inputs[0].type)
        self.ops[y] = replace(op, name=self.op.name, source=self.op.source, inputs=tuple(inputs), outputs=(y,))
        return y

    def last(self, op: ops.Op, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        y = replace(self.op.output, shape=shape)
        self.ops[y] = replace(op, name=self.op.name, source=self.op.source, inputs=tuple(inputs), outputs=(y,))
        return y

    def named(self, y: Tensor) -> Tensor:
        """The last of several steps, under the name of the current op's output."""
        is_own = y in self.ops and y.name == f"{self.op.name}.part"
        return self.last(op := self.ops.pop(y), op.inputs, y.shape) if is_own else y

    @singledispatchmethod
    def rewrite(self, op: ops.Op) -> Tensor | None:
        if not isinstance(op, _ELEMENTWISE) or op.output.dtype is DType.I32:
            raise inexpressible(op)
        *shapes, shape = _fewest_axes([x.shape for x in (*op.inputs, op.output)])
        if len(shape) > 4:
            raise TpuError(f"{op.name} broadcasts along over four axes, which no file can say. Expand its inputs.")
        return self.last(op, list(map(self.view, op.inputs, map(_image, shapes))), _image(shape))

    @rewrite.register
    def _reshape(self, op: ops.Reshape) -> Tensor:
        return self.source(op.inputs[0])

    @rewrite.register
    def _windowed(self, op: ops.Windowed) -> Tensor:
        ones, x = (1,) * (2 - len(op.kernel)), self.view(op.inputs[0], _image(op.inputs[0].shape))
        kernel, stride, dilation = ((*ones, *sizes) for sizes in (op.kernel, op.stride, op.dilation))
        padding, shape = (*[0] * len(ones), *op.padding), _image(op.output.shape)
        if isinstance(op, ops.Conv):
            op = replace(op, weight=self.view(op.weight, (shape[3], *kernel, op.weight.shape[-1])))
        elif op.epilogue:
            self._check_mean(op, x, op.depth)
        op = replace(op, kernel=kernel, stride=stride, dilation=dilation, padding=padding, inputs=(x,))
        spare = padding_after(replace(op, outputs=(replace(op.output, shape=shape),)))
        if (
            isinstance(op, ops.Pool) and op.epilogue and max(*padding, *spare) > 0
        ):  # a file's own padding would not count
            amounts = ((0, 0), *zip(padding, (max(left, 0) for left in spare), strict=True), (0, 0))
            padded = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
            x = self.add(Pad(amounts=amounts, value=x.type.zero_point), [x], padded)
            op, spare = replace(op, padding=(0, 0)), tuple(min(left, 0) for left in spare)
        # A lone window needs only so long a stride as skips the rest, and chips prefer short ones.
        axes = zip(shape[1:3], stride, spare, strict=True)
        return self.last(replace(op, stride=tuple(s if n > 1 else max(1 - left, 1) for n, s, left in axes)), [x], shape)

    def _check_mean(self, op: ops.Op, x: Tensor, count: int) -> None:
        end = resampling.divided(count, x.type, op.output.type, origin(x.type), (0, 0))
        if not same_integers(op, replace(op, epilogue=end)):
            raise inexpressible(op)

    @rewrite.register
    def _reduce(self, op: ops.Reduce) -> Tensor:
        shape, first = op.inputs[0].shape, op.axes[0]
        outer, inner = math.prod(shape[:first]), math.prod(shape[op.axes[-1] + 1 :])
        axes: tuple[int, ...]
        if len(op.axes) > 1 and op.mode in ("sum", "max"):
            image, axes = (outer, shape[first], op.depth // shape[first], inner), (1, 2)
        elif inner == 1 and op.mode != "sum" and op.mode != "max":
            image, axes = (1, 1, outer, op.depth), (3,)
        else:
            image, axes = (1, outer, op.depth, inner), (2,)
        x, result = self.view(op.inputs[0], image), tuple(1 if i in axes else n for i, n in enumerate(image))
        if op.mode != "max":
            return self.last(replace(op, axes=axes), [x], result)
        kernel = (image[1] // result[1], image[2])
        return self.last(
            ops.Pool(mode="max", kernel=kernel, stride=(1, 1), dilation=(1, 1), padding=(0, 0)), [x], result
        )

    @rewrite.register
    def _matmul(self, op: ops.MatMul) -> Tensor:
        batch, sides = op.output.shape[:-2], []
        for x in op.inputs:
            side = self.repeated(x, x.shape, (*batch, *x.shape[-2:]))
            sides.append(self.view(side, (math.prod(batch), *x.shape[-2:])))
        return self.last(op, sides, (math.prod(batch), *op.output.shape[-2:]))

    @rewrite.register
    def _concat(self, op: ops.Concat) -> Tensor:
        shape, axis = _around(op.output.shape, op.axis)
        parts = [self.view(x, _around(x.shape, op.axis)[0]) for x in op.inputs]
        computed = [index for index, x in enumerate(parts) if x.data is None]
        fills = {int(value) for x in parts if x.data is not None for value in np.unique(x.data)}
        if len(computed) != 1 or len(fills) != 1:
            return self.named(self.joined(parts, axis))
        x, value, amounts = parts[computed[0]], fills.pop(), np.zeros((4, 2), int)
        amounts[axis] = op.offsets[computed[0]], shape[axis] - op.offsets[computed[0] + 1]
        if isinstance(before := self.ops.get(x), Pad) and before.value == value:
            x, amounts = before.inputs[0], amounts + before.amounts
        return self.last(Pad(amounts=tuple(map(tuple, amounts.tolist())), value=value), [x], shape)

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        while len(parts) > MAX_PARTS:
            parts = [self.joined(parts[first : first + MAX_PARTS], axis) for first in range(0, len(parts), MAX_PARTS)]
        shape = _with(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self.add(ops.Concat(axis=axis), parts, shape) if parts[1:] else parts[0]

    def repeated(self, x: Tensor, shape: Shape, wanted: Shape) -> Tensor:
        """`x`, seen as `shape`, with its axes of size 1 grown."""
        for axis, count in enumerate(wanted):
            if shape[axis] != count:
                image, place = _around(shape, axis)
                x, shape = self.joined([self.view(x, image)] * count, place), _with(shape, axis, count)
        return x

    @rewrite.register
    def _strided(self, op: ops.Strided) -> Tensor:
        x, shape = op.inputs[0], op.inputs[0].shape
        walks = zip(op.order, op.starts, op.steps, op.output.shape, strict=True)
        for axis, start, step, count in sorted(walks):
            count = count if step else 1
            if count < shape[axis]:
                image, place = _around(shape, axis)
                x, shape = self.sliced(self.view(x, image), place, start, step or 1, count), _with(shape, axis, count)
        x = self.permuted(x, shape, op.order)
        return self.named(self.source(self.repeated(x, tuple(shape[axis] for axis in op.order), op.output.shape)))

    def sliced(self, x: Tensor, axis: int, start: int, step: int, count: int) -> Tensor:
        before = self.ops.get(x)
        is_slice = isinstance(before, ops.Strided) and before.order == IN_ORDER
        if not (isinstance(before, ops.Strided) and is_slice and before.inputs[0].shape[axis] == x.shape[axis]):
            before = ops.Strided(inputs=(x,), order=IN_ORDER, **_WHOLE)  # type: ignore[arg-type]
        starts, steps = _with(before.starts, axis, start), _with(before.steps, axis, step if count > 1 else 1)
        return self.add(replace(before, starts=starts, steps=steps), before.inputs, _with(x.shape, axis, count))

    def permuted(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        """Axes that stay neighbours move as one. If over four groups are left, each is brought forward in turn."""
        long = [axis for axis, size in enumerate(shape) if size > 1]
        places = [long.index(axis) for axis in order if axis in long]
        runs = [[*run] for _, run in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
        sizes = {run[0][1]: math.prod(shape[long[place]] for _, place in run) for run in runs}
        wanted, held = list(sizes), sorted(sizes)
        if len(held) <= 4 and held != wanted:
            moves = (*range(4 - len(held)), *(4 - len(held) + held.index(group) for group in wanted))
            return self.transposed(x, _image(tuple(map(sizes.__getitem__, held))), moves)
        for position, group in enumerate(wanted):
            if (at := held.index(group)) > position:
                spans = held[:position], held[position:at], [group], held[at + 1 :]
                x = self.transposed(x, tuple(math.prod(map(sizes.__getitem__, span)) for span in spans), (0, 2, 1, 3))
                held.insert(position, held.pop(at))
        return x

    def transposed(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        op = ops.Strided(order=order, **_WHOLE)  # type: ignore[arg-type]
        return self.add(op, [self.view(x, shape)], tuple(shape[axis] for axis in order))

    @rewrite.register
    def _resample(self, op: ops.Resample) -> Tensor | None:
        if op.output.dtype is DType.I32:
            self.first_halves[op.output] = op
            return None
        if op.weights is not None:
            return self._weighted_mean(self.first_halves[op.inputs[0]], op)
        image, axis = _around(op.inputs[0].shape, op.axis)
        x, indices = self.view(op.inputs[0], image), op.indices[:, 0]
        shape, before = _with(image, axis, len(indices)), self.ops.get(x)
        if isinstance(before, Resize) and not before.bilinear and axis in (1, 2):
            is_free = before.inputs[0].shape[axis] == image[axis]
            if is_free and _is_nearest(indices, image[axis], before.sampling):
                return self.last(before, before.inputs, shape)
        for sampling in resampling.SAMPLINGS if axis in (1, 2) else ():
            if _is_nearest(indices, image[axis], sampling):
                return self.last(Resize(bilinear=False, sampling=sampling), [x], shape)
        return self.named(self.joined([self.sliced(x, axis, *run) for run in _runs(indices.tolist())], axis))

    def _weighted_mean(self, first: ops.Resample, second: ops.Resample) -> Tensor:
        x, shape = self.view(first.inputs[0], first.inputs[0].shape), second.output.shape
        self._check_mean(
            second, x, math.prod(int(op.weights[0].sum()) for op in (first, second) if op.weights is not None)
        )
        for down, across in itertools.product(_weighings(first), _weighings(second)):
            if isinstance(down, Window) and isinstance(across, Window):
                kernel, stride = zip(down, across, strict=True)
                padding = tuple(pad for _, pad in map(resampling.same_padding, x.shape[1:3], kernel, stride))
                pool = ops.Pool(mode="sum", kernel=kernel, stride=stride, dilation=(1, 1), padding=padding)
                return self.last(replace(pool, epilogue=second.epilogue), [x], shape)
            if isinstance(down, Sampling) and resampling.one_operator(down, across):
                return self.last(Resize(bilinear=True, sampling=down), [x], shape)
        raise inexpressible(second)


def _weighings(op: ops.Resample) -> Iterator[Sampling | Window]:
    for way, taps in resampling.weighings(op.inputs[0].shape[op.axis], *op.indices.shape):
        if (
            np.array_equal(taps.indices, op.indices)
            and op.weights is not None
            and np.array_equal(taps.weights, op.weights)
        ):
            yield way


def _is_nearest(indices: np.ndarray, size: int, sampling: Sampling) -> bool:
    """In TFLite's floats, and in TOSA's integers, which have limits."""
    unit, step, first = nearest_walk(size, len(indices), sampling)
    exact = np.minimum((2 * (first + step * np.arange(len(indices))) + unit) // (2 * unit), size - 1)
    found = (exact, resampling.nearest_indices(size, len(indices), sampling))
    return unit <= 2**11 and 0 < step < 16 * unit and all(np.array_equal(indices, each) for each in found)


def _runs(indices: list[int]) -> list[tuple[int, int, int]]:
    """The start, step and count of each stretch of consecutive indices."""
    runs = [[*run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return [(run[0][1], 1, len(run)) for run in runs]


def _fewest_axes(shapes: list[Shape]) -> list[Shape]:
    """Shapes of over four axes, with neighbours that broadcast alike merged. The last axis stays."""
    if len(shapes[0]) <= 4:
        return shapes
    columns = [sizes for sizes in zip(*(shape[:-1] for shape in shapes), strict=True) if max(sizes) > 1]
    groups = [np.prod([*run], 0) for _, run in itertools.groupby(columns, lambda sizes: [n > 1 for n in sizes])]
    return [(*(int(sizes[index]) for sizes in groups), shape[-1]) for index, shape in enumerate(shapes)]
