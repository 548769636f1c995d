"""Builds and runs an exported C folder's self-test, with every warning and sanitizer on."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.exporters.cortex_m import WARNINGS, run

__all__ = ["WARNINGS", "needs_gcc", "run", "self_test"]

CHECKED = [*WARNINGS, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
_OBJECTS = tempfile.TemporaryDirectory()


@functools.cache
def _runtime():
    """A place for the objects that are the same for every program."""
    return Path(tempfile.mkdtemp(dir=_OBJECTS.name))


def self_test(footprint, lazy=False, check=True):
    folder, objects = footprint.folder, _runtime()
    if not (objects / "lazy_port.o").exists():
        sources = [*sorted(folder.glob("tpu_*.c")), Path(__file__).with_name("lazy_port.c")]
        run("gcc", *CHECKED, "-O1", "-I", folder, "-c", *sources, cwd=objects)
    linked = [objects / name for name in ("tpu_runtime.o", "tpu_kernels.o", "lazy_port.o" if lazy else "tpu_port.o")]
    run("gcc", *CHECKED, "model.c", "model_constants.c", "self_test.c", *linked, "-o", "self_test", cwd=folder)
    return run("./self_test", cwd=folder, check=check)
