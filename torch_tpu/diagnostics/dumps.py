"""Every tensor of a run, from the reference, the device or a memory image; npz files of them; and their differences.

Tensors are the op graph's: stored values, channels last, by name. A scan's body has no single value, so it is left out.
"""

import dataclasses
import tokenize
import urllib.parse
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu.device_sim import reference
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.files import PathLike, replacing
from torch_tpu.ir.formats.text import shape_text
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.neuron_map import Entry, neuron_map
from torch_tpu.ir.tensors import Tensor

Tensors = dict[str, np.ndarray]
MAX_NPZ_BYTES = 2**34
FLOAT_TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}  # of a tensor's largest magnitude


class Difference(NamedTuple):
    """How `size` values differ from the expected ones. `first` is the flat index of the first wrong one, or −1."""

    name: str
    size: int
    wrong: int
    max_error: float
    first: int


class Summary(NamedTuple):
    """The figures leave out NaN, which `nans` counts."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    mean: float | None
    nans: int

    def row(self) -> tuple[object, ...]:
        return (*self[:2], shape_text(self.shape), *self[3:])


def summary(name: str, array: np.ndarray) -> Summary:
    values = portable(array).ravel()
    values = values[~np.isnan(values)] if values.dtype.kind == "f" else values.astype(np.int64)
    with np.errstate(all="ignore"):
        low, high, mean = (
            (values.min().item(), values.max().item(), float(values.mean(dtype=float))) if values.size else [None] * 3
        )
    return Summary(name, array.dtype.name, array.shape, low, high, mean, array.size - values.size)


def graph_tensors(graph: Graph) -> dict[str, Tensor]:
    """Inputs and computed tensors, in the order in which they arise."""
    return {x.name: x for x in (*(port.tensor for port in graph.inputs), *(y for op in graph.ops for y in op.outputs))}


def with_keep_all(executable: Executable) -> Executable:
    """The same graph, planned so that every tensor keeps a DDR range of its own."""
    if executable.keep_all:
        return executable
    from torch_tpu.lowering.planning import plan

    return plan(executable.graph, executable.target, objective=executable.objective, keep_all=True)


def reference_tensors(executable: Executable, arrays: Sequence[np.ndarray]) -> Tensors:
    tensors: Tensors = {}
    reference.run(executable.graph, arrays, lambda tensor, stored: tensors.update({tensor.name: stored}))
    return tensors


def device_tensors(executable: Executable, arrays: Sequence[np.ndarray]) -> Tensors:
    kept = with_keep_all(executable)
    stored = [reference.upload(port, x) for port, x in zip(kept.graph.inputs, arrays, strict=True)]
    return extract(kept, memory_image(kept, stored))


def memory_image(
    executable: Executable, stored: Sequence[np.ndarray], constants: np.ndarray | None = None
) -> np.ndarray:
    """All of DDR after the device has run on inputs that are already in their stored form."""
    from torch_tpu.device_sim.device import Device

    ports = tuple(
        dataclasses.replace(
            port,
            shape=port.tensor.shape,
            order=tuple(range(len(port.order))),
            dtype="float32" if port.tensor.dtype.is_float else port.tensor.dtype.numpy.name,
        )
        for port in executable.graph.inputs
    )
    raw = dataclasses.replace(executable, graph=dataclasses.replace(executable.graph, inputs=ports))
    arrays = [np.array(x, port.dtype, order="C") for port, x in zip(ports, stored, strict=True)]
    return Device(raw, constants=constants).trace(arrays).ddr[: executable.memory_bytes[0]]


def kept_entries(executable: Executable) -> dict[str, Entry]:
    """The tensors that DDR still holds after a run, in the order in which they arise."""
    kept = {e.name: e for e in neuron_map(executable) if e.kept and e.role in ("input", "output", "activation")}
    return {name: kept[name] for name in graph_tensors(executable.graph) if name in kept}


def extract(executable: Executable, image: np.ndarray) -> Tensors:
    """Reads by address what an image of DDR still holds: with keep-all every tensor, and otherwise the outputs."""
    if len(image) < executable.memory_bytes[0]:
        raise TpuError(
            f"The memory image has {len(image):,} bytes, but the program's DDR has {executable.memory_bytes[0]:,}. "
            "Dump DDR from address 0, constants included, after a run of this program."
        )
    tensors: Tensors = {}
    for name, entry in kept_entries(executable).items():
        assert entry.tensor is not None
        x = entry.tensor
        try:
            tensors[name] = np.ndarray(x.shape, x.dtype.numpy, image.data, entry.offset, entry.strides).copy()
        except ValueError:
            raise TpuError(f"The memory plan gives {name} a range that does not fit it. Compile it again.") from None
    return tensors


def real_values(executable: Executable, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """scale × (q − zero_point), in f32."""
    known = graph_tensors(executable.graph)
    return {name: reference.dequantise(stored, known[name].type) for name, stored in tensors.items()}


def difference(name: str, expected: np.ndarray, got: np.ndarray, tolerance: float | None = None) -> Difference:
    """Integers must be equal. Floats may differ by `tolerance` of the largest value, since sums may be reordered."""
    if expected.shape != got.shape:
        raise TpuError(f"{name} has shape {list(got.shape)}, not {list(expected.shape)}. Compare dumps of one program.")
    a, b = expected.astype(np.float64).ravel(), got.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        error = np.where(
            (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        )
    if expected.dtype.kind in "biu" and got.dtype.kind in "biu":
        wrong = (expected != got).ravel()
    else:
        tolerance = FLOAT_TOLERANCE.get(expected.dtype.name, 1e-4) if tolerance is None else tolerance
        wrong = error > tolerance * np.abs(a[np.isfinite(a)]).max(initial=0)
    first = int(wrong.argmax()) if wrong.any() else -1
    return Difference(name, a.size, int(wrong.sum()), float(error.max(initial=0)), first)


def differences(
    expected: Mapping[str, np.ndarray], got: Mapping[str, np.ndarray], tolerance: float | None = None
) -> list[Difference]:
    """One for each name that both have, in the order of `expected`."""
    found = [difference(name, x, got[name], tolerance) for name, x in expected.items() if name in got]
    if not found:
        raise TpuError("The two sets of tensors have no name in common. Compare dumps of one program.")
    return found


def portable(array: np.ndarray) -> np.ndarray:
    """NumPy's files have no bfloat16, so that is widened."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_npz(path: PathLike, tensors: Mapping[str, np.ndarray]) -> None:
    """Slashes and the like in a name are percent-encoded, so that unzipping the file stays inside one folder."""
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in tensors.items():
            member = urllib.parse.quote(name, safe=" <>=*+,()[]#@", errors="backslashreplace")
            with archive.open(zipfile.ZipInfo(f"{member}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(portable(array), order="C"), allow_pickle=False)


def read_npz(path: PathLike) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise TpuError(f"{path} unpacks to over {MAX_NPZ_BYTES:,} bytes. Dump a smaller batch.")
            tensors: Tensors = {}
            for member in archive.infolist():
                with archive.open(member) as file:
                    name = urllib.parse.unquote(member.filename.removesuffix(".npy"))
                    tensors[name] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise TpuError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        raise TpuError(f"{path} is not an npz file of plain arrays ({error}). Write the dump again.") from error
    if odd := [name for name, array in tensors.items() if array.dtype.kind not in "biuf"]:
        raise TpuError(f"{path}: {odd[0]} does not hold real numbers. Save only numeric arrays in it.")
    return tensors


def read_npy(path: PathLike) -> np.ndarray:
    """Mapped, so that only the rows in use are read."""
    try:
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise TpuError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise TpuError(f"{path} is not a whole .npy file of plain numbers ({error}). Save it again.") from error
    if array.dtype.kind not in "biuf":
        raise TpuError(f"{path} holds {array.dtype}, not real numbers. Save a numeric array in it.")
    return np.asarray(array)


def read_raw_input(executable: Executable, path: PathLike) -> list[np.ndarray]:
    """The file holds the inputs' stored bytes one after another, as a golden sample's `input.bin` does."""
    inputs = [port.tensor for port in executable.graph.inputs]
    ends = np.cumsum([0, *(x.nbytes for x in inputs)])
    data = read_bytes(path, "raw input", int(ends[-1]))
    return [data[at : at + x.nbytes].view(x.dtype.numpy).reshape(x.shape) for x, at in zip(inputs, ends, strict=False)]


def read_bytes(path: PathLike, what: str, nbytes: int, *, or_more: bool = False) -> np.ndarray:
    """The `nbytes` bytes of a raw file."""
    try:
        with open(path, "rb") as file:
            data = file.read(nbytes + 1)
    except OSError as error:
        raise TpuError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) < nbytes or (len(data) > nbytes and not or_more):
        found = f"{len(data):,} bytes" if len(data) < nbytes else "more"
        raise TpuError(
            f"The {what} needs {nbytes:,} bytes, but {path} has {found}. Give the one made for this program."
        )
    return np.frombuffer(data, np.uint8, nbytes)
