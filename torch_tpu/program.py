"""`Program`, the public face of a planned executable, and `load`."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable, Stats
from torch_tpu.ir.files import FileLike, PathLike, file_name
from torch_tpu.ir.graph import Port
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType

if TYPE_CHECKING:
    from torch_tpu.device_sim.device import Device
    from torch_tpu.device_sim.states import StateStore
    from torch_tpu.exporters.c.source import Footprint

_STARTING = threading.Lock()  # racing threads must find the same states


class PortInfo(NamedTuple):
    """An input, output or state. On the device it is held as q, with real = scale × (q − zero_point).

    A port with an integer `dtype` takes or gives q itself. A tuple of scales runs along `channel_axis`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | tuple[float, ...]
    zero_point: int
    channel_axis: int


class Program:
    """A model compiled for one target and one set of input shapes. Call it with torch tensors or NumPy arrays.

    A program with `states` is one stream: each call goes on from the one before, and threads take turns. A copy goes
    on from the same point by itself.
    """

    # A pickle may lack these.
    _store: "StateStore | None" = None
    _snapshot: dict[str, np.ndarray] | None = None
    _name = ""

    def __init__(
        self, executable: Executable, *, input_spec: nesting.Spec | None = None, output_spec: nesting.Spec | None = None
    ) -> None:
        if input_spec is not None:
            nesting.check_spec(input_spec, len(executable.graph.arguments), call=True)
        if output_spec is not None:
            nesting.check_spec(output_spec, len(executable.graph.results), call=False)
        self._executable = executable
        self._input_spec, self._output_spec = input_spec, output_spec
        self._input_names = [port.name for port in executable.graph.arguments]
        self._compare: Callable[[], Any] | None = None
        self._table: Any = None
        self._device: Device | None = None

    @property
    def ops(self) -> tuple[Op, ...]:
        """Every op in order, with each scan's body just before the scan."""
        return tuple(self._executable.graph.walk())

    @property
    def stats(self) -> Stats:
        return self._executable.stats

    @property
    def target(self) -> Target:
        return self._executable.target

    @property
    def inputs(self) -> tuple[PortInfo, ...]:
        return tuple(map(_describe, self._executable.graph.arguments))

    @property
    def outputs(self) -> tuple[PortInfo, ...]:
        return tuple(map(_describe, self._executable.graph.results))

    @property
    def states(self) -> tuple[PortInfo, ...]:
        """What the program keeps from one call to the next."""
        return tuple(_describe(old) for _, old, _ in self._executable.graph.state_ports)

    def reset(self) -> None:
        """Returns every state to its value at the export."""
        self._snapshot = None
        if self._store is not None:
            self._store.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Results are tensors on the first input tensor's device, or arrays if no input is a tensor."""
        graph, values = self._executable.graph, nesting.bind(self._input_spec, self._input_names, args, kwargs)
        arrays, device = self._arrays(values)
        for index in graph.writes:
            _check_writable(graph.inputs, values, index)
        returned = self._run(arrays)
        results = [_from_array(port, y, device) for port, y in zip(graph.results, returned, strict=False)]
        for index, new in zip(graph.writes, returned[len(results) :], strict=True):
            _overwrite(values[index], new)
        if self._output_spec is not None:
            return nesting.rebuild(self._output_spec, results)
        return results[0] if len(results) == 1 else tuple(results)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[np.ndarray], Any]:
        return self._arrays(nesting.bind(self._input_spec, self._input_names, args, kwargs))

    def _arrays(self, values: Sequence[Any]) -> tuple[list[np.ndarray], Any]:
        """A checked array for each argument, and the torch device that results belong on, if any."""
        arrays = [_to_array(port, x) for port, x in zip(self._executable.graph.arguments, values, strict=True)]
        return arrays, next((x.device for x in values if _is_tensor(x)), None)

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs arrays that are known to fit the ports. Float results are f32."""
        if not self._executable.graph.states:
            return device_of(self).run(arrays, threads=thread_count())
        returned, saturated = states_of(self).run(arrays, thread_count())
        for name in saturated:
            warnings.warn(
                f"torch_tpu: the state {name} has reached the end of its range, so results are wrong from here on. "
                "Call reset() sooner, calibrate on longer streams, or keep that layer in f32.",
                stacklevel=3,
            )
        return returned

    def save(self, path: FileLike) -> None:
        """Writes one self-contained file, which `torch_tpu.load` reads. It holds each state's initial value."""
        from torch_tpu.ir.formats import program_file

        program_file.write(path, self._executable, self._input_spec, self._output_spec)

    def report(self, path: PathLike, comparison: Any = None, table: Any = None) -> Path:
        """Writes one HTML file. A `Comparison` adds the error by layer, and a `CalibrationTable` the histograms.

        A program that `export` returned brings both itself, for as long as its model is alive and unchanged.
        """
        from torch_tpu.diagnostics.report import write_report

        comparison = self._compare() if comparison is None and self._compare else comparison
        write_report(path, self._executable, comparison, self._table if table is None else table, self._name)
        return Path(path)

    def to_onnx(self, path: PathLike) -> Path:
        """Writes the program as an ONNX model in quantise/dequantise form."""
        from torch_tpu.exporters.onnx.qdq import write_onnx

        write_onnx(path, self._executable.graph)
        return Path(path)

    def to_tflite(self, path: PathLike) -> Path:
        """Writes a file from which TFLite-Micro computes this program's very integers. Needs TFLite's arithmetic."""
        from torch_tpu.exporters.tflite.writer import write_tflite

        write_tflite(path, self._executable.graph, self.target)
        return Path(path)

    def to_tosa(self, path: PathLike) -> Path:
        """Writes a TOSA flatbuffer that computes this program's very integers. Needs TFLite's arithmetic."""
        from torch_tpu.exporters.tosa.writer import write_tosa

        write_tosa(path, self._executable.graph, self.target)
        return Path(path)

    def to_c(self, folder: PathLike, /, *args: Any, **kwargs: Any) -> "Footprint":
        """Writes a C99 folder, and returns the flash and RAM that it needs.

        Further arguments are the inputs for its self-test, as in a call. Without them it uses seeded noise.
        `name="wake"` is the prefix of the model's own files and symbols, unless the program has an argument so named.
        """
        from torch_tpu.exporters.c.source import write_c

        is_input = nesting.takes_keyword(self._input_spec, self._input_names, "name")
        name = "model" if is_input else kwargs.pop("name", "model")
        return write_c(folder, self._executable, self._bind(args, kwargs)[0] if args or kwargs else None, name=name)

    def __str__(self) -> str:
        from torch_tpu.ir.formats.text import program_text

        return program_text(self._executable)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        states = f"{len(self.states)} states, " if self.states else ""
        return f"<Program ({inputs}) -> ({outputs}), {states}{len(self.ops)} ops on {self.target.name}>"

    def __getstate__(self) -> dict[str, Any]:
        snapshot = self._snapshot if self._store is None else self._store.snapshot()
        return {**vars(self), "_device": None, "_compare": None, "_store": None, "_snapshot": snapshot}


