"""Exported C, built by gcc, against the reference executor."""

import dataclasses
import shutil

import numpy as np
import pytest

from tests import graphs
from tests.exporters.c_build import needs_gcc, self_test
from tests.exporters.cortex_m import WARNINGS, run
from tests.graph_maker import I16, U8, GraphMaker
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.exporters.c.source import write_c
from torch_tpu.ir import ops
from torch_tpu.ir.epilogue import ROUNDINGS, Requant
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import F32, INDEX, DType, TensorType
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program

pytestmark = needs_gcc
MCU = Target.preset("mcu")
CORTEX_M = ["arm-none-eabi-gcc", "-mcpu=cortex-m3", "-mthumb", "-O2", *WARNINGS]
needs_arm = pytest.mark.skipif(not shutil.which(CORTEX_M[0]), reason="gcc-arm-none-eabi is not installed")
SEEDS = range(20)
OTHER_KINDS = ("scatter", "sort", "staged_sum", "tflite_softmax", "logistic")  # test_c_kernels.py has these


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_are_bit_exact(tmp_path, seed):
    executable = random_executable(seed, length=14)
    footprint = write_c(tmp_path, executable, graphs.random_inputs(executable.graph, seed))
    assert "PASSED" in self_test(footprint, lazy=seed % 4 != 0).stdout


def test_those_graphs_hold_every_integer_op():
    executables = [random_executable(seed, length=14) for seed in SEEDS]
    assert {op.kind for e in executables for op in e.ops} == ops.KINDS.keys() - {"formula", *OTHER_KINDS}
    weights = {op.weight.dtype for e in executables for op in e.ops if isinstance(op, ops.Conv)}
    assert weights == {DType.I4, DType.I8, DType.I16}
    assert {len(e.target.memories) for e in executables} == {2, 3}


def split_reduction():
    maker = GraphMaker(0)
    return maker.finish([maker.conv(maker.input((2, 40_000), U8), 20, kind=F32)])


@pytest.mark.parametrize(
    ("graph", "local"),
    [
        (lambda: graphs.resnet(18, size=32, width=8, classes=10), "8k"),
        (lambda: graphs.transformer(1, tokens=16, width=32, vocabulary=50), "4k"),
        (lambda: graphs.unet(16, 16, width=4, levels=2), "4k"),
        (split_reduction, "32k"),
        (split_reduction, "1536k"),
    ],
)
def test_networks_on_three_memories(tmp_path, graph, local):
    program = Program(plan(graph(), MCU.with_local_memory(local)))
    assert "PASSED" in self_test(program.to_c(tmp_path), lazy=True).stdout


def test_ties_and_saturation(tmp_path):
    maker = GraphMaker(0)
    x, real, outputs = maker.input((64,), I16), maker.input((8, 2), F32), []
    for rounding in ROUNDINGS:
        for multiplier, rshift in ((1, 2), (2**30, 32)):
            end = Requant(np.int32([[multiplier]]), np.int64([0]), np.int32([rshift]), rounding, (-7, 6))
            outputs.append(maker.emit(ops.WeightedSum, (x,), maker.tensor(x.shape, I16), epilogue=end))
    per_channel = TensorType(DType.U8, (0.5, 0.25), 101, 3, 250)
    outputs.append(maker.emit(ops.Convert, (real,), maker.tensor(real.shape, per_channel)))
    values = np.float32([-np.inf, -1e30, -1.25, -0.75, 0.25, 0.375, np.nan, np.inf]).repeat(2).reshape(8, 2)
    footprint = Program(plan(maker.finish(outputs), MCU)).to_c(tmp_path, np.arange(-32, 32, dtype=np.int32), values)
    assert "PASSED" in self_test(footprint).stdout


def test_the_self_test_fails_when_a_weight_is_wrong(tmp_path):
    footprint = write_c(tmp_path, planned_cnn())
    lines = (tmp_path / "model_constants.c").read_text().split("\n")
    lines[12] = "0x7f7f7f7f7f7f7f7f," * 6
    (tmp_path / "model_constants.c").write_text("\n".join(lines))
    result = self_test(footprint, check=False)
    assert result.returncode == 1 and "FAILED" in result.stdout


def test_an_index_outside_its_table_is_an_error(tmp_path):
    maker = GraphMaker(0)
    graph = maker.finish([maker.gather(maker.constant((5, 4)), maker.input((2,), INDEX))])
    footprint = Program(plan(graph, MCU)).to_c(tmp_path, np.int32([3, 4]))
    source = tmp_path / "self_test.c"
    source.write_text(source.read_text().replace("0x0000000400000003", "0x0000000500000003"))
    assert "FAILED with status 2" in self_test(footprint, check=False).stdout


def test_names_stay_text(tmp_path):
    printed = self_test(write_c(tmp_path / "c", planned_cnn(HOSTILE_NAMES))).stdout
    assert printed.startswith(f"{HOSTILE_NAMES[3]}: 0 of 10") and [path.name for path in tmp_path.iterdir()] == ["c"]


def test_a_float_layer_is_refused_by_name(tmp_path):
    graph = graphs.resnet(18, size=32, width=8, classes=10, floats=True)
    with pytest.raises(TpuError, match=f"{graph.ops[0].name} computes in floating point"):
        write_c(tmp_path / "c", plan(graph, MCU))
    assert not (tmp_path / "c").exists()


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_the_makefile_builds_a_program_without_ops(tmp_path):
    port = dataclasses.replace(planned_cnn().graph.inputs[0], dtype="int64")
    write_c(tmp_path, plan(Graph((port,), (), (dataclasses.replace(port, dtype="float32"),)), MCU))
    assert "PASSED" in run("make", "CFLAGS=-Wall -Werror", cwd=tmp_path).stdout


@needs_arm
def test_cortex_m_needs_no_float_and_the_reported_memory(tmp_path):
    footprint = write_c(tmp_path, planned_cnn(dtype="uint8", target="mcu"))
    run(*CORTEX_M, "-DTPU_QUIET", "-c", *tmp_path.glob("*.c"), cwd=tmp_path)
    objects = [path.name for path in tmp_path.glob("*.o")]
    needed = {
        line.split()[-1]
        for line in run("arm-none-eabi-nm", "-u", *objects, cwd=tmp_path).stdout.split("\n")
        if " U " in line
    }
    assert not footprint.uses_float
    assert {name for name in needed if not name.startswith(("tpu_", "model_"))} <= {
        "memcpy",
        "memset",
        "memcmp",
        "__aeabi_ldivmod",
        "__aeabi_uldivmod",
    }
    listing = run("arm-none-eabi-size", "-A", "model.o", "model_constants.o", cwd=tmp_path).stdout
    sections = [line.split() for line in listing.split("\n") if line.startswith(".")]
    flash, data, ram = (sum(int(row[1]) for row in sections if row[0] == name) for name in (".rodata", ".data", ".bss"))
    assert (data, ram) == (0, footprint.ram_bytes) and 0 <= flash - footprint.flash_bytes < 100
    run(*CORTEX_M, "--specs=nosys.specs", *objects, "-o", "self_test.elf", cwd=tmp_path)
