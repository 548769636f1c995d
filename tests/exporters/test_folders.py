"""Our files in a folder change all together or not at all, and the user's stay."""

import errno
import itertools
import os

import pytest

from torch_tpu import TpuError
from torch_tpu.exporters.folders import RECORD, replacing_files

OLD = {"a.c": b"old a", "same.h": b"same", "gone/x.bin": b"old x", "sub/y.bin": b"old y"}
NEW = {"a.c": b"new a", "same.h": b"same", "sub/y.bin": b"new y", "added/z.bin": b"new z"}
USERS = {"notes.txt": b"mine", "sub/chip.bin": b"mine too"}
CALLS = ("fsync", "link", "symlink", "replace", "mkdir", "unlink", "rmdir")


def write_all(folder, files, **options):
    with replacing_files(folder, is_ours=lambda *_: False, obsolete=OLD, **options) as write:
        for name, content in files.items():
            write(name, content)


def visible(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {name: path.read_bytes() for path in paths if not (name := str(path.relative_to(folder))).startswith(".")}


def old_folder(folder):
    write_all(folder, OLD)
    for name, content in USERS.items():
        (folder / name).write_bytes(content)
    return folder


def before_each_call(patch, action, calls=CALLS):
    def wrap(real):
        return lambda *args, **kwargs: (action(), real(*args, **kwargs))[1]

    for name in calls:
        patch.setattr(os, name, wrap(getattr(os, name)))


class Killed(BaseException):
    pass


def test_a_kill_at_any_moment_leaves_one_whole_set_and_the_next_write_tidies_up(tmp_path, monkeypatch):
    seen = []
    for last in itertools.count():
        folder, calls = old_folder(tmp_path / str(last)), itertools.count()

        def die(calls=calls, last=last):
            if next(calls) >= last:  # so is every later call, as in a dead process
                raise Killed

        with monkeypatch.context() as patch:
            before_each_call(patch, die)
            try:
                write_all(folder, NEW)
                break
            except Killed:
                pass
        seen.append([OLD | USERS, NEW | USERS].index(visible(folder)))
        write_all(folder, NEW)
        assert visible(folder) == NEW | USERS
        assert not any(path.is_symlink() for path in folder.rglob("*"))
        assert [path.name for path in folder.glob(".*")] == [RECORD]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_full_disk_at_any_moment_leaves_the_old_files(tmp_path, monkeypatch):
    for last in itertools.count():
        folder, calls = old_folder(tmp_path / str(last)), itertools.count()

        def fill(calls=calls, last=last):
            if next(calls) >= last:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            before_each_call(patch, fill, ("fsync", "link", "symlink"))
            try:
                write_all(folder, NEW)
                break
            except TpuError as error:
                assert "Free some space" in str(error)
        assert visible(folder) == OLD | USERS
        assert sorted(path.name for path in folder.iterdir()) == [RECORD, "a.c", "gone", "notes.txt", "same.h", "sub"]
    assert last > 10 and visible(folder) == NEW | USERS and not (folder / "gone").exists()


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse():
        raise OSError(errno.EPERM, "no links")

    before_each_call(monkeypatch, refuse, ("link", "symlink"))
    write_all(old_folder(tmp_path), NEW)
    assert visible(tmp_path) == NEW | USERS


@pytest.mark.parametrize(("name", "cause"), [("a.c", "has changed"), ("added/z.bin", "not written by")])
def test_an_edited_or_foreign_file_is_refused_or_kept(tmp_path, name, cause):
    (old_folder(tmp_path) / "added").mkdir()
    (tmp_path / name).write_bytes(b"edited")
    with pytest.raises(TpuError, match=cause):
        write_all(tmp_path, NEW)
    assert visible(tmp_path) == OLD | USERS | {name: b"edited"}
    for _ in range(2):
        write_all(tmp_path, NEW, keep=[name])
        assert visible(tmp_path) == NEW | USERS | {name: b"edited"}


def test_modes_the_working_directory_and_converted_line_ends_survive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_all(".", {"a.c": b"one\ntwo\n"})
    (tmp_path / "a.c").write_bytes(b"one\r\ntwo\r\n")
    (tmp_path / "a.c").chmod(0o600)
    write_all(".", {"a.c": b"three\n"})
    assert os.stat("a.c").st_mode & 0o777 == 0o600 and visible(tmp_path) == {"a.c": b"three\n"}
