"""Builds one kernel: its arguments, records, memory accesses and control flow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.values import (
    I1,
    I8,
    I32,
    I64,
    LANES,
    Operand,
    Type,
    Value,
    Variable,
    bits_of,
    call,
    constant,
    mangled,
    vector,
)

ARGUMENTS = 7
WORD = 8

Word: TypeAlias = Any  # a field of a record: an int where the record is written, and a Value where a kernel reads it
Record = TypeVar("Record", bound=tuple)


class Builder:
    """Every kernel takes up to ARGUMENTS 64-bit integers, and returns one: 0 unless it found a fault.

    Addresses are integers. `for i in k.range(...)` runs its body once in Python, and so emits a loop.
    """

    def __init__(self, isa: Isa, name: str) -> None:
        self.isa, self.module = isa, ir.Module()
        self._signature = ir.FunctionType(I64, [I64] * ARGUMENTS)
        function = ir.Function(self.module, self._signature, name)
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.code = ir.IRBuilder(self._body)
        self.arguments = [Value(self.code, argument) for argument in function.args]
        self.fault = self.variable(self.constant(0))

    def close(self) -> ir.Module:
        self._entry.branch(self._body)
        self.code.ret(self.fault.ir)
        return self.module

    def constant(self, number: Operand, kind: Type = I64) -> Value:
        return number if isinstance(number, Value) else constant(self.code, kind, number)

    def lane_numbers(self, element: Type, lanes: int = LANES) -> Value:
        return Value(self.code, ir.Constant(vector(element, lanes), list(range(lanes))))

    def variable(self, initial: Operand, kind: Type = I64) -> Variable:
        first = self.constant(initial, kind)
        result = Variable(self.code, self._entry.alloca(first.type), first.type)
        result.set(first)
        return result

    def stack(self, nbytes: int) -> Value:
        """The address of a private buffer."""
        slot = self._entry.alloca(ir.ArrayType(I8, nbytes))
        slot.align = 64
        return Value(self.code, self._entry.ptrtoint(slot, I64))

    def pointer(self, address: Value, kind: Type) -> Any:
        return self.code.inttoptr(address.ir, kind.as_pointer())

    def load(self, address: Value, kind: Type = I64) -> Value:
        return Value(self.code, self.code.load(self.pointer(address, kind), align=1, typ=kind))

    def store(self, address: Value, value: Value) -> None:
        self.code.store(value.ir, self.pointer(address, value.type), align=1)

    def store_masked(self, address: Value, value: Value, mask: Value) -> None:
        """Touches only the lanes that the mask picks. It takes one instruction on a path with `masks`."""
        pointer, alignment = Value(self.code, self.pointer(address, value.type)), self.constant(1, I32)
        self.call(f"llvm.masked.store.{mangled(value.type)}.p0", ir.VoidType(), value, pointer, alignment, mask)

    def copy(self, target: Value, source: Value, nbytes: Value) -> None:
        self.call("memmove", I64, target, source, nbytes)

    def prefetch(self, address: Value, write: bool = False, nearest: bool = False) -> None:
        """Asks for the line at `address`, valid or not: to `write`, or for the `nearest` cache, or else the next."""
        hints = [self.constant(number, I32) for number in (int(write), 3 if write or nearest else 2, 1)]
        self.call("llvm.prefetch.p0", ir.VoidType(), Value(self.code, self.pointer(address, I8)), *hints)

    def call(self, name: str, result: Type, *args: Value) -> Value:
        return call(self.code, name, result, *args)

    def invoke(self, kernel: Value, *args: Operand) -> Value:
        """Calls the kernel at an address."""
        padded = [self.constant(arg).ir for arg in (*args, *[0] * (ARGUMENTS - len(args)))]
        return Value(self.code, self.code.call(self.pointer(kernel, self._signature), padded))

    def range(self, start: Operand, stop: Value | int | None = None, step: Operand = 1) -> Iterator[Value]:
        first, last = (0, start) if stop is None else (start, stop)
        index, end = self.variable(first), _frozen(self.constant(last))
        with self.repeat(lambda: index < end):
            yield index.get()
            index.set(index + step)

    def nonempty_range(self, start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
        """Runs its body at least once, which spares a second copy of what the loop carries."""
        index, end = self.variable(start), _frozen(stop)
        body, done = self.code.append_basic_block(), self.code.append_basic_block()
        self.code.branch(body)
        self.code.position_at_end(body)
        yield index.get()
        index.set(index + step)
        self.code.cbranch((index < end).ir, body, done)
        self.code.position_at_end(done)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        test, body, done = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(condition().ir, body, done)
        self.code.position_at_end(body)
        yield
        self.code.branch(test)
        self.code.position_at_end(done)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.code.if_then(condition.ir, likely):
            yield

    @contextmanager
    def either(self, condition: Value, likely: bool | None = None) -> Iterator[tuple[Any, Any]]:
        """Yields a context for each of the two branches."""
        with self.code.if_else(condition.ir, likely) as branches:
            yield branches

    def cases(self, selector: Value, count: int) -> Iterator[int]:
        """Emits the body once for each number below `count`, to be run when `selector` has it."""
        done = self.code.append_basic_block()
        switch = self.code.switch(selector.ir, done)
        for number in range(count):
            block = self.code.append_basic_block()
            switch.add_case(ir.Constant(selector.type, number), block)
            self.code.position_at_end(block)
            yield number
            self.code.branch(done)
        self.code.position_at_end(done)

    def any(self, flags: Value) -> Value:
        assert flags.element == I1
        return Value(self.code, self.code.bitcast(flags.ir, ir.IntType(bits_of(flags.type)))).differs(0)


class Reader:
    """Reads the records that follow each other from an address."""

    def __init__(self, k: Builder, address: Value) -> None:
        self._k, self.address = k, address

    def words(self, count: int) -> list[Value]:
        start, self.address = self.address, self.address + count * WORD
        return [self._k.load(start + index * WORD) for index in range(count)]

    def take(self, record: type[Record]) -> Record:
        return record(*self.words(len(record._fields)))  # type: ignore[attr-defined,arg-type]


def _frozen(value: Value) -> Value:
    return value.get() if isinstance(value, Variable) else value
