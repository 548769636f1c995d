"""Scalars and vectors of LLVM IR, with Python's operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

LANES = 16  # every kernel works on vectors of this length; LLVM splits them to suit the CPU
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def bits_of(kind: Type) -> int:
    element = element_of(kind)
    bits = element.width if isinstance(element, ir.IntType) else 32 if element == F32 else 64
    return bits * getattr(kind, "count", 1)


def mangled(kind: Type) -> str:
    """A type as it is spelt in the name of an LLVM intrinsic."""
    element = element_of(kind)
    name = f"{'i' if isinstance(element, ir.IntType) else 'f'}{bits_of(element)}"
    return name if element is kind else f"v{kind.count}{name}"


def call(code: ir.IRBuilder, name: str, result: Type, *args: "Value") -> "Value":
    """Calls an LLVM intrinsic, or a function of the C library."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = code.module.globals.get(name) or ir.Function(code.module, signature, name)
    return Value(code, code.call(function, [arg.ir for arg in args]))


def _arithmetic(integer: str, real: str = "", reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = self.paired(other)[:: -1 if reflected else 1]
        return Value(self.code, getattr(self.code, real if a.is_float else integer)(a.ir, b.ir))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = self.paired(other)
        real = self.code.fcmp_unordered if symbol == "!=" else self.code.fcmp_ordered
        return Value(self.code, (real if a.is_float else self.code.icmp_signed)(symbol, a.ir, b.ir))

    return apply


class Value:
    """Integers are signed and wrap, but // and % are for those that are not negative.

    A Python number takes the type of the other operand, and so does a scalar that meets a vector.
    """

    def __init__(self, code: ir.IRBuilder, value: ir.Value) -> None:
        self.code, self._ir, self.type = code, value, value.type

    @property
    def ir(self) -> Any:
        return self._ir

    @property
    def element(self) -> Type:
        return element_of(self.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", "", True)
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", "", True)
    __mod__, __rshift__, logical_shift = _arithmetic("urem"), _arithmetic("ashr"), _arithmetic("lshr")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.is_float else self.max(-self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known until it runs.")

    def __getitem__(self, lane: int) -> "Value":
        return Value(self.code, self.code.extract_element(self.ir, I32(lane)))

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        return Value(self.code, self.code.insert_element(self.ir, scalar.ir, I32(lane)))

    def paired(self, other: Operand) -> tuple["Value", "Value"]:
        if isinstance(other, Value) and other.is_vector and not self.is_vector:
            return other.like(self), other
        return self, self.like(other)

    def like(self, other: Operand) -> "Value":
        """`other` in this value's type."""
        if not isinstance(other, Value):
            return constant(self.code, self.type, other)
        if self.is_vector and not other.is_vector:
            return other.to(self.element).splat(self.type.count)
        return other.to(self.element)

    def to(self, element: Type, unsigned: bool = False) -> "Value":
        """Converts each lane. A float must fit the integer that it becomes."""
        if element == self.element:
            return self
        wider = bits_of(element) > bits_of(self.element)
        if not isinstance(element, ir.IntType):
            how = ("fpext" if wider else "fptrunc") if self.is_float else "uitofp" if self.element == I1 else "sitofp"
        elif self.is_float:
            how = "fptosi"
        else:
            how = "trunc" if not wider else "zext" if unsigned or self.element == I1 else "sext"
        kind = vector(element, self.type.count) if self.is_vector else element
        return Value(self.code, getattr(self.code, how)(self.ir, kind))

    def view(self, element: Type) -> "Value":
        """The same bits, as elements of another type."""
        kind = vector(element, bits_of(self.type) // bits_of(element)) if self.is_vector else element
        return Value(self.code, self.code.bitcast(self.ir, kind))

    def splat(self, lanes: int = LANES) -> "Value":
        single = self.code.insert_element(ir.Constant(vector(self.type, 1), None), self.ir, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], more: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `more`."""
        chosen, first = list(lanes), self.ir
        mask = ir.Constant(vector(I32, len(chosen)), chosen)
        return Value(self.code, self.code.shuffle_vector(first, first if more is None else more.ir, mask))

    def split(self, count: int) -> list["Value"]:
        lanes = self.type.count // count
        return [self.pick(range(first, first + lanes)) for first in range(0, self.type.count, lanes)]

    def interleave(self, other: "Value") -> "Value":
        count = self.type.count
        return self.pick([lane // 2 + lane % 2 * count for lane in range(2 * count)], other)

    def select(self, yes: "Value", no: Operand) -> "Value":
        a, b = yes.paired(no)
        return Value(self.code, self.code.select(self.ir, a.ir, b.ir))

    def max(self, other: Operand) -> "Value":
        """NaN in this value passes; NaN in `other` is ignored."""
        a, b = self.paired(other)
        return (b > a).select(b, a) if a.is_float else a.intrinsic("smax", b)

    def min(self, other: Operand) -> "Value":
        a, b = self.paired(other)
        return (b < a).select(b, a) if a.is_float else a.intrinsic("smin", b)

    def clamp(self, low: Operand, high: Operand) -> "Value":
        return self.max(low).min(high)

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        return self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        return call(self.code, f"llvm.{name}.{mangled(self.type)}", self.type, self, *map(self.like, others))

    def leading_zeros(self) -> "Value":
        return call(self.code, f"llvm.ctlz.{mangled(self.type)}", self.type, self, constant(self.code, I1, 0))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines all lanes into a scalar."""
        half = self.type.count // 2
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).fold(combine) if half else self[0]


class Variable(Value):
    """A value that can change. Each use reads what was last set."""

    def __init__(self, code: ir.IRBuilder, slot: ir.Value, kind: Type) -> None:
        self.code, self._slot, self.type = code, slot, kind

    @property
    def ir(self) -> Any:
        return self.code.load(self._slot)

    def get(self) -> Value:
        return Value(self.code, self.ir)

    def set(self, value: Operand) -> None:
        self.code.store(self.like(value).ir, self._slot)


def joined(vectors: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    half = len(vectors) // 2
    if not half:
        return vectors[0]
    first = joined(vectors[:half])
    return first.pick(range(2 * first.type.count), joined(vectors[half:]))


def constant(code: ir.IRBuilder, kind: Type, number: int | float) -> Value:
    element = element_of(kind)
    scalar = Value(code, ir.Constant(element, int(number) if isinstance(element, ir.IntType) else float(number)))
    return scalar if element is kind else scalar.splat(kind.count)
