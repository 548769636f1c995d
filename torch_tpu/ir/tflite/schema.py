"""The generated classes of TFLite's flatbuffer schema, which an optional package provides."""

from types import ModuleType

from torch_tpu.ir.errors import TpuError

MISSING_EXTRA = 'needs the tflite extra. In the torch_tpu folder, run: pip install ".[tflite]"'


def load_schema() -> ModuleType:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError as error:
        raise TpuError(f"Reading or writing a .tflite file {MISSING_EXTRA}") from error
    return schema_py_generated


def enum_names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}
