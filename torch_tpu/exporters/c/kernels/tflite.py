"""TFLite's add, softmax and 16-bit sigmoid."""

import numpy as np

from torch_tpu.exporters.c.calls import Table
from torch_tpu.exporters.c.kernels.layers import Layer, layer_of, row_layer
from torch_tpu.ir.ops.tflite import NEWTON_START, SIGMOID_KNOTS, SUM_INTEGER_BITS, Logistic, StagedSum, TfliteSoftmax

_HEADER = "tpu_tflite.h"


@layer_of.register
def _staged_sum(op: StagedSum) -> Layer:
    fields = {"factors": op.factors, "shifts": op.shifts, "lshift": op.lshift, "subtract": op.subtract}
    return row_layer(op, _HEADER, "staged_sum", fields)


@layer_of.register
def _softmax(op: TfliteSoftmax) -> Layer:
    weights = np.trim_zeros(op.exponentials, "b")
    fields = {"exponentials": Table.of(weights), "count": len(weights)}
    return row_layer(op, _HEADER, "tflite_softmax", fields | {"sum_bits": SUM_INTEGER_BITS, "newton": NEWTON_START})


@layer_of.register
def _logistic(op: Logistic) -> Layer:
    fields = {"knots": Table.of(SIGMOID_KNOTS.astype(np.uint16)), "is_tanh": op.function == "tanh"}
    return row_layer(op, _HEADER, "logistic", fields | {"gain": op.gain, "shift": op.shift, "bits": op.fraction_bits})
