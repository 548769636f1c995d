"""From a command's options to its samples, model and program. Each is made when first needed, and only then."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torch_tpu.cli import inputs, output
from torch_tpu.cli.images import Preprocessing
from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions, SampleOptions
from torch_tpu.cli.samples import Batch, SampleFiles, Samples
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.errors import TpuError
from torch_tpu.program import Program, load

if TYPE_CHECKING:
    from torch_tpu.cli.compiling import Compiling

_MODEL_SUFFIXES = (".onnx", ".pt2", ".py", ".pt", ".pth", ".safetensors")


def open_program(path: Path) -> Program:
    """A program file, or the one in a golden folder."""
    return load(path / "program.tpu" if (path / "manifest.json").is_file() else path)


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
        self.name, self.data, self.preprocessing = name, data, Preprocessing.of(data)
        self._groups = model or ModelOptions(), compiling or CompileOptions(), ports or PortOptions()
        suffix = Path(name).suffix.lower()
        self.is_saved = suffix not in _MODEL_SUFFIXES and (suffix == ".tpu" or ":" not in name or Path(name).exists())
        self._samples: dict[tuple[Path, tuple[Input, ...]], Samples] = {}

    @cached_property
    def model(self) -> "Compiling":
        if self.is_saved:
            raise TpuError(f"This needs a model, and {self.name} is none. Give an .onnx file, a .pt2 or file.py:name.")
        with output.working(f"Loading {self.name}"):
            from torch_tpu.cli.compiling import Compiling

            return Compiling(self, *self._groups[:2])

    @cached_property
    def program(self) -> Program:
        if not self.is_saved:
            return self.model.export(self._groups[2])
        given = [key for group in self._groups for key, value in dataclasses.asdict(group).items() if value]
        if given:
            flag = "--" + given[0].replace("_", "-")
            raise TpuError(f"{self.name} is compiled already, so {flag} cannot apply. Leave it out, or give the model.")
        return open_program(Path(self.name))

    def samples(self, wanted: Sequence[Input], path: Path | None = None) -> Samples:
        """Those at `path`, or else those of --samples."""
        limit, path = self.data.limit if path is None else None, path or self.data.samples
        if path is None:
            raise TpuError("This needs samples. Give --samples: an .npy or .npz file, or a folder or list of images.")
        if (key := (path, tuple(wanted))) not in self._samples:
            found = self._samples[key] = Samples(SampleFiles(path, self.preprocessing), wanted, limit)
            self._explain(found, len(self._samples) == 1)
        return self._samples[key]

    def program_samples(self, program: Program | None = None) -> Samples:
        return self.samples([Input(x.name, x.shape, x.dtype) for x in (program or self.program).inputs])

    def arrays(self, index: int = 0) -> list[np.ndarray]:
        """Inputs for the program: a batch of the samples, or seeded noise if there are none."""
        if self.data.samples is None:
            return noise(self.program._executable.graph)
        return self.program_samples().batch(index).arrays

    def batches(self, samples: Samples, what: str, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        return output.progress(samples.batches(rank, ranks), what, len(range(rank, samples.batch_count, ranks)))

    def fixed_inputs(self, declared: Sequence[Input], optional: Sequence[str]) -> list[Input]:
        found = inputs.with_given_shapes(declared, optional, self._groups[0].input_shape or ())
        if path := self.data.samples or self._groups[1].calibrate_on:
            found = SampleFiles(path, self.preprocessing).inputs_for(found, optional)
        return inputs.completed(found)

    def _explain(self, samples: Samples, first: bool) -> None:
        """Normalisation that is missing, or does not apply, would otherwise go unseen."""
        normalises = any(option is not None for option in (self.data.mean, self.data.std, self.data.pixel_max))
        takes_pixels = samples.inputs[0].dtype == "uint8"
        if first and samples.has_images and not takes_pixels and not normalises:
            output.note(
                "note: pixels are scaled to [0, 1] and no further. Give --mean and --std if the model needs them."
            )
        elif first and normalises and (takes_pixels or not samples.has_images) and not self._groups[2].pixel_input:
            cause = "the input takes pixels as they are" if takes_pixels else "arrays are used as they are"
            output.note(f"note: --mean and --std are not applied, because {cause}.")
