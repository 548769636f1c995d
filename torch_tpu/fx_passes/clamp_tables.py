"""Clamps a function that only a trained quantiser reads to that quantiser's range, which changes no result.

With no calibration, all that is known of an accumulator is its worst case, hundreds of times its usual size. A clamped
function is flat over nearly all of that, so its table can spend 16 bits on the part that matters.
"""

from torch import fx

from torch_tpu.fx_ir.composites import Pointwise
from torch_tpu.fx_ir.fake_quant import FAKE_QUANT, real_range
from torch_tpu.fx_ir.graph import add_call, aten, duplicate, op_of, operand, outputs_of, rewrite
from torch_tpu.ir.ops import MAX_FORMULA_STEPS, Step


def clamp_tables(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if op_of(node) is not FAKE_QUANT or (bounds := real_range(node, margin=1)) is None:
            continue
        table = operand(node)
        if isinstance(table.target, Pointwise) and len(table.users) == 1:
            clamped = _clamped(table.target, *bounds)
            if len(clamped.steps) <= MAX_FORMULA_STEPS:
                rewrite(table, clamped, dict(table.kwargs))


def _clamped(function: Pointwise, low: float, high: float) -> Pointwise:
    graph, last = duplicate(function.graph), len(function.steps)
    (result,) = outputs_of(graph)
    with graph.inserting_after(result):
        clamp = add_call(graph, aten.clamp.default, {"self": result, "min": low, "max": high}, **result.meta)
    graph.output_node().args = ([clamp],)
    bounds = Step("const", (), low), Step("const", (), high)
    return Pointwise(
        graph, (*function.steps, *bounds, Step("max", (last, last + 1)), Step("min", (last + 3, last + 2)))
    )
