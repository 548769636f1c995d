"""The golden-vector folder: what a chip or another simulator needs to run a program, and what each layer must give."""

import dataclasses
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.device_sim import hazards, reference
from torch_tpu.diagnostics import dumps
from torch_tpu.diagnostics.spreadsheet import csv_text
from torch_tpu.exporters.folders import Write, file_stem
from torch_tpu.exporters.own_files import golden_folder
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, read_text
from torch_tpu.ir.formats import program_file
from torch_tpu.ir.formats.command_words import decode_commands, encode_commands
from torch_tpu.ir.formats.text import name_text, shape_text
from torch_tpu.ir.graph import Graph, Port
from torch_tpu.ir.neuron_map import neuron_map
from torch_tpu.ir.ops import Op, Resample
from torch_tpu.ir.packing import constant_image, pack_parameters, parameter_layout
from torch_tpu.ir.tensors import Tensor

VERSION = 1
MAX_MANIFEST_BYTES = 2**28
_AGAIN = "Write the golden folder again."


class LayerCheck(NamedTuple):
    """A tensor in a memory image against its golden vector. `address` is its first wrong value's, or its own."""

    layer: str
    tensor: str
    address: int
    size: int
    wrong: int
    max_error: float


@dataclass(frozen=True)
class ImageComparison:
    """`constants` lists only those whose bytes are wrong. `layers` lists all the image's tensors, in order."""

    constants: tuple[LayerCheck, ...]
    layers: tuple[LayerCheck, ...]

    @property
    def first_wrong(self) -> LayerCheck | None:
        return next((check for check in self.layers if check.wrong), None)

    @property
    def passed(self) -> bool:
        return not self.constants and self.first_wrong is None

    def __str__(self) -> str:
        lines = [
            f"The constants of {name_text(c.layer)} differ in {c.wrong:,} of {c.size:,} bytes, first at {c.address:#x}."
            for c in self.constants
        ]
        if first := self.first_wrong:
            lines.append(
                f"The first wrong layer is {name_text(first.layer)}: {first.wrong:,} of {first.size:,} values differ, "
                f"by up to {first.max_error:g}, first at {first.address:#x}."
            )
        return "\n".join([*lines, f"{sum(not c.wrong for c in self.layers)} of {len(self.layers)} tensors match."])


def write_golden(
    folder: PathLike, executable: Executable, samples: Iterable[Sequence[np.ndarray]], *, keep_all: bool = True
) -> Path:
    """Each sample has an array for each argument, and starts from the states that the sample before left.

    Without `keep_all` the program keeps its own plan.
    """
    e = dumps.with_keep_all(executable) if keep_all else executable
    stems, count = _stems(e.graph), 0
    with golden_folder(folder) as write:
        for count, values in enumerate(_runs(e.graph, samples), 1):
            place = f"sample{count - 1}"
            write(f"{place}/input.bin", b"".join(values[p.tensor.name].tobytes() for p in e.graph.inputs))
            for name, stored in values.items():
                write(f"{place}/{stems[name]}.bin", stored.tobytes())
                write(f"{place}/{stems[name]}.npy", _npy(stored))
        if not count:
            raise TpuError("Golden vectors need at least one sample. Give some inputs.")
        program_file.write(program := io.BytesIO(), e)
        write("program.tpu", program.getvalue())
        write("weight.bin", constant_image(e).tobytes())
        write("cmdbuf.bin", encode_commands(e.commands).tobytes())
        write("neuron_map.csv", neuron_map_csv(e))
        layers = [_layer(write, number, op) for number, op in enumerate(e.graph.walk())]
        write("manifest.json", json.dumps(_manifest(e, count, layers), indent=1, allow_nan=False))
    return Path(folder)


