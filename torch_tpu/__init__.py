"""A torch.compile backend for an integer tensor processor and its simulator.

The names here are the public API. They load on first use, so importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_tpu import testing
    from torch_tpu.backend.calibration import calibrate
    from torch_tpu.backend.comparison import compare
    from torch_tpu.backend.export import export
    from torch_tpu.backend.inspection import Coverage, explain
    from torch_tpu.backend.precision_search import search_precision
    from torch_tpu.backend.refinement import refine
    from torch_tpu.diagnostics.comparison import Comparison
    from torch_tpu.frontend.brevitas_import import from_brevitas
    from torch_tpu.frontend.onnx_import import from_onnx
    from torch_tpu.ir.errors import TpuError
    from torch_tpu.ir.target import Target
    from torch_tpu.program import Program, load
    from torch_tpu.quant.table import CalibrationTable

_HOMES = {
    "CalibrationTable": "quant.table",
    "Comparison": "diagnostics.comparison",
    "Coverage": "backend.inspection",
    "Program": "program",
    "Target": "ir.target",
    "TpuError": "ir.errors",
    "calibrate": "backend.calibration",
    "compare": "backend.comparison",
    "explain": "backend.inspection",
    "export": "backend.export",
    "from_brevitas": "frontend.brevitas_import",
    "from_onnx": "frontend.onnx_import",
    "load": "program",
    "refine": "backend.refinement",
    "search_precision": "backend.precision_search",
}

__all__ = [
    "CalibrationTable",
    "Comparison",
    "Coverage",
    "Program",
    "Target",
    "TpuError",
    "calibrate",
    "compare",
    "explain",
    "export",
    "from_brevitas",
    "from_onnx",
    "load",
    "refine",
    "search_precision",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("torch_tpu.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'torch_tpu' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torch_tpu.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
