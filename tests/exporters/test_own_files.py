"""Exporting again over C folders and golden folders, ours, the release's and the user's."""

import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import torch_tpu
from torch_tpu import TpuError
from torch_tpu.exporters.golden import read_vectors, write_golden
from torch_tpu.exporters.samples import noise
from torch_tpu.program import executable_of

RELEASED = Path(__file__).parents[1] / "release" / "files"
RELEASED_C = Path(__file__).with_name("released_c.tar.gz")


@pytest.fixture(scope="module")
def programs():
    return [torch_tpu.load(RELEASED / name) for name in ("cnn.tpu", "scan.tpu")]


def golden(program, folder, count=1):
    executable = executable_of(program)
    write_golden(folder, executable, [noise(executable.graph, seed) for seed in range(count)])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def files_limited_to(nbytes):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("write", [torch_tpu.Program.to_c, golden])
def test_a_full_disk_leaves_the_old_folder_and_a_second_try_only_the_new_files(programs, write, tmp_path):
    write(programs[0], folder := tmp_path / "used")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(TpuError, match="Free some space"), files_limited_to(3000):
        write(programs[1], folder)
    assert contents(folder) == before
    write(programs[1], folder)
    write(programs[1], tmp_path / "fresh")
    assert contents(folder) == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_c_folder_of_the_release_is_replaced_but_for_an_edited_port(programs, is_edited, tmp_path):
    shutil.unpack_archive(RELEASED_C, folder := tmp_path / "used", filter="data")
    port = (folder / "tpu_port.c").read_bytes() + b"/* my DMA */\n" * is_edited
    (folder / "tpu_port.c").write_bytes(port)
    for program in programs:
        program.to_c(folder)
    programs[1].to_c(tmp_path / "fresh")
    expected = contents(tmp_path / "fresh") | ({"tpu_port.c": port} if is_edited else {})
    assert {name: content for name, content in contents(folder).items() if name[0] != "."}.items() <= expected.items()
    assert contents(folder).keys() == expected.keys()


@pytest.mark.parametrize(
    ("write", "name"),
    [(torch_tpu.Program.to_c, "Makefile"), (torch_tpu.Program.to_c, "model.c"), (golden, "manifest.json")],
)
def test_a_users_file_of_one_of_our_names_is_refused(programs, write, name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TpuError, match=f"{name} was not written by torch_tpu"):
        write(programs[0], tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_golden_folder_of_the_release_loses_its_old_vectors_and_keeps_the_users(programs, tmp_path):
    shutil.copytree(RELEASED / "golden", folder := tmp_path / "used")
    (folder / "sample0/0001_from_the_chip.bin").write_bytes(b"mine")
    (folder / "weight.bin").write_bytes(b"a planted fault")
    golden(programs[1], folder)
    golden(programs[1], tmp_path / "fresh")
    assert contents(folder) == contents(tmp_path / "fresh") | {"sample0/0001_from_the_chip.bin": b"mine"}
    assert read_vectors(folder)
