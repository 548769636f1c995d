"""Copies a Brevitas model, runs it to read its quantisers, swaps them for frozen ones, and checks the result."""

import copy
import dataclasses
from collections.abc import Iterator
from inspect import isfunction
from typing import Any

import torch
from brevitas.nn import QuantCat
from brevitas.quant_tensor import IntQuantTensor, QuantTensor
from torch import nn
from torch.utils import _pytree as pytree

from torch_tpu.importers.brevitas.frozen import WindowCheck
from torch_tpu.importers.brevitas.stand_in import StandIn
from torch_tpu.importers.brevitas.watching import Watcher, watch
from torch_tpu.ir.errors import TpuError

# The copy repeats Brevitas's arithmetic, so it is normally identical. A forward that took another path is far off.
MAX_RELATIVE_ERROR = 0.01


class _Cat(QuantCat):
    """Brevitas 0.13's own QuantCat calls a `QuantTensor.cat` that it does not have."""

    def forward(self, tensor_list: list[Any], dim: int = 1) -> Any:
        joined = torch.cat([self.input_quant(part) for part in tensor_list], dim)
        return self.pack_output(self.output_quant(joined))


def convert(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    if any(isinstance(leaf, QuantTensor) for leaf in _leaves((args, kwargs))):
        raise TpuError("A QuantTensor cannot be a model's input. Pass its `.value`, and begin with a QuantIdentity.")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        converted = _copy_of(model).eval()
        for module in converted.modules():
            if type(module) is QuantCat:
                module.__class__ = _Cat
            for name in [name for name, value in vars(module).items() if isfunction(value) and hasattr(value, "_tpu")]:
                delattr(module, name)  # a compiled method still belongs to the original
        sites = list(_watch_children(converted, "", {}))
        expected = _leaves(_run(converted, args, kwargs))
        _run(converted, args, kwargs, perturbed=True)  # a scale that follows the input now shows itself
        for owner, name, watcher in sites:
            setattr(owner, name, watcher.freeze(owner))
        converted.register_forward_hook(_return_tensors)
        converted.eval().requires_grad_(False)
        try:
            found = _leaves(_run(converted, args, kwargs))
        except (AssertionError, AttributeError, TypeError) as error:
            raise TpuError(
                f"The model uses a QuantTensor in a way that is not supported ({type(error).__name__}: {error}). "
                "Use its `.value` there, and test for QuantTensor, not for IntQuantTensor."
            ) from error
        _require_same(found, expected)
    checks = [getattr(module, "check", None) for module in converted.modules()]
    vars(converted)["_tpu_tied_to_size"] = any(isinstance(c, WindowCheck) and c.window not in (None, 1) for c in checks)
    vars(converted)["_tpu_output_fields"] = [
        tuple(leaf)[1:] if isinstance(leaf, IntQuantTensor) else None for leaf in expected
    ]
    return converted


def attach_quant_fields(converted: nn.Module, outputs: Any) -> Any:
    recorded, leaves = vars(converted)["_tpu_output_fields"], _leaves(outputs)
    if len(recorded) == len(leaves):
        for leaf, fields in zip(leaves, recorded, strict=True):
            if fields is not None and isinstance(leaf, torch.Tensor):
                original = IntQuantTensor(leaf.detach(), *fields)
                for name in ("value", "tensor", "scale", "zero_point", "bit_width", "signed", "int"):
                    setattr(leaf, name, getattr(original, name))
    return outputs


def _copy_of(model: nn.Module) -> nn.Module:
    # Training leaves tensors with a history in attributes, and deepcopy refuses those.
    held = [leaf for module in model.modules() for leaf in pytree.tree_leaves(list(vars(module).values()))]
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise TpuError(f"Cannot copy the Brevitas model: {error}. Remove that attribute from it.") from error


def _watch_children(
    owner: nn.Module, prefix: str, watchers: dict[nn.Module, Watcher | None]
) -> Iterator[tuple[nn.Module, str, Watcher]]:
    """Every place that holds a quantiser. One that is shared has one watcher and several places."""
    for name, child in owner._modules.items():
        if child is None:
            continue
        is_new = child not in watchers
        if is_new:
            watchers[child] = watch(prefix + name, child)
        if (watcher := watchers[child]) is not None:
            yield owner, name, watcher
        elif is_new:
            yield from _watch_children(child, f"{prefix}{name}.", watchers)


def _run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], perturbed: bool = False) -> Any:
    """Calls the model on copies of its inputs, which it may write to. Inputs that were one tensor stay one."""
    copies: dict[int, torch.Tensor] = {}

    def copied(x: torch.Tensor) -> torch.Tensor:
        return copies.setdefault(id(x), x * 0.75 + 0.125 if perturbed and x.is_floating_point() else x.clone())

    args, kwargs = pytree.tree_map_only(torch.Tensor, copied, (args, kwargs))
    return model(*args, **kwargs)


def _return_tensors(module: nn.Module, args: Any, outputs: Any) -> Any:
    return _plain_outputs(outputs)


def _plain_outputs(outputs: Any) -> Any:
    if isinstance(outputs, StandIn):
        return outputs.value
    if isinstance(outputs, list | tuple):
        parts = [_plain_outputs(part) for part in outputs]
        return type(outputs)(*parts) if hasattr(outputs, "_fields") else type(outputs)(parts)
    if isinstance(outputs, dict):
        for key in list(outputs):
            outputs[key] = _plain_outputs(outputs[key])
    elif hasattr(type(outputs), "__dataclass_fields__"):
        for field in dataclasses.fields(outputs):
            object.__setattr__(outputs, field.name, _plain_outputs(getattr(outputs, field.name)))
    return outputs


def _leaves(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree, is_leaf=lambda item: isinstance(item, QuantTensor))


def _require_same(found: list[Any], expected: list[Any]) -> None:
    same = len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=False):
        theirs = theirs.value if isinstance(theirs, QuantTensor) else theirs
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point():
            same = same and isinstance(ours, torch.Tensor) and ours.shape == theirs.shape
            same = same and not (ours - theirs).norm() > MAX_RELATIVE_ERROR * theirs.norm()
    if not same:
        raise TpuError(
            "With its quantisers frozen, the model no longer gives Brevitas's outputs. Check that its forward is "
            "deterministic in eval mode, and tests for QuantTensor, not for IntQuantTensor."
        )
