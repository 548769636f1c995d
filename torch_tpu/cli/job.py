"""From a command's options to its samples, model and program. Each is made when first needed, and only then."""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torch_tpu.cli import output
from torch_tpu.cli.feed import Feed
from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import MODELS, CompileOptions, ModelOptions, PortOptions, SampleOptions
from torch_tpu.cli.samples import Samples
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.executable import Executable
from torch_tpu.ir.graph import Port
from torch_tpu.program import Program, executable_of, load

if TYPE_CHECKING:
    from torch_tpu.cli.compiling import Compiling

_MODEL_SUFFIXES = (".onnx", ".tflite", ".pt2", ".py", ".pt", ".pth", ".safetensors")


def open_program(path: Path) -> Program:
    """A program file, or the one in a golden folder."""
    return load(path / "program.tpu" if (path / "manifest.json").is_file() else path)


def _input(port: Port) -> Input:
    kind = port.tensor.type
    is_quantised = not port.is_float and (kind.scale, kind.zero_point) != (1, 0)
    return Input(port.name, port.shape, port.dtype, kind if is_quantised else None)


class Job:
    """`name` is a model, or a saved program, which needs no torch."""

    def __init__(
        self,
        name: str,
        data: SampleOptions,
        model: ModelOptions | None = None,
        compiling: CompileOptions | None = None,
        ports: PortOptions | None = None,
    ) -> None:
        self.name, self.feed = name, Feed(data, folds_normalisation=bool(ports and ports.pixel_input))
        self._groups = model or ModelOptions(), compiling or CompileOptions(), ports or PortOptions()
        suffix = Path(name).suffix.lower()
        self.is_saved = suffix not in _MODEL_SUFFIXES and (suffix == ".tpu" or ":" not in name or Path(name).exists())

    @cached_property
    def model(self) -> "Compiling":
        if self.is_saved:
            raise TpuError(f"This needs a model, and {self.name} is none. Give {MODELS}.")
        with output.working(f"Loading {self.name}"):
            from torch_tpu.cli.compiling import Compiling

            return Compiling(self.name, self.feed, *self._groups[:2])

    @cached_property
    def program(self) -> Program:
        if not self.is_saved:
            return self.model.export(self._groups[2])
        given = [key for group in self._groups for key, value in dataclasses.asdict(group).items() if value]
        if given:
            flag = "--" + given[0].replace("_", "-")
            raise TpuError(f"{self.name} is compiled already, so {flag} cannot apply. Leave it out, or give the model.")
        return open_program(Path(self.name))

    @property
    def executable(self) -> Executable:
        return executable_of(self.program)

    def program_samples(self, program: Program | None = None) -> Samples:
        return self.feed.samples(list(map(_input, executable_of(program or self.program).graph.arguments)))

    def arrays(self, index: int = 0) -> list[np.ndarray]:
        """Inputs for the program: a batch of the samples, or seeded noise if there are none."""
        if self.feed.options.samples is None:
            return noise(self.executable.graph)
        return self.program_samples().batch(index).arrays

    def first_inputs(self, index: int = 0) -> list[np.ndarray]:
        """The same, followed by the initial value of each state."""
        return self.executable.graph.first_inputs(self.arrays(index))
