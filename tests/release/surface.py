"""Describes the public names, their arguments and the command line's flags, as plain data."""

import dataclasses
import inspect

import typer

import torch_tpu
from torch_tpu.cli.main import app
from torch_tpu.pytest_plugin import Tpu


def signatures():
    """Each callable's parameters as [name, kind, default], and None for any other member."""
    public = {name: getattr(torch_tpu, name) for name in torch_tpu.__all__}
    public |= {"testing.assert_parity": torch_tpu.testing.assert_parity, "pytest.tpu": Tpu}
    found = {}
    for name, value in public.items():
        found[name] = _parameters(value)
        if inspect.isclass(value) and not issubclass(value, Exception):
            found |= {f"{name}.{member}": _parameters(getattr(value, member, None)) for member in members(value)}
    return found


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted({name for name in (*dir(kind), *fields) if not name.startswith("_")})


def _parameters(value):
    if not (inspect.isroutine(value) or dataclasses.is_dataclass(value)) or inspect.ismethoddescriptor(value):
        return None
    found = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in found]


def commands(command=None, path="torch-tpu"):
    """Each command's arguments in order, every spelling of its flags, and which of either it requires."""
    command = command or typer.main.get_command(app)
    options = [each for each in command.params if each.param_type_name == "option"]
    found = {
        path: {
            "arguments": [each.name for each in command.params if each not in options],
            "flags": sorted(flag for each in options for flag in (*each.opts, *each.secondary_opts)),
            "required": sorted(each.opts[0] for each in command.params if each.required),
        }
    }
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{path} {name}")
    return found
