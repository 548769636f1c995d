"""The specification: each op on whole tensors, in plain NumPy with wide integers. The kernels share none of it."""

from torch_tpu.device_sim.reference import (  # noqa: F401 (each registers its ops)
    elementwise,
    movement,
    reductions,
    scatter,
    tflite,
    windows,
)
from torch_tpu.device_sim.reference.arithmetic import dequantise, quantise, shift_round
from torch_tpu.device_sim.reference.graphs import download, run, run_op, run_stored, upload

__all__ = ["dequantise", "download", "quantise", "run", "run_op", "run_stored", "shift_round", "upload"]
