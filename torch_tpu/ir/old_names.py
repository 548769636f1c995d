"""Lets pickles from release 0.1 open. A pickle names the module of each class in it, and some modules have moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Modules and packages that a pickle can name, by their old names.
_MOVED = {
    "torch_tpu.backend.inspection": "torch_tpu.tools.inspection",
    "torch_tpu.backend.options": "torch_tpu.compiler.options",
    "torch_tpu.backend.pipeline": "torch_tpu.compiler.pipeline",
    "torch_tpu.exporters.c_source": "torch_tpu.exporters.c.source",
    "torch_tpu.frontend.brevitas_import": "torch_tpu.importers.brevitas",
    "torch_tpu.frontend.onnx_import": "torch_tpu.importers.onnx",
    "torch_tpu.quant.histogram": "torch_tpu.quant.calibration.histogram",
    "torch_tpu.quant.observer": "torch_tpu.quant.calibration.observer",
    "torch_tpu.quant.ranges": "torch_tpu.quant.calibration.ranges",
    "torch_tpu.quant.table": "torch_tpu.quant.calibration.table",
}


def _new_name(name: str) -> str | None:
    moved = (new + name.removeprefix(old) for old, new in _MOVED.items() if f"{name}.".startswith(f"{old}."))
    return next(moved, None)


class _Forwarder:
    """Imports an old name as an empty package that looks up every attribute in the new module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = importlib.import_module(str(_new_name(module.__name__))).__getattribute__


def install() -> None:
    sys.meta_path.append(_Forwarder())
