"""Sharing a command's samples among the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_groups: list[Any] = []  # torch.distributed, while its group is open; a saved program needs no torch otherwise


@contextmanager
def joined() -> Iterator[None]:
    """Does nothing outside torchrun. The device is simulated on the CPU, so the backend is gloo."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    _groups.append(torch.distributed)
    try:
        yield
    finally:
        _groups.pop().destroy_process_group()


def share() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (_groups[0].get_rank(), _groups[0].get_world_size()) if _groups else (0, 1)


def gathered(own: Any) -> list[Any]:
    everyone = [own] * share()[1]
    if _groups:
        _groups[0].all_gather_object(everyone, own)
    return everyone
