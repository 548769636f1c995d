"""TFLite's activations and softmax. On bytes, each activation is a table of the values that its routine gives."""

import math
from collections.abc import Callable

import numpy as np

from torch_tpu.ir.ops.tflite import Logistic, TfliteSoftmax
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.ir.tflite import fixed_point
from torch_tpu.ir.tflite.fixed_point import Array, high_product, rescale, shift_away, shortened, split_ratio
from torch_tpu.ir.tflite.grids import fixed_output, nominal_scale

MAX_SLOPE = 4.0  # of a leaky ReLU that a table is taken to be
_WORD = (-(2**15), 2**15 - 1)


def sigmoid_table(x: TensorType, out: TensorType) -> Array:
    return _saturating(fixed_point.sigmoid, 23, x, out)


def tanh_table(x: TensorType, out: TensorType) -> Array:
    return _saturating(fixed_point.tanh, 24, x, out)


def silu_table(x: TensorType, out: TensorType) -> Array:
    """LOGISTIC, and then MUL."""
    gate = fixed_output("sigmoid", DType.U8)
    factor = float(nominal_scale(x)) * float(nominal_scale(gate)) / float(nominal_scale(out))
    return stored(rescale(steps_of(x) * sigmoid_table(x, gate), factor), out)


def leaky_relu_table(x: TensorType, out: TensorType, alpha: float) -> Array:
    """TFLite-Micro takes the ratios in 64 bits. LiteRT takes them in 32, and differs where they are near a tie."""
    before, after, steps = float(nominal_scale(x)), float(nominal_scale(out)), steps_of(x)
    below = rescale(steps, before * float(np.float32(alpha)) / after)
    return stored(np.where(steps >= 0, rescale(steps, before / after), below), out)


def has_hard_swish(x: TensorType, out: TensorType) -> bool:
    """Whether TFLite's routine can take these scales."""
    return bool(nominal_scale(x) / np.float32(128) / nominal_scale(out) < 1)


def hard_swish_table(x: TensorType, out: TensorType) -> Array:
    """In 16 bits: x with seven more fraction bits, times x / 3 saturated to [−1, 1] and moved to [0, 1]."""
    fine, step = steps_of(x) << 7, nominal_scale(x) / np.float32(128)
    multiplier, rshift = split_ratio(step / np.float32(3 / 2**15))
    lshift = 31 - int(rshift)
    gate = high_product((fine << min(max(lshift - 1, 0), 16)).clip(*_WORD), shortened(multiplier), 15)
    gate = (gate << 1).clip(*_WORD) if lshift > 0 else shift_away(gate, -lshift)
    multiplier, rshift = split_ratio(step / nominal_scale(out))
    product = (gate + 2**15 >> 1) * high_product(fine, shortened(multiplier), 15)
    return stored(shift_away(np.sign(product) * (np.abs(product) >> 15), int(rshift) - 31), out)


def logistic(function: str, x: Tensor, out: Tensor) -> Logistic:
    """The 16-bit "sigmoid" or "tanh". A scale near 2^−12, or for tanh 2^−11, counts as just that."""
    scale = float(nominal_scale(x.type))
    power = round(math.log2(scale))
    if abs(math.log2(scale) - power) < 1e-3 and power in ((-12, -11) if function == "tanh" else (-12,)):
        scale = 2.0**power
    gain, shift = scale * 3 * 2**12, 0
    while gain <= _WORD[1] / 2 and shift <= 30:
        gain, shift = 2 * gain, shift + 1
    return Logistic(inputs=(x,), outputs=(out,), function=function, gain=int(gain), shift=shift)


def softmax(x: Tensor, out: Tensor, beta: float) -> TfliteSoftmax:
    beta = float(np.float32(beta))
    factor = min(beta * float(nominal_scale(x.type)) * 2**26, 2**31 - 1.0)
    below = np.arange(256)
    reach = 31 * 2**26 >> max(31 - int(split_ratio(factor)[1]), 0)
    powers = fixed_point.exp_of_negative(rescale(-np.minimum(below, reach), factor), 5)
    table = np.where(below <= reach, powers, 0).astype(np.int32)
    return TfliteSoftmax(inputs=(x,), outputs=(out,), exponentials=table, beta=beta)


def _saturating(function: Callable[[Array], Array], rshift: int, x: TensorType, out: TensorType) -> Array:
    """The function sees its argument with 27 fraction bits, up to a radius beyond which the output is at an end."""
    factor, steps = float(nominal_scale(x)) * 2**27, steps_of(x)
    radius = math.floor(math.ldexp(15 * 2**27, -math.frexp(factor)[1]))
    inside = shift_away(function(rescale(steps * (np.abs(steps) < radius), factor)), rshift)
    return stored(np.select([steps <= -radius, steps >= radius], [-256, 256], inside), out)


def steps_of(x: TensorType) -> Array:
    """Each byte less the zero point."""
    return np.arange(256) - x.zero_point


def stored(steps: Array, out: TensorType) -> Array:
    return (steps + out.zero_point).clip(0, 255).astype(np.uint8)
