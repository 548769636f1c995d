"""The quantised activations. On bytes each is a table of the values that the runtime's own routine gives."""

import math
from collections.abc import Callable

import numpy as np

from torch_tpu.importers.tflite.graph import Operator, Unsupported
from torch_tpu.importers.tflite.integer_ops import integer, put, typed
from torch_tpu.ir import ops
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite import activations
from torch_tpu.ir.tflite.fixed_point import Array, high_product, rescale, round_away, shift_away, split_ratio
from torch_tpu.ir.tflite.grids import fixed_output, nominal_scale, ratio
from torch_tpu.lowering.builder import Builder

_ROOT_BITS = 20  # fraction bits of a reciprocal root, before it is rescaled


def _lookup(b: Builder, x: Tensor, out: TensorType, table: Callable[[TensorType, TensorType], Array]) -> Tensor:
    if x.dtype is not DType.U8:
        raise Unsupported("on int16")
    return put(b, typed(b, ops.Lookup(table=table(x.type, out)), [x], x.shape, out))


def _in_floats(function: Callable[[Array], Array]) -> Callable[[TensorType, TensorType], Array]:
    """For the tables that the runtime fills in float32."""

    def table(x: TensorType, out: TensorType) -> Array:
        with np.errstate(all="ignore"):
            real = function(activations.steps_of(x).astype(np.float32) * nominal_scale(x))
            return activations.stored(round_away(real * (1 / nominal_scale(out))), out)

    return table


@integer("LOGISTIC", "TANH")
def logistic(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    function, out = "sigmoid" if operator.kind == "LOGISTIC" else "tanh", operator.output.type
    if x.dtype is DType.I16:
        return put(b, activations.logistic(function, x, b.tensor(x.shape, out)))
    if operator.output.dtype == "uint8":  # only LiteRT runs it
        return _lookup(b, x, out, _in_floats(np.tanh if function == "tanh" else lambda z: 1 / (1 + np.exp(-z))))
    return _lookup(b, x, out, activations.sigmoid_table if function == "sigmoid" else activations.tanh_table)


@integer("HARD_SWISH")
def hard_swish(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    if not activations.has_hard_swish(x.type, operator.output.type):
        raise Unsupported("whose output is 128 times finer than its input")
    return _lookup(b, x, operator.output.type, activations.hard_swish_table)


@integer("LEAKY_RELU")
def leaky_relu(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    alpha = operator.options["alpha"]
    return _lookup(b, x, operator.output.type, lambda x, out: activations.leaky_relu_table(x, out, alpha))


@integer("ELU")
def elu(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    return _lookup(b, x, operator.output.type, _in_floats(lambda z: np.where(z < 0, np.exp(z) - 1, z)))


@integer("ABS")
def absolute(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    def table(x: TensorType, out: TensorType) -> Array:
        return activations.stored(rescale(np.abs(activations.steps_of(x)), ratio(x, out)), out)

    return _lookup(b, x, operator.output.type, table)


@integer("RSQRT")
def reciprocal_root(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    """The runtime fails on a negative input, which here counts as zero."""

    def table(x: TensorType, out: TensorType) -> Array:
        steps, factor = activations.steps_of(x), 1 / (math.sqrt(nominal_scale(x)) * float(nominal_scale(out)))
        multiplier, rshift = map(int, split_ratio(factor))
        roots = np.array([_reciprocal_root(int(step)) for step in steps])
        found = shift_away(high_product(roots, multiplier), max(rshift + _ROOT_BITS - 31, 0))
        return activations.stored(np.where(steps > 0, found, 256), out)

    return _lookup(b, x, operator.output.type, table)


def _reciprocal_root(whole: int) -> int:
    """Five of Newton's steps with 28 fraction bits, on the number scaled by a power of 4."""
    if whole <= 1:
        return 1 << _ROOT_BITS
    pairs = (31 - whole.bit_length()) // 2 - 1
    half, guess = whole << 2 * pairs >> 2, np.array(2**28)
    for _ in range(5):
        cube = high_product(high_product(guess, guess), guess) << 6
        guess = high_product(3 * 2**27, guess) - high_product(half, cube) << 3
    return int(high_product(1 << _ROOT_BITS + pairs - 11, high_product(guess, round(2**30.5))))


@integer("CONCATENATION")
def concatenate(b: Builder, operator: Operator, *parts: Tensor) -> Tensor:
    """Only a uint8 file's parts may have scales of their own, which LiteRT converts in float32."""

    def table(x: TensorType, out: TensorType) -> Array:
        factor = nominal_scale(x) * (1 / nominal_scale(out))
        return activations.stored(round_away(np.arange(256, dtype="f4") * factor + -x.zero_point * factor), out)

    out, shape = operator.output.type, operator.output.shape
    alike = [x if x.type == out else _lookup(b, x, out, table) for x in parts]
    return b.add(ops.Concat(axis=range(len(shape))[operator.options["axis"]]), alike, shape, out)


@integer("SOFTMAX")
def softmax(b: Builder, operator: Operator, x: Tensor) -> Tensor:
    out = operator.output.type
    if x.dtype is not DType.U8 or out.zero_point or abs(ratio(out, fixed_output("softmax", DType.U8)) - 1) > 1e-3:
        raise Unsupported("that is not from bytes to 256ths")
    return put(b, activations.softmax(x, b.tensor(x.shape, out), operator.options["beta"]))
