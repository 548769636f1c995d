"""The text forms say what the program holds, and keep names on their lines."""

import re
from itertools import pairwise

import pytest

from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.diagnostics.dumps import with_keep_all
from torch_tpu.ir.formats import text
from torch_tpu.ir.neuron_map import neuron_map

FORMS = (text.program_text, text.plan_text, text.commands_text, text.neuron_map_text)


def test_a_graph_shows_types_geometry_and_multipliers():
    graph = planned_cnn().graph
    conv = graph.ops[0]
    lines = text.graph_text(graph).split("\n")
    assert lines[0] == "%t0 = input image float32[1x3x12x12] order=[0,2,3,1] : u8[1x12x12x3] scale=0.025 zero_point=120"
    assert "conv(%t0, kernel=[3,3], stride=[1,1], dilation=[1,1], padding=[1,1]) : u8[1x12x12x24]" in lines[1]
    assert f"multiplier=[{conv.multiplier.min()}..{conv.multiplier.max()}] rshift=" in lines[3]
    assert lines[3].endswith(f"{conv.epilogue.rounding} clamp=[120,255]")


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_every_op_command_and_buffer_is_listed(seed, floats):
    e = random_executable(seed, floats)
    program, plan, commands, _ = (form(e) for form in FORMS)
    assert all(f"# {op.name} model.py:1" in program for op in e.graph.walk())
    assert len(re.findall(r"^group \d+: slices", plan, re.MULTILINE)) == len(e.groups)
    assert len(re.findall(r"0x\w+\.\.0x", plan)) == len(e.placements)
    assert [int(line.split()[0]) for line in commands.splitlines()] == list(range(len(e.commands)))


def test_the_keep_all_map_gives_each_tensor_its_own_range():
    e = with_keep_all(planned_cnn())
    entries = neuron_map(e)
    assert {op.output.name for op in e.graph.ops} < {entry.name for entry in entries}
    assert all(a.offset + a.nbytes <= b.offset and a.kept for a, b in pairwise(entries))
    assert text.neuron_map_text(e).count("filter+bias") == 4


@pytest.mark.parametrize("form", FORMS)
def test_names_cannot_add_lines_or_escapes(form):
    hostile = form(planned_cnn(HOSTILE_NAMES))
    assert hostile.count("\n") == form(planned_cnn()).count("\n") and "\x1b" not in hostile
