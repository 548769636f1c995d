"""How a program's ports sit in the user's tuples, lists and dicts, as JSON.

A spec is one of `{"port": index}`, `{"constant": value}`, `{"float": "inf"}`, `{"tuple" | "list": [spec, ...]}`, or
`{"dict" | "namedtuple" | "record": [[key, spec], ...], "name": class name}`. A record was a dataclass or a model
output. The spec of a call is a tuple of two: the positional arguments and the keywords.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tpu.ir.errors import TpuError, suggestion

Spec = dict[str, Any]
MAX_DEPTH = 16
MAX_FIELDS = 1024
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES, _KEYED = ("tuple", "list"), ("dict", "namedtuple", "record")


class Flat(NamedTuple):
    """The tensors in a value, a unique name for each, and the spec whose port i is `leaves[i]`."""

    leaves: list[Any]
    names: list[str]
    spec: Spec


class Record(dict[str, Any]):
    """Stands for a dataclass or a model output. Its fields can be read as attributes, by key, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This result has no field {name!r}. {suggestion(name, self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(value for value in self.values() if value is not None)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "__torch_function__")


def flatten(value: object, root: str = "output") -> Flat:
    """Takes a result apart. Leaves are named `output`, or `output.0`, or by their keys alone, as in `logits`."""
    flat = Flat([], [], {})
    flat.spec.update(_describe(value, "" if _split(value)[0] in _KEYED else root, flat, 0))
    return flat


def flatten_call(args: Sequence[object], kwargs: Mapping[str, object], parameters: Sequence[str] = ()) -> Flat:
    """Takes a call apart. `parameters`, from the callee's signature, names the arguments and orders the keywords."""
    flat = Flat([], [], {})
    spare = ["input"] if len(args) == 1 else [f"input{i}" for i in range(len(args))]
    names = [*parameters[: len(args)], *spare[len(parameters) :]]
    keys = sorted(kwargs, key=lambda key: parameters.index(key) if key in parameters else len(parameters))
    positional = [_describe(value, name, flat, 2) for name, value in zip(names, args, strict=True)]
    keywords = [[key, _describe(kwargs[key], key, flat, 2)] for key in keys]
    flat.spec["tuple"] = [{"tuple": positional}, {"dict": keywords}]
    return flat


def rebuild(spec: Spec, leaves: Sequence[object]) -> Any:
    """The value that `spec` describes, with `leaves` at its ports."""
    kind = _kind(spec)
    if kind == "port":
        return leaves[spec[kind]]
    if kind in ("constant", "float"):
        return _constant(spec)
    items = {key: rebuild(child, leaves) for key, child in _children(spec)}
    if kind == "namedtuple":
        return _named_tuple(spec["name"], tuple(items))(*items.values())
    if kind in _SEQUENCES:
        return tuple(items.values()) if kind == "tuple" else list(items.values())
    return Record(items) if kind == "record" else items


def bind(spec: Spec | None, names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """A value for each port, from a call that is nested as the exported one was, or gives ports in order or by name."""
    if len(args) == len(names) and not kwargs and all(map(is_array, args)):
        return list(args)
    slots: list[Spec] = [{"port": i} for i in range(len(names))]
    by_name = dict(zip(names, slots, strict=True))
    if spec is not None:
        positional, keywords = spec["tuple"][0]["tuple"], dict(spec["tuple"][1]["dict"])
        slots, by_name = [*positional, *keywords.values()], by_name | keywords
    takes = f"The program takes {', '.join(names) or 'no input'}"
    if len(args) > len(slots):
        raise TpuError(f"{takes}, but got {len(args)} positional arguments. Pass just those inputs.")
    found: dict[int, object] = {}
    for position, value in enumerate(args):
        _match(slots[position], value, f"Argument {position}", names, found)
    for key, value in kwargs.items():
        if key not in by_name:
            raise TpuError(f"The program has no input {key!r}. {suggestion(key, by_name)}")
        _match(by_name[key], value, f"Argument {key}", names, found)
    if missing := [name for i, name in enumerate(names) if i not in found]:
        raise TpuError(f"{takes}, but got no {', '.join(missing)}. Pass every input, in order or by name.")
    return [found[i] for i in range(len(names))]


def takes_keyword(spec: Spec | None, names: Sequence[str], key: str) -> bool:
    return key in names or (spec is not None and key in dict(spec["tuple"][1]["dict"]))


def check_spec(spec: object, ports: int, *, call: bool) -> None:
    """Refuses anything but a spec over `ports` ports. A call's spec must give each of them once."""
    try:
        used = sorted(_checked_ports(spec, 0))
        sound = all(0 <= port < ports for port in used)
        if call:
            assert isinstance(spec, dict)
            positional, keywords = spec["tuple"]
            sound = used == list(range(ports)) and "tuple" in positional and "dict" in keywords
            sound = sound and all(isinstance(key, str) for key, _ in keywords["dict"])
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        which = "inputs" if call else "outputs"
        raise TpuError(f"The nesting of the program's {which} does not fit its ports. Export the program again.")


def _split(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """The kind of a container and its items, or an empty kind."""
    if isinstance(value, Mapping):
        return "record" if dataclasses.is_dataclass(value) or isinstance(value, Record) else "dict", [*value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "record", [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and len(keys := getattr(value, "__match_args__", ())) == len(value) > 0:
        return "namedtuple", list(zip(keys, value, strict=True))
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", list(enumerate(value))
    return "", []


def _describe(value: Any, path: str, flat: Flat, depth: int) -> Spec:
    if isinstance(value, np.generic):
        value = value.item()
    if is_array(value):
        while path in flat.names:
            path += "_"
        flat.leaves.append(value)
        flat.names.append(path)
        return {"port": len(flat.leaves) - 1}
    if isinstance(value, _PLAIN):
        return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else {"constant": value}
    kind, items = _split(value)
    if not kind or not all(isinstance(key, str | int) for key, _ in items):
        raise TpuError(
            f"{path or 'The result'} is a {type(value).__name__} that a program cannot hold. Use tensors, numbers and "
            "strings, in tuples, lists, dataclasses, or dicts with string or integer keys."
        )
    if depth >= MAX_DEPTH:
        raise TpuError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.")
    children = [[key, _describe(item, f"{path}.{key}" if path else str(key), flat, depth + 1)] for key, item in items]
    if kind in _SEQUENCES:
        return {kind: [child for _, child in children]}
    return {kind: children} if kind == "dict" else {kind: children, "name": type(value).__name__}


def _kind(spec: Spec) -> str:
    (kind,) = spec.keys() - {"name"}
    return kind


def _constant(spec: Spec) -> object:
    return float(spec["float"]) if "float" in spec else spec["constant"]


def _children(spec: Spec) -> list[tuple[Any, Spec]]:
    kind = _kind(spec)
    return list(enumerate(spec[kind])) if kind in _SEQUENCES else [(key, child) for key, child in spec[kind]]


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    made = collections.namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    made.__name__ = name if name.isidentifier() else "Result"
    return made


def _match(spec: Spec, value: Any, path: str, names: Sequence[str], found: dict[int, object]) -> None:
    kind = _kind(spec)
    if kind == "port":
        if spec[kind] in found:
            raise TpuError(f"Input {names[spec[kind]]} was given twice. Pass it once, in order or by name.")
        found[spec[kind]] = value
    elif kind in ("constant", "float"):
        fixed, value = _constant(spec), value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, _PLAIN) or not (value == fixed or repr(value) == repr(fixed)):
            raise TpuError(f"{path} was fixed at {fixed!r} by the export. Pass that value, or export again.")
    else:
        expected, (given_kind, items) = dict(_children(spec)), _split(value)
        if kind not in ("dict", "record") and isinstance(value, tuple | list) and len(value) == len(expected):
            items = list(zip(expected, value, strict=True))
        if not given_kind or {key for key, _ in items} != expected.keys():
            wanted = f"{len(expected)} items" if kind in _SEQUENCES else ", ".join(map(str, expected))
            raise TpuError(f"{path} must be a {kind} of {wanted}. Nest the inputs as they were for the export.")
        for key, item in items:
            _match(expected[key], item, f"{path}.{key}", names, found)


def _checked_ports(spec: Any, depth: int) -> Iterator[int]:
    if not isinstance(spec, dict) or depth > MAX_DEPTH:
        raise TypeError
    kind = _kind(spec)
    if kind == "port" and type(spec[kind]) is int:
        yield spec[kind]
    elif kind in (*_SEQUENCES, *_KEYED) and isinstance(spec[kind], list):
        children = _children(spec)
        keys = {key for key, _ in children if isinstance(key, str if kind == "namedtuple" else str | int)}
        if len(keys) != len(children):
            raise ValueError
        if kind == "namedtuple" and (len(keys) > MAX_FIELDS or not isinstance(spec["name"], str)):
            raise ValueError
        for _, child in children:
            yield from _checked_ports(child, depth + 1)
    elif spec.get("float") not in ("inf", "-inf", "nan") and not isinstance(spec["constant"], _PLAIN):
        raise TypeError
