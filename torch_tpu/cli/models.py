"""Loads a model from a file or from Python source, and its weights without running pickled code."""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from torch import nn
from torch.utils import _pytree as pytree

import torch_tpu
from torch_tpu.cli.inputs import Input
from torch_tpu.cli.options import MODELS
from torch_tpu.ir.errors import TpuError, suggestion

_PICKLED_PARTS = ("custom_obj", "opaque_obj", "aotinductor")
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Model:
    """`optional` names further arguments that it may take. A .pt2 model's inputs nest as `nesting` says."""

    module: nn.Module
    inputs: Sequence[Input]
    optional: Sequence[str] = ()
    nesting: Any = None
    onnx_path: Path | None = None

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.nesting is not None:
            spec, plain = self.nesting
            given = iter(tensors.values())
            return pytree.tree_unflatten(
                [plain[i] if i in plain else next(given) for i in range(spec.num_leaves)], spec
            )
        rest = dict(tensors)
        return tuple(rest.pop(x.name) for x in self.inputs), rest


def load_model(name: str, weights: Path | None) -> Model:
    suffix = Path(name).suffix.lower()
    if read := {".onnx": _from_onnx, ".tflite": _from_tflite, ".pt2": _from_exported}.get(suffix):
        if weights is not None:
            raise TpuError(f"{name} holds its own weights. Leave out --weights, which is for file.py:name.")
        return read(Path(name))
    source, _, attribute = name.rpartition(":")
    if not source or not all(map(str.isidentifier, attribute.split("."))):
        hints = {".py": f" Name its class or function, as in {name}:Net."}
        hints |= dict.fromkeys((".pt", ".pth", ".safetensors"), " Give weights with --weights, beside file.py:name.")
        raise TpuError(f"{name} is not a model: {MODELS}.{hints.get(suffix, '')}")
    module = _built(source, attribute)
    if weights is not None:
        _load_weights(module, weights)
    return Model(module.eval(), *_parameters(module))


@contextmanager
def blaming_user(what: str, remedy: str) -> Iterator[None]:
    """The block runs the user's code, so its failure is bad input."""
    try:
        yield
    except TpuError:
        raise
    except (Exception, SystemExit) as error:
        ours = ("<", *(f"{Path(package.__file__ or '').parent}{os.sep}" for package in (torch, torch_tpu, importlib)))
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TpuError(f"{what} raised {type(error).__name__}{place}: {cause:.400}. {remedy}") from error


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _from_onnx(path: Path) -> Model:
    module = torch_tpu.from_onnx(path)
    return Model(module, _declared(module), onnx_path=path)


def _from_tflite(path: Path) -> Model:
    module: Any = torch_tpu.from_tflite(path)
    inputs = _declared(module)
    return Model(module, [x._replace(shape=("batch", *x.sizes[1:])) for x in inputs] if module.any_batch else inputs)


def _declared(module: Any) -> list[Input]:
    declared = zip(module.input_names, module.input_shapes, module.input_dtypes, strict=True)
    return [Input(name, shape, _dtype_name(dtype)) for name, shape, dtype in declared]


def _from_exported(path: Path) -> Model:
    from torch.export.pt2_archive import PT2ArchiveReader
    from torch.export.pt2_archive._package import load_pt2

    if not path.is_file():
        raise TpuError(f"Cannot read the model {path}: there is no such file. Check the path.")
    again = "Save it again with torch.export.save, with plain tensors for its weights and inputs."
    with blaming_user(f"Reading {path}", again), open(path, "rb") as file, _tensors_only():
        with PT2ArchiveReader(file) as archive:
            if pickled := [name for name in archive.get_file_names() if any(p in name.lower() for p in _PICKLED_PARTS)]:
                raise TpuError(f"{path} holds pickled objects or compiled code ({pickled[0]}), never loaded. {again}")
        file.seek(0)
        program = load_pt2(file).exported_programs["model"]
        module = _with_layer_names(program)
    placeholders = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    inputs, plain = [], {}
    for position, spec in enumerate(specs):
        if isinstance(x := placeholders[spec.name], torch.Tensor):
            shape = tuple(size if isinstance(size, int) else str(size) for size in x.shape)
            inputs.append(Input(spec.name, shape, _dtype_name(x.dtype)))
        else:
            plain[position] = x.node.hint if isinstance(x, torch.SymInt) else getattr(spec, "value", x)
    return Model(module, inputs, nesting=(program.call_spec.in_spec, plain))


