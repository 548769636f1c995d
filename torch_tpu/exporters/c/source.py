"""Exports an integer program as a C99 folder that runs the same commands in static memory."""

import string
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.device_sim.command_rules import footprint as view_footprint
from torch_tpu.exporters.c.tables import OP_BYTES, TENSOR_BYTES, Tables
from torch_tpu.exporters.folders import make_folder
from torch_tpu.exporters.samples import noise
from torch_tpu.ir import cost
from torch_tpu.ir.commands import DDR, Repeat
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, write_atomically
from torch_tpu.ir.formats.command_words import encode_commands, views_of
from torch_tpu.ir.formats.text import name_text, size_text
from torch_tpu.ir.packing import constant_image

MAX_MEMORY_BYTES = 2**31 - 1
_FILES = Path(__file__).with_name("files")
_IN_LITERALS = frozenset((string.ascii_letters + string.digits + " _.,:-<>=+()[]").encode())


@dataclass(frozen=True)
class Footprint:
    """The bytes of an exported program's data. Its code, its stack and the caller's arrays come on top."""

    folder: Path
    weight_bytes: int
    command_bytes: int
    table_bytes: int
    memories: tuple[tuple[str, int], ...]
    uses_float: bool

    @property
    def flash_bytes(self) -> int:
        return self.weight_bytes + self.command_bytes + self.table_bytes

    @property
    def ram_bytes(self) -> int:
        return sum(nbytes for _, nbytes in self.memories)

    def __str__(self) -> str:
        flash = (("weights", self.weight_bytes), ("commands", self.command_bytes), ("tables", self.table_bytes))
        lines = [
            f"{title} {size_text(total)}: {', '.join(f'{name_text(name)} {size_text(n)}' for name, n in parts)}"
            for title, total, parts in (("flash", self.flash_bytes, flash), ("RAM", self.ram_bytes, self.memories))
        ]
        return "\n".join([*lines, "floats only at the inputs and outputs" if self.uses_float else "no floats"])


def write_c(folder: PathLike, executable: Executable, sample: Sequence[np.ndarray] | None = None) -> Footprint:
    """`sample` is the self-test's input, an array for each port."""
    e, graph, tables = executable, executable.graph, Tables()
    _check_addresses(e)
    if not graph.outputs:
        raise TpuError("The program has no output, so there is nothing to export. Return a tensor from the model.")
    op_rows = [(op.name, tables.op(op)) for op in e.ops]
    inputs, outputs = (
        [tables.port(port, f"{role}{i}", addresses[i]) for i, port in enumerate(ports)]
        for role, ports, addresses in (
            ("input", graph.inputs, e.input_addresses),
            ("output", graph.outputs, e.output_addresses),
        )
    )
    ports = (*graph.inputs, *graph.outputs)
    sample = noise(graph) if sample is None else sample
    arrays = zip(ports, [*sample, *reference.run(graph, sample)], strict=True)
    goldens = [np.asarray(x, np.float32 if port.is_float else port.dtype).tobytes() for port, x in arrays]
    commands, arena_start = _seven_bit(encode_commands(e.commands)), e.constant_bytes // 16 * 16
    sizes = (e.memory_bytes[DDR] - arena_start, *e.memory_bytes[1:])
    footprint = Footprint(
        folder=make_folder(folder),
        weight_bytes=_whole_words(e.constant_bytes),
        command_bytes=len(commands) + len(e.commands),
        table_bytes=OP_BYTES * len(op_rows) + TENSOR_BYTES * len(ports) + 4 * len(tables.arguments),
        memories=tuple((memory.name, _whole_words(n)) for memory, n in zip(e.target.memories, sizes, strict=True)),
        uses_float=any(p.is_float for p in ports) or any(y.dtype.is_float for op in e.ops for y in op.outputs),
    )
    declared = [*(f"const {p.c_type} *{p.variable}" for p in inputs), *(f"{p.c_type} *{p.variable}" for p in outputs)]
    values = {
        "target": e.target.name,
        "footprint": footprint,
        "uses_float": footprint.uses_float,
        "memories": footprint.memories,
        "inputs": inputs,
        "outputs": outputs,
        "signature": ", ".join(declared),
        "ops": op_rows,
        "arguments": tables.arguments,
        "commands": commands,
        "engines": [cost.engine(command, e.target) for command in e.commands],
        "constants": constant_image(e).tobytes(),
        "constant_bytes": e.constant_bytes,
        "arena_start": arena_start,
        "goldens": goldens,
    }
    environment = _environment()
    for file in sorted(_FILES.iterdir()):
        if file.suffix == ".jinja":
            write_atomically(footprint.folder / file.stem, environment.get_template(file.name).render(values))
        elif file.suffix in (".c", ".h"):
            write_atomically(footprint.folder / file.name, file.read_bytes())
    return footprint


def _check_addresses(e: Executable) -> None:
    """Constants go to flash and the arena to RAM, so no view may lie in both."""
    if max(e.memory_bytes) > MAX_MEMORY_BYTES:
        raise TpuError(
            f"The program needs {size_text(max(e.memory_bytes))} of one memory, over C export's limit of 2 GiB. "
            "Export a smaller batch."
        )
    rounds = 1
    for index, command in enumerate(e.commands):
        rounds = command.rounds if isinstance(command, Repeat) else rounds
        for view in views_of(command):
            low, high = sorted((view.offset, view.offset + view.step * (rounds - 1)))
            extent = view_footprint(view.shape, view.strides, view.itemsize)[0]
            if view.memory == DDR and low < e.constant_bytes < high + extent:
                raise TpuError(f"Command {index} reads both constants and the arena. Compile the program again.")


def _whole_words(nbytes: int) -> int:
    return max(-(-nbytes // 8), 1) * 8


def _seven_bit(words: np.ndarray) -> bytes:
    """As `read_word` in tpu_runtime.c reads them."""
    encoded = bytearray()
    for bits in (words << 1 ^ words >> 63).tolist():
        while bits > 127:
            encoded.append(bits & 127 | 128)
            bits >>= 7
        encoded.append(bits)
    return bytes(encoded)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, literal=_literal, numbers=_numbers, words=_words)
    return environment


def _comment(text: str) -> str:
    """Percent-encodes whatever could end a comment, join two lines or form a trigraph."""
    return urllib.parse.quote(text[:200], safe=" ,:<>=+()[]#@", errors="backslashreplace")


def _literal(text: str) -> str:
    encoded = text[:200].encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _IN_LITERALS else f"\\{byte:03o}" for byte in encoded) + '"'


def _numbers(values: Sequence[int]) -> str:
    rows = (", ".join(map(str, values[i : i + 20])) for i in range(0, len(values), 20))
    return "\n".join(f"    {row}," for row in rows) or "    0"


def _words(data: bytes) -> str:
    backwards = np.frombuffer(data.ljust(_whole_words(len(data)), b"\0"), "<u8").astype(">u8").tobytes()
    return "\n".join(
        f"    0x{backwards[i : i + 48].hex(' ', 8).replace(' ', ',0x')}," for i in range(0, len(backwards), 48)
    )
