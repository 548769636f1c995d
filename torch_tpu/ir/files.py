"""Reading users' files, and writing any file so that a failure leaves the old one whole."""

import errno
import io
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, TypeGuard

from charset_normalizer import from_bytes

from torch_tpu.ir.errors import TpuError

PathLike = str | os.PathLike[str]
FileLike = PathLike | IO[bytes]

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the last is what Excel writes in Western Europe and the Americas
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")  # /dev/stdout may lead to a plain file that is held open


def is_path(file: object) -> TypeGuard[PathLike]:
    return isinstance(file, str | bytes | os.PathLike)


def file_name(file: FileLike) -> str:
    """What a message calls a path or a file object."""
    name = file if is_path(file) else getattr(file, "name", None)
    return os.fsdecode(name) if is_path(name) else f"<{type(file).__name__}>"


@contextmanager
def writing_to(file: FileLike) -> Iterator[None]:
    """Turns an `OSError` in the block into a `TpuError` that names the file."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose another disk." if full else "Choose a file in a writable folder."
        raise TpuError(f"Cannot write {file_name(file)}: {error.strerror or error}. {remedy}") from error


@contextmanager
def replacing(file: FileLike) -> Iterator[IO[bytes]]:
    """Yields a binary file whose content replaces that of `file` once the block has succeeded.

    What cannot be replaced is written through: a file object, which stays open, a pipe or a device.
    """
    with writing_to(file):
        if not is_path(file):
            yield _binary(file, "write")
        elif _is_special(file):
            with open(file, "wb") as special:
                yield special
        else:
            final = Path(os.fsdecode(os.path.realpath(file)))
            scratch = final.parent / f".{uuid.uuid4().hex}"
            try:
                with creating(scratch, like=final) as new:
                    yield new
                os.replace(scratch, final)
            finally:
                scratch.unlink(missing_ok=True)


@contextmanager
def creating(path: Path, like: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which is on the disk after the block. It has the owner and mode of `like`, if that exists."""
    with open(path, "xb") as file:
        if like.exists():
            old = like.stat()
            with suppress(OSError):  # only root may give a file away
                os.chown(path, old.st_uid, old.st_gid)
            with suppress(OSError):  # FAT has no modes
                shutil.copymode(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(file: FileLike, content: bytes | str) -> None:
    with replacing(file) as opened:
        opened.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def on_disk(file: FileLike) -> Iterator[PathLike]:
    """Yields a path, for readers that take nothing else. What is left of a file object goes to a temporary file."""
    if is_path(file):
        yield file
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(_binary(file, "read"), copy)
        copy.flush()
        yield copy.name


def _binary(file: FileLike, method: str) -> IO[bytes]:
    is_closed = getattr(file, "closed", False)
    if isinstance(file, str | os.PathLike | io.TextIOBase) or not hasattr(file, method) or is_closed:
        raise TpuError(f"Cannot {method} {file_name(file)}. Give a path, or a file that is open in binary mode.")
    return file


def _is_special(path: PathLike) -> bool:
    is_descriptor = os.path.dirname(os.path.abspath(path)) in _DESCRIPTOR_FOLDERS
    return os.path.exists(path) and (is_descriptor or not os.path.isfile(path))


def read_text(path: PathLike, what: str, max_bytes: int) -> str:
    """The text of a file, without its byte-order mark and with plain newlines."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TpuError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise TpuError(f"{path} is over the limit of {max_bytes:,} bytes for a {what}. Check that it is one.")
    # The library's own ranking can prefer a garbled reading of valid UTF-8, so the order is ours.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if best is None:
        raise TpuError(f"{path}: this {what} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return str(best).replace("\r\n", "\n").replace("\r", "\n")
