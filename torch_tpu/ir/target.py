"""A chip: its memories, rates, rounding and precisions."""

import numbers
import os
import re
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch_tpu.ir.epilogue import ROUNDINGS
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.files import PathLike
from torch_tpu.ir.formats.target_file import FieldError, TargetFile, check_keys
from torch_tpu.ir.precisions import PRECISIONS

ARITHMETICS = ("native", "tflite")
OPERATORS = (  # by TFLite's names, and TOSA's for a table
    *("ADD", "ARG_MAX", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D"),
    *("HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "MAXIMUM", "MAX_POOL_2D", "MEAN", "MINIMUM", "MUL", "PAD", "QUANTIZE"),
    *("REDUCE_MAX", "REDUCE_MIN", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX"),
    *("STRIDED_SLICE", "SUB", "TABLE", "TANH", "TRANSPOSE"),
)
KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_MEMORIES = 4
MAX_MEMORY_BYTES = 64 * GIB
STACK_BYTES = 1536  # the most stack that exported C takes on a Cortex-M, which a target's one RAM must also hold
_FLOAT_PRECISIONS = ("bf16", "f16", "f32")
_UNITS = {"": 1, "b": 1, "k": KIB, "kib": KIB, "m": MIB, "mib": MIB, "g": GIB, "gib": GIB}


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
    """`memories` runs from DDR inwards to local memory, the only one that compute touches.

    A single memory is a microcontroller's RAM: see `in_place`. Under the arithmetic "tflite", `rounding` is not read,
    there are no floats, and `ops` may list the only operators that the chip runs.
    """

    name: str
    memories: tuple[Memory, ...]
    lanes: int
    macs_per_cycle: int
    command_cycles: int = 64
    rounding: str = "half_up"
    precisions: tuple[str, ...] = tuple(PRECISIONS)
    arithmetic: str = "native"
    ops: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        _check_name(self.name)
        for field, least, most in (("lanes", 1, 2**16), ("macs_per_cycle", 1, 2**30), ("command_cycles", 0, 2**30)):
            object.__setattr__(self, field, _whole(field, getattr(self, field), least, most))
        _check_choice("rounding", self.rounding, ROUNDINGS, "rounding")
        _check_choice("arithmetic", self.arithmetic, ARITHMETICS, "arithmetic")
        object.__setattr__(self, "memories", _checked_memories(self.memories))
        object.__setattr__(self, "precisions", _checked_precisions(self.precisions, self.arithmetic))
        if self.ops is not None:
            if self.arithmetic != "tflite":
                raise FieldError('ops lists operators of TFLite. Set arithmetic = "tflite", or leave it out.', "ops")
            object.__setattr__(self, "ops", _checked_list("ops", self.ops, OPERATORS, "operator"))

    @property
    def in_place(self) -> bool:
        """Whether there is one RAM, and a processor that reads constants where they lie, in flash.

        Addresses are as in DDR, constants first. The memory's size is a budget for the arena and `STACK_BYTES`.
        """
        return len(self.memories) == 1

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
        file = TargetFile(path)
        settings = file.settings
        with file.within():
            check_keys(settings, _FILE_KEYS, [] if "preset" in settings else ["lanes", "macs_per_cycle", "memory"])
            base = Target.preset(settings["preset"]) if "preset" in settings else None
            chip: dict[str, Any] = {"name": Path(path).stem[:128], "memories": _memories_in(file, base)}
            chip |= {key: settings[key] for key in _CHIP_KEYS if key in settings}
            target = replace(base, **chip) if base else Target(**chip)
        with file.within("local_memory"):
            if "local_memory" in settings and "size" in settings.get("memory", {}).get(target.local.name, ()):
                raise FieldError(f"local_memory and [memory.{target.local.name}] both give a size. Keep one.")
            return target.with_local_memory(settings.get("local_memory", target.local.size))


_CHIP_KEYS = [field.name for field in fields(Target) if field.name != "memories"]
_FILE_KEYS = ["preset", *_CHIP_KEYS, "local_memory", "memory"]
_MEMORY_KEYS = ["size", "bytes_per_cycle"]


def _memories_in(file: TargetFile, base: Target | None) -> tuple[Memory, ...]:
    own_table = "Give each memory a table of its own, as in [memory.ddr]."
    if not isinstance(tables := file.settings.get("memory", {}), dict):
        raise FieldError(own_table, "memory")
    memories = {memory.name: memory for memory in base.memories} if base else {}
    for name, table in tables.items():
        with file.within("memory", name):
            if base and name not in memories:
                raise FieldError(f"The preset {base.name} has no memory {name!r}. {suggestion(name, memories)}")
            if not isinstance(table, dict):
                raise FieldError(own_table)
            check_keys(table, _MEMORY_KEYS, [] if base else _MEMORY_KEYS, top=_FILE_KEYS)
            memories[name] = replace(memories[name], **table) if base else Memory(name, **table)
    return tuple(memories.values())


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
    if not 1 <= len(memories) <= MAX_MEMORIES:
        raise FieldError(f"A target has 1 to {MAX_MEMORIES} memories, not {len(memories)}. List DDR first.", "memory")
    if len({memory.name for memory in memories}) < len(memories):
        raise FieldError("Two memories have the same name. Give each its own.", "memory")
    return tuple(memories)


def _check_choice(field: str, value: object, choices: tuple[str, ...], noun: str) -> None:
    if value not in choices:
        raise FieldError(f"{value!r:.40} is no {noun}. {suggestion(value, choices)}", field)


def _checked_list(field: str, values: object, choices: tuple[str, ...], noun: str) -> tuple[str, ...]:
    if not isinstance(values, tuple | list) or not values:
        raise FieldError(f'{field} is {values!r:.40}. Give a list such as ["{choices[0]}", "{choices[-1]}"].', field)
    for value in values:
        _check_choice(field, value, choices, noun)
    return tuple(values)


def _checked_precisions(precisions: object, arithmetic: str) -> tuple[str, ...]:
    listed = _checked_list("precisions", precisions, tuple(PRECISIONS), "precision")
    if arithmetic == "native":
        return listed
    if integers := tuple(precision for precision in listed if precision not in _FLOAT_PRECISIONS):
        return integers
    raise FieldError('The arithmetic "tflite" has no floats. Add "int8" to precisions.', "precisions")


def _chip(name: str, lanes: int, lane_bytes: int, macs: int, dma: int) -> Target:
    return Target(name, (Memory("ddr", 4 * GIB, dma), Memory("local", lanes * lane_bytes, 4 * lanes)), lanes, macs)


def _ethos(name: str, memories: tuple[Memory, Memory], lanes: int, macs: int) -> Target:
    return Target(
        name, memories, lanes, macs, rounding="double", precisions=("int8", "int16"), arithmetic="tflite", ops=OPERATORS
    )


PRESETS = {
    target.name: target
    for target in (
        _chip("large", 64, 256 * KIB, 16384, 64),
        _chip("edge", 32, 32 * KIB, 1024, 16),
        _chip("tiny", 8, 32 * KIB, 256, 4),
        Target("mcu", (Memory("l3", GIB, 1), Memory("l2", 1536 * KIB, 8), Memory("l1", 128 * KIB, 32)), 8, 64),
        _ethos("ethos-u55", (Memory("flash", 4 * GIB, 1), Memory("sram", 2 * MIB, 8)), 8, 128),
        _ethos("ethos-u85", (Memory("dram", 4 * GIB, 12), Memory("sram", 4 * MIB, 32)), 16, 256),
        Target("cortex-m4", (Memory("ram", GIB, 2),), 2, 1),
        Target("cortex-m55", (Memory("ram", GIB, 8),), 2, 4),
    )
}