def _with_layer_names(program: torch.export.ExportedProgram) -> nn.Module:
    """The flat module computes the same, but its layers are named after their ops."""
    try:
        module = torch.export.unflatten(program).eval()
    except Exception as error:  # it has no error class of its own
        warnings.warn(f"The modules' names cannot be restored ({error!r:.200}), so ops name the layers.", stacklevel=1)
        return program.module(check_guards=False)
    module.check_input_constraints = False  # `Input` holds them, and explains a misfit
    return module


@contextmanager
def _tensors_only() -> Iterator[None]:
    """torch.export's reader falls back on full unpickling, unless this variable forbids it."""
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"):
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _built(source: str, attribute: str) -> nn.Module:
    torch.manual_seed(0)  # so that a model without weights is the same in every command
    with blaming_user(f"Importing {source}", "Correct it, or check the name."):
        found: Any = _imported(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name, value in vars(found).items() if callable(value) and not name.startswith("_")]
            raise TpuError(f"{source} has no {attribute}. {suggestion(part, public)}")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, nn.Module):
        torch.manual_seed(0)
        with blaming_user(f"Calling {attribute}()", "Name a class or function that needs no arguments."):
            found = found()
    if not isinstance(found, nn.Module):
        raise TpuError(f"{source}:{attribute} gives a {type(found).__name__}. Name one that gives a torch.nn.Module.")
    return found


def _imported(source: str) -> Any:
    """A file finds its neighbours, as it does when it is run. Anything else is an installed module's name."""
    path = Path(source)
    if path.suffix.lower() != ".py":
        return importlib.import_module(source)
    if not path.is_file():
        raise TpuError(f"Cannot read the model {path}: there is no such file. Check the path.")
    name = path.stem if path.stem.isidentifier() else "model"
    while name in sys.modules:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path.absolute()))
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader))  # type: ignore[arg-type]
    sys.path.insert(0, str(path.absolute().parent))
    loader.exec_module(module)
    return module


def _parameters(module: nn.Module) -> tuple[list[Input], list[str]]:
    """The arguments that `forward` needs, or else its first; and the names of its others."""
    every = inspect.signature(module.forward).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p for p in named if p.kind is not p.KEYWORD_ONLY]
    needed = [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]] or ["input"]
    return [Input(name) for name in needed], [p.name for p in named if p.name not in needed]


def _load_weights(module: nn.Module, path: Path) -> None:
    state = _read_weights(path)
    for key in _CHECKPOINT_KEYS:
        state = state[key] if isinstance(state, Mapping) and isinstance(state.get(key), Mapping) else state
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TpuError(f"{path} holds no state dict. Save model.state_dict().")
    own = module.state_dict()
    for prefix in ("module.", "_orig_mod.", "module.", "model."):
        if all(key.startswith(prefix) for key in state) and not own.keys() & state.keys():
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1:2]).strip().rstrip(".")
        raise TpuError(f"{path} does not fit the model: {cause}. Give this model's own weights.") from None
    loaded = {x.data_ptr() for key, x in own.items() if key in state and isinstance(x, torch.Tensor)}
    # Tied weights are saved once.
    missing = [key for key in missing if key not in own or own[key].data_ptr() not in loaded]
    if missing or unexpected:
        sides = (("lacks", missing), ("has the unknown", unexpected))
        causes = [f"{verb} {keys[0]}" + f" and {len(keys) - 1} more" * (len(keys) > 1) for verb, keys in sides if keys]
        raise TpuError(f"{path} does not fit the model: it {', and '.join(causes)}. Give this model's own weights.")


def _read_weights(path: Path) -> Any:
    if not path.is_file():
        raise TpuError(f"Cannot read the weights {path}: there is no such file. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise TpuError(
            f"{path} is damaged, or holds pickled objects other than tensors, which are never loaded "
            f"({type(error).__name__}). Save model.state_dict() with torch.save or safetensors."
        ) from error
