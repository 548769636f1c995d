"""Program files: round trips, versions, damage and hostile contents."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests import graphs
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable, small_cnn
from torch_tpu.device_sim import reference
from torch_tpu.exporters.samples import noise
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.formats import program_file, text
from torch_tpu.ir.packing import constant_image
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program, load


@pytest.fixture
def path(tmp_path):
    Program(planned_cnn()).save(tmp_path / "p.tpu")
    return tmp_path / "p.tpu"


def rewrite(path, change):
    document, arrays = program_file.unseal(path)
    change(document, arrays)
    path.write_bytes(program_file.seal(document, arrays))


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_round_trip_changes_nothing(tmp_path, seed, floats):
    before = random_executable(seed, floats)
    Program(before).save(tmp_path / "a.tpu")
    loaded = load(tmp_path / "a.tpu")
    loaded.save(tmp_path / "b.tpu")
    assert (tmp_path / "a.tpu").read_bytes() == (tmp_path / "b.tpu").read_bytes()
    after, arrays = loaded._executable, graphs.random_inputs(before.graph)
    for field in ("target", "commands", "placements", "groups", "stats", "memory_bytes"):
        assert getattr(after, field) == getattr(before, field)
    assert text.program_text(after) == text.program_text(before)
    assert np.array_equal(constant_image(after), constant_image(before))
    for got, expected in zip(reference.run(after.graph, arrays), reference.run(before.graph, arrays), strict=True):
        assert got.tobytes() == expected.tobytes()


def test_another_process_writes_the_same_bytes(path):
    code = "import sys, tests.planned as t, torch_tpu.program as p; p.Program(t.planned_cnn()).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, path.with_name("q.tpu")], check=True, cwd=Path(__file__).parents[2])
    assert path.read_bytes() == path.with_name("q.tpu").read_bytes()


def test_names_survive(path):
    Program(planned_cnn(HOSTILE_NAMES)).save(path)
    assert tuple(op.name for op in load(path).ops) == HOSTILE_NAMES


@pytest.mark.parametrize("version", [0, program_file.PLAN_VERSION + 1])
def test_commands_of_another_release_are_planned_again(path, version):
    expected = plan(small_cnn(), planned_cnn().target, objective="memory", keep_all=True)
    Program(expected).save(path)
    rewrite(path, lambda document, arrays: document.update(plan={"version": version, "unknown": []}))
    assert program_file.read(path).executable is None
    loaded, arrays = load(path), noise(expected.graph)
    assert loaded._executable.commands == expected.commands
    assert np.array_equal(loaded(*arrays), reference.run(expected.graph, arrays)[0])


@pytest.mark.parametrize("replanned", [False, True])
def test_a_version_1_file_still_gives_its_results(tmp_path, replanned):
    """Never write this file again: it stands for users' files. It holds a CNN, attention and an RNN, for `mcu`."""
    path = Path(shutil.copy(Path(__file__).with_name("version_1.tpu"), tmp_path))
    if replanned:
        rewrite(path, lambda document, arrays: document["plan"].update(version=0))
    pixels = (np.arange(108) * 37 % 256).astype(np.uint8).reshape(1, 6, 6, 3)
    result = load(path)(pixels, ids=np.int64([[5, 0, 3]]))
    assert result["scores"].tolist() == [[-11498, 3468, -3821, -10859, -920, 2353]] and result["best"].tolist() == [1]


def test_a_newer_file_says_to_upgrade(path):
    rewrite(path, lambda document, arrays: document.update(version=program_file.FORMAT_VERSION + 1))
    with pytest.raises(TpuError, match=r"newer.*Upgrade"):
        load(path)


def test_any_changed_byte_or_cut_is_refused(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for at in [*range(40), *rng.integers(len(whole), size=300).tolist(), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(TpuError, match=path.name):
                load(path)


def test_other_things_are_refused(tmp_path):
    safetensors.numpy.save_file({"w": np.zeros(2)}, tmp_path / "weights")
    safetensors.numpy.save_file({}, tmp_path / "deep", {program_file.METADATA_KEY: "[" * 10**6})
    os.mkfifo(tmp_path / "pipe")
    for name, message in (
        ("weights", "no program"),
        ("deep", "damaged"),
        ("pipe", "not a file"),
        ("", "not a file"),
        ("none", "Cannot read"),
    ):
        with pytest.raises(TpuError, match=message):
            load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TpuError, match="No space"):
        Program(planned_cnn(HOSTILE_NAMES)).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_commands_are_verified_on_loading(path):
    e = planned_cnn()
    Program(dataclasses.replace(e, commands=tuple(c._replace(waits=()) for c in e.commands))).save(path)
    with pytest.raises(TpuError, match=r"Cannot load .*a wait orders it"):
        load(path)


def test_a_small_file_cannot_ask_for_endless_checks(path):
    def repeat_a_large_constant(document, arrays):
        arrays["big"] = np.zeros(2**20, np.uint8)
        document["tensors"].append({**document["tensors"][0], "shape": [2**20], "data": "big"})
        document["ops"][0] = {"kind": "concat", "axis": 0, "inputs": [len(document["tensors"]) - 1] * 60_000}

    rewrite(path, repeat_a_large_constant)
    with pytest.raises(TpuError, match="bytes of constants"):
        load(path)


def test_hostile_files_are_refused_or_run_safely(tmp_path):
    command = [sys.executable, "-m", "tests.ir.file_fuzzer", tmp_path, "0", "4", "120"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 40
