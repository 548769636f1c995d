"""Single files: pipes, devices, modes and file objects."""

import io
import os
import random
import stat
from pathlib import Path

import pytest

from torch_tpu import TpuError
from torch_tpu.ir.files import on_disk, read_text, replacing, write_atomically


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    (tmp_path / "link").symlink_to(pipe)
    write_atomically(pipe, b"one")
    write_atomically(tmp_path / "link", "two")
    assert os.read(reader, 10) == b"onetwo" and stat.S_ISFIFO(pipe.stat().st_mode)
    os.close(reader)


def test_a_descriptor_of_a_plain_file_is_written_through(tmp_path):
    with open(tmp_path / "held", "w+b") as held:
        write_atomically(f"/dev/fd/{held.fileno()}", b"through")
        assert held.read() == b"through"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_is_kept_even_while_writing(tmp_path, mode):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    with replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.read_bytes() == b"new"


def test_a_failure_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_file_objects_are_used_from_where_they_stand_and_stay_open():
    file = io.BytesIO()
    file.write(b"head")
    write_atomically(file, b"body")
    file.seek(4)
    with on_disk(file) as path:
        assert Path(path).read_bytes() == b"body"
    assert file.getvalue() == b"headbody"


@pytest.mark.parametrize("file", [io.StringIO(), None, 3])
def test_anything_else_is_refused(file):
    with pytest.raises(TpuError, match="binary mode"):
        write_atomically(file, b"x")
    with pytest.raises(TpuError, match="binary mode"), on_disk(file):
        pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "Größe;Übung",
        "ñu\nçà\n€uro\n“x”",
        "ÀÉÎÕÜàéîõü" * 3,
        "!\n#\n$\n±\n§\n¶\né",
        "+ADw-a",
        "# coding: ascii\né",
    ],
)
def test_text_reads_the_same_in_every_encoding(text, encoding, tmp_path):
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "file", "list", 1000) == text


def test_any_valid_utf_8_is_read_as_that(tmp_path):
    chance = random.Random(0)
    for _ in range(200):
        text = "".join(
            chr(chance.randrange(14, chance.choice([128, 256, 0x3000]))) for _ in range(chance.randrange(30))
        )
        (tmp_path / "file").write_bytes(text.encode())
        assert read_text(tmp_path / "file", "list", 1000) == text
