"""A torch.compile backend for an integer tensor processor and its simulator.

The names here are the public API. They load on first use, so importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_tpu.ir import old_names

if TYPE_CHECKING:
    from torch_tpu import testing
    from torch_tpu.diagnostics.comparison import Comparison
    from torch_tpu.frontend.decompositions import register_decomposition
    from torch_tpu.importers.brevitas import from_brevitas
    from torch_tpu.importers.onnx import from_onnx
    from torch_tpu.importers.tflite import from_tflite
    from torch_tpu.ir.errors import TpuError
    from torch_tpu.ir.target import Target
    from torch_tpu.program import Program, load
    from torch_tpu.quant.calibration.table import CalibrationTable
    from torch_tpu.tools.calibration import calibrate
    from torch_tpu.tools.comparison import compare
    from torch_tpu.tools.export import export
    from torch_tpu.tools.inspection import Coverage, explain
    from torch_tpu.tools.quantizer import Quantizer
    from torch_tpu.tools.tuning.precision_search import search_precision
    from torch_tpu.tools.tuning.refinement import refine

_HOMES = {
    "CalibrationTable": "quant.calibration.table",
    "Comparison": "diagnostics.comparison",
    "Coverage": "tools.inspection",
    "Program": "program",
    "Quantizer": "tools.quantizer",
    "Target": "ir.target",
    "TpuError": "ir.errors",
    "calibrate": "tools.calibration",
    "compare": "tools.comparison",
    "explain": "tools.inspection",
    "export": "tools.export",
    "from_brevitas": "importers.brevitas",
    "from_onnx": "importers.onnx",
    "from_tflite": "importers.tflite",
    "load": "program",
    "refine": "tools.tuning.refinement",
    "register_decomposition": "frontend.decompositions",
    "search_precision": "tools.tuning.precision_search",
}

__all__ = [
    "CalibrationTable",
    "Comparison",
    "Coverage",
    "Program",
    "Quantizer",
    "Target",
    "TpuError",
    "calibrate",
    "compare",
    "explain",
    "export",
    "from_brevitas",
    "from_onnx",
    "from_tflite",
    "load",
    "refine",
    "register_decomposition",
    "search_precision",
    "testing",
]

old_names.install()


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("torch_tpu.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'torch_tpu' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torch_tpu.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