def load(path: FileLike) -> Program:
    """Reads and verifies a file that `Program.save` wrote. Commands from another release are planned again."""
    from torch_tpu.device_sim import hazards
    from torch_tpu.ir.formats import program_file

    saved = program_file.read(path)
    with program_file.blaming(file_name(path)):
        executable = saved.executable
        if executable is None:
            from torch_tpu.lowering.planning import plan

            executable = plan(saved.graph, saved.target, objective=saved.objective, keep_all=saved.keep_all)
        hazards.check(executable)
    program = Program(executable, input_spec=saved.input_spec, output_spec=saved.output_spec)
    program._name = Path(file_name(path)).name
    return program


# The package's own tools reach inside a program through these. They are no part of the public API.


def executable_of(program: Program) -> Executable:
    return program._executable


def run_arrays(program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs arrays that fit the inputs. Gives the results, then the written arguments' values; floats are f32."""
    return program._run(arrays)


def device_of(program: Program) -> "Device":
    if program._device is None:
        from torch_tpu.device_sim.device import Device

        program._device = Device(program._executable)  # racing threads may each build one, which does no harm
    return program._device


def states_of(program: Program) -> "StateStore":
    """Where the program's states are, to read and write them."""
    from torch_tpu.device_sim.states import StateStore

    if program._store is None:
        store = StateStore(device_of(program))
        with _STARTING:
            if program._store is None:
                store.restore(program._snapshot or {})
                program._store, program._snapshot = store, None
    return program._store


def with_executable(program: Program, executable: Executable) -> Program:
    """A program that is called as `program` is, and runs another plan."""
    return Program(executable, input_spec=program._input_spec, output_spec=program._output_spec)


def set_report_defaults(program: Program, *, table: Any, compare: Callable[[], Any] | None) -> None:
    """Sets the calibration table, and the source of a comparison, that `report` uses when it is given none."""
    program._table, program._compare = table, compare


def _describe(port: Port) -> PortInfo:
    kind = port.tensor.type
    return PortInfo(port.name, port.shape, port.dtype, kind.scale, kind.zero_point, port.order[-1])


def thread_count() -> int:
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(asked), cores)) if asked.isdecimal() else cores


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_array(port: Port, value: Any) -> np.ndarray:
    tensor = _is_tensor(value)
    if not tensor and not isinstance(value, np.ndarray | np.generic):
        raise TpuError(f"Input {port.name} is a {type(value).__name__}. Pass a torch tensor or a NumPy array.")
    if tensor and (value.is_meta or value.is_nested or str(value.layout) != "torch.strided"):
        raise TpuError(f"Input {port.name} is a meta, nested or sparse tensor. Pass a dense one that holds values.")
    if tuple(value.shape) != port.shape:
        raise TpuError(
            f"Input {port.name} has shape {list(value.shape)}, but the program was compiled for {list(port.shape)}. "
            "Pass that shape, or export a program for this one."
        )
    dtype = str(value.dtype).removeprefix("torch.") if tensor else value.dtype.name
    if dtype != port.dtype:
        cast = f".to(torch.{port.dtype})" if tensor else f".astype({port.dtype!r})"
        raise TpuError(f"Input {port.name} is {dtype}, but the program takes {port.dtype}. Convert it with {cast}.")
    if tensor:
        return (value.float() if port.is_float else value).numpy(force=True)
    return np.asarray(value, np.float32 if port.is_float else port.dtype)


