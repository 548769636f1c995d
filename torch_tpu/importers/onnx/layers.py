"""The modules that an imported model is made of."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torch_tpu.importers.file_model import FileModel
from torch_tpu.importers.onnx.control import only_value
from torch_tpu.importers.onnx.graph import DTYPES, Port
from torch_tpu.ir.errors import TpuError


class Layer(nn.Module):
    """One node. Each of `slots` says where an argument of `run` comes from, as (source, detail)."""

    device: torch.device | None = None  # where it has been moved, for the tensors that it makes from numbers

    def __init__(
        self, name: str, run: Callable[..., Any], slots: Sequence[tuple[str, Any]], attributes: dict[str, Any]
    ) -> None:
        super().__init__()
        self._tpu_name = name
        self._tpu_outputs: tuple[str, ...] = ()  # the file's names for its results, if they are tensors
        self.run = run
        self.slots = tuple(slots)
        self.attributes = attributes

    def forward(self, *values: Any) -> Any:
        args, taken = [], 0
        for source, detail in self.slots:
            if source == "literal":
                args.append(detail)
            elif source == "buffer":
                args.append(getattr(self, detail))
            else:
                value, taken = values[taken], taken + 1
                if source == "sizes_as_tensor":
                    value = torch.tensor(value, dtype=detail).to(device=self.device)
                args.append(value.tolist() if source == "tensor_as_list" else value)
        return self.run(*args, **self.attributes)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Layer":
        self.device = fn(torch.empty(0, device=self.device)).device
        if "device" in self.attributes:
            self.attributes["device"] = self.device
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self._tpu_name!r}, {self.run.__name__}"


class Choice(nn.Module):
    """An If node. Exporters choose by a size, which is known while tracing."""

    def __init__(self, then_branch: nn.Module, else_branch: nn.Module) -> None:
        super().__init__()
        self.then_branch, self.else_branch = then_branch, else_branch

    def forward(self, condition: Any, *captured: Any) -> Any:
        return self.then_branch(*captured) if only_value(condition) else self.else_branch(*captured)


class OnnxModel(FileModel):
    """Checks a call against the file's declared inputs, and runs its nodes."""

    def __init__(self, nodes: nn.Module, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        super().__init__()
        self.nodes = nodes
        self.input_names = tuple(port.name for port in inputs)
        self.input_shapes = tuple(port.shape for port in inputs)
        self.input_dtypes = tuple(DTYPES[port.element_type] for port in inputs)
        self.output_names = tuple(port.name for port in outputs)

    def forward(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        given = self._in_order("ONNX", args, kwargs)
        results = self.nodes(*[self._checked(index, x) for index, x in enumerate(given)])
        return results[0] if len(results) == 1 else results

    def _checked(self, index: int, x: Any) -> torch.Tensor:
        name, shape, dtype = self.input_names[index], self.input_shapes[index], self.input_dtypes[index]
        if not isinstance(x, torch.Tensor):
            raise TpuError(f"The input {name!r} is a {type(x).__name__}. Pass a torch tensor.")
        if x.dtype != dtype and (x.is_floating_point() != dtype.is_floating_point or dtype.itemsize == 1):
            raise TpuError(f"The input {name!r} is {x.dtype}, and the ONNX file declares {dtype}. Convert it.")
        # An exporter writes fixed sizes into reshapes too, so that another size could run and be wrong.
        if shape is not None and (
            x.dim() != len(shape) or any(isinstance(size, int) and x.shape[i] != size for i, size in enumerate(shape))
        ):
            raise TpuError(
                f"The input {name!r} has the shape {list(x.shape)}, and the ONNX file declares {list(shape)}. "
                "Pass that shape, or export the model with dynamic axes."
            )
        return x if x.dtype == dtype else x.to(dtype)
