"""Holds Python's cycle collector back while compiling."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """A stage makes many objects that live to its end. They would set off scans of the whole heap, which free nothing.

    What the stage drops is still young when the collector comes back, so its first pass frees that.
    """
    if not gc.isenabled():  # by the user, or by another stage
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
