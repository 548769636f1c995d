"""Output folders, and file names made from users' layer names."""

import re
from pathlib import Path

from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.files import PathLike


def make_folder(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TpuError(f"Cannot make the folder {path}: {error.strerror}. Choose a writable place.") from error
    return Path(path)


def file_stem(number: int, name: str) -> str:
    """One harmless path component. The number keeps it unique, whatever the name loses."""
    return f"{number:04d}_{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:80]}"
