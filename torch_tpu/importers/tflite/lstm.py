"""TFLite-Micro's int8 LSTM, whose gates and cell have 16 bits."""

import math
from dataclasses import replace

import numpy as np

from torch_tpu.importers.tflite.graph import Operator, Unsupported
from torch_tpu.importers.tflite.integer_ops import integer, permuted, put, typed, weight_tensor, whole, with_bias
from torch_tpu.ir import ops
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite import activations, arithmetic
from torch_tpu.ir.tflite.grids import Clamp, fixed_output, grid, nominal_scale
from torch_tpu.lowering.builder import Builder, natural

_GATES = ("input", "forget", "cell", "output")
_WEIGHTS, _RECURRENT, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19  # positions among the operator's inputs
_SUM = grid(DType.I16, 2.0**-12)
_SWAPPED = (1, 0, 2)


@integer("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    """Each call starts from a state of zeros."""
    hidden, cell = operator.inputs[_HIDDEN], operator.inputs[_CELL]
    if not hidden or not cell or (hidden.dtype, cell.dtype, x.dtype) != ("int8", "int16", DType.U8):
        raise Unsupported("without an int8 output and an int16 cell")
    is_batch_first = not operator.options["timeMajor"]
    x = permuted(b, x, _SWAPPED) if is_batch_first else x
    sums = [_product(b, operator, x, _WEIGHTS + gate, _BIASES + gate) for gate in range(len(_GATES))]
    shape, kinds = sums[0].shape[1:], (operator.output.type, cell.type)
    states = [b.tensor(shape, kind, np.full(shape, kind.zero_point, kind.dtype.numpy), "start") for kind in kinds]
    inner = Builder(b.notes, b.names, layer=b.layer)
    before = [inner.tensor(shape, part.type, role="step") for part in (*states, *sums)]
    after = _step(inner, operator, *before)
    ports = [tuple(Port(t.name, t, shape, natural(2)) for t in side) for side in (before, (*after, after[0]))]
    outputs = (*(b.tensor(shape, kind, role="end") for kind in kinds), b.tensor(sums[0].shape, kinds[0]))
    scan = Scan(body=Graph(ports[0], tuple(inner.emitted), ports[1]), carries=len(states), outputs=outputs)
    b.emitted.append(replace(scan, name=outputs[-1].name, source=b.layer.source, inputs=(*states, *sums)))
    return permuted(b, outputs[-1], _SWAPPED) if is_batch_first else outputs[-1]


def _step(b: Builder, operator: Operator, hidden: Tensor, cell: Tensor, *sums: Tensor) -> tuple[Tensor, Tensor]:
    gates = {}
    for gate, (name, given) in enumerate(zip(_GATES, sums, strict=True)):
        total = _sum(b, given, _product(b, operator, hidden, _RECURRENT + gate, None), whole(_SUM))
        gates[name] = _squashed(b, "tanh" if name == "cell" else "sigmoid", total)
    clip = operator.options["cellClip"]
    most = int(min(clip / float(nominal_scale(cell.type)), 2**15 - 1))
    kept, added = _mul(b, gates["forget"], cell, cell.type), _mul(b, gates["input"], gates["cell"], cell.type)
    cell = _sum(b, kept, added, (-most, most) if clip > 0 else whole(cell.type))
    return _mul(b, _squashed(b, "tanh", cell), gates["output"], hidden.type), cell


def _product(b: Builder, operator: Operator, x: Tensor, weight: int, bias: int | None) -> Tensor:
    matrix = weight_tensor(b, operator.inputs[weight], lambda w: w)
    op = typed(b, ops.Conv(weight=matrix), [x], (*x.shape[:-1], matrix.shape[0]), _SUM, "product")
    return put(b, with_bias(op, None if bias is None else operator.inputs[bias], whole(_SUM), float_product=True))


def _sum(b: Builder, x: Tensor, y: Tensor, clamp: Clamp) -> Tensor:
    op = ops.WeightedSum(epilogue=arithmetic.ending([[1], [1]], 0, 0, "half_up", clamp))
    return b.add(op, [x, y], x.shape, x.type, "sum")


def _mul(b: Builder, x: Tensor, y: Tensor, kind: TensorType) -> Tensor:
    return put(b, arithmetic.mul(typed(b, ops.Mul(), [x, y], x.shape, kind, "mul"), whole(kind)))


def _squashed(b: Builder, function: str, x: Tensor) -> Tensor:
    """The scale counts as the nearest power of two."""
    rounded = replace(x, type=grid(DType.I16, 2.0 ** round(math.log2(nominal_scale(x.type)))))
    y = b.tensor(x.shape, fixed_output(function, DType.I16), role=function)
    return put(b, replace(activations.logistic(function, rounded, y), inputs=(x,)))
