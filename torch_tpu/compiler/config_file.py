"""The config file: the `options=` of torch.compile as JSON or TOML. Paths in it start from its own folder."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_tpu.compiler.options import Settings, parse_options
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike, read_text, write_atomically
from torch_tpu.ir.target import PRESETS

MAX_BYTES = 2**22
_PATHS = ("target", "calibration", "dump_dir")


def settings_of(options: Any = None, mode: str | None = None) -> Settings:
    """What torch.compile was given, checked."""
    if mode is not None:
        raise TpuError(f"mode={mode!r} belongs to the inductor backend. Remove it; this backend takes options= only.")
    return parse_options({} if options is None else _with_config(options))


def _with_config(options: Any) -> Any:
    """Options in which a config file's contents replace its path. Those given beside the file win over its own."""
    if isinstance(options, str | os.PathLike):
        return read_config(options)
    if not isinstance(options, Mapping) or "config" not in options:
        return options
    given = dict(options)
    if not isinstance(path := given.pop("config"), str | os.PathLike):
        raise TpuError(f"The option config is a {type(path).__name__}. Pass the path of a JSON or TOML file.")
    return {**read_config(path), **given}


def read_config(path: PathLike) -> dict[str, Any]:
    text = read_text(path, "config", MAX_BYTES)
    if not text.strip():
        raise TpuError(f"The config {path} is empty. Write it again, or leave it out.")
    options = _parse(text, path)
    for key in _PATHS:
        if isinstance(value := options.get(key), str) and not (key == "target" and _is_preset_name(value)):
            options[key] = str(Path(path).parent / value.replace("\\", "/"))
    for key, value in options.items():
        try:
            if key == "config":
                raise TpuError("a config cannot name another. Copy that one's options here.")
            if key != "calibration" or not isinstance(value, str):  # a table is large, and names its own faults
                parse_options({key: value})
        except TpuError as error:
            found = re.search(rf"""(?<![\w.]){re.escape(key)}["']?\s*[:=\].]""", text)
            line = text.count("\n", 0, found.start() if found else 0) + 1
            raise TpuError(f"{path}, line {line}: {error}") from None
    return options


def write_config(path: PathLike, options: Mapping[str, Any]) -> None:
    """Writes TOML if the name ends in .toml, and JSON otherwise. A value is a scalar, or a dict of text."""
    written = dict(options)
    for key in _PATHS:
        if key in written and not (key == "target" and written[key] in PRESETS):
            written[key] = Path(os.path.relpath(written[key], Path(path).parent)).as_posix()
    if "target" in written and options["target"] not in PRESETS and _is_preset_name(written["target"]):
        written["target"] = f"./{written['target']}"
    if not _is_toml(path):
        return write_atomically(path, json.dumps(written, indent=2) + "\n")
    overrides = written.pop("overrides", {})
    lines = [f"{key} = {_toml(value)}" for key, value in written.items()]
    lines += ["", "[overrides]", *(f"{_toml(key)} = {_toml(value)}" for key, value in overrides.items())]
    write_atomically(path, "\n".join(lines) + "\n")


def _parse(text: str, path: PathLike) -> dict[str, Any]:
    try:
        options = tomllib.loads(text) if _is_toml(path) else json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise TpuError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it there.") from None
    except (ValueError, RecursionError) as error:
        raise TpuError(f"{path} is not a valid config: {error}. Correct it there.") from None
    if not isinstance(options, dict) or "format" in options:
        raise TpuError(f'{path} is not a config. Give a file of options, such as {{"scheme": "symmetric"}}.')
    return options


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is set twice")
        fields[key] = value
    return fields


def _is_preset_name(value: str) -> bool:
    return not set(value) & set("./\\")


def _is_toml(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".toml"


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
