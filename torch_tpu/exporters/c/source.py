"""Exports an integer program as a C99 folder that runs the same commands in static memory."""

import re
import string
import urllib.parse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.exporters.c.commands import Commands
from torch_tpu.exporters.c.listing import Listing, integer_literal
from torch_tpu.exporters.c.memories import Memories, whole_words
from torch_tpu.exporters.c.ports import CPort, reset
from torch_tpu.exporters.own_files import c_folder
from torch_tpu.exporters.samples import noise
from torch_tpu.ir import ops
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike
from torch_tpu.ir.formats.text import name_text, size_text
from torch_tpu.ir.graph import Graph, Scan
from torch_tpu.ir.target import STACK_BYTES
from torch_tpu.ir.tensors import DType

_PORTS_IN_STACK = 16  # STACK_BYTES has room to pass on this many pointers
_FILES = Path(__file__).with_name("files")
_IN_LITERALS = frozenset((string.ascii_letters + string.digits + " _.,:-<>=+()[]").encode())
_TAKEN_NAMES = re.compile(r"tpu(_.*)?|self_test|std(int|def|io|lib|bool)|strings?|math|features|arm_mve|all|clean|test")


@dataclass(frozen=True)
class Footprint:
    """The bytes of an exported program's data. Its code, its stack and the caller's arrays come on top.

    Commands are calls in the code, so `command_bytes` is 0. `stack_bytes` is a bound for a Cortex-M.
    """

    folder: Path
    weight_bytes: int
    command_bytes: int
    table_bytes: int
    memories: tuple[tuple[str, int], ...]
    uses_float: bool
    stack_bytes: int = 0

    @property
    def flash_bytes(self) -> int:
        return self.weight_bytes + self.command_bytes + self.table_bytes

    @property
    def ram_bytes(self) -> int:
        return sum(nbytes for _, nbytes in self.memories)

    def __str__(self) -> str:
        flash = (("weights", self.weight_bytes), ("tables", self.table_bytes))
        lines = [
            f"{title} {size_text(total)}: {', '.join(f'{name_text(name)} {size_text(n)}' for name, n in parts)}"
            for title, total, parts in (("flash", self.flash_bytes, flash), ("RAM", self.ram_bytes, self.memories))
        ]
        lines.append(f"stack at most {size_text(self.stack_bytes)}")
        return "\n".join([*lines, "floats only at the inputs and outputs" if self.uses_float else "no floats"])


def write_c(
    folder: PathLike, executable: Executable, sample: Sequence[np.ndarray] | None = None, name: str = "model"
) -> Footprint:
    """`sample` is the self-test's input, an array for each argument. `name` starts the model's files and symbols."""
    e, graph = executable, executable.graph
    _check_name(name)
    _check_program(e)
    memories, listing = Memories(e), Listing()
    inputs, outputs = (
        [CPort(port, f"{role}{i}", memories.dense(addresses[i], port.tensor)) for i, port in enumerate(ports)]
        for role, ports, addresses in (
            ("input", graph.arguments, e.input_addresses),
            ("output", graph.returned, e.output_addresses),
        )
    )
    states = zip(graph.state_ports, e.input_addresses[len(inputs) :], strict=True)
    resets = [(reset(state, port, memories.dense(at, port.tensor)), state.name) for (state, port, _), at in states]
    values = {
        "uploads": [listing.statement(port.upload(), port.name) for port in inputs],
        "commands": Commands(e, memories, listing),
        "downloads": [listing.statement(port.download(), port.name) for port in outputs],
        "resets": [listing.statement(*call) for call in resets],
    }
    float_ports = any(each.port.is_float for each in (*inputs, *outputs))
    footprint = Footprint(
        folder=Path(folder),
        weight_bytes=whole_words(e.constant_bytes),
        command_bytes=0,
        table_bytes=sum(len(table.values) * table.itemsize for table in listing.tables),
        memories=memories.sizes
        + (("states", memories.state_bytes + 4),) * bool(resets),  # and the word that marks them
        uses_float=float_ports or any(y.dtype.is_float for op in e.ops for y in op.outputs),
        stack_bytes=STACK_BYTES + 4 * max(len(inputs) + len(outputs) - _PORTS_IN_STACK, 0),
    )
    declared = [*(f"const {p.c_type} *{p.variable}" for p in inputs), *(f"{p.c_type} *{p.variable}" for p in outputs)]
    values |= {"name": name, "NAME": name.upper(), "target": e.target.name, "footprint": footprint, "listing": listing}
    values |= {"memories": memories, "inputs": inputs, "outputs": outputs, "signature": ", ".join(declared)}
    values["runs"], values["goldens"] = _goldens(graph, noise(graph) if sample is None else sample)
    environment = _environment()
    with c_folder(folder) as write:
        for file in sorted(_FILES.glob("*.jinja")):
            write(file.stem.replace("model", name), environment.get_template(file.name).render(values))
        for file in sorted(_FILES.glob("kernels/*.[ch]")):
            write(file.name, file.read_bytes())
    return footprint


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
        raise TpuError(f"name={name!r:.60} cannot start a C name. Give a letter, then up to 39 letters, digits or _.")
    if _TAKEN_NAMES.fullmatch(name.lower()):
        raise TpuError(
            f"name={name!r} is taken by a C header, a build target or the export's own files. Choose another."
        )


