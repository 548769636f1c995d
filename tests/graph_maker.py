"""Builds op graphs by hand, with random weights and epilogues scaled so that values use their range."""

import itertools
import math

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS, UNBOUNDED, Affine, Requant
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import BOOL, INDEX, DType, Tensor, TensorType
from torch_tpu.ir.verify import verify_graph

U8 = TensorType(DType.U8, 1 / 40, 120, 0, 255)
I16 = TensorType(DType.I16, 1 / 8000, 0, -32768, 32767)
BF16, F16 = TensorType.plain(DType.BF16), TensorType.plain(DType.F16)


def _spread(kind):
    """The usual size of a centred value."""
    return 1.0 if kind.dtype.is_float else (kind.qmax - kind.qmin) / 7


def _each(value, rank):
    return value if isinstance(value, tuple) else (value,) * rank


class GraphMaker:
    """Each method adds one op and returns its output. `kind` is the output's type, by default the input's."""

    def __init__(self, seed=0, floats=False):
        self.rng, self.floats, self.names = np.random.default_rng(seed), floats, itertools.count()
        self.inputs, self.ops = [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def mark(self):
        return len(self.inputs), len(self.ops)

    def rewind(self, mark):
        del self.inputs[mark[0] :], self.ops[mark[1] :]

    def body(self):
        """A maker for a scan's body."""
        inner = GraphMaker(self.rng, self.floats)
        inner.names = self.names
        return inner

    def finish(self, outputs):
        graph = Graph(tuple(self.inputs), tuple(self.ops), tuple(map(self._port, outputs)))
        verify_graph(graph)
        return graph

    def tensor(self, shape, kind, data=None):
        return Tensor(f"t{next(self.names)}", tuple(shape), kind, data)

    def input(self, shape, kind=U8, dtype=None):
        self.inputs.append(self._port(self.tensor(shape, kind), dtype))
        return self.inputs[-1].tensor

    def constant(self, shape, kind=U8):
        if kind.dtype.is_float:
            return self.tensor(shape, kind, self.rng.standard_normal(shape, np.float32).astype(kind.dtype.numpy))
        return self.tensor(shape, kind, self.rng.integers(kind.qmin, kind.qmax, shape, kind.dtype.numpy, endpoint=True))

    def emit(self, op_type, inputs, *outputs, **fields):
        name = f"{op_type.kind}_{outputs[0].name}"
        self.ops.append(op_type(name=name, source="model.py:1", inputs=tuple(inputs), outputs=outputs, **fields))
        return outputs[0]

    def conv(
        self, x, channels, kernel=(), stride=1, dilation=1, padding=None, groups=1, weight=None, kind=None, relu=False
    ):
        """Pads by half the kernel unless told otherwise."""
        storage = weight or (x.dtype if x.dtype.is_float else DType.I8)
        limit = min(storage.limits[1], 1000)
        weights = self.constant((channels, *kernel, x.shape[-1] // groups), TensorType(storage, 1.0, 0, -limit, limit))
        padding = tuple(k // 2 for k in kernel) if padding is None else padding
        shape, geometry = self._slide(x, kernel, stride, dilation, padding)
        y = self.tensor((*shape, channels), kind or x.type)
        size = _spread(x.type) * math.sqrt(weights.size / channels) * (limit * 0.6 or 1)
        end = self._epilogue(x, y, [size], size * 200 * weights.size / channels, per_channel=True, relu=relu)
        return self.emit(ops.Conv, (x,), y, weight=weights, groups=groups, epilogue=end, **geometry)

    def pool(self, x, mode, kernel, stride=1, dilation=1, padding=0):
        if mode == "max" and x.dtype.is_float:  # a window of nothing but padding would give −inf
            dilation, padding = (
                1,
                tuple(min(p, k // 2) for p, k in zip(_each(padding, len(kernel)), kernel, strict=True)),
            )
        shape, geometry = self._slide(x, kernel, stride, dilation, padding)
        y, size = self.tensor((*shape, x.shape[-1]), x.type), _spread(x.type) * math.prod(kernel)
        end = self._epilogue(x, y, [size * 0.6], size * 8) if mode == "sum" else None
        return self.emit(ops.Pool, (x,), y, mode=mode, epilogue=end, **geometry)

    def matmul(self, a, b, transposed=False):
        y = self.tensor((*a.shape[:-1], b.shape[-2 if transposed else -1]), a.type)
        size = _spread(a.type) * _spread(b.type) * a.shape[-1]
        end = self._epilogue(a, y, [2 * size / math.sqrt(a.shape[-1])], 64 * size)
        return self.emit(ops.MatMul, (a, b), y, transposed=transposed, epilogue=end)

    def reduce(self, x, mode, axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        y = self.tensor(shape, INDEX if mode.startswith("arg") else x.type)
        size = _spread(x.type) * x.size / y.size
        end = self._epilogue(x, y, [size * 0.6], size * 8) if mode == "sum" else None
        return self.emit(ops.Reduce, (x,), y, mode=mode, axes=axes, epilogue=end)

    def resample(self, x, axis, size, taps, weighted=True, shuffled=False):
        y = self.tensor((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.type)
        near = np.minimum(np.arange(size)[:, None] * x.shape[axis] // size + np.arange(taps), x.shape[axis] - 1)
        indices = (self.rng.permutation(near) if shuffled else near).astype(np.int32)
        weights = self.rng.integers(32, 256, indices.shape).astype(np.float32 if x.dtype.is_float else np.int32)
        end = self._epilogue(x, y, [_spread(x.type) * 128 * taps], 2**26, per_channel=False)
        fields = {"weights": weights, "epilogue": end} if weighted else {}
        return self.emit(ops.Resample, (x,), y, axis=axis, indices=indices, **fields)

    def add(self, *terms, kind=None, relu=False):
        y = self.tensor(np.broadcast_shapes(*(x.shape for x in terms)), kind or terms[0].type)
        end = self._epilogue(terms[0], y, [_spread(x.type) * len(terms) ** 0.5 for x in terms], 2**17, relu=relu)
        return self.emit(ops.WeightedSum, terms, y, epilogue=end)

    def convert(self, x, kind):
        """x itself if it is of that type."""
        return x if x.type == kind else self.add(x, kind=kind)

    def mul(self, a, b):
        y, size = self.tensor(a.shape, a.type), _spread(a.type) * _spread(b.type)
        return self.emit(ops.Mul, (a, b), y, epilogue=self._epilogue(a, y, [2 * size], 64 * size))

    def div(self, a, b):
        y, lshift = self.tensor(a.shape, a.type), 0 if a.dtype.is_float else 14
        end = self._epilogue(a, y, [2**lshift * _spread(a.type) / _spread(b.type)], 2**30)
        return self.emit(ops.Div, (a, b), y, lshift=lshift, epilogue=end)

    def pairwise(self, function, a, b):
        y = self.tensor(a.shape, a.type if function in ("max", "min") else BOOL)
        return self.emit(ops.Pairwise, (a, b), y, function=function)

    def select(self, condition, a, b):
        return self.emit(ops.Select, (condition, a, b), self.tensor(a.shape, a.type))

    def unary(self, x):
        """A formula for a float, and a table for an integer."""
        y = self.tensor(x.shape, x.type)
        if x.dtype.is_float:
            steps = (ops.Step(self.pick("tanh", "sigmoid", "erf", "sin"), (0,)), ops.Step("mul", (0, 1)))
            return self.emit(ops.Formula, (x,), y, steps=steps)
        entries = 256 if x.dtype is DType.U8 else self.pick(257, 513)
        return self.emit(ops.Lookup, (x,), y, table=self.constant((entries,), x.type).data)

    def softmax(self, x, mask=None):
        y, floats = self.tensor(x.shape, x.type), x.dtype.is_float
        end = self._epilogue(x, y, [(1 if floats else 2**ops.SOFTMAX_BITS) / x.shape[-1] ** 0.5], 2**23, False)
        fields = {} if floats else {"exp_multiplier": int(2**17 / _spread(x.type)), "exp_rshift": 2}
        limit = 0 if floats else int(6 * _spread(x.type))
        return self.emit(ops.Softmax, (x, mask) if mask else (x,), y, epilogue=end, exp_limit=limit, **fields)

    def norm(self, x, centre=True):
        y = self.tensor(x.shape, x.type)
        end = self._epilogue(x, y, [1 if x.dtype.is_float else 2**ops.NORM_BITS], 2**26)
        return self.emit(ops.Norm, (x,), y, centre=centre, eps=0.1, int_eps=self.int(1, 99), epilogue=end)

    def reshape(self, x, shape):
        return self.emit(ops.Reshape, (x,), self.tensor(shape, x.type))

    def strided(self, x, order, starts, steps, shape):
        return self.emit(ops.Strided, (x,), self.tensor(shape, x.type), order=order, starts=starts, steps=steps)

    def permute(self, x, order):
        return self.strided(x, order, (0,) * len(order), (1,) * len(order), [x.shape[axis] for axis in order])

    def concat(self, parts, axis):
        shape = (*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :])
        return self.emit(ops.Concat, parts, self.tensor(shape, parts[0].type), axis=axis)

    def gather(self, table, indices):
        return self.emit(ops.Gather, (table, indices), self.tensor((*indices.shape, table.shape[1]), table.type))

    def _port(self, tensor, dtype=None):
        dtype = dtype or ("float32" if tensor.dtype.is_float else "int32")
        return Port(tensor.name, tensor, tensor.shape, tuple(range(len(tensor.shape))), dtype)

    def _slide(self, x, kernel, stride, dilation, padding):
        rank = len(kernel)
        stride, dilation, padding = (_each(value, rank) for value in (stride, dilation, padding))
        axes = zip(x.shape[-1 - rank : -1], kernel, stride, dilation, padding, strict=True)
        sizes = [max((size + 2 * pad - (k - 1) * gap - 1) // step + 1, 1) for size, k, step, gap, pad in axes]
        geometry = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}
        return (*x.shape[: -1 - rank], *sizes), geometry

    def _epilogue(self, x, y, sizes, bound, per_channel=None, relu=False):
        """Brings terms of the usual `sizes`, none above `bound`, to the usual size of y."""
        channels = y.shape[-1] if (self.chance(0.3) if per_channel is None else per_channel) else 1
        factors = self.rng.uniform(0.7, 1.3, (len(sizes), channels)) * _spread(y.type) / np.array(sizes)[:, None]
        factors *= self.rng.choice([1, 1, 1, -1], factors.shape)
        shift = self.rng.normal(0, 0.2 * _spread(y.type), channels)
        clamp = (0.0, math.inf) if relu else UNBOUNDED
        if x.dtype.is_float:
            return Affine(factors.astype(np.float32), shift.astype(np.float32), clamp)
        bits = min(30, 59 - math.ceil(math.log2(bound)))
        rshift = np.clip(bits - np.ceil(np.log2(np.abs(factors).max(0))), 0, 44).astype(np.int32)
        if not y.dtype.is_float:
            clamp = (y.type.zero_point if relu else y.type.qmin, y.type.qmax)
        multiplier, offset = np.ldexp(factors, rshift).astype(np.int32), np.ldexp(shift, rshift).astype(np.int64)
        return Requant(multiplier, offset, rshift, self.pick(*ROUNDINGS), clamp)
