"""Sharing a command's samples among the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


@contextmanager
def joined() -> Iterator[None]:
    """Does nothing outside torchrun. The device is simulated on the CPU, so the backend is gloo."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield
        return
    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def share() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gathered(own: Any) -> list[Any]:
    everyone = [own] * share()[1]
    if len(everyone) > 1:
        dist.all_gather_object(everyone, own)
    return everyone
