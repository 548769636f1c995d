"""What users saved with release 0.1.0 opens whole, and gives the results that it gave then."""

import gzip
import json
import pickle
import pkgutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import torch_tpu
from tests.exporters.c_build import needs_gcc, self_test
from tests.harness import assert_device_equals_reference, tpu
from tests.release import models
from tests.release.models import IMAGE, SEQUENCE
from torch_tpu import CalibrationTable, Target
from torch_tpu.cli.main import app

FILES = Path(__file__).with_name("files")
PROGRAMS = {"cnn": IMAGE, "scan": SEQUENCE, "int16": SEQUENCE, "i16_on_int8_target": SEQUENCE}


def unpickled(name):
    return pickle.loads(gzip.decompress((FILES / f"{name}.pickle.gz").read_bytes()))


def torch_loaded(name):
    with gzip.open(FILES / f"{name}.pt.gz") as file:
        return torch.load(file, weights_only=False)


def assert_recorded(name, outputs, tolerance=0.0):
    """`tolerance` is a share of the largest value. A saved program has none; a model that is compiled again has."""
    with np.load(FILES / "results.npz") as results:
        recorded = [results[key] for key in results if key.partition(".")[0] == name]
    for got, want in zip(tree_leaves(outputs), recorded, strict=True):
        np.testing.assert_allclose(got.detach(), want, rtol=0, atol=tolerance * np.abs(want).max())


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("pickled", [False, True])
def test_a_program_gives_the_same_bits_and_can_be_saved_again(name, pickled, tmp_path):
    program, x = unpickled(name) if pickled else torch_tpu.load(FILES / f"{name}.tpu"), PROGRAMS[name]
    assert_recorded(name, program(x))
    assert_device_equals_reference(program, x)
    assert all(op.name in str(program) for op in program.ops)
    assert program.ops[-1].name in program.report(tmp_path / "report.html").read_text()
    program.save(tmp_path / "again.tpu")
    assert_recorded(name, torch_tpu.load(tmp_path / "again.tpu")(x))


def test_a_program_that_its_target_would_now_refuse_keeps_its_types():
    program = torch_tpu.load(FILES / "i16_on_int8_target.tpu")
    assert program.target.precisions == ("int8",)
    assert len({x for op in program.ops for x in (*op.inputs, op.output) if x.dtype.itemsize == 2}) == 4


@needs_gcc
def test_a_program_exports_to_c_that_passes_its_self_test(tmp_path):
    assert self_test(torch_tpu.load(FILES / "scan.tpu").to_c(tmp_path / "c", SEQUENCE)).returncode == 0


@pytest.mark.parametrize(("name", "result"), [("table", "cnn"), ("refined", "refined")])
def test_a_table_loses_nothing_and_still_fits_its_model(name, result, tmp_path):
    for table in (CalibrationTable.load(FILES / f"{name}.json"), unpickled(name)):
        table.save(tmp_path / "again.json")
        saved, again = (json.loads(path.read_text()) for path in (FILES / f"{name}.json", tmp_path / "again.json"))
        assert holds(again, {key: value for key, value in saved.items() if key != "version"})
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "torch_tpu")
            program = torch_tpu.export(tpu(models.cnn(), calibration=table), IMAGE)
        assert {op.inputs[0].dtype.itemsize for op in program.ops if op.kind == "conv"} == {1}
        assert_recorded(result, program(IMAGE), 0.03)


def test_a_table_in_text_form_opens(tmp_path):
    CalibrationTable.load(FILES / "table.txt").save_tpu_mlir(tmp_path / "again.txt")
    assert (tmp_path / "again.txt").read_text().split() == (FILES / "table.txt").read_text().split()


def test_a_target_opens():
    for target in (Target.load(FILES / "npu.toml"), unpickled("target")):
        assert (target.lanes, target.macs_per_cycle, target.rounding) == (4, 64, "half_even")
        assert (target.precisions, target.local.size) == (("int8",), 16 * 1024)
        assert target.with_local_memory("8 KiB").local.size == 8 * 1024


@pytest.mark.parametrize("name", ["config.json", "config.toml", "compiled"])
def test_a_config_and_a_compiled_model_keep_their_options(name):
    compiled = torch_loaded(name) if name == "compiled" else tpu(models.cnn(), config=FILES / name)
    program = torch_tpu.export(compiled, IMAGE)
    assert (program.target.name, program.inputs[0].zero_point) == ("npu", 128)
    assert {op.inputs[0].dtype.itemsize for op in program.ops} == {1}
    assert_recorded("config", compiled(IMAGE), 0.03)


@pytest.mark.parametrize(("name", "x"), [("onnx_cnn", IMAGE), ("onnx_block", SEQUENCE), ("brevitas", IMAGE)])
def test_an_imported_model_runs_and_compiles(name, x):
    model = torch_loaded(name)
    assert_recorded(name, model(x), 1e-5)
    assert_recorded(name, tpu(model, fallback="error")(x), 0.02 if name == "brevitas" else 1e-5)


def test_a_comparison_and_a_coverage_print(tmp_path):
    comparison, coverage = unpickled("comparison"), unpickled("coverage")
    assert comparison.bit_exact and f"{comparison.outputs[0].cosine:.6f}" in str(comparison)
    assert comparison.blame[0].name in comparison._repr_html_()
    assert set(coverage.precisions.values()) == {"int8"} and "int8" in str(coverage)
    page = coverage.programs[0].report(tmp_path / "report.html", comparison, unpickled("table")).read_text()
    assert comparison.blame[0].name in page


def test_every_name_that_a_pickle_can_hold_is_found():
    for name in (FILES / "pickled_names.txt").read_text().split():
        assert callable(pkgutil.resolve_name(name)), name


def test_a_golden_folder_equals_what_its_program_computes(tmp_path):
    golden, dump = FILES / "golden", tmp_path / "dump.npz"
    np.save(tmp_path / "x.npy", IMAGE.numpy())
    run("dump", golden / "program.tpu", "--samples", tmp_path / "x.npy", "-o", dump)
    run("tensors", "compare", golden, dump)
    with np.load(dump) as computed:
        for tensor in json.loads((golden / "manifest.json").read_text())["tensors"]:
            assert computed[tensor["name"]].tobytes() == (golden / f"sample0/{tensor['file']}.bin").read_bytes()
