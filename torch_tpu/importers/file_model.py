"""What every model that comes from a file has: ports with the file's own names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from torch_tpu.ir.errors import TpuError, suggestion


class FileModel(nn.Module):
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    @property
    def _tpu_ports(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """An exported program keeps these names."""
        return self.input_names, self.output_names

    def _in_order(self, kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = self.input_names
        for name in kwargs:
            if name not in names:
                raise TpuError(f"The {kind} model has no input {name!r}. {suggestion(name, names)}")
        if len(args) + len(kwargs) != len(names) or any(name not in kwargs for name in names[len(args) :]):
            raise TpuError(f"The {kind} model takes the inputs {list(names)}. Pass each once, in order or by name.")
        return [*args, *(kwargs[name] for name in names[len(args) :])]
