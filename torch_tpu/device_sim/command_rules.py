"""What each command, and each of an executable's tables, must satisfy on its own. Kernels rely on all of it."""

import functools
from itertools import pairwise

from torch_tpu.ir import ops
from torch_tpu.ir.commands import DDR, Command, Compute, Dma, GatherRows, Repeat, ScatterRows, View
from torch_tpu.ir.errors import VerifyError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.formats.command_words import views_of
from torch_tpu.ir.graph import Scan
from torch_tpu.ir.packing import ParameterLayout, parameter_layout
from torch_tpu.ir.reach import Reach
from torch_tpu.ir.target import MAX_MEMORY_BYTES
from torch_tpu.ir.tensors import MAX_RANK, Shape, Span, Tensor

REMEDY = "Compile the program again from its model."


class Broken(Exception):
    """Carries a rule to the code that knows which command broke it."""


def command_error(executable: Executable, index: int, rule: str) -> VerifyError:
    command = executable.commands[index]
    layer = f" for {executable.ops[command.op].name}" if 0 <= command.op < len(executable.ops) else ""
    return VerifyError(f"Command {index} ({type(command).__name__}{layer}) breaks the rule that {rule}. {REMEDY}")


def check_tables(executable: Executable) -> None:
    for holds, rule in _table_rules(executable):
        if not holds:
            raise VerifyError(f"The memory plan breaks the rule that {rule}. {REMEDY}")


def _table_rules(e: Executable) -> ops.Rules:
    sizes, graph = e.memory_bytes, e.graph
    yield len(sizes) == len(e.target.memories), "each memory has a size"
    used = zip(e.ram_bytes, e.target.memories, strict=True)
    yield all(0 <= nbytes <= memory.size for nbytes, memory in used), "it fits the target's memories"
    yield 0 <= e.constant_bytes <= min(sizes[DDR], MAX_MEMORY_BYTES), "constants fit DDR"
    for offset, nbytes, content in e.constants:
        if isinstance(content, Tensor):
            yield content.data is not None and nbytes == content.nbytes, "a constant has its data and its size"
        else:
            yield nbytes == parameter_layout(content).nbytes, "parameters have their packed size"
        yield 0 <= offset <= e.constant_bytes - nbytes, "constants lie before the arena"
    yield _apart([(c.offset, c.offset + c.nbytes) for c in e.constants]), "constants do not overlap"
    for ports, addresses, least in (
        (graph.inputs, e.input_addresses, e.constant_bytes),
        (graph.outputs, e.output_addresses, 0),
    ):
        yield len(ports) == len(addresses), "each port has an address"
        for port, address in zip(ports, addresses, strict=True):
            yield least <= address <= sizes[DDR] - port.tensor.nbytes, "a port lies in DDR, and an input in the arena"
            yield address % port.tensor.dtype.itemsize == 0, "a port is aligned"
    inputs = zip(graph.inputs, e.input_addresses, strict=True)
    yield _apart([(at, at + port.tensor.nbytes) for port, at in inputs]), "inputs do not overlap"
    olds, news = e.input_addresses[len(graph.arguments) :], e.output_addresses[len(graph.returned) :]
    yield olds == news, "a state's new value takes the place of its old one"
    for p in e.placements:
        yield 0 <= p.memory < len(sizes) and 0 <= p.offset <= p.offset + p.nbytes <= sizes[p.memory], "buffers fit"
        yield min(p.first, p.last) >= -1 and max(p.first, p.last) <= len(e.commands), "buffers name real commands"
    for group in e.groups:
        yield all(0 <= op < len(e.ops) for op in group.ops), "groups name real ops"
        yield (
            min(group.first, group.last) >= -1 and max(group.first, group.last) <= len(e.commands),
            "groups name real commands",
        )
    yield min(vars(e.stats).values()) >= 0, "no figure is negative"


def _apart(spans: list[Span]) -> bool:
    return all(a[1] <= b[0] for a, b in pairwise(sorted(span for span in spans if span[1] > span[0])))


@functools.lru_cache(maxsize=4096)
def footprint(shape: Shape, strides: tuple[int, ...], itemsize: int) -> tuple[int, bool]:
    """The bytes from a view's first to its last, and whether its elements are surely distinct."""
    if itemsize not in (1, 2, 4, 8) or not 0 < len(shape) == len(strides) <= MAX_RANK + 1 or min(shape) < 1:
        raise Broken("a view has a known itemsize, a stride for each axis, and no empty axis")
    if any(stride % itemsize or not 0 <= stride <= MAX_MEMORY_BYTES for stride in strides):
        raise Broken("strides are multiples of the itemsize, and not negative")
    extent, distinct = itemsize, True
    for stride, size in sorted(zip(strides, shape, strict=True)):
        distinct = distinct and (size == 1 or stride >= extent)
        extent += stride * (size - 1)
    return extent, distinct


