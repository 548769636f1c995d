"""Which kernels run each op."""

from collections.abc import Callable
from typing import Any

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.kernels import convert, elementwise, formula, lookup, reduce, rowwise, sort, tflite
from torch_tpu.device_sim.kernels.launch import Launcher
from torch_tpu.device_sim.kernels.windowed import channelwise, matrix
from torch_tpu.ir import ops

LAUNCHERS: dict[type[ops.Op], Callable[[Any, Isa], Launcher]] = {
    ops.Conv: lambda op, isa: (channelwise.channelwise_launcher if op.depthwise else matrix.conv_launcher)(op, isa),
    ops.Pool: channelwise.channelwise_launcher,
    ops.MatMul: matrix.matmul_launcher,
    ops.Reduce: reduce.reduce_launcher,
    ops.Sort: sort.sort_launcher,
    ops.Resample: reduce.resample_launcher,
    ops.WeightedSum: elementwise.arithmetic_launcher,
    ops.Mul: elementwise.arithmetic_launcher,
    ops.Div: elementwise.arithmetic_launcher,
    ops.Pairwise: elementwise.pairwise_launcher,
    ops.Select: elementwise.select_launcher,
    ops.Lookup: lookup.lookup_launcher,
    ops.Formula: formula.formula_launcher,
    ops.Softmax: rowwise.softmax_launcher,
    ops.Norm: rowwise.norm_launcher,
    ops.Convert: convert.convert_launcher,
    ops.StagedSum: tflite.staged_sum_launcher,
    ops.TfliteSoftmax: tflite.softmax_launcher,
    ops.Logistic: tflite.logistic_launcher,
}
