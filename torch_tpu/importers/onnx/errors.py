"""The importer's own error, which can be caught without the onnx package."""

from collections.abc import Sequence

from torch_tpu.ir.errors import TpuError


class UnsupportedOnnx(TpuError):
    """`problems` holds a (feature, node or value name) for each place that cannot be imported."""

    def __init__(self, message: str, problems: Sequence[tuple[str, str]] = (), remedy: str = "") -> None:
        super().__init__(message)
        self.problems, self.remedy = list(problems), remedy
