"""The op set. Each op states its rules, the input that an output tile needs, and how large its terms can be.

An arithmetic op has float inputs and an `Affine` epilogue, or integer inputs and a `Requant`. Integer inputs count as
q − zero_point, so padding counts as 0. Float ops compute in f32, whatever their storage. `device_sim/reference/` is
the specification of each op's arithmetic.
"""

from torch_tpu.ir.ops.base import KINDS, Op, Reads, Rules
from torch_tpu.ir.ops.elementwise import (
    FORMULA_ARITY,
    MAX_FORMULA_STEPS,
    TURN,
    Convert,
    Div,
    Formula,
    Lookup,
    Mul,
    Pairwise,
    Select,
    Step,
    WeightedSum,
    log_entry,
    table_points,
)
from torch_tpu.ir.ops.movement import Concat, Gather, Movement, Reshape, Strided
from torch_tpu.ir.ops.reductions import (
    EXP2_BITS,
    EXP2_CUBIC,
    NORM_BITS,
    SOFTMAX_BITS,
    MatMul,
    Norm,
    Reduce,
    RowWise,
    Softmax,
    Sort,
)
from torch_tpu.ir.ops.scatter import Scatter
from torch_tpu.ir.ops.tflite import Logistic, StagedSum, TfliteSoftmax
from torch_tpu.ir.ops.windows import Conv, Pool, Resample, Windowed

__all__ = [
    "EXP2_BITS",
    "EXP2_CUBIC",
    "FORMULA_ARITY",
    "KINDS",
    "MAX_FORMULA_STEPS",
    "NORM_BITS",
    "SOFTMAX_BITS",
    "TURN",
    "Concat",
    "Conv",
    "Convert",
    "Div",
    "Formula",
    "Gather",
    "Logistic",
    "Lookup",
    "MatMul",
    "Movement",
    "Mul",
    "Norm",
    "Op",
    "Pairwise",
    "Pool",
    "Reads",
    "Reduce",
    "Resample",
    "Reshape",
    "RowWise",
    "Rules",
    "Scatter",
    "Select",
    "Softmax",
    "Sort",
    "StagedSum",
    "Step",
    "Strided",
    "TfliteSoftmax",
    "WeightedSum",
    "Windowed",
    "log_entry",
    "table_points",
]
