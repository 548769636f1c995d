"""Reads a TFLite file into an `nn.Module`."""

from torch import nn

from torch_tpu.importers.tflite.building import build_model
from torch_tpu.importers.tflite.reading import read_graph
from torch_tpu.ir.files import FileLike, file_name


def from_tflite(path: FileLike) -> nn.Module:
    """The model in a .tflite file, in eval mode. It takes and returns real values in the file's layout.

    It returns one tensor or a tuple, and has the attributes `input_names`, `input_shapes`, `input_dtypes` and
    `output_names`. An int8 file needs no calibration, and computes TFLite-Micro's integers, eagerly and on any target.
    """
    return build_model(read_graph(path), file_name(path)).eval()
