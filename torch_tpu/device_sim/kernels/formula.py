"""Float functions a vector at a time, and the `Formula` op, whose steps a kernel interprets."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_tpu.device_sim.codegen.builder import WORD, Builder, Reader, Word
from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import F32, I32, LANES, Value, vector
from torch_tpu.device_sim.kernels.elementwise import elementwise_launch
from torch_tpu.device_sim.kernels.launch import Call, Launcher
from torch_tpu.device_sim.kernels.storage import encode, extreme, float_bits, from_bits
from torch_tpu.device_sim.kernels.walk import Walk
from torch_tpu.ir.ops import FORMULA_ARITY, MAX_FORMULA_STEPS, Formula
from torch_tpu.ir.tensors import DType

# Least-squares fits at Chebyshev points, lowest power first.
_ERF_OVER_X = (1.12837917, -0.376126269, 0.112835975, -0.0268543295, 0.00518931281, -0.000801885901, 7.88250045e-05)
_LOG_ERFC_PAST_1 = (
    *(-1.84960551, -2.63896752, -0.843106967, -0.0415639893),
    *(0.0100475095, -0.00201306442, 0.000290075123, -2.1790264e-05),
)
_TANH_OVER_X = (1.0, -0.333332617, 0.133311504, -0.0537226886, 0.0205956939, -0.00566477918)
_LOG_2_HIGH = 0.693359375  # few enough bits that its product with any exponent is exact
_VECTOR_BYTES = 4 * LANES


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def exp(x: Value) -> Value:
    rounder = 1.5 * 2**23  # floats this large are whole
    vanishes = x < -104
    x = vanishes.select(x.like(0), x.min(89))  # an underflow takes some CPUs a hundred cycles
    shifted = x.multiply_add(1 / math.log(2), rounder)
    power, whole = shifted.view(I32) - x.like(rounder).view(I32), shifted - rounder
    rest = whole.multiply_add(_LOG_2_HIGH - math.log(2), whole.multiply_add(-_LOG_2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    for part in (power >> 1, power - (power >> 1)):  # in two steps, to reach subnormals and infinity
        result = result * (part + 127 << 23).view(F32)
    return vanishes.select(x.like(0), result)


def _erf(x: Value) -> Value:
    far = 1 - exp(_polynomial(abs(x).min(4) - 1, _LOG_ERFC_PAST_1))
    return (abs(x) < 1).select(x * _polynomial(x * x, _ERF_OVER_X), far.intrinsic("copysign", x))


def _tanh(x: Value) -> Value:
    far = 1 - 2 / (exp(2 * abs(x).min(10)) + 1)
    return (abs(x) < 0.625).select(x * _polynomial(x * x, _TANH_OVER_X), far.intrinsic("copysign", x))


def _softplus(x: Value) -> Value:
    small = exp(-abs(x))
    ratio = small / (small + 2)  # log(1 + small) is 2 atanh(ratio), and ratio is at most 1/3
    return x.max(0) + ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(8)])


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": abs,
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exp,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": _softplus,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda a, b: extreme(a, b, "max"),
    "min": lambda a, b: extreme(a, b, "min"),
    "eq": lambda a, b: a.equals(b).to(F32),
    "lt": lambda a, b: (a < b).to(F32),
    "le": lambda a, b: (a <= b).to(F32),
    "select": lambda condition, a, b: condition.differs(0).select(a, b),
}
_FROM_C_LIBRARY = ("log", "sin", "cos", "pow")
_NUMBERED = (*_FUNCTIONS, *_FROM_C_LIBRARY)


class Instruction(NamedTuple):
    """Operands and result are byte offsets among the results. A constant's bits are its first operand."""

    function: Word
    result: Word
    first: Word
    second: Word
    third: Word


def formula_launcher(op: Formula, isa: Isa) -> Launcher:
    code = kernel(formula, isa, op.inputs[0].dtype, op.output.dtype)
    constants: list[int] = []
    program: list[int] = []
    for number, step in enumerate(op.steps, 1):
        if step.args:
            operands = [_VECTOR_BYTES * arg for arg in (*step.args, 0, 0)[:3]]
            program += Instruction(_NUMBERED.index(step.function), _VECTOR_BYTES * number, *operands)
        else:
            constants += Instruction(0, _VECTOR_BYTES * number, float_bits(step.value), 0, 0)
    words = [WORD * len(constants), WORD * len(program), _VECTOR_BYTES * len(op.steps), *constants, *program]
    return lambda command: elementwise_launch(code, words, command, len(op.steps))


def formula(k: Builder, source: DType, target: DType) -> None:
    call, results = Call(k), k.stack(_VECTOR_BYTES * (MAX_FORMULA_STEPS + 1))
    constant_bytes, program_bytes, last = call.words(3)
    program, size = call.address + constant_bytes, WORD * len(Instruction._fields)
    for address in k.range(call.address, program, size):
        step = Reader(k, address).take(Instruction)
        k.store(results + step.result, from_bits(step.first).splat())
    end = call.address = program + program_bytes
    walk = Walk(k, call, [None] * 2)
    for block in walk.blocks():
        for spot in walk.spots(block):
            k.store(results, spot.load(0, source, F32))
            for address in k.range(program, end, size):
                _interpret(k, Reader(k, address).take(Instruction), results)
            spot.store(encode(k.load(results + last, vector(F32)), target))


def _interpret(k: Builder, step: Instruction, results: Value) -> None:
    for number in k.cases(step.function, len(_NUMBERED)):
        name = _NUMBERED[number]
        operands = [results + offset for offset in (step.first, step.second, step.third)[: FORMULA_ARITY[name]]]
        if name in _FUNCTIONS:
            k.store(results + step.result, _FUNCTIONS[name](*(k.load(address, vector(F32)) for address in operands)))
            continue
        for lane in k.range(0, _VECTOR_BYTES, 4):
            scalars = [k.load(address + lane, F32) for address in operands]
            k.store(results + step.result + lane, k.call(f"{name}f", F32, *scalars))
