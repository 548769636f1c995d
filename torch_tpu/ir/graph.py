"""The op graph, its ports, and the one op that holds a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.ops import Op, Rules
from torch_tpu.ir.tensors import Shape, Tensor

MAX_OPS = 100_000
FLOAT_PORTS = ("float32", "float16", "bfloat16", "float64")
PORT_DTYPES = (*FLOAT_PORTS, "bool", "uint8", "int8", "int16", "int32", "int64")


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output as the user sees it: `shape` and `dtype` are torch's.

    The device's tensor is the user's with its axes in `order`; a scalar has shape (1,). A float port on an integer
    tensor quantises on the way in, as `Convert` does but refusing NaN, and dequantises on the way out. Any other port
    passes stored values as they are, and refuses an integer outside the tensor's [qmin, qmax].
    """

    name: str
    tensor: Tensor
    shape: Shape
    order: tuple[int, ...]
    dtype: str = "float32"

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_PORTS

    def nan_error(self) -> TpuError:
        return TpuError(f"Input {self.name} holds NaN, which no integer can stand for. Remove it, or run in float.")

    def range_error(self) -> TpuError:
        kind = self.tensor.type
        return TpuError(f"Input {self.name} has a value outside [{kind.qmin}, {kind.qmax}]. Keep it in that range.")


@dataclass(frozen=True, eq=False)
class State:
    """A value that one run leaves for the next.

    `initial` is as the user sees it: f32 for a float port, else i64. It has the port's shape, or one element for all.
    """

    name: str
    initial: np.ndarray

    @staticmethod
    def of(name: str, value: np.ndarray) -> "State":
        """Keeps a copy of `value`, or just one element if all are alike, as in an empty cache."""
        first = value.flat[:1]
        kept = first if (value == first).all() else value
        return State(name, kept.astype(np.int64 if value.dtype.kind in "biu" else np.float32, order="C"))

    def value_at(self, port: Port) -> np.ndarray:
        """The initial value as an array for `port`, which cannot be written."""
        typed = self.initial.astype(np.float32 if port.is_float else port.dtype, copy=False)
        return np.broadcast_to(typed, port.shape or (1,)).reshape(port.shape)


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in an order in which they can run. An output may be an input or a constant, and may appear twice.

    The inputs are the call's arguments, then the old value of each of `states`. The outputs are the call's results,
    then the new value of each argument whose index is in `writes`, then the new value of each state. A state's two
    ports agree in shape, order, dtype and tensor type, so its stored values pass from run to run as they are.
    """

    inputs: tuple[Port, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...] = ()
    writes: tuple[int, ...] = ()

    @property
    def arguments(self) -> tuple[Port, ...]:
        return self.inputs[: len(self.inputs) - len(self.states)]

    @property
    def results(self) -> tuple[Port, ...]:
        return self.outputs[: len(self.outputs) - len(self.states) - len(self.writes)]

    @property
    def returned(self) -> tuple[Port, ...]:
        """The outputs that go back to the caller: results, then written arguments."""
        return self.outputs[: len(self.outputs) - len(self.states)]

    @property
    def state_ports(self) -> list[tuple[State, Port, Port]]:
        """Each state with its input and its output."""
        olds, news = self.inputs[len(self.arguments) :], self.outputs[len(self.returned) :]
        return list(zip(self.states, olds, news, strict=True))

    def first_inputs(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """An array for each input in a first run: the arguments, then each state's initial value."""
        return [*arguments, *(state.value_at(old) for state, old, _ in self.state_ports)]

    def walk(self) -> Iterator[Op]:
        """Every op, with each scan's body just before the scan."""
        for op in self.ops:
            if isinstance(op, Scan):
                yield from op.body.walk()
            yield op


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Op, kind="scan"):
    """Runs `body` once for each step along the first axis of the sequences, last step first if `reverse`.

    Inputs are `carries` initial states, then sequences. Outputs are the final states, then each step's results, stacked
    in the sequences' order. The body takes and returns the same lists, for one step. Only its ports' tensors count.
    """

    body: Graph
    carries: int
    reverse: bool = False
    arity = (1, 64)

    @property
    def steps(self) -> int:
        return self.inputs[self.carries].shape[0]

    @property
    def macs(self) -> int:
        return self.steps * sum(op.macs for op in self.body.ops)

    def rules(self) -> Rules:
        count = self.carries
        yield 0 <= count < len(self.inputs) and count <= len(self.outputs), "there is a sequence after the states"
        yield not any(isinstance(op, Scan) for op in self.body.ops), "scans do not nest"
        yield not self.body.states and not self.body.writes, "the body keeps nothing but the scan's own states"
        for outer, ports in ((self.inputs, self.body.inputs), (self.outputs, self.body.outputs)):
            yield len(outer) == len(ports), "the body has a port for each operand"
            for index, (tensor, port) in enumerate(zip(outer, ports, strict=True)):
                shape = port.tensor.shape if index < count else (self.steps, *port.tensor.shape)
                yield (tensor.shape, tensor.type) == (shape, port.tensor.type), "the body's ports fit the operands"
        states = zip(self.inputs[:count], self.outputs, strict=False)
        yield all((a.shape, a.type) == (b.shape, b.type) for a, b in states), "a state keeps its shape and type"
