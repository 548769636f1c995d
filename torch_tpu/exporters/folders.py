"""Output folders, in which our files change all together or not at all, and file names made from layer names.

No system call renames several files at once. So each file that is to change first becomes a link to its old content
through one switch, the switch is turned to the new contents, and the links become plain files again. Wherever the
process is killed, a reader sees one whole set, and the next write tidies up.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike, creating, writing_to

RECORD = ".torch_tpu.json"  # the digest of each file as we wrote it
_WORK = ".torch_tpu.partial"  # holds `old/`, `new/`, and the switch `current`, a link to one of them
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)

Write = Callable[[str, bytes | str], None]


def make_folder(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TpuError(f"Cannot make the folder {path}: {error.strerror}. Choose a writable place.") from error
    return Path(path)


def file_stem(number: int, name: str) -> str:
    """One harmless path component. The number keeps it unique, whatever the name loses."""
    return f"{number:04d}_{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:80]}"


def digest(content: bytes) -> str:
    """The same whichever line ends version control has given the file."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


@contextmanager
def replacing_files(
    folder: PathLike,
    *,
    is_ours: Callable[[str, bytes, bool], bool],
    keep: Collection[str] = (),
    obsolete: Collection[str] = (),
) -> Iterator[Write]:
    """Yields `write(name, content)`. What the block wrote reaches `folder` at once, when it has succeeded.

    A file may be replaced if it is as we left it, or if `is_ours(name, content, recorded)`, where `recorded` says that
    we wrote something else there. Any other stays if `keep` names it, and is otherwise refused. Files in `obsolete`
    are removed, if they may be replaced and the block did not write them.
    """
    root = make_folder(folder)
    with writing_to(folder), _locked(root):
        _settle(root)
        record, written, changed = _read_record(root), set(), []

        def stage(name: str, content: bytes) -> None:
            with creating(_with_folder(root / _WORK / "new" / name), like=root / name) as file:
                file.write(content)
            changed.append(name)

        def may_replace(name: str) -> bool:
            if (root / name).is_symlink() or not (root / name).is_file():
                return not os.path.lexists(root / name)
            old = (root / name).read_bytes()
            return digest(old) == record.get(name) or is_ours(name, old, name in record)

        def write(name: str, text: bytes | str) -> None:
            path, content = root / name, text.encode() if isinstance(text, str) else text
            written.add(name)
            if path.is_file() and path.read_bytes() == content:
                record[name] = digest(content)
            elif may_replace(name):
                stage(name, content)
                record[name] = digest(content)
            elif name not in keep:
                cause = "has changed since torch_tpu wrote it" if name in record else "was not written by torch_tpu"
                raise TpuError(f"{path} {cause}, and would be lost. Move or delete it, or choose another folder.")

        try:
            yield write
            removed = [
                name for name in obsolete if name not in written and (root / name).is_file() and may_replace(name)
            ]
            stage(RECORD, json.dumps({k: v for k, v in sorted(record.items()) if k not in removed}, indent=1).encode())
            _switch(root, changed + removed)
        finally:
            _settle(root)


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _read_record(root: Path) -> dict[str, str]:
    try:
        return dict(json.loads((root / RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return {}


def _switch(root: Path, names: list[str]) -> None:
    work = root / _WORK
    try:
        (work / "current").symlink_to("old")
        for name in names:
            if (root / name).exists():
                os.link(root / name, _with_folder(work / "old" / name))
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        for name in names:  # on FAT and the like, only the moment that these renames take is unguarded
            _put(work / "new" / name, root, name)
            _prune(root, name)
        return
    for name in names:
        link = _with_folder(root / name)
        _link(link, os.path.relpath(work.resolve() / "current" / name, link.parent.resolve()), work)
    _link(work / "current", "new", work)


def _link(path: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    os.replace(work / "link", path)


def _settle(root: Path) -> None:
    """Makes every link through the switch the plain file that it shows, and removes the work folder."""
    work = root / _WORK
    if not work.exists():
        return
    names = {str(path.relative_to(side)) for side in (work / "old", work / "new") for path in side.rglob("*")}
    for name in names:
        if (root / name).is_symlink() and _WORK in (root / name).readlink().parts:
            _put(work / "current" / name, root, name)
        _prune(root, name)
    shutil.rmtree(work)


def _put(source: Path, root: Path, name: str) -> None:
    """Moves `source` to `name`. If there is no `source`, removes `name`."""
    if source.exists():
        os.replace(source, _with_folder(root / name))
    else:
        (root / name).unlink()


def _prune(root: Path, name: str) -> None:
    """Removes the subfolder of `name`, if it is empty."""
    if "/" in name:
        with suppress(OSError):
            (root / name).parent.rmdir()


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