def _check_program(e: Executable) -> None:
    """Floats may be moved and converted, and a last layer may give them."""
    if not e.graph.returned:
        raise TpuError("The program has no output, so there is nothing to export. Return a tensor from the model.")
    computing = [op for op in e.ops if not isinstance(op, ops.Movement | Scan)]
    stored = [(op.name, x) for op in computing for x in (*op.inputs, op.output)]
    stored += [(port.name, port.tensor) for port in (*e.graph.inputs, *e.graph.outputs)]
    arithmetic = (op for op in computing if not op.copies and not isinstance(op, ops.Convert))
    floating = [op.name for op in arithmetic if any(x.dtype.is_float for x in op.inputs)]
    for name in floating + [name for name, x in stored if x.dtype in (DType.F16, DType.BF16)]:
        raise TpuError(
            f"{name} computes in floating point, and C export takes integer programs. Calibrate the model, and use the "
            "precision int8, int16 or w4a8 for every layer."
        )


def _goldens(graph: Graph, sample: Sequence[np.ndarray]) -> tuple[int, list[bytes]]:
    """How often the self-test runs the sample, and the bytes of its inputs and last outputs."""
    runs, results = 1, reference.run(graph, graph.first_inputs(sample))
    if graph.states:
        with suppress(TpuError):  # the first run may have filled a cache
            runs, results = 2, reference.run(graph, [*sample, *results[len(graph.returned) :]])
    arrays = zip((*graph.arguments, *graph.returned), [*sample, *results], strict=False)
    return runs, [np.asarray(x, np.float32 if port.is_float else port.dtype).tobytes() for port, x in arrays]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, literal=_literal, numbers=_numbers, words=_words, lines=_lines)
    return environment


def _comment(text: str) -> str:
    """Percent-encodes whatever could end a comment, join two lines or form a trigraph."""
    return urllib.parse.quote(text[:200], safe=" ,:<>=+()[]#@", errors="backslashreplace")


def _literal(text: str) -> str:
    encoded = text[:200].encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _IN_LITERALS else f"\\{byte:03o}" for byte in encoded) + '"'


def _numbers(values: Sequence[int]) -> str:
    texts = [integer_literal(value) for value in values]
    return _lines([", ".join(texts[i : i + 10]) + "," for i in range(0, len(texts), 10)])


def _lines(statements: Sequence[str]) -> str:
    return "\n".join(f"    {statement}" for statement in statements)


def _words(data: bytes) -> str:
    backwards = np.frombuffer(data.ljust(whole_words(len(data)), b"\0"), "<u8").astype(">u8").tobytes()
    return "\n".join(
        f"    0x{backwards[i : i + 48].hex(' ', 8).replace(' ', ',0x')}," for i in range(0, len(backwards), 48)
    )
