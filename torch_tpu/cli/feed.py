"""From a command's options to its samples, in the shapes that a model or a program takes."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from torch_tpu.cli import inputs, output
from torch_tpu.cli.images import Preprocessing
from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import SampleOptions
from torch_tpu.cli.samples import Batch, SampleFiles, Samples
from torch_tpu.ir.errors import TpuError


class Feed:
    """With `folds_normalisation`, --mean and --std go into the program, so they matter even for raw pixels."""

    def __init__(self, options: SampleOptions, folds_normalisation: bool) -> None:
        self.options, self.preprocessing = options, Preprocessing.of(options)
        self._folds_normalisation = folds_normalisation
        self._files = cache(partial(SampleFiles, preprocessing=self.preprocessing))
        self._samples: dict[tuple[Path, tuple[Input, ...]], Samples] = {}

    def samples(self, wanted: Sequence[Input], path: Path | None = None) -> Samples:
        """Those at `path`, or else those of --samples."""
        limit, path = self.options.limit if path is None else None, path or self.options.samples
        if path is None:
            raise TpuError("This needs samples. Give --samples: an .npy or .npz file, or a folder or list of images.")
        if (key := (path, tuple(wanted))) not in self._samples:
            self._samples[key] = Samples(self._files(path), wanted, limit)
            if len(self._samples) == 1:
                self._explain(self._samples[key])
        return self._samples[key]

    def completed(self, declared: Sequence[Input], optional: Sequence[str], other: Path | None) -> list[Input]:
        """The inputs, with their open sizes taken from --samples, or else from the `other` samples."""
        path = self.options.samples or other
        return inputs.completed(self._files(path).inputs_for(declared, optional) if path else declared)

    def _explain(self, samples: Samples) -> None:
        """Normalisation that is missing, or does not apply, would otherwise go unseen."""
        normalises = any(option is not None for option in (self.options.mean, self.options.std, self.options.pixel_max))
        takes_pixels = samples.inputs[0].takes_pixels
        if samples.has_images and not takes_pixels and not normalises:
            output.note(
                "note: pixels are scaled to [0, 1] and no further. Give --mean and --std if the model needs them."
            )
        elif normalises and (takes_pixels or not samples.has_images) and not self._folds_normalisation:
            cause = "the input takes pixels as they are" if takes_pixels else "arrays are used as they are"
            output.note(f"note: --mean and --std are not applied, because {cause}.")


def shown_batches(samples: Samples, what: str, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
    """One rank's batches, under a progress bar."""
    return output.progress(samples.batches(rank, ranks), what, len(range(rank, samples.batch_count, ranks)))
