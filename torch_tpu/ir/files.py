"""Reading users' text files, and writing any file so that a failure leaves the old one whole."""

import codecs
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_tpu.ir.errors import TpuError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path beside `path`, and moves it into place once the block has succeeded."""
    final = Path(os.path.realpath(path))
    scratch = final.parent / f".{uuid.uuid4().hex}{final.suffix}"
    try:
        yield scratch
        os.replace(scratch, final)
    except OSError as error:
        raise TpuError(f"Cannot write {path}: {error.strerror}. Choose a file in a writable folder.") from error
    finally:
        if os.path.exists(scratch):
            scratch.unlink()


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as scratch, open(scratch, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def read_text(path: PathLike, what: str, max_bytes: int) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with plain newlines."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TpuError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise TpuError(f"{path} is over the limit of {max_bytes:,} bytes for a {what}. Check that it is one.")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TpuError(f"{path}, line {line}: this {what} is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
