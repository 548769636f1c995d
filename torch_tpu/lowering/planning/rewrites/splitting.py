"""Cuts an op whose reduction cannot fit local memory into parts that do. Integer results keep every bit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine, Epilogue, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import MAX_OPS
from torch_tpu.ir.tensors import BOOL, F32, DType, Shape, Tensor, TensorType
from torch_tpu.lowering.planning.regions import Room
from torch_tpu.lowering.planning.tasks import UNTILED, Work

GRAIN = 16  # a reduction is cut at multiples of this
SHARE = 3  # a part's smallest tile aims at this fraction of local memory, which leaves room for double buffers
REDUCE_CHANNELS = 32  # a reduction that fits only with fewer channels a tile is split too: DMA would move crumbs


class TooSmall(Exception):
    """`op` can be cut no further, and needs `need` bytes."""

    def __init__(self, op: ops.Op, need: int) -> None:
        self.op, self.need = op, need


def layer(op: ops.Op) -> str:
    return f"{op.name} ({op.source})" if op.source else op.name


def fit_ops(graph_ops: Sequence[ops.Op], room: Room) -> list[ops.Op]:
    """The ops, with any that does not fit replaced by its parts. Scans and choices are left as they are."""
    fitted: list[ops.Op] = []
    for whole in graph_ops:
        for count, op in enumerate(_fit(whole, room, itertools.count())):
            if count == MAX_OPS:
                raise TpuError(
                    f"{layer(whole)} would be cut into over {MAX_OPS:,} parts to fit {room.capacity:,} bytes. "
                    "Choose a target with more local memory."
                )
            fitted.append(op)
    return fitted


def _fit(op: ops.Op, room: Room, numbers: Iterator[int]) -> Iterator[ops.Op]:
    if isinstance(op, UNTILED):
        yield op
        return
    work = Work.of(op)
    if work.nbytes + room.alignment * (len(work.operands) + 1) <= room.capacity:
        yield op
        return
    wanted = work.need(room, REDUCE_CHANNELS if isinstance(op, ops.Reduce) else 1)
    parts = _Cutter(op, -(-SHARE * wanted // max(room.capacity, 1)), numbers).cut() if wanted > room.capacity else []
    if not parts and work.need(room) > room.capacity:
        raise TooSmall(op, work.need(room))
    for part in parts:
        yield from _fit(part, room, numbers)
    if not parts:
        yield op


class _Cutter:
    """Builds about `count` parts of one op, and the ops that join their results."""

    def __init__(self, op: ops.Op, count: int, numbers: Iterator[int]) -> None:
        self.op, self.count, self.numbers = op, count, numbers
        self.parts: list[ops.Op] = []
        self.partial = _sum_type(op) if op.terms else op.output.type

    def cut(self) -> list[ops.Op]:
        """No ops if this one cannot be cut."""
        op = self.op
        if isinstance(op, ops.Conv) and op.weight.shape[-1] > GRAIN:
            self._join(self._conv_channels(op, *span) for span in self._spans(op.weight.shape[-1]))
        elif isinstance(op, ops.Windowed) and max(op.kernel, default=1) > 1:
            axis = op.kernel.index(max(op.kernel))
            reach = op.inputs[0].shape[axis - len(op.kernel) - 1] + op.padding[axis]
            spans = [span for span in self._spans(op.kernel[axis], 1) if span[0] * op.dilation[axis] < reach]
            self._join(self._taps(op, axis, *span) for span in spans)
        elif isinstance(op, ops.MatMul) and op.depth > GRAIN:
            self._join(self._products(op, *span) for span in self._spans(op.depth))
        elif isinstance(op, ops.Reduce) and op.depth > GRAIN:
            self._reduce(op)
        return self.parts

    def _spans(self, size: int, grain: int = GRAIN) -> list[tuple[int, int]]:
        piece = max(size // self.count // grain, 1) * grain
        return [(low, min(low + piece, size)) for low in range(0, size, piece)]

    def _conv_channels(self, op: ops.Conv, low: int, high: int) -> Tensor:
        x, width = op.inputs[0], op.weight.shape[-1]
        if op.groups == 1:
            x = self._slice(x, -1, low, high)
        else:
            by_group = self._slice(self._reshape(x, (x.size // width, width)), -1, low, high)
            x = self._reshape(by_group, (*x.shape[:-1], op.groups * (high - low)))
        return self._part((x,), weight=self._weights(op, -1, low, high))

    def _taps(self, op: ops.Windowed, axis: int, low: int, high: int) -> Tensor:
        x, padding = op.inputs[0], op.padding[axis] - low * op.dilation[axis]
        if padding < 0:
            at = axis - len(op.kernel) - 1
            x = self._slice(x, at, -padding, x.shape[at])
        fields: dict[str, Any] = {"weight": self._weights(op, axis + 1, low, high)} if isinstance(op, ops.Conv) else {}
        kernel = _with(op.kernel, axis, high - low)
        return self._part((x,), kernel=kernel, padding=_with(op.padding, axis, max(padding, 0)), **fields)

    def _products(self, op: ops.MatMul, low: int, high: int) -> Tensor:
        a, b = op.inputs
        return self._part((self._slice(a, -1, low, high), self._slice(b, -1 if op.transposed else -2, low, high)))

    def _reduce(self, op: ops.Reduce) -> None:
        x = op.inputs[0]
        axis, *inner = (axis for axis in op.axes if x.shape[axis] > 1)
        spans = self._spans(x.shape[axis], 1 if inner else GRAIN)
        if op.mode.startswith("arg"):
            self._positions(op, axis, spans)
        elif inner:
            shape = _with(x.shape, inner[-1], 1)
            first = dataclasses.replace(op, outputs=(self._tensor(shape, x.type),), axes=(inner[-1],))
            if op.terms:
                y = self._tensor(shape, _sum_type(first))
                first = dataclasses.replace(first, outputs=(y,), epilogue=_plain_sum(y.type, 1))
            self.parts += [first, dataclasses.replace(op, inputs=first.outputs)]
        else:
            self._join(self._part((self._slice(x, axis, *span),)) for span in spans)

    def _positions(self, op: ops.Reduce, axis: int, spans: list[tuple[int, int]]) -> None:
        """A later part wins only by changing the best value. A NaN counts as the best, so the first one stays."""
        x, mode, shape = op.inputs[0], op.mode[3:], op.output.shape
        index, values = TensorType(DType.I32, 1.0, 0, 0, op.depth - 1), dataclasses.replace(x.type, scale=1.0)
        best = where = None
        for low, high in spans:
            piece = self._slice(x, axis, low, high)
            value = self._emit(ops.Reduce, (piece,), shape, values, mode=mode, axes=op.axes)
            at = self._emit(ops.Reduce, (piece,), shape, index, mode=op.mode, axes=op.axes)
            if best is not None and where is not None:
                shift = _plain_sum(index, 1, low * op.depth // x.shape[axis])
                at = self._emit(ops.WeightedSum, (at,), shape, index, epilogue=shift)
                value = self._emit(ops.Pairwise, (best, value), shape, values, function=mode)
                for function, other in (("ne", value), ("eq", best))[: 1 + x.dtype.is_float]:
                    wins = self._emit(ops.Pairwise, (best, other), shape, BOOL, function=function)
                    at = self._emit(ops.Select, (wins, at, where), shape, index)
            best, where = value, at
        self.parts[-1] = dataclasses.replace(self.parts[-1], outputs=op.outputs)

    def _join(self, results: Iterator[Tensor]) -> None:
        """Takes each result as soon as it is made, so that only two are alive."""
        op, total = self.op, next(results)
        for y in results:
            if op.terms:
                total = self._emit(ops.WeightedSum, (total, y), y.shape, y.type, epilogue=_plain_sum(y.type, 2))
            else:
                assert isinstance(op, ops.Pool | ops.Reduce)
                total = self._emit(ops.Pairwise, (total, y), y.shape, y.type, function=op.mode)
        if op.terms:
            self._emit(ops.WeightedSum, (total,), total.shape, total.type, epilogue=op.epilogue)
        self.parts[-1] = dataclasses.replace(self.parts[-1], outputs=op.outputs)

    def _part(self, inputs: tuple[Tensor, ...], **fields: Any) -> Tensor:
        y, end = self._tensor(self.op.output.shape, self.partial), _plain_sum(self.partial, self.op.terms)
        self.parts.append(dataclasses.replace(self.op, inputs=inputs, outputs=(y,), epilogue=end, **fields))
        return y

    def _weights(self, op: ops.Conv, axis: int, low: int, high: int) -> Tensor:
        assert op.weight.data is not None
        data = op.weight.data[(slice(None),) * (axis % len(op.weight.shape)) + (slice(low, high),)]
        return Tensor(f"{op.weight.name}.part{next(self.numbers)}", data.shape, op.weight.type, data)

    def _slice(self, x: Tensor, axis: int, low: int, high: int) -> Tensor:
        rank, kind = len(x.shape), dataclasses.replace(x.type, scale=1.0)
        walk = {"order": tuple(range(rank)), "starts": _with((0,) * rank, axis, low), "steps": (1,) * rank}
        return self._emit(ops.Strided, (x,), _with(x.shape, axis, high - low), kind, **walk)

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return self._emit(ops.Reshape, (x,), shape, dataclasses.replace(x.type, scale=1.0))

    def _emit(
        self, op_type: type[ops.Op], inputs: tuple[Tensor, ...], shape: Shape, kind: TensorType, **fields: Any
    ) -> Tensor:
        y = self._tensor(shape, kind)
        self.parts.append(op_type(name=self.op.name, source=self.op.source, inputs=inputs, outputs=(y,), **fields))
        return y

    def _tensor(self, shape: Shape, kind: TensorType) -> Tensor:
        return Tensor(f"{self.op.output.name}.part{next(self.numbers)}", shape, kind)


def _with(values: Shape, axis: int, value: int) -> Shape:
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


def _sum_type(op: ops.Op) -> TensorType:
    """What holds any part of the op's term exactly."""
    if isinstance(op.epilogue, Affine):
        return F32
    bound = int(np.max(op.term_bounds()[0]))
    return TensorType(DType.I32 if bound < 2**31 else DType.I64, 1.0, 0, -bound, bound)


def _plain_sum(kind: TensorType, terms: int, offset: int = 0) -> Epilogue | None:
    if not terms:
        return None
    if kind.dtype.is_float:
        return Affine(np.ones((terms, 1), np.float32), np.zeros(1, np.float32), (-math.inf, math.inf))
    ones, no_shift = np.ones((terms, 1), np.int32), np.zeros(1, np.int32)
    return Requant(ones, np.array([offset], np.int64), no_shift, "half_up", (kind.qmin, kind.qmax))
