"""Layers that integers cannot compute, which are refused by name before any scale is chosen."""

import numpy as np

from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import Affine
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.tensors import Tensor
from torch_tpu.quant.policy import FLOATS
from torch_tpu.quant.types.survey import Survey

# Where terms computed in 8 bits cancel to this fraction of their size, a tenth of the result is rounding error.
_CANCELLATION = 24


def refuse_hopeless_layers(survey: Survey) -> None:
    for op in survey.ops:
        if survey.precision[op] in FLOATS:
            continue
        if isinstance(op, ops.Conv) and not np.isfinite(op.weight.data).all():  # type: ignore[arg-type]
            raise TpuError(f"{survey.layer(op.output)}: its weights are not finite. Repair them, or keep it in float.")
        if (
            isinstance(op, ops.WeightedSum)
            and not survey.trained
            and (ratio := _cancellation(survey, op)) > _CANCELLATION
        ):
            names = [survey.layer(x).name for x in (*op.inputs, op.output)]
            raise TpuError(
                f"{survey.layer(op.output)}: its inputs cancel to 1/{ratio:.0f} of their size, which leaves mostly "
                f"their rounding errors. Keep these layers in float, with overrides={dict.fromkeys(names, 'f32')}, "
                "and those before them if need be."
            )


def _cancellation(survey: Survey, op: ops.WeightedSum) -> float:
    """How many times the result both terms of a sum are, if either comes from a layer with integer weights."""
    if len(set(op.inputs)) != 2 or not all(x in survey.entries for x in (*op.inputs, op.output)):
        return 1.0
    assert isinstance(op.epilogue, Affine)
    result = survey.magnitude(op.output)
    if (
        not result
        or result in np.abs(np.array(op.epilogue.clamp, np.float32))
        or not any(_is_coarse(survey, x) for x in op.inputs)
    ):
        return 1.0
    gains = np.abs(op.epilogue.scale).min(1)
    return min(float(gain) * survey.magnitude(x) for gain, x in zip(gains, op.inputs, strict=True)) / result


def _is_coarse(survey: Survey, x: Tensor) -> bool:
    producer = survey.producer.get(x)
    while isinstance(producer, ops.Reshape | ops.Strided | ops.Formula | ops.Pool):
        producer = survey.producer.get(producer.inputs[0])
    return isinstance(producer, ops.Conv) and survey.precision[producer] not in FLOATS
