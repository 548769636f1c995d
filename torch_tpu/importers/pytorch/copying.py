"""Copies a model with plain modules in the place of PyTorch's quantisers. The copy shares the model's float weights."""

import copy
import sys
from collections.abc import Iterator
from inspect import isfunction
from typing import Any

import torch
from torch import fx, nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic, reference
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule
from torch.ao.quantization import FakeQuantize, ObserverBase
from torch.ao.quantization.quantize import _observer_forward_hook, _observer_forward_pre_hook

from torch_tpu.importers.pytorch import frozen, stand_in
from torch_tpu.importers.pytorch.refusals import dynamic_scales, refusal
from torch_tpu.ir.errors import TpuError

_DYNAMIC = tuple(getattr(dynamic, name) for name in dynamic.modules.__all__)
_UNREAD = (nnq.LSTM, nnq.EmbeddingBag, reference.modules.utils.ReferenceQuantizedModule)
_CONVERTED = (WeightedQuantizedModule, nnq.Quantize, nnq.Embedding, nnq.PReLU)


def _torchao(module: str, *names: str) -> tuple[type, ...]:
    """Classes of torchao, which is optional. Until their module is imported, nothing can be one of them."""
    loaded = sys.modules.get(f"torchao.{module}")
    return tuple(getattr(loaded, name) for name in names if hasattr(loaded, name))


def _fake_quantisers() -> tuple[type, ...]:
    learnable = _torchao("quantization.pt2e.learnable_fake_quantize", "LearnableFakeQuantize")
    return FakeQuantize, *_torchao("quantization.pt2e.fake_quantize", "FakeQuantize"), *learnable


def _unconverted() -> tuple[type, ...]:
    return _torchao("quantization.qat.fake_quantizer", "FakeQuantizerBase")


def _packed(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The module's own parameters that are torchao's quantised tensors."""
    kinds = _torchao("utils", "TorchAOBaseTensor")
    return ((name, x) for name, x in module._parameters.items() if isinstance(x, kinds))


def _quantising_nodes(module: nn.Module) -> list[fx.Node]:
    if not isinstance(module, fx.GraphModule):
        return []
    return module.graph.find_nodes(op="call_function", target=torch.quantize_per_tensor)


def is_quantised(model: nn.Module) -> bool:
    """Whether `model` needs a plain copy. Such a copy does not."""
    kinds = *_fake_quantisers(), *_unconverted(), *_DYNAMIC, *_UNREAD, *_CONVERTED
    return any(isinstance(m, kinds) or any(_packed(m)) or _quantising_nodes(m) for m in model.modules())


def plain_copy(model: nn.Module) -> nn.Module:
    held = (x for m in model.modules() for x in (*m._parameters.values(), *m._buffers.values(), *vars(m).values()))
    stands_for: dict[int, Any] = {id(x): x for x in held if isinstance(x, torch.Tensor)}  # deepcopy's memo
    # Dynamo does not look inside these two.
    stands_for |= {id(_observer_forward_hook): _round_output, id(_observer_forward_pre_hook): _round_input}
    with torch.inference_mode(False), torch.no_grad():
        for path, module in model.named_modules():
            if (replacement := _replacement(path, module)) is not None:
                stands_for[id(module)] = replacement
        try:
            result = copy.deepcopy(model, stands_for)
        except (TypeError, RuntimeError) as error:
            raise TpuError(f"Cannot copy the quantised model: {error}. Remove that attribute from it.") from error
        for path, module in result.named_modules():
            _make_plain(path, module)
    result.register_forward_hook(_return_floats)
    return result


def _replacement(path: str, module: Any) -> nn.Module | None:
    if isinstance(module, _DYNAMIC):
        raise dynamic_scales(path)
    if isinstance(module, _UNREAD):
        cause = f"{type(module).__module__}.{type(module).__name__} is not supported"
        raise refusal(path, cause, "Leave it out of the quantisation")
    if isinstance(module, _unconverted()):
        remedy = 'Convert the model first, with quantize_(model, QATConfig(config, step="convert"))'
        raise refusal(path, "torchao's QAT layers compute their scales in each call", remedy)
    if isinstance(module, _fake_quantisers()):
        return frozen.FakeQuantiser(path, module) if module.fake_quant_enabled[0] else nn.Identity()  # type: ignore[attr-defined]
    if isinstance(module, (ObserverBase, *_torchao("quantization.pt2e.observer", "ObserverBase"))):
        return nn.Identity()
    if isinstance(module, WeightedQuantizedModule):
        return frozen.Product(path, module)
    if isinstance(module, nnq.Quantize):
        return frozen.Quantiser(module)
    if isinstance(module, nnq.Embedding):
        return frozen.Embedding(module)
    return frozen.PReLU(module) if isinstance(module, nnq.PReLU) else None


def _make_plain(path: str, module: nn.Module) -> None:
    module.training = False
    for name in [name for name, value in vars(module).items() if isfunction(value) and hasattr(value, "_tpu")]:
        delattr(module, name)  # a compiled method still belongs to the original
    for name, _ in list(_packed(module)):
        if name != "weight":
            raise refusal(path, f"torchao has quantised `{name}`, and only a `weight` is read", "Leave it out")
        frozen.unpack_weight(path, module)
    if nodes := _quantising_nodes(module):
        for node in nodes:
            node.target = stand_in.quantise
        module.graph = copy.deepcopy(module.graph)  # type: ignore[assignment]  # which indexes the nodes afresh


def watched(model: nn.Module) -> tuple[list[tuple[nn.Module, str]], list[torch.Tensor]]:
    """What a copy depends on beside parameters and buffers: attributes of modules, and tensors inside tensors."""
    names = ("scale", "zero_point", "_packed_params", "_packed_weight")
    attributes = [(module, name) for module in model.modules() for name in names if name in vars(module)]
    packed = (x for module in model.modules() for _, x in _packed(module))
    return attributes, [getattr(x, name) for x in packed for name in x.__tensor_flatten__()[0]]


def _round_output(module: Any, args: Any, output: Any) -> Any:
    return module.activation_post_process(output)


def _round_input(module: Any, args: Any) -> Any:
    return module.activation_post_process(args[0])


def _return_floats(module: nn.Module, args: Any, output: Any) -> Any:
    return stand_in.plain(output)
