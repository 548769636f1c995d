"""An ONNX file's values from ONNX Runtime, which shares no code with our importer."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from torch_tpu.ir.errors import TpuError


def run_file(path: Path, feeds: Mapping[str, np.ndarray], wanted: Iterable[str]) -> dict[str, np.ndarray]:
    """The file's outputs, and those of the `wanted` values that its main graph computes. Nothing is fused."""
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise TpuError("This needs ONNX Runtime. Install it with: pip install onnxruntime") from error
    model = onnx.load(path, format="protobuf", load_external_data=False)
    computed = {name for node in model.graph.node for name in node.output} - {y.name for y in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted) if name in computed)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        values = session.run(None, dict(feeds))
    except Exception as error:  # its errors share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TpuError(f"ONNX Runtime cannot run {path}: {cause:.400}. Upgrade it, or leave that stage out.") from error
    return {y.name: value for y, value in zip(session.get_outputs(), values, strict=True)}
