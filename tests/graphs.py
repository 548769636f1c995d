"""Seeded op graphs and targets for tests: random graphs of every op kind, and graphs shaped like real networks."""

import dataclasses
import math

import numpy as np

from tests.graph_maker import BF16, F16, I16, U8, GraphMaker
from torch_tpu.ir import ops
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.target import Memory, Target
from torch_tpu.ir.tensors import F32, INDEX, DType

MOST_ELEMENTS = 12_000


def random_graph(seed, floats=False, length=8, kinds=None):
    """A verified graph of about `length` steps. Without `floats` it is all integers, so executors agree bit for bit.

    `kinds` limits the steps to those names of `STEPS`. Float graphs keep clear of steps that amplify a rounding error.
    """
    maker = GraphMaker(seed, floats)
    rank = maker.pick(2, 3, 3, 4, 4, 4, 5)
    shape = (maker.pick(1, 1, 2, 3), *(maker.int(2, {3: 40, 4: 14, 5: 6}[rank]) for _ in range(rank - 2)))
    values = [maker.input((*shape, maker.pick(1, 3, 4, 8, 17, 32, 40)), _storage(maker))]
    names = list(kinds or STEPS)
    for _ in range(20 * length):
        x = values[-1] if maker.chance(0.75) else maker.pick(*values)
        mark = maker.mark()
        y = (STEPS | RARE_STEPS)[maker.pick(*names)](maker, x, values)
        if y is None or y.size > MOST_ELEMENTS:
            maker.rewind(mark)
        elif len(values := [*values, y]) > length:
            break
    used = {x for op in maker.ops for x in op.inputs}
    outputs = [y for op in maker.ops for y in op.outputs if y not in used and (y is values[-1] or maker.chance(0.9))]
    if maker.chance(0.3) or not outputs:
        outputs.append(maker.pick(*values))
    return maker.finish(outputs)


def random_inputs(graph, seed=0):
    """One array for each input port, as `reference.run` takes them."""
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal(port.shape).astype(np.float32)
        if port.is_float
        else rng.integers(port.tensor.type.qmin, port.tensor.type.qmax + 1, port.shape).astype(port.dtype)
        for port in graph.inputs
    ]


def random_target(seed, levels=None):
    """A chip with two or three memories, small enough that random graphs need tiles. A few graphs do not fit one."""
    rng = np.random.default_rng([seed, 1])
    local = int(2 ** rng.uniform(12.5, 16)) // 16 * 16
    memories = [Memory("ddr", 2**26, float(rng.choice([0.5, 2, 16]))), Memory("local", local, 32)]
    if (levels or rng.choice([2, 2, 3])) == 3:
        memories.insert(1, Memory("middle", local * int(rng.choice([2, 4, 12])), 8))
    lanes = int(rng.choice([4, 8, 32]))
    return Target(f"random{seed}", tuple(memories), lanes, lanes * int(rng.choice([4, 32])), int(rng.choice([8, 64])))


def resnet(depth=18, size=224, batch=1, width=64, classes=1000, floats=False, seed=0):
    """The shapes of ResNet-18 or ResNet-50, with random weights. Logits leave as f32."""
    maker = GraphMaker(seed, floats)
    x = maker.input((batch, size, size, 3), F32 if floats else U8, dtype="float32")
    x = maker.pool(maker.conv(x, width, (7, 7), stride=2, relu=True), "max", (3, 3), stride=2, padding=1)
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            inner, stride = width << stage, 2 if stage and not block else 1
            if depth == 18:
                y = maker.conv(maker.conv(x, inner, (3, 3), stride=stride, relu=True), inner, (3, 3))
            else:
                y = maker.conv(maker.conv(x, inner, (1, 1), relu=True), inner, (3, 3), stride=stride, relu=True)
                y = maker.conv(y, 4 * inner, (1, 1))
            x = maker.add(y, x if y.shape == x.shape else maker.conv(x, y.shape[-1], (1, 1), stride=stride), relu=True)
    x = maker.reshape(maker.reduce(x, "sum", (1, 2)), (batch, x.shape[-1]))
    return maker.finish([maker.conv(x, classes, kind=F32)])


