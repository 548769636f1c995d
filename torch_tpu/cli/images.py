"""From image files to a model's input: orientation, colour, size and normalisation."""

import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import SampleOptions
from torch_tpu.ir.errors import TpuError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
MAX_SIDE = 2**14
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_IMAGENET = {"--mean": (0.485, 0.456, 0.406), "--std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Preprocessing:
    """A model gets (pixel / 255 − mean) / std. `resize` is a shorter side, a height and width, or empty."""

    resize: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    @staticmethod
    def of(options: SampleOptions) -> "Preprocessing":
        mean, std = _numbers("--mean", options.mean or "0"), _numbers("--std", options.std or "1")
        white = 1.0 if options.pixel_max is None else options.pixel_max
        if min(std) <= 0 or not 0 < white < math.inf:
            raise TpuError("--std and --pixel-max must be above zero. Give positive numbers.")
        if options.pixel_max is None and max(mean) > 1:
            raise TpuError(
                f"--mean {options.mean} is above 1, the value of white. "
                "Divide the mean and std by 255, or add --pixel-max 255."
            )
        mean, std = (tuple(number / white for number in numbers) for numbers in (mean, std))
        return Preprocessing(_sizes(options.resize), mean, std, options.bgr)

    def shape_for(self, x: Input, first: Path) -> tuple[int, ...]:
        """The input's shape, with whatever is open taken from --resize, or else from the first image."""
        shape = list(x.shape if x.shape is not None else (None,) * 4)
        channel, rows, columns = _axes(x._replace(shape=tuple(shape)))
        defaults = dict.fromkeys(range(len(shape)), 1) | {channel: 3}
        if not all(isinstance(shape[axis], int) for axis in (rows, columns)):
            defaults[rows], defaults[columns] = (self.resize * 2)[:2] or _opened(first).size[::-1]
        return tuple(size if isinstance(size, int) else defaults[axis] for axis, size in enumerate(shape))

    def load(self, path: Path, x: Input) -> np.ndarray:
        """One image, with a batch axis if the input has one. A uint8 input takes the pixels as they are."""
        channel, rows, columns = _axes(x)
        count, height, width = (x.sizes[axis] for axis in (channel, rows, columns))
        pixels = np.asarray(self._sized(_in_mode(_opened(path), _MODES[count], path), height, width))
        pixels = pixels.reshape(height, width, count)
        if self.bgr and count > 1:
            pixels = pixels[..., [2, 1, 0, 3][:count]]
        if not x.takes_pixels:
            if {len(self.mean), len(self.std)} - {1, count}:
                raise TpuError(f"The input {x} has {count} channels. Give --mean and --std one number, or {count}.")
            pixels = (pixels / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        image = pixels if channel > rows else pixels.transpose(2, 0, 1)
        return image[None] if len(x.sizes) == 4 else image

    def _sized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """As torchvision's Resize and CenterCrop."""
        if len(self.resize) == 2:
            size = self.resize[1], self.resize[0]
        else:
            pairs = (
                [(self.resize[0], min(image.size))] if self.resize else zip((width, height), image.size, strict=True)
            )
            wanted, own = max(pairs, key=lambda pair: pair[0] / pair[1])
            size = image.width * wanted // own, image.height * wanted // own
        if size[0] < width or size[1] < height:
            raise TpuError(f"--resize leaves an image smaller than the model's {height}x{width}. Give a larger size.")
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        if size[0] * size[1] <= MAX_SIDE * 2**10:
            resized = image.resize(size, Image.Resampling.BILINEAR)
            return resized.crop((left, top, left + width, top + height))
        across, down = image.width / size[0], image.height / size[1]  # a long strip: scale only what is kept
        box = (
            left * across,
            top * down,
            min((left + width) * across, image.width),
            min((top + height) * down, image.height),
        )
        return image.resize((width, height), Image.Resampling.BILINEAR, box)


def _axes(x: Input) -> tuple[int, int, int]:
    """The axes of channels, rows and columns. Channels come first, unless only the last axis could hold them."""
    shape = x.shape or ()
    if len(shape) in (3, 4) and ("float" in (x.dtype or "float") or x.takes_pixels or x.grid):
        first, last = len(shape) - 3, len(shape) - 1
        if shape[first] not in _MODES and shape[last] in _MODES:
            return last, first, first + 1
        if shape[first] in _MODES or not isinstance(shape[first], int):
            return first, first + 1, last
    raise TpuError(f"The input {x} is not an image of 1, 3 or 4 channels. Give its samples as .npy or .npz.")


def _opened(path: Path) -> Image.Image:
    """The first frame, the right way up."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as image:
                return ImageOps.exif_transpose(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TpuError(f"{path} is over the limit of {Image.MAX_IMAGE_PIXELS:,} pixels. Shrink it.") from None
    except Image.UnidentifiedImageError:
        raise TpuError(f"{path} is not an image in a known format. Remove it, or save it as PNG or JPEG.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise TpuError(f"Cannot read the image {path}: {error}. Remove it, or copy it again.") from error


def _in_mode(image: Image.Image, mode: str, path: Path) -> Image.Image:
    """What a viewer shows: deep greys are scaled, not clipped, and transparent parts are white."""
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            raise TpuError(f"{path} holds 32-bit values, which have no fixed white. Save the samples as .npy.")
        image = Image.fromarray(np.rint(deep / 257).astype(np.uint8))
    try:
        if image.has_transparency_data and mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
    except ValueError as error:
        raise TpuError(f"Cannot convert the colours of {path}: {error}. Save it as RGB.") from error


def _numbers(flag: str, text: str) -> tuple[float, ...]:
    if text.lower() == "imagenet":
        return _IMAGENET[flag]
    try:
        numbers = tuple(map(float, re.split(r"\s*[,;\s]\s*", text.strip("[]() "))))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise TpuError(f"{flag} {text} is not a list of numbers. Write it as 0.5, as 0.485,0.456,0.406, or imagenet.")
    return numbers


def _sizes(text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    match = re.fullmatch(r"\s*([0-9]{1,5})(?:\s*[xX×,]\s*([0-9]{1,5}))?\s*", text)
    sizes = tuple(int(size) for size in match.groups() if size) if match else ()
    if not sizes or not all(0 < size <= MAX_SIDE for size in sizes):
        raise TpuError(f"--resize {text} is not a size from 1 to {MAX_SIDE}. Write it as 256, or as 224x224.")
    return sizes
