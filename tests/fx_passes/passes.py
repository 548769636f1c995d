"""Runs passes alone on a traced model, and checks that they keep what it computes."""

import torch

from tests.harness import assert_near
from torch_tpu.frontend.naming import Namer
from torch_tpu.frontend.tracer import Tracer
from torch_tpu.fx_ir.graph import duplicate, op_name, run
from torch_tpu.fx_passes.fold_constants import fold_constants
from torch_tpu.lowering.lower import KEPT


def traced(model, *inputs):
    """The float graph of a model or function, whose weights are constants."""

    def outputs(*values):
        result = model(*values)
        return result if isinstance(result, tuple) else (result,)

    return Tracer(KEPT, Namer()).trace(outputs, inputs, {}).graph


def calls(graph):
    return [op_name(node.target) for node in graph.nodes if node.op == "call_function"]


def rewritten(passes, model, *inputs):
    """The graph after constant folding and these passes. It and the traced one must give eager's numbers."""
    original = traced(model, *inputs)
    graph = duplicate(original)
    for rewrite in (fold_constants, *passes):
        rewrite(graph)
    graph.lint()
    with torch.no_grad():
        expected = model(*inputs)
        for each in (graph, original):
            assert_near(run(each, inputs), expected, 2e-6)
    return graph
