import pytest
import torch

from tests.fx_passes.passes import calls, traced
from tests.harness import assert_near
from torch_tpu.fx_ir.graph import inputs_of, op_name, outputs_of, run
from torch_tpu.fx_passes.partition import partition


def stages_of(function, refused):
    """Each stage's side and ops. Run in turn, the stages must give eager's numbers."""
    x = torch.randn(3, 4)
    graph = traced(function, x)
    stages = partition(graph, {n for n in graph.nodes if n.op == "call_function" and op_name(n.target) in refused})
    values = dict(zip(inputs_of(graph), [x], strict=True))
    torch.manual_seed(1)
    for stage in stages:
        values.update(zip(stage.outputs, run(stage.graph, [values[node] for node in stage.inputs]), strict=True))
    torch.manual_seed(1)
    assert_near([values[node] for node in outputs_of(graph)], function(x), 0)
    return [("host" if stage.on_host else "device", *calls(stage.graph)) for stage in stages]


def test_a_refused_op_parts_two_programs():
    found = stages_of(lambda x: (y := x.sin()).cumsum(0).cos() + y, {"cumsum"})
    assert found == [("device", "sin"), ("host", "cumsum"), ("device", "cos", "add")]


def test_refused_ops_side_by_side_share_one_trip_to_the_host():
    found = stages_of(lambda x: x.sin().cumsum(0) + x.cos().cumsum(1), {"cumsum"})
    assert found == [("device", "sin", "cos"), ("host", "cumsum", "cumsum"), ("device", "add")]


def test_the_results_of_one_op_are_taken_apart_where_it_runs():
    found = stages_of(lambda x: (pair := x.cummax(0)).values * pair.indices, {"cummax"})
    assert found == [("host", "cummax", "getitem", "getitem"), ("device", "mul")]


@pytest.mark.parametrize(("refused", "side"), [(set(), "device"), ({"sin", "cos"}, "host")])
def test_a_graph_of_one_kind_stays_whole(refused, side):
    assert stages_of(lambda x: x.sin().cos(), refused) == [(side, "sin", "cos")]


def test_random_numbers_are_drawn_in_eagers_order():
    found = stages_of(lambda x: (torch.rand_like(x.sin()), torch.randn_like(x)), {"rand_like", "randn_like"})
    assert found == [("device", "sin"), ("host", "rand_like", "randn_like")]
