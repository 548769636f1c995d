"""A chip: its memories, rates, rounding and precisions."""

import numbers
import os
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from torch_tpu.ir.epilogue import ROUNDINGS
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.files import PathLike
from torch_tpu.ir.precisions import PRECISIONS

KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_MEMORIES = 4
MAX_MEMORY_BYTES = 64 * GIB
_UNITS = {"": 1, "b": 1, "k": KIB, "kib": KIB, "m": MIB, "mib": MIB, "g": GIB, "gib": GIB}


class FieldError(TpuError):
    """A bad value for `field`, which lets a file's reader find the line."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Memory:
    """One flat byte array.

    `bytes_per_cycle` is the rate of its DMA engine, which makes every copy whose outer end is in this memory.
    """

    name: str
    size: int
    bytes_per_cycle: float

    def __post_init__(self) -> None:
        _check_name(self.name)
        object.__setattr__(self, "size", parse_size(self.size))
        rate = self.bytes_per_cycle
        if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0.001 <= rate <= 2**30:
            raise FieldError(f"bytes_per_cycle is {rate!r:.40}. Give a number from 0.001 to 2^30.", "bytes_per_cycle")
        object.__setattr__(self, "bytes_per_cycle", int(rate) if rate == int(rate) else float(rate))


@dataclass(frozen=True)
class Target:
    """`memories` runs from DDR inwards to local memory, the only one that compute touches."""

    name: str
    memories: tuple[Memory, ...]
    lanes: int
    macs_per_cycle: int
    command_cycles: int = 64
    rounding: str = "half_up"
    precisions: tuple[str, ...] = tuple(PRECISIONS)

    def __post_init__(self) -> None:
        _check_name(self.name)
        for field, least, most in (("lanes", 1, 2**16), ("macs_per_cycle", 1, 2**30), ("command_cycles", 0, 2**30)):
            object.__setattr__(self, field, _whole(field, getattr(self, field), least, most))
        if self.rounding not in ROUNDINGS:
            raise FieldError(
                f"{self.rounding!r:.40} is no rounding. {suggestion(self.rounding, ROUNDINGS)}", "rounding"
            )
        object.__setattr__(self, "memories", _checked_memories(self.memories))
        object.__setattr__(self, "precisions", _checked_precisions(self.precisions))

    @property
    def local(self) -> Memory:
        return self.memories[-1]

    def with_local_memory(self, size: int | str) -> "Target":
        """The same chip with another size of local memory, in bytes or as in "64 KiB"."""
        return replace(self, memories=(*self.memories[:-1], replace(self.local, size=parse_size(size))))

    @staticmethod
    def preset(name: str) -> "Target":
        if not isinstance(name, str) or name not in PRESETS:
            raise FieldError(f"There is no target preset {name!r:.80}. {suggestion(name, PRESETS)}", "preset")
        return PRESETS[name]

    @staticmethod
    def load(path: PathLike) -> "Target":
        """Reads a TOML file."""
        from torch_tpu.ir.formats.target_file import read_target

        return read_target(path)


def resolve_target(value: object) -> Target:
    """From a `Target`, a preset's name, or the path of a TOML file."""
    if isinstance(value, Target):
        return value
    if not isinstance(value, str | os.PathLike):
        raise TpuError(f"{value!r:.40} is no target. Give a preset's name, a TOML path or a Target.")
    if isinstance(value, str) and (value in PRESETS or not (set(value) & set("./\\") or os.path.isfile(value))):
        return Target.preset(value)
    return Target.load(value)


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "1.5 MiB" or "256k"."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in ("kb", "mb", "gb"):
            unit = f"{match[2][0].upper()}iB"
            raise FieldError(f'{size!r} may count in 1000s or in 1024s. Write "{match[1]} {unit}", or bytes.', "size")
        if not match or match[2] not in _UNITS or (exact := Fraction(match[1]) * _UNITS[match[2]]).denominator != 1:
            raise FieldError(f'{size!r:.40} is no whole number of bytes. Write a size as in "256 KiB".', "size")
        size = int(exact)
    return _whole("size", size, 1, MAX_MEMORY_BYTES)


def _whole(field: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise FieldError(f"{field} is {value!r:.40}. Give a whole number from {least} to {most:,}.", field)
    return int(value)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 128 or not name.isprintable():
        raise FieldError(f"{name!r:.40} cannot be a name. Give 1 to 128 printable characters.", "name")


def _checked_memories(memories: object) -> tuple[Memory, ...]:
    if not isinstance(memories, tuple | list) or not all(isinstance(memory, Memory) for memory in memories):
        raise FieldError("memories holds something other than Memory objects. Give a tuple of them.", "memory")
    if not 2 <= len(memories) <= MAX_MEMORIES:
        raise FieldError(f"A target has 2 to {MAX_MEMORIES} memories, not {len(memories)}. List DDR first.", "memory")
    if len({memory.name for memory in memories}) < len(memories):
        raise FieldError("Two memories have the same name. Give each its own.", "memory")
    return tuple(memories)


def _checked_precisions(precisions: object) -> tuple[str, ...]:
    if not isinstance(precisions, tuple | list) or not precisions:
        raise FieldError(f'precisions is {precisions!r:.40}. Give a list such as ["int8", "f32"].', "precisions")
    for precision in precisions:
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise FieldError(f"{precision!r:.40} is no precision. {suggestion(precision, PRECISIONS)}", "precisions")
    return tuple(precisions)


def _chip(name: str, lanes: int, lane_bytes: int, macs: int, dma: int) -> Target:
    return Target(name, (Memory("ddr", 4 * GIB, dma), Memory("local", lanes * lane_bytes, 4 * lanes)), lanes, macs)


PRESETS = {
    target.name: target
    for target in (
        _chip("large", 64, 256 * KIB, 16384, 64),
        _chip("edge", 32, 32 * KIB, 1024, 16),
        _chip("tiny", 8, 32 * KIB, 256, 4),
        Target("mcu", (Memory("l3", GIB, 1), Memory("l2", 1536 * KIB, 8), Memory("l1", 128 * KIB, 32)), 8, 64),
    )
}