def _runs(graph: Graph, samples: Iterable[Sequence[np.ndarray]]) -> Iterator[dumps.Tensors]:
    """Every tensor of each run of the reference."""
    states = [reference.upload(old, state.value_at(old)) for state, old, _ in graph.state_ports]
    for arrays in samples:
        values: dict[Tensor, np.ndarray] = {}
        stored = [reference.upload(port, x) for port, x in zip(graph.arguments, arrays, strict=True)]
        states = reference.run_stored(graph, stored + states, values.__setitem__)[len(graph.returned) :]
        yield {tensor.name: value for tensor, value in values.items()}


def _manifest(e: Executable, samples: int, layers: list[dict[str, Any]]) -> dict[str, Any]:
    graph, stems, kept = e.graph, _stems(e.graph), dumps.kept_entries(e)
    written = zip(graph.writes, graph.returned[len(graph.results) :], strict=True)
    return {
        "version": VERSION,
        "target": dataclasses.asdict(e.target),
        "keep_all": e.keep_all,
        "constant_bytes": e.constant_bytes,
        "memory_bytes": e.memory_bytes,
        "samples": samples,
        "inputs": [_port(*pair) for pair in zip(graph.inputs, e.input_addresses, strict=True)],
        "outputs": [_port(*pair) for pair in zip(graph.outputs, e.output_addresses, strict=True)],
        "states": [{"input": old.name, "output": new.name} for _, old, new in graph.state_ports],
        "writes": [{"input": graph.inputs[index].name, "output": new.name} for index, new in written],
        "layers": layers,
        "tensors": [
            {**_type(x), "file": stems[name], "address": kept[name].offset if name in kept else None}
            for name, x in dumps.graph_tensors(graph).items()
        ],
    }


def neuron_map_csv(executable: Executable) -> str:
    rows = (
        (
            e.name,
            e.layer,
            e.role,
            e.offset,
            e.nbytes,
            *((e.tensor.dtype.value, shape_text(e.tensor.shape)) if e.tensor else ("", "")),
            int(e.kept),
        )
        for e in neuron_map(executable)
    )
    return csv_text(("name", "layer", "role", "address", "bytes", "dtype", "shape", "kept"), rows)


