"""The ONNX ops as torch functions. Importing this package registers them all."""

from torch_tpu.importers.onnx.ops import (  # noqa: F401
    elementwise,
    indexing,
    matrices,
    movement,
    normalisation,
    quantisation,
    randomness,
    recurrent,
    reductions,
    resize,
    sampling,
    signals,
    windows,
)
