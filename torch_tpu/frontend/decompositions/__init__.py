"""Spells ATen ops with the few that have lowering rules. Importing a module registers its decompositions."""

from torch_tpu.frontend.decompositions import (  # noqa: F401
    arithmetic,
    attention,
    convolution,
    fourier,
    indexing,
    movement,
    normalisation,
    recurrent,
    reductions,
    sampling,
    sorting,
    writes,
)
from torch_tpu.frontend.decompositions.custom import register_decomposition
from torch_tpu.frontend.decompositions.registry import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS", "register_decomposition"]
