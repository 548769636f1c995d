"""Reading a classifier's outputs."""

import numpy as np

from torch_tpu.ir.errors import TpuError
from torch_tpu.program import PortInfo, Program, run_arrays


def first_output(program: Program, arrays: list[np.ndarray]) -> np.ndarray:
    """Samples are scored apart, so each batch starts from the initial states."""
    program.reset()
    return real_output(program.outputs[0], run_arrays(program, arrays)[0])


def real_output(port: PortInfo, y: np.ndarray) -> np.ndarray:
    """Integer outputs may have a scale for each channel, so they cannot be ranked as they are."""
    if "float" in port.dtype:
        return y
    scale = np.reshape(port.scale, [-1 if axis == port.channel_axis else 1 for axis in range(y.ndim)] or ())
    return (y.astype(np.float64) - port.zero_point) * scale


def class_scores(y: np.ndarray, batch_size: int) -> np.ndarray:
    """A row for each sample."""
    rows = y.reshape(batch_size, -1) if y.size % batch_size == 0 else y
    if rows.ndim != 2 or rows.shape[1] < 2 or rows.shape[1] not in y.shape or len(rows) != batch_size:
        raise TpuError(
            f"The first output has the shape {list(y.shape)}, not a row of class scores for each sample. "
            "Use `compare` for models that do not classify."
        )
    return rows


def best_classes(scores: np.ndarray, count: int) -> np.ndarray:
    """Of equal scores the first wins, as in argmax. NaN comes last."""
    return np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
