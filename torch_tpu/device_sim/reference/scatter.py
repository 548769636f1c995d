"""Writing at run-time positions."""

from torch_tpu.device_sim.reference.arithmetic import Array, compute
from torch_tpu.ir.ops import Scatter


@compute.register
def _scatter(op: Scatter, base: Array, positions: Array, update: Array) -> Array:
    if positions.min() < 0 or positions.max() >= base.shape[op.axis]:
        raise op.index_error()
    result = base.copy()
    for position, values in zip(positions, update.swapaxes(0, op.axis), strict=True):
        result.swapaxes(0, op.axis)[position] = values
    return result
