"""The program file: one safetensors file, with versioned JSON in its metadata and a checksum over both.

`FORMAT_VERSION` covers what lasts: the op graph, its constants and the target. A file states the first version that
can say all of it. `PLAN_VERSION` covers the cache beside them. Raise it whenever existing commands or the packing of
parameters change their meaning, and older files are planned again.
"""

import dataclasses
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import OBJECTIVES, Executable
from torch_tpu.ir.files import FileLike, PathLike, file_name, on_disk, write_atomically
from torch_tpu.ir.formats.command_words import decode_commands, encode_commands
from torch_tpu.ir.formats.records import Reader, Writer
from torch_tpu.ir.graph import MAX_OPS, Graph, Port, Scan
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import Tensor
from torch_tpu.ir.verify import verify_graph

FORMAT_VERSION = 2
PLAN_VERSION = 1
METADATA_KEY = "torch_tpu"
MAX_JSON_BYTES = 80 * 10**6  # safetensors reads a header of at most 10^8 bytes
MAX_READ_BYTES = 2**33  # of constants, counted once for each op that uses them: this bounds the verifier's time

_STORAGE = ("U8", "I8", "I16", "U16", "I32", "I64", "F16", "F32")
_LASTING = {"graph": Graph, "target": Target, "objective": str, "keep_all": bool}
_REMEDY = "Copy the file again, or export the program again from its model."


class Saved(NamedTuple):
    """`executable` is None if another release planned it. Its ops are verified, but not yet its commands."""

    graph: Graph
    target: Target
    objective: str
    keep_all: bool
    executable: Executable | None
    input_spec: nesting.Spec | None
    output_spec: nesting.Spec | None


def write(
    path: FileLike,
    executable: Executable,
    input_spec: nesting.Spec | None = None,
    output_spec: nesting.Spec | None = None,
) -> None:
    writer = Writer()
    document: dict[str, Any] = {"version": FORMAT_VERSION, "input_spec": input_spec, "output_spec": output_spec}
    document |= {name: writer.encode(getattr(executable, name), hint) for name, hint in _LASTING.items()}
    document |= writer.take_tables()
    writer.prefix = "plan."
    plan = writer.record(executable, without=(*_LASTING, "commands"))
    document["plan"] = {"version": PLAN_VERSION, "executable": plan, **writer.take_tables()}
    if writer.in_version_1:
        document["version"] = 1
    _limit(list({*executable.graph.walk(), *executable.ops}))
    write_atomically(path, seal(document, {**writer.arrays, "plan.commands": encode_commands(executable.commands)}))


def read(file: FileLike) -> Saved:
    document, arrays = unseal(file)
    with blaming(file_name(file)):
        reader = Reader(arrays)
        reader.add_tables(document)
        lasting = {name: reader.decode(document[name], hint) for name, hint in _LASTING.items()}
        graph, plan = lasting["graph"], document["plan"]
        if lasting["objective"] not in OBJECTIVES:
            raise ValueError("its objective is unknown")
        _limit(reader.ops, graph)
        verify_graph(graph)
        for key, ports in (("input_spec", graph.arguments), ("output_spec", graph.results)):
            if document[key] is not None:
                nesting.check_spec(document[key], len(ports), call=key == "input_spec")
        executable = None
        if plan["version"] == PLAN_VERSION:
            reader.add_tables(plan)
            if arrays["plan.commands"].dtype != np.int64 or arrays["plan.commands"].ndim != 1:
                raise ValueError("its commands are not a list of 64-bit integers")
            commands = decode_commands(arrays["plan.commands"])
            executable = reader.record(plan["executable"], Executable, **lasting, commands=commands)
            _limit(reader.ops, graph)
            _verify_planned(executable)
    return Saved(
        **lasting, executable=executable, input_spec=document["input_spec"], output_spec=document["output_spec"]
    )


