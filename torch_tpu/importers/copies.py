"""Plain copies of models whose quantisers Dynamo cannot follow, whichever library they come from."""

from typing import Any

import torch
from torch import nn

from torch_tpu.importers import brevitas
from torch_tpu.importers.pytorch import copying


def needs_copy(model: object) -> bool:
    return isinstance(model, nn.Module) and (brevitas.is_brevitas(model) or copying.is_quantised(model))


def plain_copy(model: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    """The arguments are an example call."""
    return brevitas.from_brevitas(model, *args, **kwargs) if brevitas.is_brevitas(model) else copying.plain_copy(model)


def suits(copy: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    """Whether a copy serves this call."""
    return not brevitas.is_copy(copy) or brevitas.suits(copy, *args, **kwargs)


def restore_outputs(copy: nn.Module, outputs: Any) -> Any:
    """Gives a copy's outputs what the model's have beside their values."""
    return brevitas.restore_outputs(copy, outputs) if brevitas.is_copy(copy) else outputs


def watched(model: nn.Module) -> tuple[list[tuple[nn.Module, str]], list[torch.Tensor]]:
    """The attributes and tensors that a copy depends on, beside the model's modules, parameters and buffers."""
    if brevitas.is_brevitas(model):
        return [(module, "disable_quant") for module in model.modules() if hasattr(module, "disable_quant")], []
    return copying.watched(model)


def uncopied_warning(name: str, model: nn.Module) -> str:
    """For a model that a compiled function reaches by `name`. Only a compiled module can be swapped for its copy."""
    if brevitas.is_brevitas(model):
        return (
            f"`{name}` is a Brevitas model inside a compiled function, so its quantisers run as float "
            f"arithmetic and its scales are not kept. Call torch_tpu.from_brevitas({name}, x), and use the result."
        )
    return (
        f"`{name}` is a quantised model inside a compiled function, so its scales are not kept. "
        f"Compile a module: `{name}` itself, or one that holds it and has the function as its forward."
    )
