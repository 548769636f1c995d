"""Tries other precisions on a compiled model, and puts its own back afterwards."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch_tpu.backend.session import Session

Overrides = tuple[tuple[str, str], ...]


@contextmanager
def trying(session: Session, overrides: Iterable[tuple[str, str]]) -> Iterator[None]:
    """Inside the block these are the model's overrides. What a trial warns of or dumps is no concern of the user's."""
    before = session.settings
    try:
        session.settings = replace(before, dump_dir=None)
        session.configure(overrides=tuple(overrides))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch_tpu: some layers have another precision|.* joins values")
            yield
    finally:
        session.configure()
        session.settings = before
