"""Each of the five passes that choose types, alone, on small graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_tpu
from tests.fx_passes.passes import traced
from tests.harness import TOLERANCE, Model, calibrated, check, tpu
from torch_tpu import Target
from torch_tpu.backend.observations import Collector
from torch_tpu.compiler.pipeline import observed
from torch_tpu.compiler.simplify import simplify
from torch_tpu.device_sim import reference
from torch_tpu.ir.tensors import DType
from torch_tpu.lowering.lower import lower
from torch_tpu.quant.calibration.contents import Contents, Widening
from torch_tpu.quant.materialise import Materialiser
from torch_tpu.quant.policy import Policy
from torch_tpu.quant.types.constraints import Constraints, Need, Role
from torch_tpu.quant.types.convert import convert
from torch_tpu.quant.types.ranges import Ranges
from torch_tpu.quant.types.solve import solve
from torch_tpu.quant.weights.cache import WeightCache

EDGE = Target.preset("edge")
ONLY_INT8 = replace(EDGE, precisions=("int8",))
A, B, C = (nn.Linear(16, 16).requires_grad_(False) for _ in range(3))


def ranges_of(function, x=None, target=EDGE, widenings=lambda source: (), **options):
    x = torch.randn(64, 16) if x is None else x
    graph, collector = traced(function, x), Collector()
    Collector.run(observed(graph, collector.record), [x])
    source = lower(simplify(graph, True)).graph
    table = replace(Contents.of(collector.observations, "minmax", "", ""), widenings=widenings(source))
    return Ranges(source, Policy(target, calibration=table, **{"equalise": False, **options}))


def of_kind(ranges, kind):
    return [op for op in ranges.source.ops if op.kind == kind]


def normed(x):
    return B(F.layer_norm(x + A(x), (16,))).softmax(-1)


def test_ranges_are_what_calibration_saw():
    ranges = ranges_of(lambda x: B(A(x).relu()), x := torch.randn(64, 16))
    assert ranges.intervals[of_kind(ranges, "conv")[0].output] == pytest.approx((0, A(x).max().item()))
    assert not ranges.whole


def test_ranges_pass_through_what_only_moves_values():
    ranges = ranges_of(lambda x: B(A(x).flip(0).repeat(2, 1)), x := torch.randn(64, 16))
    assert ranges.seen(of_kind(ranges, "conv")[1].inputs[0]) == pytest.approx([end.item() for end in A(x).aminmax()])


def test_ranges_know_an_integer_that_is_held_in_a_float():
    ranges = ranges_of(lambda x: x.argmax(1).float().sqrt())
    assert of_kind(ranges, "formula")[0].inputs[0] in ranges.whole


def test_constraints_follow_what_each_op_reads():
    ranges = ranges_of(normed)
    needs = Constraints(ranges).needs
    assert Need.FINE in needs[of_kind(ranges, "norm")[0].inputs[0]]
    assert needs[of_kind(ranges, "conv")[1].inputs[0]] == {Need.MATRIX}
    assert needs[ranges.source.graph.outputs[0].tensor] == {Need.OUTPUT}


def test_constraints_follow_the_target():
    assert not any(Need.FINE in needs for needs in Constraints(ranges_of(normed, target=ONLY_INT8)).needs.values())


@pytest.mark.parametrize(("precision", "role"), [("int8", Role.INTEGER), ("bf16", Role.FLOAT)])
def test_constraints_follow_the_precision(precision, role):
    ranges = ranges_of(A, precision=precision)
    assert Constraints(ranges).of[of_kind(ranges, "conv")[0]].role is role


def test_solving_gives_joined_tensors_one_grid():
    ranges = ranges_of(lambda x: C(torch.cat([A(x), 2 * B(x)])))
    written, (join,) = solve(Constraints(ranges)).written, of_kind(ranges, "concat")
    assert len({written[x] for x in (*join.inputs, join.output)}) == 1


@pytest.mark.parametrize(("bits", "dtype"), [(None, DType.U8), (16, DType.I16), (32, DType.I32)])
def test_solving_takes_the_cheapest_type_that_meets_the_need(bits, dtype):
    def widenings(source):
        return (Widening(source.key(source.ops[0].output), False, bits, 1.0),) if bits else ()

    ranges = ranges_of(lambda x: B(A(x).relu()), widenings=widenings)
    assert solve(Constraints(ranges)).written[ranges.source.ops[0].output].type.dtype is dtype


def two_readers(x):
    return B(y := A(x)) + F.layer_norm(y, (16,))


@pytest.mark.parametrize(("function", "conversions"), [(lambda x: B(A(x).relu()), 0), (two_readers, 1)])
def test_converting_adds_an_op_only_where_readers_disagree(function, conversions):
    ranges = ranges_of(function)
    typed = convert(ranges.source, solve(Constraints(ranges)), WeightCache())
    assert len(typed.graph.ops) == len(ranges.source.ops) + conversions


def test_materialising_changes_no_type_and_keeps_the_numbers():
    ranges = ranges_of(two_readers, x := torch.randn(64, 16))
    typed = convert(ranges.source, solve(Constraints(ranges)), cache := WeightCache())
    graph = Materialiser(typed, ranges.policy, cache).graph(typed.graph)
    assert [op.output.type for op in graph.ops] == [op.output.type for op in typed.graph.ops]
    np.testing.assert_allclose(reference.run(graph, [x.numpy()])[0], two_readers(x), atol=0.08)


def test_each_pass_is_printed(tmp_path):
    calibrated(nn.Sequential(A).eval(), x := torch.randn(4, 16), dump_dir=tmp_path)(x)
    texts = [next(tmp_path.glob(f"*_{name}.txt")).read_text() for name in ("ranges", "constraints", "solution")]
    assert "calibrated" in texts[0] and "needed as: output" in texts[1] and "u8" in texts[2]
    assert all("conv(" in next(tmp_path.glob(f"*_{name}.txt")).read_text() for name in ("converted", "ops"))


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_target_with_only_int8_gets_no_wider_tensor(precision):
    model, x = Model(lambda m, x: normed(x), a=A, b=B), torch.randn(64, 16)
    program = check(model, x, precision=precision, tolerance=TOLERANCE["int8"], target=ONLY_INT8)
    assert {x.dtype for op in program.ops for x in op.inputs} == {DType.U8}


def test_a_precision_that_the_target_lacks_is_refused():
    with pytest.raises(torch_tpu.TpuError, match="has no int16"):
        tpu(A, target=ONLY_INT8, overrides={"*": "int16"})