def transformer(layers=2, tokens=64, width=128, heads=4, batch=1, vocabulary=1000, floats=False, seed=0):
    """An embedding, pre-norm attention and feed-forward layers, and a classifier over the vocabulary."""
    maker = GraphMaker(seed, floats)
    table = maker.constant((vocabulary, width), F32 if floats else U8)
    x = maker.gather(table, maker.input((batch, tokens), dataclasses.replace(INDEX, qmin=0, qmax=vocabulary - 1)))

    def to_heads(y):
        return maker.permute(maker.reshape(y, (batch, tokens, heads, width // heads)), (0, 2, 1, 3))

    for _ in range(layers):
        y = maker.norm(x)
        q, k, v = (to_heads(maker.conv(y, width)) for _ in range(3))
        y = maker.matmul(maker.softmax(maker.matmul(q, k, transposed=True)), v)
        x = maker.add(x, maker.conv(maker.reshape(maker.permute(y, (0, 2, 1, 3)), x.shape), width))
        x = maker.add(x, maker.conv(maker.unary(maker.conv(maker.norm(x), 4 * width)), width))
    return maker.finish([maker.conv(maker.norm(x), vocabulary, kind=F32)])


def unet(height=64, breadth=64, width=16, levels=3, floats=False, seed=0):
    """An encoder and a decoder joined by concatenations. Both sizes are multiples of 2^levels."""
    maker = GraphMaker(seed, floats)
    x, skips = maker.input((1, height, breadth, 3), F32 if floats else U8, dtype="float32"), []

    def block(y, channels):
        return maker.conv(maker.conv(y, channels, (3, 3), relu=True), channels, (3, 3), relu=True)

    for level in range(levels):
        skips.append(block(x, width << level))
        x = maker.pool(skips[-1], "max", (2, 2), stride=2)
    x = block(x, width << levels)
    for skip in reversed(skips):
        for axis in (1, 2):
            x = maker.resample(x, axis, skip.shape[axis], taps=2)
        x = block(maker.concat([skip, maker.convert(x, skip.type)], 3), skip.shape[-1])
    return maker.finish([maker.conv(x, 2, (1, 1), kind=F32)])


def _storage(maker):
    return maker.pick(F32, F32, F32, F32, BF16, F16) if maker.floats else maker.pick(U8, U8, U8, I16)


def _geometry(maker, x, least):
    rank = maker.int(least, min(len(x.shape) - 1, 3))
    kernel = tuple(maker.pick(1, 2, 3, 3, 5 if rank == 1 else 3) for _ in range(rank))
    stride, dilation = (tuple(maker.pick(1, 1, 1, 2, 3) for _ in kernel) for _ in range(2))
    padding = tuple(
        maker.pick(0, (k - 1) * gap // 2, (k - 1) * gap // 2, k) for k, gap in zip(kernel, dilation, strict=True)
    )
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}


def _conv(maker, x, values):
    geometry, channels = _geometry(maker, x, 0), x.shape[-1]
    groups = maker.pick(1, 1, 1, channels, maker.pick(*(g for g in (1, 2, 4) if channels % g == 0)))
    outputs = groups * (maker.pick(1, 1, 2) if groups == channels > 1 else maker.pick(1, 5, 16, 24, channels, 48))
    if math.prod(geometry["kernel"]) * channels // groups > 300:
        return None
    weight = x.dtype if maker.floats else maker.pick(DType.I8, DType.I8, DType.I8, DType.I4, DType.I16)
    return maker.conv(
        x, outputs, **geometry, groups=groups, weight=weight, kind=_storage(maker), relu=maker.chance(0.3)
    )


def _partner(maker, x, values):
    """Another operand for x: an earlier value, a new input or a constant, which may broadcast."""
    fitting = [
        y
        for y in values
        if len(y.shape) == len(x.shape) and all(a in (1, b) for a, b in zip(y.shape, x.shape, strict=True))
    ]
    if maker.chance(0.7) and (others := [y for y in fitting if y is not x] or fitting * maker.chance(0.2)):
        return maker.pick(*others)
    shape = tuple(1 if maker.chance(0.3) else size for size in x.shape)
    return maker.constant(shape, x.type) if maker.chance(0.6) else maker.input(shape, x.type)


def _residual(maker, x, values):
    if x.shape[-1] > 40:
        return None
    rank = min(len(x.shape) - 2, 2)
    y = maker.conv(x, maker.pick(4, 16, 20), (3,) * rank, relu=True)
    return maker.add(maker.conv(y, x.shape[-1], (maker.pick(1, 3),) * rank), x, relu=maker.chance(0.5))


def _mask(maker, x, values):
    a, b = (maker.input(x.shape, U8), maker.constant((1,) * len(x.shape), U8)) if maker.floats else (x, None)
    return maker.pairwise(maker.pick("eq", "ne", "lt", "le"), a, b or _partner(maker, x, values))


def _select(maker, x, values):
    return maker.select(_mask(maker, x, values), x, maker.convert(_partner(maker, x, values), x.type))


def _matmul(maker, x, values):
    if maker.chance(0.4):
        return maker.matmul(x, x, transposed=True) if x.shape[-2] <= 64 else None
    transposed, batch = maker.chance(0.5), tuple(1 if maker.chance(0.3) else size for size in x.shape[:-2])
    matrix = (x.shape[-1], maker.pick(1, 7, 20, 33))[:: -1 if transposed else 1]
    make = maker.constant if maker.chance(0.3) else maker.input
    return maker.matmul(x, make((*batch, *matrix), _storage(maker)), transposed)


def _reduce(maker, x, values):
    first = maker.int(0, len(x.shape) - 1)
    axes = tuple(range(first, maker.int(first, len(x.shape) - 1) + 1))
    if not maker.floats and maker.chance(0.3):
        maker.reduce(x, maker.pick("argmax", "argmin"), axes)
    y = maker.reduce(x, maker.pick("sum", "sum", "max", "min"), axes)
    return maker.mul(x, y) if maker.chance(0.6) else y


def _resample(maker, x, values):
    axis = maker.int(0, len(x.shape) - 1)
    size = maker.int(1, 2 * x.shape[axis] + 1)
    return maker.resample(x, axis, size, maker.int(1, 3), weighted=maker.chance(0.7), shuffled=maker.chance(0.2))


def _reshape(maker, x, values):
    axis, shape = maker.int(0, len(x.shape) - 1), x.shape
    if maker.chance(0.5) and 2 < len(shape) > axis + 1:
        return maker.reshape(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
    factor = maker.pick(*(n for n in range(1, 9) if shape[axis] % n == 0))
    return (
        maker.reshape(x, (*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :])) if len(shape) < 5 else None
    )


def _strided(maker, x, values):
    rank = len(x.shape)
    order = tuple(maker.rng.permutation(rank).tolist()) if maker.chance(0.5) else tuple(range(rank))
    walks = []
    for size in (x.shape[axis] for axis in order):
        start, step = maker.int(0, size // 2), maker.pick(0, 1, 1, 1, 2)
        count = maker.int(1, (size - 1 - start) // step + 1 if step else 3)
        walks.append((start, step, count) if maker.chance(0.3) else (0, 1, size))
    return maker.strided(x, order, *zip(*walks, strict=True))


def _shuffle(maker, x, values):
    """Spreads a factor of the channels over another axis, as a pixel shuffle does."""
    *outer, channels = x.shape
    factor, rank = maker.pick(*(n for n in range(1, 9) if channels % n == 0)), len(outer)
    if not outer:
        return None
    axis, side = maker.int(0, rank - 1), maker.int(0, 1)
    y = maker.reshape(x, (*outer, *(factor, channels // factor)[:: -1 if side else 1]))
    y = maker.permute(y, (*range(axis + 1), rank + side, *range(axis + 1, rank), rank + 1 - side))
    outer[axis] *= factor
    return maker.reshape(y, (*outer, channels // factor))


def _concat(maker, x, values):
    axis, parts = maker.int(0, len(x.shape) - 1), [x]
    for _ in range(maker.int(1, 2)):
        fitting = [y for y in values if (y.shape[:axis], y.shape[axis + 1 :]) == (x.shape[:axis], x.shape[axis + 1 :])]
        fitting = [y for y in fitting if len(y.shape) == len(x.shape)]
        border = maker.constant((*x.shape[:axis], maker.int(1, 3), *x.shape[axis + 1 :]), x.type)
        part = maker.pick(border, maker.unary(x), maker.convert(maker.pick(*fitting), x.type))
        parts.insert(maker.int(0, len(parts)), maker.convert(part, x.type))
    return maker.concat(parts, axis)


def _gather(maker, x, values):
    table = maker.constant((maker.int(1, 50), x.shape[-1]), x.type)
    if maker.chance(0.4):
        table = maker.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    if not maker.floats and table.shape[0] >= x.shape[-1] and maker.chance(0.5):
        indices = maker.reshape(maker.reduce(x, "argmax", (len(x.shape) - 1,)), x.shape[:-1])
    else:
        indices = maker.input(x.shape[:-1], dataclasses.replace(INDEX, qmin=0, qmax=table.shape[0] - 1))
    return maker.add(x, maker.gather(table, indices))


def _scan(maker, x, values):
    if len(x.shape) < 3:
        return None
    inner = maker.body()
    state_shape = (*x.shape[1:-1], maker.pick(4, 16, 20))
    carries = maker.int(0, 2)
    states = [inner.input(state_shape, x.type) for _ in range(carries)]
    y = inner.conv(inner.input(x.shape[1:], x.type), state_shape[-1])
    for state in states:
        y = inner.unary(inner.add(y, inner.conv(state, state_shape[-1])))
    y = inner.convert(y, x.type)
    body = inner.finish([*[y, *states][:carries], maker.pick(y, y, y, *states)])
    first = [maker.pick(maker.constant, maker.input)(state_shape, x.type) for _ in states]
    results = [maker.tensor(state_shape, x.type) for _ in states]
    results.append(maker.tensor((x.shape[0], *state_shape), x.type))
    maker.emit(Scan, (*first, x), *results, body=body, carries=carries, reverse=maker.chance(0.4))
    return results[-1]


def _convert(maker, x, values):
    if maker.floats:
        return maker.emit(ops.Convert, (x,), maker.tensor(x.shape, _storage(maker)))
    real = maker.emit(ops.Convert, (x,), maker.tensor(x.shape, F32))
    return maker.emit(ops.Convert, (real,), maker.tensor(x.shape, _storage(maker)))


def _div(maker, x, values):
    if not maker.floats:
        return maker.div(x, _partner(maker, x, values))
    steps = (ops.Step("abs", (0,)), ops.Step("const", (), 1.0), ops.Step("add", (1, 2)))
    y = _partner(maker, x, values)
    return maker.div(x, maker.emit(ops.Formula, (y,), maker.tensor(y.shape, F32), steps=steps))


STEPS = {
    "conv": _conv,
    "conv_again": _conv,
    "residual": _residual,
    "pool": lambda maker, x, values: maker.pool(x, maker.pick("sum", "max"), **_geometry(maker, x, 1)),
    "matmul": _matmul,
    "reduce": _reduce,
    "resample": _resample,
    "weighted_sum": lambda maker, x, values: maker.add(x, *[_partner(maker, x, values)][: maker.pick(0, 1, 1, 1)]),
    "mul": lambda maker, x, values: maker.mul(x, _partner(maker, x, values)),
    "div": _div,
    "pairwise": lambda maker, x, values: maker.pairwise(
        maker.pick("max", "min"), x, maker.convert(_partner(maker, x, values), x.type)
    ),
    "select": _select,
    "unary": lambda maker, x, values: maker.unary(x),
    "softmax": lambda maker, x, values: maker.softmax(x, _mask(maker, x, values) if maker.chance(0.4) else None),
    "norm": lambda maker, x, values: maker.norm(x, maker.chance(0.6)) if x.shape[-1] > 3 else None,
    "convert": _convert,
    "reshape": _reshape,
    "strided": _strided,
    "concat": _concat,
    "gather": _gather,
    "scan": _scan,
}
RARE_STEPS = {"shuffle": _shuffle}  # taken only when `kinds` names them
