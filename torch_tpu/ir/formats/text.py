"""The text forms of an op graph, a memory plan, the commands and the neuron map."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torch_tpu.ir.commands import Command, Compute, Dma, Repeat, ScatterRows, View
from torch_tpu.ir.epilogue import UNBOUNDED, Epilogue, Requant
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.graph import Graph, Port, Scan
from torch_tpu.ir.neuron_map import neuron_map
from torch_tpu.ir.ops import Op, Step
from torch_tpu.ir.tensors import Tensor, TensorType

SHOWN = 4  # longer arrays show only their range
_COMMON_FIELDS = {field.name for field in dataclasses.fields(Op)}
_PLAIN_NAME = re.compile(r"[\w.:/#@\[\]+-]+")


def name_text(name: str) -> str:
    """A name as one word on one line, with nothing that a terminal would act on."""
    return name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)


def size_text(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{nbytes} B"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def type_text(tensor: Tensor) -> str:
    """Such as `u8[1x8x8x16] scale=0.05 zero_point=3`. What a plain tensor would have is left out."""
    kind, plain = tensor.type, TensorType.plain(tensor.dtype)
    words = [f"{kind.dtype.value}[{shape_text(tensor.shape)}]"]
    if kind.scale != plain.scale:
        words.append(f"scale={_numbers(np.asarray(kind.scale))}")
    if kind.zero_point:
        words.append(f"zero_point={kind.zero_point}")
    if (kind.qmin, kind.qmax) != (plain.qmin, plain.qmax):
        words.append(f"range=[{kind.qmin},{kind.qmax}]")
    return " ".join(words)


def graph_text(graph: Graph) -> str:
    return "\n".join(_graph_lines(graph))


def summary_text(executable: Executable) -> str:
    stats, target = executable.stats, executable.target
    used = zip(target.memories, executable.ram_bytes, strict=True)
    memories = ", ".join(f"{name_text(m.name)} {size_text(n)} of {size_text(m.size)}" for m, n in used)
    figures = ", ".join(f"{name}={value:,}" for name, value in dataclasses.asdict(stats).items())
    return f"target {name_text(target.name)}: {memories}\n{figures}"


def program_text(executable: Executable) -> str:
    return f"{summary_text(executable)}\n\n{graph_text(executable.graph)}"


def plan_text(executable: Executable) -> str:
    """Each layer group with its slices, its ops, and the buffers that first come alive in it."""
    memories = [name_text(memory.name) for memory in executable.target.memories]
    waiting = sorted(executable.placements, key=lambda p: (p.first, p.memory, p.offset), reverse=True)
    lines = [summary_text(executable)]

    def buffers(last: float) -> list[str]:
        rows = []
        while waiting and waiting[-1].first <= last:
            p = waiting.pop()
            place = f"{memories[p.memory]} {_range(p.offset, p.nbytes)}"
            rows.append((place, size_text(p.nbytes), f"commands {p.first}..{p.last}", name_text(p.name)))
        return [f"    {line}" for line in _columns(rows)]

    for index, group in enumerate(executable.groups):
        lines += ["", f"group {index}: slices {shape_text(group.slices)}, commands {group.first}..{group.last}"]
        members = [executable.ops[i] for i in group.ops]
        rows = [
            (op.kind, name_text(op.name), f"{op.output.dtype.value}[{shape_text(op.output.shape)}]") for op in members
        ]
        lines += [f"  {line}" for line in _columns(rows)] + buffers(group.last)
    if waiting:
        lines += ["", "outside any group", *buffers(float("inf"))]
    return "\n".join(lines)


def commands_text(executable: Executable) -> str:
    """One command a line. A view reads `memory+offset[shape / strides]`, with strides in bytes."""
    memories = [name_text(memory.name) for memory in executable.target.memories]
    lines, loop_end, width = [], 0, len(str(len(executable.commands)))
    for index, command in enumerate(executable.commands):
        waits = f" waits={','.join(map(str, command.waits))}" if getattr(command, "waits", ()) else ""  # type: ignore[union-attr]
        op = executable.ops[command.op]
        body = _command_text(command, op, memories)
        lines.append(f"{index:>{width}} {'  ' * (index < loop_end)}{body}{waits}  # {name_text(op.name)}")
        if isinstance(command, Repeat):
            loop_end = index + 1 + command.length
    return "\n".join(lines)


def neuron_map_text(executable: Executable) -> str:
    """Everything that DDR holds, by address. A range marked `reused` is overwritten later in the run."""
    rows = [("address", "bytes", "role", "type", "", "name")]
    for entry in neuron_map(executable):
        kind = f"{entry.tensor.dtype.value}[{shape_text(entry.tensor.shape)}]" if entry.tensor else ""
        fate = "" if entry.kept else "reused"
        rows.append(
            (_range(entry.offset, entry.nbytes), str(entry.nbytes), entry.role, kind, fate, name_text(entry.name))
        )
    return "\n".join(_columns(rows))


def _graph_lines(graph: Graph) -> Iterator[str]:
    for port in graph.arguments:
        yield f"{_reference(port.tensor)} = input {_port_text(port)} : {type_text(port.tensor)}"
    for state, port, _ in graph.state_ports:
        initial = f"initial={_numbers(state.initial)}"
        yield f"{_reference(port.tensor)} = state {_port_text(port)} {initial} : {type_text(port.tensor)}"
    shown: set[Tensor] = set()

    def constants(tensors: Iterable[Tensor]) -> Iterator[str]:
        for x in tensors:
            if x.data is not None and x not in shown:
                shown.add(x)
                yield f"{_reference(x)} = constant {_numbers(x.data)} : {type_text(x)}"

    for op in graph.ops:
        yield from constants(op.inputs)
        yield from _op_lines(op)
    yield from constants(port.tensor for port in graph.outputs)
    for port in graph.outputs:
        yield f"output {_port_text(port)} = {_reference(port.tensor)}"


def _op_lines(op: Op) -> Iterator[str]:
    arguments, details = list(map(_reference, op.inputs)), []
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if field.name in _COMMON_FIELDS or isinstance(value, Graph):
            continue
        if isinstance(value, Tensor):
            details.append(f"{field.name} {type_text(value)}")
        elif isinstance(value, np.ndarray) or value != field.default:
            arguments.append(f"{field.name}={_value_text(value)}")
    if op.epilogue is not None:
        details.append(_epilogue_text(op.epilogue))
    results, types = ", ".join(map(_reference, op.outputs)), ", ".join(map(type_text, op.outputs))
    origin = [name_text(text) for text in (op.name, op.source) if text and text != op.output.name]
    yield f"{results} = {op.kind}({', '.join(arguments)}) : {types}" + (f"  # {' '.join(origin)}" if origin else "")
    yield from (f"    {line}" for line in (_graph_lines(op.body) if isinstance(op, Scan) else details))


def _epilogue_text(end: Epilogue) -> str:
    if isinstance(end, Requant):
        multiplier = ";".join(map(_numbers, end.multiplier))
        text = f"multiplier={multiplier} rshift={_numbers(end.rshift)} offset={_numbers(end.offset)} {end.rounding}"
    else:
        text = f"scale={';'.join(map(_numbers, end.scale))} shift={_numbers(end.shift)}"
    return text if tuple(end.clamp) == UNBOUNDED else f"{text} clamp=[{end.clamp[0]:.10g},{end.clamp[1]:.10g}]"


def _value_text(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name}[{shape_text(value.shape)}]"
    if isinstance(value, Step):
        return f"{value.function}({','.join(map(str, value.args))})" if value.args else f"{value.value:.6g}"
    if isinstance(value, tuple):
        return f"[{','.join(map(_value_text, value))}]"
    return name_text(value) if isinstance(value, str) else str(value)


def _numbers(array: np.ndarray) -> str:
    values = array.ravel() if array.dtype.kind in "iu" else array.astype(np.float64).ravel()
    form = "d" if array.dtype.kind in "iu" else ".6g"
    low, high = values.min(), values.max()
    if low == high:
        return format(low, form)
    if len(values) <= SHOWN:
        return f"[{','.join(format(value, form) for value in values)}]"
    return f"[{low:{form}}..{high:{form}}]"


def _reference(tensor: Tensor) -> str:
    return f"%{name_text(tensor.name)}"


def _port_text(port: Port) -> str:
    order = "" if list(port.order) == sorted(port.order) else f" order={_value_text(port.order)}"
    return f"{name_text(port.name)} {port.dtype}[{shape_text(port.shape)}]{order}"


def _command_text(command: Command, op: Op, memories: Sequence[str]) -> str:
    def view(v: View) -> str:
        step = f" step {v.step}" if v.step else ""
        return f"{memories[v.memory]}+{v.offset:#x}[{shape_text(v.shape)} / {','.join(map(str, v.strides))}{step}]"

    if isinstance(command, Repeat):
        fewer = f", or as often as {view(command.count_at)} says" if command.count_at else ""
        return f"repeat the next {command.length} commands {command.rounds} times{fewer}"
    if isinstance(command, Dma):
        return f"dma {view(command.target)} <- {view(command.source)}"
    if isinstance(command, Compute):
        where = f"origin={_value_text(command.origin)} parameters={command.parameters:#x}"
        return f"{op.kind} {view(command.output)} <- {', '.join(map(view, command.inputs))} {where}"
    if isinstance(command, ScatterRows):
        return f"scatter_rows {view(command.target)} at {view(command.positions)} <- {view(command.source)}"
    return f"gather_rows {view(command.target)} <- {view(command.table)} at {view(command.indices)}"


def _range(offset: int, nbytes: int) -> str:
    return f"{offset:#010x}..{offset + nbytes:#010x}"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n).rstrip() for row in rows]
