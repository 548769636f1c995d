"""`Program`, the public face of a planned executable, and `load`."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torch_tpu.ir import nesting
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable, Stats
from torch_tpu.ir.files import PathLike
from torch_tpu.ir.graph import Port
from torch_tpu.ir.ops import Op
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import DType

if TYPE_CHECKING:
    from torch_tpu.device_sim.device import Device
    from torch_tpu.exporters.c.source import Footprint


class PortInfo(NamedTuple):
    """An input or output. On the device it is held as q, with real = scale × (q − zero_point).

    A port with an integer `dtype` takes or gives q itself. A tuple of scales runs along `channel_axis`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | tuple[float, ...]
    zero_point: int
    channel_axis: int


class Program:
    """A model compiled for one target and one set of input shapes. Call it with torch tensors or NumPy arrays."""

    def __init__(
        self, executable: Executable, *, input_spec: nesting.Spec | None = None, output_spec: nesting.Spec | None = None
    ) -> None:
        if input_spec is not None:
            nesting.check_spec(input_spec, len(executable.graph.inputs), call=True)
        if output_spec is not None:
            nesting.check_spec(output_spec, len(executable.graph.outputs), call=False)
        self._executable = executable
        self._input_spec, self._output_spec = input_spec, output_spec
        self._input_names = [port.name for port in executable.graph.inputs]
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
        return tuple(map(_describe, self._executable.graph.inputs))

    @property
    def outputs(self) -> tuple[PortInfo, ...]:
        return tuple(map(_describe, self._executable.graph.outputs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Results are tensors on the first input tensor's device, or arrays if no input is a tensor."""
        arrays, device = self._bind(args, kwargs)
        ports = self._executable.graph.outputs
        results = [_from_array(port, y, device) for port, y in zip(ports, self._run(arrays), strict=True)]
        if self._output_spec is not None:
            return nesting.rebuild(self._output_spec, results)
        return results[0] if len(results) == 1 else tuple(results)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[np.ndarray], Any]:
        """A checked array for each port, and the torch device that results belong on, if any."""
        values = nesting.bind(self._input_spec, self._input_names, args, kwargs)
        arrays = [_to_array(port, x) for port, x in zip(self._executable.graph.inputs, values, strict=True)]
        return arrays, next((x.device for x in values if _is_tensor(x)), None)

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs arrays that are known to fit the ports. Float results are f32."""
        if self._device is None:
            from torch_tpu.device_sim.device import Device

            self._device = Device(self._executable)  # racing threads may each build one, which does no harm
        return self._device.run(arrays, threads=thread_count())

    def save(self, path: PathLike) -> None:
        """Writes one self-contained file, which `torch_tpu.load` reads."""
        from torch_tpu.ir.formats import program_file

        program_file.write(path, self._executable, self._input_spec, self._output_spec)

    def report(self, path: PathLike, comparison: Any = None, table: Any = None) -> Path:
        """Writes one HTML file. A `Comparison` adds the error by layer, and a `CalibrationTable` the histograms.

        A program that `export` returned brings both itself, for as long as its model is alive and unchanged.
        """
        from torch_tpu.diagnostics.report import write_report

        comparison = self._compare() if comparison is None and self._compare else comparison
        write_report(path, self._executable, comparison, self._table if table is None else table)
        return Path(path)

    def to_onnx(self, path: PathLike) -> Path:
        """Writes the program as an ONNX model in quantise/dequantise form."""
        from torch_tpu.exporters.onnx.qdq import write_onnx

        write_onnx(path, self._executable.graph)
        return Path(path)

    def to_c(self, folder: PathLike, /, *args: Any, **kwargs: Any) -> "Footprint":
        """Writes a C99 folder, and returns the flash and RAM that it needs.

        Further arguments are the inputs for its self-test, as in a call. Without them it uses seeded noise.
        """
        from torch_tpu.exporters.c.source import write_c

        return write_c(folder, self._executable, self._bind(args, kwargs)[0] if args or kwargs else None)

    def __str__(self) -> str:
        from torch_tpu.ir.formats.text import program_text

        return program_text(self._executable)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<Program ({inputs}) -> ({outputs}), {len(self.ops)} ops on {self.target.name}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_device": None, "_compare": None}


def load(path: PathLike) -> Program:
    """Reads and verifies a file that `Program.save` wrote. Commands from another release are planned again."""
    from torch_tpu.device_sim import hazards
    from torch_tpu.ir.formats import program_file

    saved = program_file.read(path)
    with program_file.blaming(path):
        executable = saved.executable
        if executable is None:
            from torch_tpu.lowering.planning import plan

            executable = plan(saved.graph, saved.target, objective=saved.objective, keep_all=saved.keep_all)
        hazards.check(executable)
    return Program(executable, input_spec=saved.input_spec, output_spec=saved.output_spec)


# The package's own tools reach inside a program through these. They are no part of the public API.


def executable_of(program: Program) -> Executable:
    return program._executable


def bind_arrays(program: Program, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
    """A checked array for each of the program's inputs, from a call's arguments."""
    return program._bind(args, kwargs)[0]


def run_arrays(program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs arrays that fit the inputs. Gives the results, then the written arguments' values; floats are f32."""
    return program._run(arrays)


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


def _from_array(port: Port, result: np.ndarray, device: Any) -> Any:
    if device is None:
        return result.astype(DType.BF16.numpy if port.dtype == "bfloat16" else port.dtype, copy=False)
    torch = sys.modules["torch"]
    return torch.from_numpy(result).to(device, getattr(torch, port.dtype))
