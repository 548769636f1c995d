"""Reads an ONNX file into an `nn.Module` of plain torch ops.

The onnx package is optional, so only this file and `errors` may be imported without it.
"""

import importlib.util

from torch import nn

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike


def from_onnx(path: PathLike) -> nn.Module:
    """The model in an ONNX file, in eval mode. It takes the file's inputs, in order or by name.

    It returns one tensor or a tuple, and has the attributes `input_names`, `input_shapes`, `input_dtypes` and
    `output_names`. The scales of a QDQ or QLinear file are kept.
    """
    if importlib.util.find_spec("onnx") is None:
        raise TpuError('from_onnx needs the onnx package. In the torch_tpu folder, run: pip install ".[onnx]"')
    from torch_tpu.importers.onnx.building import build_model
    from torch_tpu.importers.onnx.reading import read_graph
    from torch_tpu.importers.onnx.simplifying import simplify

    return build_model(simplify(read_graph(path), str(path))).eval()