def _check_writable(ports: Sequence[Port], values: Sequence[Any], index: int) -> None:
    """The program was traced on separate tensors, so a write through one argument must not show in another."""
    array, name = _bytes_of(values[index]), ports[index].name
    repeats = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
    if repeats or not array.flags.writeable:
        raise TpuError(f"The program writes input {name}, which is expanded or read-only. Pass a copy of it.")
    for other, value in enumerate(values):
        if other != index and np.shares_memory(array, _bytes_of(value)):
            raise TpuError(f"The program writes input {name}, which overlaps {ports[other].name}. Pass a copy of one.")


def _bytes_of(value: Any) -> np.ndarray:
    """An array that lies where the value does, if that is on the CPU."""
    if not _is_tensor(value):
        return np.asarray(value) if isinstance(value, np.ndarray) else np.broadcast_to(value, ())
    torch = sys.modules["torch"]
    return (value.detach().view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _overwrite(value: Any, new: np.ndarray) -> None:
    if _is_tensor(value):
        torch = sys.modules["torch"]
        with torch.inference_mode(value.is_inference()):
            value.detach().copy_(torch.from_numpy(new))
    else:
        value[...] = new


def _from_array(port: Port, result: np.ndarray, device: Any) -> Any:
    if device is None:
        return result.astype(DType.BF16.numpy if port.dtype == "bfloat16" else port.dtype, copy=False)
    torch = sys.modules["torch"]
    return torch.from_numpy(result).to(device, getattr(torch, port.dtype))