def read_golden(folder: PathLike) -> tuple[Executable, int]:
    """The folder's verified program, and its number of samples."""
    path = Path(folder, "manifest.json")
    text = read_text(path, "golden manifest", MAX_MANIFEST_BYTES)
    try:
        manifest = json.loads(text)
        version, samples = int(manifest["version"]), int(manifest["samples"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise TpuError(f"{path} is not a golden folder's manifest ({error}). {_AGAIN}") from None
    executable = program_file.read(Path(folder, "program.tpu")).executable if version == VERSION else None
    if executable is None:
        raise TpuError(f"{folder} comes from a release with other commands or files. {_AGAIN}")
    with program_file.blaming(Path(folder, "program.tpu")):
        hazards.check(executable)
    return executable, samples


def read_as_edited(folder: PathLike) -> tuple[Executable, np.ndarray]:
    """The program with the folder's `cmdbuf.bin` as it is now, verified, and the constants in its `weight.bin`."""
    e, _ = read_golden(folder)
    path = Path(folder, "cmdbuf.bin")
    words = dumps.read_bytes(path, "command buffer", path.stat().st_size // 8 * 8 if path.is_file() else 0)
    with program_file.blaming(path):
        e = dataclasses.replace(e, commands=decode_commands(words.view("<i8")))
        hazards.check(e)
    constants = dumps.read_bytes(Path(folder, "weight.bin"), "weight image", e.constant_bytes)
    _check_indices(e, constants)
    return e, constants


def read_vectors(folder: PathLike, sample: int = 0) -> dumps.Tensors:
    return _vectors(folder, *read_golden(folder), sample)


def compare_image(folder: PathLike, image: PathLike, sample: int = 0) -> ImageComparison:
    """Compares a dump of DDR, from address 0, with the program's constants and one sample's golden vectors."""
    e, samples = read_golden(folder)
    vectors = _vectors(folder, e, samples, sample)
    ddr = dumps.read_bytes(image, "memory image", e.memory_bytes[0], or_more=True)
    changed, constants = ddr[: e.constant_bytes] != constant_image(e), []
    for entry in neuron_map(e):
        part = changed[entry.offset : entry.offset + entry.nbytes]
        if entry.role not in ("input", "output", "activation") and part.any():
            address = entry.offset + int(part.argmax())
            constants.append(LayerCheck(entry.layer, entry.name, address, entry.nbytes, int(part.sum()), 0.0))
    found, layers = dumps.extract(e, ddr), []
    for name, entry in dumps.kept_entries(e).items():
        d = dumps.difference(name, vectors[name], found[name])
        address = entry.offset + int(np.dot(np.unravel_index(max(d.first, 0), found[name].shape), entry.strides))
        layers.append(LayerCheck(entry.layer, name, address, d.size, d.wrong, d.max_error))
    return ImageComparison(tuple(constants), tuple(layers))


def _vectors(folder: PathLike, e: Executable, samples: int, sample: int) -> dumps.Tensors:
    if not 0 <= sample < samples:
        raise TpuError(f"{folder} has no sample {sample}. Choose from 0 to {samples - 1}.")
    stems, vectors = _stems(e.graph), {}
    for name, x in dumps.graph_tensors(e.graph).items():
        data = dumps.read_bytes(Path(folder, f"sample{sample}", f"{stems[name]}.bin"), "golden vector", x.nbytes)
        vectors[name] = data.view(x.dtype.numpy).reshape(x.shape)
    return vectors


def _check_indices(e: Executable, constants: np.ndarray) -> None:
    """Any weight may be wrong, but a kernel trusts a resampling index to stay inside its tile."""
    for offset, nbytes, op in e.constants:
        if isinstance(op, Resample):
            changed = constants[offset : offset + nbytes] != pack_parameters(op)
            if changed.reshape(-1, parameter_layout(op).block_bytes)[:, : 4 * op.depth].any():
                raise TpuError(f"weight.bin changes the indices of {op.name}, which are addresses. {_AGAIN}")


def _stems(graph: Graph) -> dict[str, str]:
    return {name: file_stem(number, name) for number, name in enumerate(dumps.graph_tensors(graph))}


def _npy(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, np.ascontiguousarray(dumps.portable(array)), allow_pickle=False)
    return content.getvalue()


def _type(x: Tensor) -> dict[str, Any]:
    kind = x.type
    numbers = {"scale": kind.scale, "zero_point": kind.zero_point, "qmin": kind.qmin, "qmax": kind.qmax}
    return {"name": x.name, "shape": x.shape, "dtype": kind.dtype.value, "bytes": x.nbytes, **numbers}


def _port(port: Port, address: int) -> dict[str, Any]:
    user = {"name": port.name, "shape": port.shape, "dtype": port.dtype, "order": port.order}
    return {**user, "tensor": port.tensor.name, "address": address}


def _layer(write: Write, number: int, op: Op) -> dict[str, Any]:
    """Also writes the op's arrays, in logical order."""

    def save(role: str, array: np.ndarray) -> str:
        name = f"weights/{file_stem(number, op.name)}.{role}.npy"
        write(name, _npy(array))
        return name

    def describe(role: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return save(role, value)
        if isinstance(value, Tensor):
            return value.name if value.data is None else {**_type(value), "file": save(role, value.data)}
        if isinstance(value, Graph):
            return {"ops": len(value.ops)}
        if isinstance(value, tuple):
            return [describe(f"{role}{i}", item) for i, item in enumerate(value)]
        if dataclasses.is_dataclass(value):
            return {field.name: describe(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)}
        value = value.item() if isinstance(value, np.generic) else value
        return repr(value) if isinstance(value, float) and not np.isfinite(value) else value

    return {"kind": op.kind, **describe("", op)}