def seal(document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    """The file's bytes. There is one metadata key, as safetensors writes several in no fixed order."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_JSON_BYTES:
        raise TpuError(f"The program's description is over {MAX_JSON_BYTES:,} bytes. Export the model in parts.")
    return safetensors.numpy.save({**arrays, "checksum": _checksum(text, arrays)}, {METADATA_KEY: text})


def unseal(source: FileLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON and the arrays of a file whose version and checksum are right."""
    path = file_name(source)
    try:
        with on_disk(source) as place, _opened(place) as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise TpuError(f"{path} holds tensors, but no program. Give a file that Program.save wrote.")
            names = [name for name in file.keys() if file.get_slice(name).get_dtype() in _STORAGE]  # noqa: SIM118
            with blaming(path):
                arrays = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise TpuError(f"Cannot read the program {path}: {error.strerror or error}. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise TpuError(f"{path} is cut short, damaged, or not a program file ({error}). {_REMEDY}") from None
    with blaming(path):
        document = json.loads(text)
        if type(version := document["version"]) is not int or version < 1:
            raise ValueError("it has no version")
    if version > FORMAT_VERSION:
        raise TpuError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade torch-tpu-sim, or export the program again with this release."
        )
    if not np.array_equal(arrays.pop("checksum", ()), _checksum(text, arrays)):
        raise TpuError(f"{path} is damaged: its checksum does not match. {_REMEDY}")
    return document, arrays


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Any failure in the block comes from what the file holds, so it becomes a `TpuError` that names the file."""
    try:
        yield
    except TpuError as error:
        raise TpuError(f"Cannot load {path}: {error}") from error
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise TpuError(f"{path} is damaged: {cause:.200}. {_REMEDY}") from error


def _opened(path: PathLike) -> Any:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise TpuError(f"{path} is not a file. Give the path that Program.save wrote.")
    return safetensors.safe_open(os.fspath(path), "numpy")


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _limit(ops: list[Op], graph: Graph | None = None) -> None:
    """A row can be referred to many times, so a small file could otherwise ask for endless checking."""
    graphs = [op.body for op in ops if isinstance(op, Scan)] + ([graph] if graph else [])
    if len(ops) > 2 * MAX_OPS or sum(len(each.ops) for each in graphs) > 2 * MAX_OPS:
        raise TpuError(f"The program has over {2 * MAX_OPS:,} ops and parts of ops. Export the model in parts.")
    sizes = {op: _bytes_read(op) for op in ops}
    in_graphs = sum(sizes[op] for each in graphs for op in each.ops if op in sizes)
    at_ports = sum(_bytes_read(port) for each in graphs for port in (*each.inputs, *each.outputs))
    if max(sum(sizes.values()), in_graphs) + at_ports > MAX_READ_BYTES:
        raise TpuError(f"The program's ops read over {MAX_READ_BYTES:,} bytes of constants. Export the model in parts.")


def _bytes_read(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, Tensor):
        numbers = len(value.shape) + (len(value.type.scale) if isinstance(value.type.scale, tuple) else 1)
        return 64 * numbers + _bytes_read(value.data)  # a Python number takes as long to check as 64 bytes of an array
    if isinstance(value, tuple):
        return sum(map(_bytes_read, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Graph):
        return sum(_bytes_read(getattr(value, field.name)) for field in dataclasses.fields(value))
    return 0


def _verify_planned(executable: Executable) -> None:
    """Verifies, each alone, the ops and constants that the planner made."""
    known: set[Op | Tensor] = set(executable.graph.walk())
    for made in (*executable.ops, *(constant.content for constant in executable.constants)):
        if made not in known:
            known.add(made)
            if isinstance(made, Tensor):
                verify_graph(Graph((), (), (_port(made),)))
            else:
                inputs = tuple(_port(x) for x in dict.fromkeys(made.inputs) if x.data is None)
                verify_graph(Graph(inputs, (made,), ()))


def _port(tensor: Tensor) -> Port:
    return Port(tensor.name, tensor, tensor.shape, tuple(range(len(tensor.shape))))
