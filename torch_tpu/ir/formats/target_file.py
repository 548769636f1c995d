"""Reads a `Target` from TOML. Every error gives its line."""

import dataclasses
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.files import PathLike, read_text
from torch_tpu.ir.target import FieldError, Memory, Target

MAX_BYTES = 16 * 1024
_CHIP_KEYS = [field.name for field in dataclasses.fields(Target) if field.name != "memories"]
_MEMORY_KEYS = ["size", "bytes_per_cycle"]


def read_target(path: PathLike) -> Target:
    text = read_text(path, "target file", MAX_BYTES)
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TpuError(f"{path} is not valid TOML: {error}. Correct it there.") from None

    @contextmanager
    def within(*keys: str) -> Iterator[None]:
        try:
            yield
        except FieldError as error:
            raise TpuError(f"{path}, line {_line_of(text, (*keys, error.field))}: {error}") from None

    with within():
        _check_keys(settings, ["preset", *_CHIP_KEYS, "local_memory", "memory"])
        base = Target.preset(settings["preset"]) if "preset" in settings else None
        _require(settings, [] if base else ["lanes", "macs_per_cycle", "memory"])
        if not isinstance(tables := settings.get("memory", {}), dict):
            raise FieldError("Give each memory a table of its own, as in [memory.ddr].", "memory")
    memories = {memory.name: memory for memory in base.memories} if base else {}
    for name, table in tables.items():
        with within("memory", name):
            if base and name not in memories:
                raise FieldError(f"The preset {base.name} has no memory {name!r}. {suggestion(name, memories)}")
            memories[name] = _memory(name, table, memories.get(name))
    with within():
        fields: dict[str, Any] = {"name": Path(path).stem[:128], "memories": tuple(memories.values())}
        fields |= {key: settings[key] for key in _CHIP_KEYS if key in settings}
        target = dataclasses.replace(base, **fields) if base else Target(**fields)
    with within("local_memory"):
        if "local_memory" in settings and "size" in tables.get(target.local.name, ()):
            raise FieldError(f"local_memory and [memory.{target.local.name}] both give a size. Keep one.")
        return target.with_local_memory(settings.get("local_memory", target.local.size))


def _memory(name: str, table: object, base: Memory | None) -> Memory:
    if not isinstance(table, dict):
        raise FieldError("Give each memory a table of its own, as in [memory.ddr].")
    _check_keys(table, _MEMORY_KEYS)
    _require(table, [] if base else _MEMORY_KEYS)
    return dataclasses.replace(base, **table) if base else Memory(name, **table)


def _check_keys(table: dict[str, Any], known: list[str]) -> None:
    for key in table:
        if key not in known:
            misplaced = key in (*_CHIP_KEYS, "preset", "local_memory")
            remedy = "Move it above the first table." if misplaced else suggestion(key, known)
            raise FieldError(f"{key!r:.80} is no setting here. {remedy}", key)


def _require(table: dict[str, Any], keys: list[str]) -> None:
    if missing := [key for key in keys if key not in table]:
        raise FieldError(f'Nothing sets {" or ".join(missing)}. Add that, or start the file with preset = "edge".')


def _line_of(text: str, wanted: tuple[str, ...]) -> int:
    """The first line whose dotted key shares the longest start with `wanted`. tomllib keeps no positions."""
    section: list[str] = []
    depth, best = 0, 1
    for number, line in enumerate(text.split("\n"), 1):
        header = line.lstrip().startswith("[")
        keys = [key.strip(" \t\"'") for key in re.split(r"[\]=#]", line.lstrip("[ \t"))[0].split(".")]
        if header:
            section = keys
        pairs = list(zip(keys if header else section + keys, wanted, strict=False))
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        if shared > depth and keys != [""]:
            depth, best = shared, number
    return best
