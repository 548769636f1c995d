"""How each op calls its C kernel. A module here goes with the header of its name in `files/kernels/`."""

from torch_tpu.exporters.c.kernels import channelwise, conv, elementwise, reductions, tflite  # noqa: F401 (each registers)
from torch_tpu.exporters.c.kernels.layers import Layer, Tile, layer_of

__all__ = ["Layer", "Tile", "layer_of"]
