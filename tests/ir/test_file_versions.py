"""A program file states the first version that can say all of it."""

import dataclasses

import numpy as np
import pytest

from tests.planned import planned_cnn
from torch_tpu.ir import ops
from torch_tpu.ir.formats import program_file
from torch_tpu.ir.formats.records import Writer
from torch_tpu.ir.graph import Graph, State
from torch_tpu.ir.tensors import DType, Tensor, TensorType
from torch_tpu.program import Program

SHORT, WIDE = (Tensor("x", (4,), TensorType.plain(dtype)) for dtype in (DType.I16, DType.I32))


def test_a_program_with_nothing_new_is_of_version_1(tmp_path):
    Program(planned_cnn()).save(tmp_path / "p.tpu")
    document, _ = program_file.unseal(tmp_path / "p.tpu")
    assert document["version"] == 1 and list(document["graph"]) == ["inputs", "ops", "outputs"]


@pytest.mark.parametrize(
    ("value", "is_old"),
    [
        (Graph((), (), ()), True),
        (Graph((), (), (), writes=(0,)), False),
        (State.of("h", np.zeros(3)), False),
        (ops.Norm(inputs=(SHORT,), outputs=(SHORT,), centre=True, eps=0), True),
        (ops.Norm(inputs=(WIDE,), outputs=(SHORT,), centre=True, eps=0), False),
        (ops.Lookup(inputs=(SHORT,), outputs=(WIDE,), table=np.zeros(257, np.int32)), False),
        (ops.Pairwise(function="max"), True),
        (ops.Pairwise(function="hypot"), False),
        (dataclasses.make_dataclass("Later", [("size", int, 0)])(), False),
    ],
)
def test_a_new_class_field_word_or_width_needs_a_later_version(value, is_old):
    writer = Writer()
    writer.record(value)
    assert writer.in_version_1 == is_old
