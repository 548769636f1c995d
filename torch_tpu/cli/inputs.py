"""A model's inputs, and fixing their open sizes from `--input-shape` and the samples."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.graph import PORT_DTYPES
from torch_tpu.ir.tensors import MAX_ELEMENTS, MAX_RANK, TensorType

Size = int | str | None
_FORM = "Write it as 1x3x224x224, as name=1x64:int64, or as batch=4 for a size that the file names."


class Input(NamedTuple):
    """A size is a number, a symbol's name, or None if it is free. A shape or dtype of None is not known yet.

    An input that takes quantised values has their `grid`.
    """

    name: str
    shape: tuple[Size, ...] | None = None
    dtype: str | None = None
    grid: TensorType | None = None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def takes_pixels(self) -> bool:
        return self.dtype == "uint8" and self.grid is None

    @property
    def sizes(self) -> tuple[int, ...]:
        assert self.shape is not None and self.is_fixed
        return self.shape  # type: ignore[return-value]

    def __str__(self) -> str:
        between = "x" if self.is_fixed else ", "
        sizes = "..." if self.shape is None else between.join(str(size or "?") for size in self.shape)
        return f"{self.name} {self.dtype or ''}[{sizes}]"


def with_given_shapes(inputs: Sequence[Input], optional: Sequence[str], given: Sequence[str]) -> list[Input]:
    """Applies each `--input-shape`. `optional` are further arguments, which count only once they are given a shape."""
    found, positions = {x.name: x for x in inputs}, iter([*(x.name for x in inputs), *optional])
    symbols = {size for x in inputs for size in x.shape or () if isinstance(size, str)}
    for text in given:
        name, shape, dtype = _parse(text)
        if name in symbols and name not in found and len(shape) == 1:
            found = {key: _substituted(x, {name: shape[0]}) for key, x in found.items()}
            continue
        name = name or next(positions, "")
        if name not in found and name not in optional:
            known = [*found, *optional, *sorted(symbols)]
            cause = f"has no input {name!r}. {suggestion(name, known)}" if name else "has fewer inputs. Give fewer."
            raise TpuError(f"--input-shape {text}: the model {cause}")
        x = found.get(name, Input(name))
        if not fits(x, shape) or (x.dtype and dtype not in (None, x.dtype)):
            raise TpuError(
                f"--input-shape {text} contradicts the model, which fixes {x}. "
                "Give those sizes, or export the model with dynamic axes."
            )
        found[name] = x._replace(dtype=dtype or x.dtype)
        found = dict(zip(found, with_shape(list(found.values()), name, shape), strict=True))
    return list(found.values())


def fits(x: Input, shape: Sequence[int]) -> bool:
    if x.shape is None:
        return True
    pairs = zip(x.shape, shape, strict=False)
    return len(x.shape) == len(shape) and all(own == size for own, size in pairs if isinstance(own, int))


def with_shape(inputs: Sequence[Input], name: str, shape: Sequence[int]) -> list[Input]:
    """Fixes one input, and the symbols that it shares with the others."""
    declared = next(x.shape or () for x in inputs if x.name == name)
    symbols = {own: size for own, size in zip(declared, shape, strict=False) if isinstance(own, str)}
    return [x._replace(shape=tuple(shape)) if x.name == name else _substituted(x, symbols) for x in inputs]


def completed(inputs: Sequence[Input]) -> list[Input]:
    """An open first axis is a batch of one. Any other open size is an error."""
    done = list(inputs)
    for index in range(len(done)):
        x = done[index]
        if x.shape and not isinstance(x.shape[0], int) and x._replace(shape=x.shape[1:]).is_fixed:
            done = with_shape(done, x.name, (1, *x.shape[1:]))  # type: ignore[arg-type]
        elif not x.is_fixed:
            raise TpuError(f"The sizes of the input {x} are open. Give --input-shape, or --samples. {_FORM}")
        if (count := math.prod(done[index].sizes)) > MAX_ELEMENTS:
            raise TpuError(f"{done[index]} has {count:,} elements, over the limit of {MAX_ELEMENTS:,}. Use fewer.")
    return [x._replace(dtype=x.dtype or "float32") for x in done]


def _substituted(x: Input, symbols: dict[str, int]) -> Input:
    return x._replace(shape=x.shape and tuple(symbols.get(s, s) if isinstance(s, str) else s for s in x.shape))


def _parse(text: str) -> tuple[str, tuple[int, ...], str | None]:
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = (part.strip() for part in rest.partition(":"))
    words = re.split(r"\s*[x×,\s]\s*", sizes.lower().strip("[]() ,"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and int(word) for word in words) or len(words) > MAX_RANK:
        raise TpuError(f"--input-shape {text} is not a shape of 1 to {MAX_RANK} sizes above zero. {_FORM}")
    if dtype and dtype not in PORT_DTYPES:
        raise TpuError(f"--input-shape {text} has an unknown dtype. {suggestion(dtype, PORT_DTYPES)}")
    return name.strip(), tuple(map(int, words)), dtype or None
