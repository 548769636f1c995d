"""One torch op that stands for any quantised operator, from real values to real values.

Called eagerly, it runs the operator's integer ops in the reference. Lowered, it becomes those very ops.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_tpu.device_sim import reference
from torch_tpu.importers.tflite import lstm, tables  # noqa: F401 (each registers its operators)
from torch_tpu.importers.tflite.graph import Operand, Operator
from torch_tpu.importers.tflite.integer_ops import INTEGER, value_of
from torch_tpu.ir.float_graph import Origin, Pin
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.tensors import F32, Shape, Tensor
from torch_tpu.lowering.builder import Builder, Known, Value, natural
from torch_tpu.lowering.rules.registry import rule

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM")


def describe(operator: Operator) -> str:
    """All of the operator but its constants' values, as text that an op can take."""

    def fields(x: Operand | None) -> Any:
        return x and [x.data is not None, x.shape, x.dtype, x.scales, x.zero_point]

    return json.dumps([operator.kind, operator.options, [*map(fields, operator.inputs)], fields(operator.output)])


def _described(text: str, shapes: Sequence[Shape], constants: Sequence[np.ndarray]) -> Operator:
    """The operator, at the batch size that the shapes of its computed inputs show."""
    kind, options, inputs, output = json.loads(text)
    first = next(fields[1] for fields in inputs if fields and not fields[0])
    batch, arrays = shapes[0][0] // first[0] if first else 1, iter(constants)

    def operand(is_constant: bool, shape: list[int], dtype: str, scales: list[float], zero_point: int) -> Operand:
        sizes = shape if is_constant or not shape else (batch * shape[0], *shape[1:])
        return Operand("", tuple(sizes), dtype, tuple(scales), zero_point, data=next(arrays) if is_constant else None)

    return Operator(kind, options, tuple(fields and operand(*fields) for fields in inputs), (operand(*output),))


def _spell(b: Builder, operator: Operator, computed: Sequence[Tensor]) -> Tensor:
    given, operands = iter(computed), []
    for x in filter(None, operator.inputs):
        if x.data is None:
            operands.append(next(given))
        elif x.is_quantised and operator.kind not in _WEIGHTED:
            operands.append(b.tensor(x.shape or (1,), x.type, np.atleast_1d(x.stored), "constant"))
    return INTEGER[operator.kind](b, operator, *operands)


def integer_graph(operator: Operator) -> Graph:
    """The operator alone, between ports that quantise and dequantise."""
    b = Builder()
    inputs = [b.tensor(x.shape or (1,), x.type) for x in operator.computed_inputs]
    tensors = *inputs, _spell(b, operator, inputs)
    ports = [Port(x.name, x, x.shape, natural(len(x.shape))) for x in tensors]
    return Graph(tuple(ports[:-1]), tuple(b.emitted), (ports[-1],))


@torch.library.custom_op("torch_tpu::tflite_layer", mutates_args=())
def tflite_layer(inputs: list[torch.Tensor], constants: list[torch.Tensor], description: str) -> torch.Tensor:
    arrays, weights = ([x.numpy(force=True) for x in group] for group in (inputs, constants))
    operator = _described(description, [x.shape for x in arrays], weights)
    (y,) = reference.run(integer_graph(operator), arrays)
    return torch.from_numpy(y.reshape(operator.output.shape)).to(inputs[0].device)


@tflite_layer.register_fake
def _result_type(inputs: list[torch.Tensor], constants: list[torch.Tensor], description: str) -> torch.Tensor:
    blanks = [np.empty(0)] * len(constants)
    return inputs[0].new_empty(_described(description, [tuple(x.shape) for x in inputs], blanks).output.shape)


@rule(tflite_layer._opoverload.overloadpacket)
def _lower(b: Builder, inputs: list[Value], *, constants: list[Known], description: str) -> Value:
    """A quantised operator of a TFLite file."""
    operator = _described(description, [x.shape for x in inputs], [known.data for known in constants])
    real = (b.value(x, natural(len(x.shape))).tensor for x in inputs)
    kinds = (x.type for x in operator.computed_inputs)
    stored = [b.add(Pin(type=kind), [x], x.shape, kind, "stored") for x, kind in zip(real, kinds, strict=True)]
    y = _spell(b, operator, stored)
    b.notes.origins[y] = Origin(b.layer, natural(len(y.shape)), False)
    return replace(value_of(b.add(Pin(type=y.type), [y], y.shape, F32, "real")), shape=b.shape)