class CommandRules:
    """Checks commands one at a time, and raises `Broken`."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._local = len(executable.target.memories) - 1
        self._facts: dict[int, tuple[ParameterLayout, list[tuple[Reach, ...]]]] = {}
        self._addresses = {constant.content: constant.offset for constant in executable.constants}

    def check(self, index: int, command: Command, rounds: int) -> Span:
        """`rounds` is that of the enclosing loop, or 0. Returns the DDR range of the parameters that it needs."""
        e = self._executable
        if not 0 <= command.op < len(e.ops):
            raise Broken("it serves one of the program's ops")
        if isinstance(command, Repeat):
            self._check_loop(index, command, rounds)
            return 0, 0
        if command.waits and not 0 <= min(command.waits) <= max(command.waits) < index:
            raise Broken("it waits only for earlier commands")
        views = views_of(command)
        for view in views:
            self._check_view(view, rounds)
        written = views[-1]
        if not footprint(written.shape, written.strides, written.itemsize)[1]:
            raise Broken("it writes each byte once")
        if written.memory == DDR and written.offset + min(written.step, 0) * max(rounds - 1, 0) < e.constant_bytes:
            raise Broken("constants are never written")
        if isinstance(command, Compute):
            return self._check_compute(command, e.ops[command.op])
        if abs(views[0].memory - written.memory) > 1 or views[0].itemsize != written.itemsize:
            raise Broken("a copy joins neighbouring memories, and keeps its itemsize")
        if isinstance(command, Dma) and command.source.shape != written.shape:
            raise Broken("a copy keeps its shape")
        if isinstance(command, GatherRows):
            table, indices = command.table, command.indices
            if not isinstance(e.ops[command.op], ops.Gather) or len(table.shape) != 2 or indices.itemsize != 4:
                raise Broken("rows are gathered from a matrix by 32-bit indices")
            if written.shape != (*indices.shape, table.shape[1]):
                raise Broken("there is a row for each index")
        if isinstance(command, ScatterRows):
            source, positions = command.source, command.positions
            if not isinstance(e.ops[command.op], ops.Scatter) or len(positions.shape) != 1 or positions.itemsize != 4:
                raise Broken("slices are scattered by a list of 32-bit positions")
            if source.shape != (*positions.shape, *written.shape[1:]):
                raise Broken("there is a slice for each position")
        return 0, 0

    def _check_loop(self, index: int, loop: Repeat, enclosing_rounds: int) -> None:
        e, count = self._executable, loop.count_at
        if enclosing_rounds or not 0 <= loop.length < len(e.commands) - index:
            raise Broken("loops do not nest, and end inside the list")
        served = e.ops[loop.op]
        steps = served.steps if isinstance(served, Scan) else 0
        if not 0 < loop.rounds <= (1 if count else steps):
            raise Broken("a loop has at most a round for each step of its scan, or a count and one round")
        if count:
            self._check_view(count, 0)
            if (count.memory, count.shape, count.itemsize) != (DDR, (1,), 4) or count.offset < e.constant_bytes:
                raise Broken("a loop's count is one I32 in the arena")

    def _check_view(self, view: View, rounds: int) -> None:
        memory, offset, shape, strides, itemsize, step = view
        extent, travel = footprint(shape, strides, itemsize)[0], step * max(rounds - 1, 0)
        if offset % itemsize or step % itemsize:
            raise Broken("offsets and steps are multiples of the itemsize")
        if abs(step) > MAX_MEMORY_BYTES or (step and not rounds):
            raise Broken("views step only in a loop")
        if not 0 <= memory <= self._local or offset + min(travel, 0) < 0:
            raise Broken("views lie inside their memory")
        if offset + max(travel, 0) + extent > self._executable.memory_bytes[memory]:
            raise Broken("views lie inside their memory")

    def _check_compute(self, command: Compute, op: ops.Op) -> Span:
        if isinstance(op, ops.Movement | Scan) or len(command.inputs) != len(op.inputs):
            raise Broken("it computes an arithmetic op, with a view for each input")
        if command.op not in self._facts:
            self._facts[command.op] = parameter_layout(op), [op.reach(i) for i in range(len(op.inputs))]
        layout, reaches = self._facts[command.op]
        shape = op.output.shape
        if not len(command.origin) == len(command.output.shape) == len(shape):
            raise Broken("a tile has the output's rank")
        tile = tuple((low, low + size) for low, size in zip(command.origin, command.output.shape, strict=True))
        if any(low < 0 or high > size for (low, high), size in zip(tile, shape, strict=True)):
            raise Broken("a tile lies inside the output")
        if any(tile[axis] != (0, shape[axis]) for axis in op.whole_axes):
            raise Broken("a tile covers the axes that its op needs whole")
        for view, tensor in zip((*command.inputs, command.output), (*op.inputs, op.output), strict=True):
            if view.memory != self._local or view.step or view.itemsize != tensor.dtype.itemsize:
                raise Broken("compute's views are local, do not step, and have their tensors' itemsize")
            if view.strides[-1] != view.itemsize and view.shape[-1] > 1:
                raise Broken("the last axis of compute's views is contiguous")
        for view, tensor, reach in zip(command.inputs, op.inputs, reaches, strict=True):
            window = [axis.span(tile[axis.axis or 0], size) for axis, size in zip(reach, tensor.shape, strict=True)]
            if view.shape != tuple(high - low for low, high in window):
                raise Broken("each input holds exactly the tile's window")
        if layout.axis is not None and command.origin[layout.axis] % layout.block:
            raise Broken("a tile starts at a block of its parameters")
        low, high = layout.span(tile)
        if command.parameters % 16 or not 0 <= command.parameters <= self._executable.memory_bytes[-1] - (high - low):
            raise Broken("parameters are 16-byte aligned, inside local memory")
        if high > low and op not in self._addresses:
            raise Broken("its op's parameters are among the constants")
        base = self._addresses.get(op, 0)
        return base + low, base + high
