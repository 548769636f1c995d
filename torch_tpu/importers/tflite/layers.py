"""The modules that an imported model is made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torch_tpu.fx_ir.fake_quant import fake_quant
from torch_tpu.importers.file_model import FileModel
from torch_tpu.importers.tflite.graph import Operand, Operator
from torch_tpu.importers.tflite.integer_layer import describe, tflite_layer
from torch_tpu.importers.tflite.real_ops import REAL, Options
from torch_tpu.ir.errors import TpuError


class Layer(nn.Module):
    """One operator. It is called with the operands that are computed, and holds the others as buffers."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._tpu_name = name

    def extra_repr(self) -> str:
        return repr(self._tpu_name)

    def keep(self, name: str, values: Any) -> str:
        self.register_buffer(name, torch.tensor(values))
        return name


class IntegerLayer(Layer):
    def __init__(self, name: str, operator: Operator) -> None:
        super().__init__(name)
        self.description = describe(operator)
        constants = ((index, x.data) for index, x in enumerate(operator.inputs) if x and x.data is not None)
        self.constants = tuple(self.keep(f"operand_{index}", data) for index, data in constants)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return tflite_layer(list(inputs), [getattr(self, name) for name in self.constants], self.description)


class RealLayer(Layer):
    """If its output is quantised, it only moves or picks values, and `snap` says that they keep their grid."""

    def __init__(self, name: str, operator: Operator, options: Options) -> None:
        super().__init__(name)
        self.options, self.slots = options, tuple(self._slot(index, x) for index, x in enumerate(operator.inputs))
        self.grid = None
        if operator.output.is_quantised:
            kind = operator.output.type
            self.keep("scale", kind.scale)
            self.keep("zero_point", float(kind.zero_point))
            self.grid = kind.qmin, kind.qmax

    def _slot(self, index: int, x: Operand | None) -> tuple[str, Any]:
        if x is None:
            return "literal", None
        if x.data is None:
            return "computed", None
        if x.dtype in ("int32", "int64") and not x.scales:
            return "literal", x.data.tolist()
        return "buffer", self.keep(f"operand_{index}", x.real)

    def forward(self, *inputs: torch.Tensor) -> Any:
        args, taken = [], 0
        for source, detail in self.slots:
            if source == "computed":
                detail, taken = inputs[taken], taken + 1
            args.append(getattr(self, detail) if source == "buffer" else detail)
        y = REAL[self.options["kind"]](self.options, *args)
        return self.snap(y) if isinstance(y, torch.Tensor) else [self.snap(part) for part in y]

    def snap(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.grid is None else fake_quant(y, self.scale, self.zero_point, *self.grid, "half_even")


class TfliteModel(FileModel):
    """Checks a call against the file's inputs, and runs its layers."""

    def __init__(
        self, layers: nn.Module, inputs: dict[str, Operand], output_names: Sequence[str], any_batch: bool
    ) -> None:
        super().__init__()
        self.layers, self.any_batch = layers, any_batch
        self.input_names, self.output_names = tuple(inputs), tuple(output_names)
        self.input_shapes = tuple(x.shape for x in inputs.values())
        self.input_dtypes = tuple(torch_dtype(x) for x in inputs.values())

    def forward(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        given = self._in_order("TFLite", args, kwargs)
        results = self.layers(*[self._checked(index, x, given[0]) for index, x in enumerate(given)])
        return results[0] if len(results) == 1 else results

    def _checked(self, index: int, x: Any, first: torch.Tensor) -> torch.Tensor:
        name, shape, dtype = self.input_names[index], self.input_shapes[index], self.input_dtypes[index]
        if not isinstance(x, torch.Tensor):
            raise TpuError(f"The input {name!r} is a {type(x).__name__}. Pass a torch tensor.")
        if x.is_floating_point() != dtype.is_floating_point:
            wanted = "real values as floats, even for a quantised file" if dtype.is_floating_point else "integers"
            raise TpuError(f"The input {name!r} is {x.dtype}. Pass {wanted}.")
        if tuple(x.shape) != ((*first.shape[:1], *shape[1:]) if self.any_batch else shape) or not x.numel():
            batches = ", with any one batch size" if self.any_batch else ""
            raise TpuError(
                f"The input {name!r} has the shape {list(x.shape)}, and the TFLite file declares {list(shape)}. "
                f"Pass that shape{batches}. TFLite's images have their channels last."
            )
        return x.to(dtype)


def torch_dtype(x: Operand) -> torch.dtype:
    """The type in which a module passes the tensor on."""
    return torch.float32 if x.is_quantised else getattr(torch, x.dtype)
