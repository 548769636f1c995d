"""Turns a Brevitas model into a plain copy whose quantisers are `fake_quant` calls.

Brevitas is optional, so only this file may be imported without it.
"""

import importlib.util
import sys
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from torch_tpu.ir.errors import TpuError

_QUANTISER_PACKAGES = ("brevitas.proxy.", "brevitas.core.quant.")


def is_brevitas(model: object) -> bool:
    """Whether `model` holds a Brevitas quantiser. A converted copy does not."""
    if "brevitas" not in sys.modules or not isinstance(model, nn.Module):
        return False
    kinds = {type(module) for module in model.modules()}
    return any(base.__module__.startswith(_QUANTISER_PACKAGES) for kind in kinds for base in kind.__mro__)


def from_brevitas(model: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    """A copy of `model`, in eval mode, with its trained quantisers frozen. The arguments are an example call.

    The copy has the same module paths, takes any batch size and returns plain tensors. `model` is left as it was.
    """
    if importlib.util.find_spec("brevitas") is None:
        raise TpuError('from_brevitas needs Brevitas. In the torch_tpu folder, run: pip install ".[brevitas]"')
    if not is_brevitas(model):
        raise TpuError(
            f"from_brevitas found no Brevitas quantiser in this {type(model).__name__}. "
            'Pass a Brevitas model, or give this one straight to torch.compile(model, backend="tpu").'
        )
    if not args and not kwargs:
        raise TpuError("from_brevitas needs an example input to read the scales. Call from_brevitas(model, x).")
    from torch_tpu.importers.brevitas.conversion import convert

    converted = convert(model, args, kwargs)
    vars(converted)["_tpu_example_sizes"] = _sample_sizes(args, kwargs)
    return converted


def is_copy(model: nn.Module) -> bool:
    return "_tpu_example_sizes" in vars(model)


def suits(converted: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    """Whether a copy serves this call. Brevitas derives the scale after an adaptive pool from the image's size."""
    state = vars(converted)
    return not state["_tpu_tied_to_size"] or state["_tpu_example_sizes"] == _sample_sizes(args, kwargs)


def restore_outputs(converted: nn.Module, outputs: Any) -> Any:
    """Gives the fields of a QuantTensor to each output that was one in the original model."""
    from torch_tpu.importers.brevitas.conversion import attach_quant_fields

    return attach_quant_fields(converted, outputs)


def _sample_sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape[1:]) for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
